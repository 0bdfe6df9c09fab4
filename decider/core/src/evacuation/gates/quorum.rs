//! The guest's etcd keeps its majority (invariant 7), and survives the VM's absence (invariant 4).

use decant_guards::fault;

use super::Candidate;
use crate::{
    evacuation::{
        etcd::{Quorum, Tally},
        record::Method,
        wait::Wait,
    },
    view::AddressOnRestart,
};

pub(super) fn member_away(it: &mut Candidate) -> Option<Wait> {
    it.is_member().then(|| {
        it.rivals()
            .member_besides(&it.cx.vm_id)
            .map(Wait::MemberAway)
    })?
}

/// One or two members cannot keep a majority. They may be away for a restart, but must come back
/// as they were.
pub(super) fn last_member(it: &mut Candidate) -> Option<Wait> {
    let Tally { members, .. } = it.cx.quorum(it.vm)?.all;
    let counted = it.cx.sees_guest() && it.cx.peers.unseen_infra_since(it.cx.rules).is_none();
    let harm = harm(it)?;
    (counted && members < 3).then_some(Wait::LastMember { members, harm })
}

/// Why the member would not come back as it was.
fn harm(it: &Candidate) -> Option<String> {
    if fault!("skip-gate-last-member") {
        return None;
    }
    if it.cx.method(it.vm) == Method::Replace {
        return Some("its Machine would be replaced".to_owned());
    }
    let preflight = it.vm.preflight.as_ref()?;
    match (
        &preflight.wipes_disk,
        &preflight.needs_new_machine,
        preflight.address,
    ) {
        (Some(cause), ..) => Some(format!("a restart would wipe its disk: {cause}")),
        (_, Some(cause), _) => Some(format!("a restart would not bring it back: {cause}")),
        (.., AddressOnRestart::Changes) => {
            Some("a restart would change the address that its etcd is bound to".to_owned())
        }
        (.., AddressOnRestart::Kept | AddressOnRestart::Uncertain) => None,
    }
}

/// No timer ends this wait.
pub(super) fn majority(it: &mut Candidate) -> Option<Wait> {
    if it.is_member() && !it.cx.sees_guest() {
        return Some(Wait::QuorumUnseen);
    }
    let Quorum { certain, all } = it.cx.quorum(it.vm)?;
    // Members that show only as Nodes may be made up, so they never make up for one that is down.
    if certain.members >= 3 && !certain.is_majority() {
        return short(certain);
    }
    // They do count against the VM for good where they may be VMs that are out of view, where a member
    // that has a VM is down too, or where the loss could not be undone.
    let may_be_vms = it.cx.peers.unseen_infra_since(it.cx.rules).is_some();
    if (may_be_vms || certain.members == all.members || short(certain).is_some())
        && let Some(wait) = short(all)
    {
        return Some(wait);
    }
    let harm = harm(it).filter(|_| !all.is_majority())?;
    short(all).or(Some(Wait::LastMember {
        members: all.members,
        harm,
    }))
}

/// What only Nodes forbid, which a tenant can make up.
pub(super) fn by_nodes_alone(it: &Candidate) -> Option<Wait> {
    short(it.cx.quorum(it.vm)?.all)
}

/// Two members lose their majority with either, so all that can be asked is that the other is up.
fn short(tally @ Tally { members, up }: Tally) -> Option<Wait> {
    let enough = tally.is_majority() || (members < 3 && up + 1 == members);
    (!enough).then_some(Wait::Quorum { up, members })
}
