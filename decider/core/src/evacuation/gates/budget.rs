//! No more of a guest's nodes are down at once than its policy allows (invariant 7).

use super::Candidate;
use crate::evacuation::{budget::DisruptionBudget, wait::Wait};

/// The slots are taken by nodes that Decant took down. Only their return ends this wait.
pub(super) fn slots(it: &mut Candidate) -> Option<Wait> {
    slots_of(it, it.peers())
}

fn slots_of(it: &Candidate, budget: &DisruptionBudget) -> Option<Wait> {
    let holder = budget.holders.first()?.vm.clone();
    if is_down_already(it) {
        return None;
    }
    if it.seen_node().is_none() {
        return Some(Wait::OneAtATime(holder));
    }
    let DisruptionBudget { size, limit, .. } = *budget;
    let down =
        budget.vms.len() + budget.others_down_besides(it.cx.guest, &it.cx.vm_id, it.node_name());
    (down >= limit).then_some(Wait::Budget {
        down,
        size,
        limit,
        holder,
    })
}

/// The budget is used up without Decant's doing.
pub(super) fn others_down(it: &Candidate) -> Option<Wait> {
    let budget = it.peers();
    let DisruptionBudget { size, limit, .. } = *budget;
    let down = budget.others_down_besides(it.cx.guest, &it.cx.vm_id, it.node_name());
    (down >= limit && !is_down_already(it)).then_some(Wait::OthersDown { down, size, limit })
}

/// Taking it down costs the guest nothing. An earlier evacuation's slot covers it only until the VM
/// is back: others may have gone down since.
pub(super) fn is_down_already(it: &Candidate) -> bool {
    it.seen_node()
        .is_some_and(|node| !node.ready || node.cordoned)
        || it
            .predecessor(|holder| !it.vm.is_up() || holder.node_is_deleted(it.cx.guest))
            .is_some()
}

/// The holders that are in the way come back only once this VM's host is uncordoned.
pub(super) fn deadlock(it: &mut Candidate) -> Option<Wait> {
    let host = it.cx.spec.host();
    if !it.peers().pinned_to.contains(&host) {
        return None;
    }
    let stuck = it.peers().with_only(it.cx.guest, |holder| {
        holder.pinned_to.as_ref() == Some(&host)
    });
    let by_quorum = it.is_member() && stuck.member_away.is_some();
    let holder = stuck.holders.first()?.vm.clone();
    (by_quorum || slots_of(it, &stuck).is_some()).then_some(Wait::Deadlock {
        holder,
        by_budget: !by_quorum,
    })
}
