//! No more of a guest's nodes are down at once than its policy allows (invariant 7).

use decant_guards::fault;

use super::Candidate;
use crate::evacuation::{
    budget::{DisruptionBudget, Holder, Slots},
    wait::Wait,
};

/// What taking the VM down would cost its guest.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Standing {
    Serving,
    /// Someone else has cordoned its node, which takes no new pods and still runs those that it has.
    Cordoned,
    Unseen,
    Down,
}

pub(super) fn standing(it: &Candidate) -> Standing {
    // An earlier evacuation's slot covers it only until the VM is back: others may have gone down since.
    let (cx, budget) = (it.cx, it.budget());
    let is_earlier = |holder: &&Holder| holder.vm == cx.vm_id && holder.id != *cx.id;
    let node_is_deleted = |holder: &Holder| {
        cx.sees_guest() && holder.node.is_some() && holder.present_node(cx.guest).is_none()
    };
    let covered = budget.held.vms.contains(&cx.vm_id)
        && budget
            .holders
            .iter()
            .filter(is_earlier)
            .any(|holder| !it.vm.is_up() || node_is_deleted(holder));
    // A cordon that an earlier evacuation has yet to lift is not someone else's.
    let inherited = !it.at_delete && it.facts.inherited.cordon.is_some();
    match it.seen_node() {
        _ if covered => Standing::Down,
        None => Standing::Unseen,
        Some(node) if !node.ready || (node.cordoned && fault!("cordoned-is-down")) => {
            Standing::Down
        }
        Some(node) if node.cordoned && (node.cordon.is_none() || inherited) => Standing::Cordoned,
        Some(_) => Standing::Serving,
    }
}

/// The slots are taken by nodes that Decant took down. Only their return ends this wait.
pub(super) fn slots(it: &mut Candidate) -> Option<Wait> {
    slots_of(it, it.rivals())
}

fn slots_of(it: &Candidate, slots: &Slots) -> Option<Wait> {
    let (ours, holder) = slots.besides(&it.cx.vm_id)?;
    let down = match standing(it) {
        Standing::Down => return None,
        Standing::Unseen if !it.at_delete => return Some(Wait::OneAtATime(holder)),
        Standing::Cordoned => ours,
        Standing::Serving | Standing::Unseen => ours + it.others_down(),
    };
    let DisruptionBudget { size, limit, .. } = *it.budget();
    (down >= limit).then_some(Wait::Budget {
        down,
        size,
        limit,
        holder,
    })
}

/// The budget is used up without Decant's doing.
pub(super) fn others_down(it: &Candidate) -> Option<Wait> {
    let DisruptionBudget { size, limit, .. } = *it.budget();
    let down = it.others_down();
    let counts = || matches!(standing(it), Standing::Serving | Standing::Unseen);
    (down >= limit && counts()).then_some(Wait::OthersDown { down, size, limit })
}

/// The holders that are in the way come back only once this VM's host is uncordoned.
pub(super) fn deadlock(it: &mut Candidate) -> Option<Wait> {
    let (host, vm) = (it.cx.spec.host(), &it.cx.vm_id);
    if !it.budget().pinned_to.contains(&host) {
        return None;
    }
    let is_stuck = |holder: &&Holder| {
        holder.pinned_to.as_ref() == Some(&host) && (holder.taken_down || !it.at_delete)
    };
    let stuck: Slots = it.budget().holders.iter().filter(is_stuck).collect();
    let by_quorum = it.is_member() && stuck.member_besides(vm).is_some();
    let (_, holder) = stuck.besides(vm)?;
    (by_quorum || slots_of(it, &stuck).is_some()).then_some(Wait::Deadlock {
        holder,
        by_budget: !by_quorum,
    })
}
