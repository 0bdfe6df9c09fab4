//! The dry run's actuators: what each command sets in motion, and when.

use decant_guards::{
    node::{self, CordonChange, Intent},
    vm as guards,
};
use jiff::Timestamp;

use super::{DryRun, Event, MOMENT, Pace};
use crate::{
    Input, VmId,
    clock::after,
    command::{Action, Dispatch, NodeIntent, Target, VmCommand, VmIntent},
    machine::{Detachment, MachineCommand, MachineId, Remediation},
    record::Record,
    view::{Outcome, Owner, Report, Vm},
};

impl DryRun {
    pub(super) fn on_command(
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
        let report = |outcome, message, drain| {
            Event::Reported(
                target.clone(),
                generation,
                Report {
                    outcome,
                    message,
                    drain,
                },
            )
        };
        let done = || report(Outcome::Done, String::new(), None);
        match (&target, command.action) {
            (Target::Vm(id), Action::Vm(command)) => match command.intent {
                _ if let Some(Err(why)) = self.core.fleet.vm(id).map(|vm| guard(&command, vm)) => {
                    self.schedule(self.now, report(Outcome::Refused, why.to_string(), None))
                }
                VmIntent::Migrate => self.migrate(id, command.migration.unwrap_or_default(), when),
                VmIntent::Withdraw => self.edit_vm(id, |vm| vm.migrations.clear()),
                VmIntent::Confirm => self.schedule(self.now, done()),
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
                        self.schedule(self.now, report(Outcome::Working, String::new(), preview));
                    } else {
                        self.schedule(when.min(window.deadline), done());
                    }
                }
                self.edit_node(guest, name, |node| {
                    node.announced = command.notice.is_some();
                    let intent = match &command.intent {
                        NodeIntent::Announce => Intent::Leave,
                        NodeIntent::Release => Intent::Release,
                        NodeIntent::Adopt(cordon) => Intent::Adopt(cordon),
                        NodeIntent::Cordon(cordon) | NodeIntent::Drain(cordon, _) => {
                            Intent::Cordon(cordon)
                        }
                    };
                    node.cordon =
                        match node::cordon_change(intent, node.cordoned, node.cordon.as_ref()) {
                            None => return,
                            Some(CordonChange::Release) => None,
                            Some(CordonChange::Cordon(it) | CordonChange::Sign(it)) => {
                                Some(it.clone())
                            }
                        };
                    node.cordoned = node.cordon.is_some();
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
        if preflight.is_none_or(|it| it.pinned.is_none() && it.no_other_host.is_none()) {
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
        let Some(mut machine) = self.core.fleet.machine(id).cloned() else {
            return;
        };
        let vm = record
            .map(|it| it.spec.vm())
            .and_then(|id| Some((id.clone(), self.core.fleet.vm(&id)?.clone())));
        match command {
            MachineCommand::SkipRemediation => machine.remediation = Remediation::SkippedByUs,
            MachineCommand::AllowRemediation => machine.remediation = Remediation::Allowed,
            MachineCommand::ClearEviction => machine.eviction = None,
            MachineCommand::Reattach { .. } => machine.detachment = None,
            MachineCommand::Detach { newer_than, .. } => {
                if let Some((id, vm)) = vm {
                    self.schedule(when, Event::Replaced(id, Box::new((vm, machine.clone()))));
                }
                machine.detachment = Some(Detachment {
                    complete: true,
                    newer_than,
                });
            }
            MachineCommand::Delete { .. } => {
                if let Some((id, vm)) = vm {
                    let removed = Event::Removed(id.clone());
                    if machine.detachment.is_some() {
                        self.take_down(&id, record, self.now, removed);
                    } else {
                        self.take_down(
                            &id,
                            record,
                            when,
                            Event::Replaced(id.clone(), Box::new((vm, machine.clone()))),
                        );
                        self.schedule(when, removed);
                    }
                }
                machine.deleting = true;
                machine.skips_drain = true;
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

/// What the infra actuator would object to before it deletes or confirms.
fn guard(command: &VmCommand, vm: &Vm) -> Result<(), guards::Objection> {
    let target = guards::Target {
        vmi_uid: command.vmi.as_str(),
        host: command.host.as_str(),
    };
    let vmi = vm.vmi.as_ref().map(|vmi| guards::Vmi {
        uid: vmi.uid.as_str(),
        host: vmi.host.as_ref().map_or("", |host| host.as_str()),
        mark: vmi.mark.as_ref().map(|mark| mark.as_str()),
        terminating: vmi.terminating,
        post_copy: vmi.post_copy,
    });
    let mut problems = vm.preflight.iter().flat_map(|it| &it.disk_problems);
    let preflight = guards::Preflight {
        owner: match vm.owner {
            Owner::Active => guards::Owner::Active,
            Owner::Stopping => guards::Owner::Stopping,
            Owner::None => guards::Owner::None,
        },
        disk_problem: problems
            .find(|it| it.on_restart && !it.plan_only)
            .map(|it| it.message.as_str()),
        cannot_start: None,
        room: guards::Room::Enough,
    };
    match command.intent {
        VmIntent::Restart { forced }
            if guards::restart_stage(target, vmi, false) == guards::Restart::Delete =>
        {
            guards::before_deleting(target, vmi, preflight, forced)
        }
        VmIntent::Confirm => guards::before_confirming(target, vmi, false, preflight.room),
        _ => Ok(()),
    }
}
