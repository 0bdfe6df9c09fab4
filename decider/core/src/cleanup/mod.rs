//! Undoing follows from what is seen, not from a to-do list: a cordon, VMIM or annotation of ours
//! that no record asks for is removed (invariant 6), whatever crash or edit left it there.

mod cordon;
mod migration;

use decant_guards::fault;

pub(crate) use self::{
    cordon::may_uncordon,
    migration::{stray_migration, wrong_mark},
};
use crate::machine::{Machine, MachineCommand, Remediation};

pub(crate) fn remediation(machine: &Machine) -> Option<MachineCommand> {
    let ours = matches!(
        machine.remediation,
        Remediation::SkippedByUs | Remediation::Incomplete
    );
    (ours && !fault!("remediation-stays-off")).then_some(MachineCommand::AllowRemediation)
}
