//! What a tenant can bring about by writing Nodes gives way after the `stall` time (invariant 8).

use jiff::Timestamp;

use super::{Candidate, budget, quorum};
use crate::{
    clock::after,
    evacuation::{context::Interest, wait::Wait},
};

/// Takes the VM's place in the line for the budget. Its `stall` time runs wherever it stands.
pub(super) fn line(it: &mut Candidate) -> Option<Wait> {
    it.stalled_since = obstacle(it).map(|_| it.stalled_since.unwrap_or(it.cx.now()));
    let whole = it.whole_budget();
    let ordinary = it.vm.is_up()
        && !it.is_member()
        && !budget::is_down_already(it)
        && !whole.vms.contains(&it.cx.vm_id)
        && !whole.pinned_to.contains(&it.cx.spec.host());
    let line = match it.seen_node() {
        _ if !ordinary => return None,
        Some(_) => Interest::LineOfServingNodes,
        None => Interest::LineOfUnseenNodes,
    };
    it.cx.interest.set(Some(line));
    it.cx
        .peers
        .is_far_back(it.cx, line)
        .then(|| Wait::InLine(stalling_until(it)))
}

/// After the `stall` time the VMs go on, one at a time.
pub(super) fn tenants_doing(it: &mut Candidate) -> Option<Wait> {
    let obstacle = Box::new(obstacle(it)?);
    match stalling_until(it) {
        Some(until) => Some(Wait::Stalling(obstacle, until)),
        None => Some(Wait::Stalled(
            obstacle,
            it.peers().holders.first()?.vm.clone(),
        )),
    }
}

fn obstacle(it: &Candidate) -> Option<Wait> {
    quorum::by_roles(it).or_else(|| budget::others_down(it))
}

fn stalling_until(it: &Candidate) -> Option<Timestamp> {
    let end = after(it.stalled_since?, it.cx.rules.stall);
    (!it.cx.clock.passed(end)).then_some(end)
}
