//! Whether the VM would survive the delete of its VMI (invariant 4).

use super::Candidate;
use crate::{
    evacuation::{record::Method, wait::Wait},
    view::Owner,
};

pub(super) fn post_copy(it: &mut Candidate) -> Option<Wait> {
    it.vmi.post_copy.then_some(Wait::PostCopy)
}

pub(super) fn vm_stopping(it: &mut Candidate) -> Option<Wait> {
    let deleting = it.cx.machine().is_some_and(|machine| machine.deleting);
    (it.vm.owner == Owner::Stopping || deleting).then_some(Wait::VmStopping)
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
