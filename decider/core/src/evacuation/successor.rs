//! Whether a Machine that is deleted or detached has been made up for.

use decant_guards::fault;

use super::{
    context::{Context, Interest, Visibility},
    record::{Method, Replacement},
    wait::because,
};
use crate::{
    machine::MachineId,
    view::{Node, Vm, Vmi},
};

pub(super) enum Back<'a> {
    Node(&'a Node),
    /// Its VMI is Ready, and there is no node to look at.
    Unverified,
    /// The guest has all that it asks for without this node.
    NotNeeded(String),
}

/// Whether `replaceFirst` applies to the VM.
pub(super) fn comes_first(cx: &Context, vm: &Vm, vmi: &Vmi) -> bool {
    // A control plane adds and removes its members itself, and a finished VMI serves nothing meanwhile.
    // A pinned VM's successor would find no host before its own is uncordoned.
    cx.rules.replace_first
        && cx.machine().is_some_and(|it| it.detachable)
        && cx.method(vm) == Method::Replace
        && !cx.is_member(vm)
        && vmi.is_live()
        && cx.pinned(vm).is_none()
}

/// Looks for a newer Machine of the pool that serves, and claims it. None comes after a scale-down,
/// nor when a rollout has made it already, so a pool that is whole ends the wait too.
pub(super) fn find<'a>(
    replacement: &mut Replacement,
    cx: &Context<'a>,
) -> Result<Back<'a>, String> {
    cx.interest.set(Some(Interest::Any));
    let (guest, visibility, pool) = (cx.guest, cx.visibility(), &replacement.pool);
    if let Visibility::Awaited(_) = visibility {
        return Err("waiting a little for the guest's agent".to_owned());
    }
    let newer = guest.pools.get(pool).rev();
    let newer = newer
        .take_while(|(created, _)| *created > replacement.newer_than)
        .map(|(_, id)| id);
    let unclaimed =
        newer.filter(|id| !cx.peers.is_claimed(id, cx.id) || fault!("share-a-successor"));
    let candidates: Vec<_> = unclaimed
        .filter(|id| !guest.machines[*id].surplus)
        .collect();
    let serving = candidates
        .iter()
        .filter_map(|id| match (guest.vm_up_for(id)?, visibility) {
            (vm, Visibility::Full) => Some((*id, Back::Node(guest.ready_node_of(vm)?))),
            _ => Some((*id, Back::Unverified)),
        });
    let is_another = |id: &MachineId| replacement.by.as_deref() != Some(&*id.name);
    if let Some((machine, back)) = serving.min_by_key(|(id, _)| (is_another(id), *id)) {
        replacement.by = Some(machine.name.to_string());
        return Ok(back);
    }
    let serving = cx.budget(Interest::Any).serving_in(guest, pool);
    match guest.replicas.get(pool) {
        Some(&replicas) if serving >= replicas && !fault!("pool-never-whole") => {
            Ok(Back::NotNeeded(format!(
                "{pool} has all the {replicas} Ready Machines that it asks for"
            )))
        }
        None if guest.machines.is_empty() && guest.members.is_empty() => {
            Ok(Back::NotNeeded("the cluster has been deleted".to_owned()))
        }
        _ if guest
            .pools
            .get(pool)
            .any(|(_, id)| guest.machines[id].paused) =>
        {
            Err(format!("{pool} is paused, and makes no new Machine"))
        }
        _ => Err(match candidates.last() {
            Some(id) => format!("the new Machine {} {}", id.name, lack(id, cx)),
            None => format!("no new Machine of {pool} has a Ready node"),
        }),
    }
}

/// How far a Machine that does not serve has come.
fn lack(id: &MachineId, cx: &Context) -> String {
    let vm = cx
        .guest
        .vms_by_machine
        .get(id)
        .next()
        .map(|id| &cx.guest.members[id].vm);
    let machine = &cx.guest.machines[id];
    match vm.map(|vm| (&vm.vmi, because(&vm.trouble))) {
        _ if machine.deleting => "is being deleted".to_owned(),
        None => format!("has no VM{}", because(&machine.trouble)),
        Some((None, cause)) => format!("has no VMI{cause}"),
        Some((Some(vmi), cause)) => match &vmi.unschedulable {
            Some(lack) => format!("finds no host: {lack}"),
            None if !vmi.ready => format!("has a VMI that is not Ready{cause}"),
            None => format!("has no Ready node{}", because(&machine.trouble)),
        },
    }
}
