//! Whether the VM would survive the delete of its VMI (invariant 4).

use super::Candidate;
use crate::{
    clock::after,
    evacuation::{
        record::Method,
        successor,
        wait::{Wait, because, held_by},
    },
    policy::FallbackMode,
    view::Owner,
};

pub(super) fn post_copy(it: &mut Candidate) -> Option<Wait> {
    it.vmi.post_copy.then_some(Wait::PostCopy)
}

pub(super) fn vm_stopping(it: &mut Candidate) -> Option<Wait> {
    let Some(machine) = it.cx.machine().filter(|machine| machine.deleting) else {
        return (it.vm.owner == Owner::Stopping).then_some(Wait::VmStopping);
    };
    // Cluster API drains the node itself then, and has no limit for that.
    let overdue = it
        .cx
        .clock
        .passed(after(it.cx.started_at, it.cx.rules.drain));
    Some(Wait::MachineDeleting {
        state: held_by(&machine.hooks) + &because(&machine.trouble),
        overdue,
    })
}

pub(super) fn no_vm(it: &mut Candidate) -> Option<Wait> {
    (it.vm.owner == Owner::None).then_some(Wait::NoVm)
}

pub(super) fn disks(it: &mut Candidate) -> Option<Wait> {
    let Some(preflight) = &it.vm.preflight else {
        return Some(Wait::CheckingPreflight);
    };
    let replacing = it.cx.method(it.vm) == Method::Replace;
    let mut problems = preflight.disk_problems.iter();
    let problem =
        problems.find(|problem| !problem.plan_only && (problem.on_restart || replacing))?;
    Some(Wait::DisksMissing(problem.message.clone()))
}

pub(super) fn cannot_start(it: &mut Candidate) -> Option<Wait> {
    it.vm
        .preflight
        .as_ref()?
        .cannot_start
        .clone()
        .map(Wait::CannotStart)
}

/// A paused pool makes no successor. The VM is restarted instead where that can work.
pub(super) fn pool_paused(it: &mut Candidate) -> Option<Wait> {
    it.cx
        .machine()
        .filter(|machine| machine.paused && machine.pool.is_some())?;
    let cause = match &it.vm.preflight.as_ref()?.needs_new_machine {
        _ if it.replacing || it.facts.detached.is_some() => "its replacement has begun",
        _ if it.cx.rules.fallback == FallbackMode::Restart => return None,
        Some(cause) => cause,
        None if it.cx.loses_address(it.vm) => {
            "a restart would change the address of its etcd member"
        }
        None => return None,
    };
    Some(Wait::CannotStart(format!(
        "it needs a new Machine ({cause}), and Cluster API is paused"
    )))
}

pub(super) fn room(it: &mut Candidate) -> Option<Wait> {
    let lack = it.vm.lack_of_room()?;
    // A successor that is made first has taken the place that was kept for this VM.
    let needs_room = it.cx.pinned(it.vm).is_none() && it.facts.detached.is_none();
    needs_room.then(|| Wait::NoRoom(lack.clone()))
}

/// Under `replaceFirst`, a successor could not be had.
pub(super) fn no_successor(it: &mut Candidate) -> Option<Wait> {
    it.cx
        .rules
        .replace_first
        .then(|| it.facts.no_successor.clone().map(Wait::NoSuccessor))?
}

/// `replaceFirst` did not apply when the drain began, as under a pause, and does now.
pub(super) fn successor_due(it: &mut Candidate) -> Option<Wait> {
    let skipped = it.facts.detached.is_none()
        && !it.commanded
        && !it.facts.pinned
        && !it.is_member()
        && it.cx.emergency().is_none()
        && successor::comes_first(it.cx, it.vm, it.vmi);
    skipped.then_some(Wait::Detaching(None))
}

/// The successor that was made first has failed since.
pub(super) fn successor_lost(it: &mut Candidate) -> Option<Wait> {
    let mut detached = it.facts.detached.clone()?;
    successor::find(&mut detached, it.cx)
        .err()
        .map(Wait::SuccessorLost)
}
