//! What a tenant can bring about by writing Nodes gives way after the `stall` time (invariant 8).

use jiff::Timestamp;

use super::{
    Candidate,
    budget::{self, Standing},
    quorum,
};
use crate::{
    clock::after,
    evacuation::{context::Interest, wait::Wait},
};

/// Takes the VM's place in the line for the budget. Its `stall` time runs wherever it stands.
pub(super) fn line(it: &mut Candidate) -> Option<Wait> {
    obstacle(it);
    let budget = it.budget();
    let ordinary = it.vm.is_up()
        && !it.is_member()
        && !budget.held.vms.contains(&it.cx.vm_id)
        && !budget.pinned_to.contains(&it.cx.spec.host());
    let line = match budget::standing(it) {
        Standing::Serving if ordinary => Interest::LineOfServingNodes,
        Standing::Cordoned if ordinary => Interest::LineOfCordonedNodes,
        Standing::Unseen if ordinary => Interest::LineOfUnseenNodes,
        _ => return None,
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
            it.rivals().besides(&it.cx.vm_id)?.1,
        )),
    }
}

/// Starts the `stall` clock if there is one, and stops it if there is none.
fn obstacle(it: &mut Candidate) -> Option<Wait> {
    let member_away = it.is_member() && it.rivals().member_besides(&it.cx.vm_id).is_some();
    let by_quorum = if member_away {
        None
    } else {
        quorum::by_nodes_alone(it)
    };
    let obstacle = by_quorum.or_else(|| budget::others_down(it));
    let since = it.tenant.stalled_since.unwrap_or(it.cx.now());
    it.tenant.stalled_since = obstacle.is_some().then_some(since);
    obstacle
}

fn stalling_until(it: &Candidate) -> Option<Timestamp> {
    let end = after(it.tenant.stalled_since?, it.cx.rules.stall);
    (!it.cx.clock.passed(end)).then_some(end)
}
