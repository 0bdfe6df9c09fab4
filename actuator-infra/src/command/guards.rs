//! The last word before a call, and the meaning of KubeVirt's answers. No I/O.

use decant_proto::v1::{Owner, VmCommand};
use decant_runtime::k8s::Key;

use crate::{
    api::Failure,
    objects::{Vm, Vmi},
    view,
    way_back::{self, Storage},
};

/// Why this is no longer the VMI that the command means, running on the host that it is to leave.
pub fn moved_on(command: &VmCommand, vmi: Option<&Vmi>) -> Option<String> {
    let Some(vmi) = vmi
        .map(|vmi| &vmi.state)
        .filter(|vmi| vmi.uid == command.vmi_uid)
    else {
        return Some("the VMI is gone".into());
    };
    if vmi.terminating {
        Some("the VMI is terminating".into())
    } else if vmi.host != command.host {
        Some(format!(
            "the VMI has left {} for {}",
            command.host, vmi.host
        ))
    } else {
        None
    }
}

/// Why the VMI must not be disturbed, even by force.
pub fn untouchable(command: &VmCommand, vmi: Option<&Vmi>) -> Option<String> {
    moved_on(command, vmi).or_else(|| {
        vmi.filter(|vmi| vmi.state.post_copy)
            .map(|_| "the VMI is migrating in post-copy".into())
    })
}

/// Why the VMI must not be deleted, whatever its VM and disks say.
pub fn must_stay(command: &VmCommand, vmi: &Vmi) -> Option<String> {
    untouchable(command, Some(vmi)).or_else(|| {
        vmi.state
            .mark
            .is_empty()
            .then(|| "the VMI is no longer marked".into())
    })
}

/// Why nothing would bring the VMI back.
pub fn no_way_back(
    key: &Key,
    vm: Option<&Vm>,
    vmi: &Vmi,
    storage: &impl Storage,
) -> Option<String> {
    match (view::owner(vm, Some(vmi)), vm) {
        (Owner::Active, Some(vm)) => (way_back::disk_problems(key, vm, storage).into_iter())
            .find(|problem| problem.on_restart && !problem.plan_only)
            .map(|problem| problem.message),
        (Owner::None, _) => {
            Some("no VirtualMachine owns the VMI, so a delete would be for good".into())
        }
        _ => Some("the VM is being stopped or deleted".into()),
    }
}

/// What a failed create of a VMIM means.
#[derive(Debug, PartialEq, Eq)]
pub enum Refusal {
    Exists,
    /// Some VMIM is unfinished. It may be ours, from a create whose answer was lost.
    InFlight,
    ForGood,
    Passing,
}

impl Refusal {
    /// KubeVirt's 400s have no reason, and also carry its webhook's own passing errors.
    pub fn of(failure: &Failure) -> Self {
        let says = |text| failure.message().contains(text);
        match failure.code() {
            Some(409) => Self::Exists,
            Some(400) if says("in-flight migration detected") => Self::InFlight,
            Some(400) if says("Cannot migrate VMI") => Self::ForGood,
            Some(422) => Self::ForGood,
            _ => Self::Passing,
        }
    }
}
