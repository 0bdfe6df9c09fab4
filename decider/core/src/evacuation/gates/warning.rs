//! What the gates let through without knowing that it is safe.

use super::Candidate;
use crate::{
    evacuation::record::Method,
    view::{AddressOnRestart, Room},
};

pub(in crate::evacuation) fn warning(it: &Candidate) -> Option<String> {
    let mut warnings = Vec::new();
    let preflight = it.vm.preflight.as_deref().cloned().unwrap_or_default();
    if let Some(quorum) = it.cx.quorum(it.vm) {
        let members = quorum.all.members;
        if members < 3 {
            warnings.push(format!("a control plane of {members} cannot keep a majority: it is unavailable during the restart"));
        }
        let changes = match preflight.address {
            AddressOnRestart::Kept => None,
            AddressOnRestart::Uncertain => Some("may change"),
            AddressOnRestart::Changes => Some("changes"),
        };
        if let (Some(changes), Method::Restart) = (changes, it.cx.method(it.vm)) {
            warnings.push(format!(
                "a restart {changes} the address of this etcd member, which may then not rejoin"
            ));
        }
    }
    match (preflight.room, preflight.pinned) {
        (Room::Unchecked(why), None) if why.is_empty() => {
            warnings.push("room on other hosts is unchecked".to_owned())
        }
        (Room::Unchecked(why), None) => {
            warnings.push(format!("room on other hosts is unchecked: {why}"))
        }
        _ => {}
    }
    (!warnings.is_empty()).then(|| warnings.join("; "))
}
