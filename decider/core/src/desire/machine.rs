//! What is to be done about each Cluster API Machine.

use super::agreed;

use crate::{
    Core,
    command::{Action, Command, Target, VmIntent},
    machine::{MachineCommand, MachineId, Remediation},
    record::{Phase, Record},
    view::Outcome,
};

impl Core {
    pub(crate) fn machine_command(&self, id: &MachineId) -> Option<Command> {
        let machine = self
            .fleet
            .machines
            .get(id)
            .filter(|_| self.fleet.machines_synced)?;
        let entries: Vec<_> = self
            .ledger
            .live_of_machine(id)
            .filter(|entry| {
                entry.base.spec.guest == machine.guest
                    && self.admits(&machine.guest, &entry.base.spec.vm())
            })
            .collect();
        let wish = |record: &Record| {
            let status = &record.status;
            let replacement = status
                .restart
                .as_ref()
                .filter(|restart| !restart.calling_off)
                .and_then(|restart| restart.replacement.as_ref());
            if shields(record)
                && machine.remediation == Remediation::Allowed
                && !machine.deleting
                && replacement.is_none()
            {
                Some(MachineCommand::SkipRemediation)
            } else if let Some(replacement) = replacement.filter(|_| {
                status.phase == Phase::Restarting && !machine.deleting && self.is_confirmed(record)
            }) {
                (replacement.machine_uid == machine.uid).then(|| MachineCommand::Delete {
                    uid: machine.uid.clone(),
                })
            } else {
                (status.taken_over && machine.eviction.is_some())
                    .then_some(MachineCommand::ClearEviction)
            }
        };
        let (evacuation, command) = match entries
            .iter()
            .find_map(|entry| Some((entry.base.id.clone(), agreed(entry, wish)?)))
        {
            Some((evacuation, command)) => (Some(evacuation), command),
            None if machine.remediation == Remediation::SkippedByUs
                && !entries
                    .iter()
                    .flat_map(|entry| entry.versions())
                    .any(shields) =>
            {
                (None, MachineCommand::AllowRemediation)
            }
            None => return None,
        };
        Some(Command {
            evacuation,
            action: Action::Machine(command),
        })
    }

    /// The infra actuator has just read the VMI afresh, and found it still on its host (invariant 4).
    fn is_confirmed(&self, record: &Record) -> bool {
        self.commands.get(&Target::Vm(record.spec.vm())).is_some_and(|issued| {
            issued.command.evacuation.as_ref() == Some(&record.id)
                && issued.report.as_ref().is_some_and(|report| report.outcome == Outcome::Done)
                && matches!(&issued.command.action, Action::Vm(command) if command.intent == VmIntent::Confirm)
        })
    }
}

/// The record wants MachineHealthCheck held off: from before the delete until back or overdue.
fn shields(record: &Record) -> bool {
    let over = record
        .status
        .restart
        .as_ref()
        .is_some_and(|restart| restart.overdue || restart.back_at.is_some());
    record.status.phase.holds_slot() && !over
}
