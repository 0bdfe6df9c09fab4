//! VMIMs and marks that no record explains.

use crate::{
    Core, VmId,
    command::{VmCommand, VmIntent},
    engine::cache::Entry,
    evacuation::{Evacuation, context::Peers},
    view::Vm,
};

/// A VMIM whose record has expired or was destroyed is withdrawn, unless another may still use it.
pub(crate) fn stray_migration(core: &Core, id: &VmId, vm: &Vm) -> Option<VmCommand> {
    let stray = core.stray_migration(id, vm)?;
    let vmi = vm.vmi.as_ref().filter(|vmi| !vmi.post_copy)?;
    let wanted = core
        .cache
        .of_vm(id)
        .flat_map(Entry::versions)
        .any(Evacuation::may_migrate);
    let acting = core
        .spec_if_marked(id, vm)
        .is_none_or(|spec| core.may_act(&spec));
    (acting && !wanted).then_some(VmCommand {
        intent: VmIntent::Withdraw,
        vmi: vmi.uid.clone(),
        host: vmi.host.clone()?,
        migration: Some(stray.name.clone()),
        needs_room: false,
    })
}

/// A mark that names another host than the VMI's would block every drain of its real host.
pub(crate) fn wrong_mark(core: &Core, id: &VmId, vm: &Vm) -> Option<VmCommand> {
    let spec = core.uncovered_mark(id, vm)?;
    let mark = vm.vmi.as_ref()?.mark.clone()?;
    (mark != spec.host && core.may_act(&spec)).then_some(VmCommand {
        intent: VmIntent::ClearMark { mark },
        vmi: spec.vmi.uid,
        host: spec.host,
        migration: None,
        needs_room: false,
    })
}
