//! Whether the VM would survive the delete of its VMI (invariant 4).

use super::Candidate;
use crate::{
    clock::after,
    evacuation::{record::Method, successor, wait::Wait},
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
        hooks: machine.hooks.clone(),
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
    let preflight = it.vm.preflight.as_ref()?;
    if let Some(cause) = &preflight.cannot_start {
        return Some(Wait::CannotStart(cause.clone()));
    }
    let machine = it.cx.machine()?;
    let cause = match &preflight.needs_new_machine {
        Some(cause) => cause,
        None if machine.paused && it.cx.loses_address(it.vm) => {
            "a restart would change the address of its etcd member"
        }
        None => return None,
    };
    let paused = machine.paused && machine.pool.is_some();
    let message = format!("it needs a new Machine ({cause}), and Cluster API is paused");
    (paused && it.cx.rules.fallback != FallbackMode::Restart).then_some(Wait::CannotStart(message))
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

/// The successor that was made first has failed since.
pub(super) fn successor_lost(it: &mut Candidate) -> Option<Wait> {
    let mut detached = it.facts.detached.clone()?;
    if it.cx.machine().is_some_and(|machine| machine.paused) {
        return Some(Wait::CannotStart("Cluster API is paused".to_owned()));
    }
    successor::find(&mut detached, it.cx)
        .err()
        .map(Wait::SuccessorLost)
}
