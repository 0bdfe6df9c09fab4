//! The one rule by which a cordon of ours is lifted. It goes by the cordon's own signature and by
//! what is seen, so it holds however the evacuation ended, and also when its record is lost.

use decant_guards::fault;
use jiff::SignedDuration;

use crate::{
    Core, NodeName,
    clock::{Clock, after},
    engine::cache::Entry,
    model::guest::GuestView,
    view::{Node, Owner},
};

/// A Node stays Ready for 50 s after its kubelet has stopped, and in a tuned cluster for some minutes.
const STALE_READY: SignedDuration = SignedDuration::from_mins(5);

/// Whether pods may go to the node again: its VM was never taken down, is back, or will not be.
pub(crate) fn may_uncordon(
    core: &Core,
    guest: &GuestView,
    name: &NodeName,
    owner: Option<&Entry>,
    clock: &Clock,
) -> bool {
    let fleet = &core.fleet;
    let Some(Node {
        ready,
        boot_id,
        cordon: Some(cordon),
        ..
    }) = guest.nodes.get(name)
    else {
        return false;
    };
    if fault!("cordon-never-lifted") {
        return false;
    }
    // Cluster API has cordoned it too, and would not do so again.
    let vms = guest
        .vms_by_node
        .get(name)
        .filter_map(|id| fleet.vm(id)?.machine());
    let mut machines = vms.chain(owner.and_then(|it| it.spec().machine()));
    if machines.any(|id| guest.machines.get(&id).is_some_and(|it| it.deleting))
        && !fault!("uncordon-deleted-machine")
    {
        return false;
    }
    // Without a record, only its VM says which Machine is the node's.
    let is_unmatched = owner.is_none() && !guest.vms_by_node.has(name);
    if owner.is_none() && !(fleet.machines_synced || fleet.machines_overdue) {
        return false;
    }
    let may_be_deleted = is_unmatched && !guest.counts.deleting_machines.is_empty();
    if *ready && *boot_id != cordon.boot_id && !may_be_deleted {
        return true;
    }
    let Some(id) = guest.vms_by_node.get(name).next() else {
        // No VM is left to come back, unless its infra cluster has yet to report.
        let home = fleet.infra_presence(&core.settings.home_infra);
        return owner.is_some()
            || (home.synced && clock.passed(after(home.since, core.settings.agent_grace)));
    };
    fleet.current_vm(id).is_some_and(|vm| {
        let untouched = vm
            .vmi
            .as_ref()
            .is_some_and(|vmi| vmi.uid == cordon.vmi && vmi.is_live());
        // Someone may have restarted the VM just before the cordon, which then holds the new boot ID.
        let ready_is_fresh =
            || *ready && vm.is_up() && clock.passed(after(fleet.has_vmi_since(id), STALE_READY));
        untouched || vm.owner != Owner::Active || ready_is_fresh()
    })
}
