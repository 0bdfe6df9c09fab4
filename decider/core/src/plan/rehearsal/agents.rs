//! The rehearsal's actuators: what each command sets in motion, and when.

use jiff::Timestamp;

use super::{Event, MOMENT, Pace, Rehearsal};
use crate::{
    Input, VmId,
    clock::after,
    command::{Action, Dispatch, NodeIntent, Target, VmIntent},
    machine::{MachineCommand, MachineId, Remediation},
    record::Record,
    view::{Outcome, Report},
};

impl Rehearsal {
    pub(super) fn obey(
        &mut self,
        Dispatch {
            target,
            generation,
            command,
        }: Dispatch,
    ) {
        let Some(command) = command else { return };
        let record = command
            .evacuation
            .and_then(|id| self.core.record(&id).cloned());
        // At the slowest, what does work does so just before its deadline.
        let deadline = record.as_ref().and_then(|record| record.status.deadline());
        let when = deadline
            .filter(|_| self.pace == Pace::Slowest)
            .map_or(self.now, |deadline| after(deadline, -MOMENT * 2));
        let report = |outcome, drain| {
            Event::Reported(
                target.clone(),
                generation,
                Report {
                    outcome,
                    drain,
                    message: String::new(),
                },
            )
        };
        match (&target, command.action) {
            (Target::Vm(id), Action::Vm(command)) => match command.intent {
                VmIntent::Migrate => self.migrate(id, command.migration.unwrap_or_default(), when),
                VmIntent::Withdraw => self.edit_vm(id, |vm| vm.migrations.clear()),
                VmIntent::Confirm => self.schedule(self.now, report(Outcome::Done, None)),
                VmIntent::ClearMark { .. } => {
                    self.edit_vm(id, |vm| vm.vmi.iter_mut().for_each(|vmi| vmi.mark = None));
                    self.schedule(self.now, Event::Marked(id.clone()));
                }
                VmIntent::Restart { .. } => {
                    self.take_down(id, record.as_ref(), when, Event::Returns(id.clone()))
                }
            },
            (Target::Node(guest, name), Action::Node(command)) => {
                if let NodeIntent::Drain(_, window) = command.intent {
                    let preview = record.and_then(|record| {
                        self.subjects.get(&record.spec.vm())?.drain.clone().ok()
                    });
                    if preview
                        .as_ref()
                        .is_some_and(|preview| !preview.blockers.is_empty())
                    {
                        self.schedule(self.now, report(Outcome::Working, preview));
                    } else {
                        self.schedule(when.min(window.deadline), report(Outcome::Done, None));
                    }
                }
                self.edit_node(guest, name, |node| {
                    node.announced = command.notice.is_some();
                    match command.intent {
                        NodeIntent::Announce => {}
                        NodeIntent::Release => (node.cordoned, node.cordon) = (false, None),
                        NodeIntent::Cordon(_) | NodeIntent::Drain(..)
                            if node.cordoned && node.cordon.is_none() => {}
                        NodeIntent::Adopt(cordon)
                        | NodeIntent::Cordon(cordon)
                        | NodeIntent::Drain(cordon, _) => {
                            (node.cordoned, node.cordon) = (true, Some(cordon));
                        }
                    }
                });
            }
            (Target::Machine(id), Action::Machine(command)) => {
                self.change_machine(id, command, record.as_ref(), when)
            }
            _ => {}
        }
    }

    fn migrate(&mut self, id: &VmId, name: String, when: Timestamp) {
        let preflight = self
            .core
            .fleet
            .vms
            .get(id)
            .and_then(|vm| vm.preflight.as_ref());
        if preflight.is_none_or(|way| way.pinned.is_none() && way.no_other_host.is_none()) {
            let event = if self.pace == Pace::Likely {
                Event::Moves(id.clone())
            } else {
                Event::MigrationStarts(id.clone(), name)
            };
            self.schedule(when, event);
        }
    }

    fn change_machine(
        &mut self,
        id: &MachineId,
        command: MachineCommand,
        record: Option<&Record>,
        when: Timestamp,
    ) {
        let Some(mut machine) = self.core.fleet.machines.get(id).cloned() else {
            return;
        };
        match command {
            MachineCommand::SkipRemediation => machine.remediation = Remediation::SkippedByUs,
            MachineCommand::AllowRemediation => machine.remediation = Remediation::Allowed,
            MachineCommand::ClearEviction => machine.eviction = None,
            MachineCommand::Delete { .. } => {
                let vm =
                    record.and_then(|record| self.core.fleet.vms.get_key_value(&record.spec.vm()));
                if let Some((id, vm)) = vm.map(|(id, vm)| (id.clone(), vm.clone())) {
                    self.take_down(
                        &id,
                        record,
                        when,
                        Event::Replaced(id.clone(), Box::new((vm, machine.clone()))),
                    );
                }
                machine.deleting = true;
            }
        }
        self.apply(Input::Machine(id.clone(), Some(machine)));
    }

    /// Stops a VMI, and has `back` happen unless the VM is known not to come back.
    pub(super) fn take_down(
        &mut self,
        id: &VmId,
        record: Option<&Record>,
        when: Timestamp,
        back: Event,
    ) {
        self.left.entry(id.clone()).or_insert(self.now);
        self.edit_vm(id, |vm| {
            vm.migrations.clear();
            vm.vmi = None;
        });
        let stays_down = record.is_some_and(|record| {
            (record.status.pinned && self.core.fleet.is_cordoned(&record.spec.host()) == Some(true))
                || record
                    .status
                    .restart
                    .as_ref()
                    .is_some_and(|restart| restart.overdue)
        });
        if !stays_down {
            self.schedule(when, back);
        }
    }
}
