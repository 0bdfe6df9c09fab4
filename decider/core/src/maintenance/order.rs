//! Which host goes next. The roll and `plan --all` share this.
//!
//! The first host's VMs can only go to hosts that still await their turn, and so move twice. The
//! cheapest host therefore goes first, and a further one joins only once its VMs fit on hosts that
//! are done: a roll widens to `maxParallel` as those fill with room. A smaller host that fits goes past
//! one that does not yet.

use super::assess::Assessment;
use crate::{GuestId, HostName};

/// What a launcher pod takes besides its guest's memory.
const OVERHEAD_BYTES: u128 = 320 << 20;

/// The lowest goes first.
pub(crate) fn cost(host: &Assessment) -> (bool, usize, usize, &HostName) {
    let twice = host
        .vms
        .iter()
        .filter(|it| it.restarts() && !it.outlook.pinned);
    (
        host.would_stall(),
        twice.count(),
        host.vms.len(),
        &host.host.name,
    )
}

/// The memory that its VMs need on other hosts.
pub(crate) fn need(host: &Assessment) -> u128 {
    let moving = host.vms.iter().filter(|it| !it.outlook.pinned);
    moving
        .map(|it| u128::from(it.memory_bytes) + OVERHEAD_BYTES)
        .sum()
}

/// A guest whose restarts on `host` would have to wait for those on the hosts under way.
pub(crate) fn rival<'a>(
    host: &'a Assessment,
    under_way: &[&'a Assessment],
) -> Option<(&'a GuestId, &'a HostName)> {
    host.restarts.iter().find_map(|(guest, own)| {
        let others = under_way
            .iter()
            .filter_map(|it| Some((&it.host.name, it.restarts.get(guest)?)));
        let count: usize = others.clone().map(|(_, it)| it.count).sum();
        let mut rivals = others
            .filter(|(_, it)| count + own.count > own.limit || (own.members > 0 && it.members > 0));
        rivals.next().map(|(name, _)| (guest, name))
    })
}
