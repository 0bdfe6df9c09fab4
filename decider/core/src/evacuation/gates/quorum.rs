//! A control plane keeps its majority (invariant 7).

use super::Candidate;
use crate::evacuation::{budget::Tally, wait::Wait};

pub(super) fn member_away(it: &mut Candidate) -> Option<Wait> {
    it.is_member()
        .then(|| it.peers().member_away.clone().map(Wait::MemberAway))?
}

/// What the VMIs' labels forbid. No timer ends this wait.
pub(super) fn by_labels(it: &mut Candidate) -> Option<Wait> {
    if !it.vm.control_plane {
        return None;
    }
    if !it.cx.sees_guest() {
        return Some(Wait::QuorumUnseen);
    }
    // Members in an infra cluster that is out of view show only as Nodes. Those can add to what the
    // labels forbid, and never take from it.
    let vms_may_be_missing = it.cx.peers.unseen_infra_since(it.cx.rules).is_some();
    short(labelled(it)).or_else(|| vms_may_be_missing.then(|| short(all(it)))?)
}

/// What the Nodes' roles forbid, which a tenant can write.
pub(super) fn by_roles(it: &Candidate) -> Option<Wait> {
    if !it.is_member() || it.peers().member_away.is_some() {
        None
    } else if it.cx.sees_guest() {
        short(all(it))
    } else {
        (!it.vm.control_plane).then_some(Wait::QuorumUnseen)
    }
}

/// For a member of a control plane that is too small to keep a majority.
pub(in crate::evacuation) fn warning(it: &Candidate) -> Option<String> {
    let tally = if it.cx.sees_guest() { all } else { labelled };
    let members = it.is_member().then(|| tally(it).members)?;
    (members < 3).then(|| format!("a control plane of {members} cannot keep a majority: it is unavailable during the restart"))
}

fn labelled(it: &Candidate) -> Tally {
    it.whole_budget()
        .control_plane(it.cx.guest)
        .labelled_without(&it.cx.vm_id)
}

fn all(it: &Candidate) -> Tally {
    it.whole_budget()
        .control_plane(it.cx.guest)
        .without(&it.cx.vm_id, it.node_name())
}

fn short(Tally { members, up }: Tally) -> Option<Wait> {
    (members >= 3 && up <= members / 2).then_some(Wait::Quorum { up, members })
}
