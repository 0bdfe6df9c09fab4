//! A VM that is only observed. Its record says what Decant would do.

use super::{Candidate, comeback, quorum};
use crate::evacuation::{record::Method, wait::Wait};

pub(super) fn observed(it: &mut Candidate) -> Option<Wait> {
    let why = it.cx.observed()?;
    let mut obstacle = comeback::vm_stopping(it);
    if obstacle.is_none() && !it.facts.orders.forced {
        obstacle = [
            comeback::no_vm,
            comeback::disks,
            comeback::cannot_start,
            comeback::pool_paused,
            comeback::room,
            quorum::last_member,
        ]
        .iter()
        .find_map(|gate| gate(it));
    }
    let fallback = match (obstacle.map(|wait| wait.show()), it.cx.method(it.vm)) {
        (Some(shown), _) if shown.alert => format!("wait, since {}", shown.message),
        (_, Method::Restart) => "drain its node and restart it".to_owned(),
        (_, Method::Replace) => "drain its node and replace its Machine".to_owned(),
    };
    let would = match (&it.facts.fallback, &it.vmi.not_migratable) {
        (Some(cause), _) => format!("{}, so Decant would {fallback}", cause.message),
        (None, Some(cause)) => {
            format!("the VMI cannot migrate ({cause}), so Decant would {fallback}")
        }
        (None, None) => "Decant would migrate the VMI".to_owned(),
    };
    Some(Wait::Observed { why, would })
}
