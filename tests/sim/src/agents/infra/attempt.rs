//! One attempt at a VM's command, with the guards of the real actuator.
//!
//! An attempt reads the watch where the real one does, and the truth where that reads afresh. Its
//! call takes effect a moment later, whatever has become of the command by then.

use decant_core::{
    Input, VmiUid,
    command::{Target, VmCommand, VmIntent},
    view::{Outcome, Owner, Report},
};

use super::{Event, Task};
use crate::{
    agenda::{Ms, SECOND, emit},
    agents::Peer,
    sim::Sim,
    world::{Run, Vmi},
};

/// A call that got no answer takes effect within this time, or never.
const CALL_TIMEOUT: Ms = 15 * SECOND;

/// What only the actuator's process knows.
#[derive(Default)]
pub struct Memory {
    created: Option<String>,
    refused: Option<String>,
    replaced: Option<VmiUid>,
    pub in_doubt_until: Ms,
}

pub struct Call {
    task: Task,
    request: Request,
    answered: bool,
}

enum Request {
    CreateVmim(String),
    DeleteVmi { version: u64 },
    Start,
    ClearMark,
}

enum Decision {
    Report(Outcome),
    Call(Request),
}

impl Sim {
    pub(super) fn attempt(&mut self, vm: usize) {
        let (infra, now) = (self.world.vms[vm].infra, self.agenda.now);
        self.state(vm).busy = false;
        let task = self.state(vm).task.clone();
        let Some(task) = task.filter(|_| !self.infras[infra].link.partial) else {
            return;
        };
        if self.call_fails(Peer::Infra(infra)) {
            return self.report_vm(vm, Outcome::Retrying);
        }
        let command = &task.command;
        let step = match &command.intent {
            VmIntent::Migrate => self.migrate(vm, command),
            intent => match (self.withdraw(vm, command), intent) {
                (_, VmIntent::Restart { forced }) => self.restart(vm, command, *forced),
                (_, VmIntent::Confirm) => Decision::Report(match self.touchable(vm, command) {
                    None => Outcome::Refused,
                    Some(_) if self.infras[infra].vms[&vm].memory.in_doubt_until > now => {
                        Outcome::Retrying
                    }
                    Some(_) => Outcome::Done,
                }),
                (_, VmIntent::ClearMark { mark }) => match self.state(vm).vmi() {
                    Some(vmi) if vmi.uid == command.vmi && vmi.mark.as_ref() == Some(mark) => {
                        if self.world.infras[infra].clears_marks {
                            Decision::Call(Request::ClearMark)
                        } else {
                            Decision::Report(Outcome::Refused)
                        }
                    }
                    _ => Decision::Report(Outcome::Done),
                },
                (withdrawal, _) => Decision::Report(withdrawal),
            },
        };
        let request = match step {
            Decision::Report(outcome) => return self.report_vm(vm, outcome),
            Decision::Call(request) => request,
        };
        let answered = !self.call_fails(Peer::Infra(infra));
        let lands = self
            .agenda
            .within(1..if answered { 50 } else { CALL_TIMEOUT });
        if let Request::DeleteVmi { .. } = request {
            let memory = &mut self.state(vm).memory;
            memory.in_doubt_until = memory.in_doubt_until.max(lands + 1);
        }
        if answered {
            self.state(vm).busy = true;
        } else {
            self.agenda.count("call unanswered");
            self.report_vm(vm, Outcome::Retrying);
        }
        let call = Call {
            task,
            request,
            answered,
        };
        self.agenda.at(lands, (infra, Event::Call(vm, call)));
    }

    /// The VMI of the command, if it is still running on the host.
    fn in_place(&self, vm: usize, command: &VmCommand) -> Option<&Vmi> {
        self.world.vms[vm].live().filter(|vmi| {
            let host = vmi.host.map(|host| &self.world.hosts[host].id.name);
            vmi.uid == command.vmi && host == Some(&command.host)
        })
    }

    fn touchable(&self, vm: usize, command: &VmCommand) -> Option<&Vmi> {
        self.in_place(vm, command).filter(|vmi| !vmi.post_copy)
    }

    fn migrate(&mut self, vm: usize, command: &VmCommand) -> Decision {
        let Some(name) = &command.migration else {
            return Decision::Report(Outcome::Refused);
        };
        let exists = self.world.vms[vm].vmims.iter().any(|it| it.name == *name);
        let in_place = self.in_place(vm, command).is_some();
        let state = self.state(vm);
        if state.vmims.iter().any(|vmim| vmim.name == *name) {
            state.memory.created = Some(name.clone());
            if state.vmi().is_some_and(|vmi| vmi.uid != command.vmi) {
                self.withdraw(vm, command);
            }
            return Decision::Report(Outcome::Done);
        }
        let due = state.vmi().is_some_and(|vmi| {
            (&vmi.uid, vmi.host.as_ref()) == (&command.vmi, Some(&command.host))
                && !vmi.terminating
                && vmi.mark.is_some()
        });
        let created = state.memory.created.as_ref() == Some(name);
        Decision::Report(match () {
            () if !due => Outcome::Working,
            () if state.memory.refused.as_ref() == Some(name) => Outcome::Refused,
            () if created && exists => Outcome::Done,
            () if created && in_place => Outcome::Refused,
            () if created || state.vmims.iter().any(|it| !it.is_finished()) => Outcome::Working,
            () => return Decision::Call(Request::CreateVmim(name.clone())),
        })
    }

    fn withdraw(&mut self, vm: usize, command: &VmCommand) -> Outcome {
        let it = &self.world.vms[vm];
        let mut ours = it.vmims.iter().filter(|it| !it.is_finished());
        let Some(name) =
            (command.migration.as_ref()).filter(|name| ours.any(|it| it.name == **name))
        else {
            return Outcome::Done;
        };
        if (it.vmi.iter()).any(|vmi| vmi.post_copy && vmi.migration.iter().any(|it| it.0 == *name))
        {
            return Outcome::Refused;
        }
        self.world.delete_vmim(vm, name, &mut self.agenda);
        Outcome::Done
    }

    fn restart(&mut self, vm: usize, command: &VmCommand, forced: bool) -> Decision {
        let state = self.state(vm);
        let wanted = (state.seen.iter()).any(|seen| seen.vm.owner == Owner::Active);
        match state.vmi() {
            Some(vmi) if vmi.uid != command.vmi => {
                state.memory.replaced = Some(command.vmi.clone());
                Decision::Report(Outcome::Done)
            }
            Some(vmi) if vmi.terminating => Decision::Report(Outcome::Working),
            Some(_) => {
                let it = &self.world.vms[vm];
                let comes_back = forced || (it.is_wanted() && !it.disks_missing);
                match self.touchable(vm, command) {
                    Some(vmi) if vmi.mark.is_some() && comes_back => {
                        let version = vmi.version;
                        Decision::Call(Request::DeleteVmi { version })
                    }
                    _ if it.live().is_some_and(|vmi| vmi.uid == command.vmi) => {
                        Decision::Report(Outcome::Refused)
                    }
                    _ => Decision::Report(Outcome::Working),
                }
            }
            None if state.memory.replaced.as_ref() == Some(&command.vmi) => {
                Decision::Report(Outcome::Done)
            }
            None => match &self.world.vms[vm] {
                it if !wanted || !it.is_wanted() => Decision::Report(Outcome::Refused),
                it if it.run == Run::Manual && !it.start_requested => {
                    Decision::Call(Request::Start)
                }
                _ => Decision::Report(Outcome::Working),
            },
        }
    }

    pub(super) fn call(&mut self, vm: usize, call: Call) {
        let (it, task) = (&self.world.vms[vm], &call.task);
        let outcome = match call.request {
            Request::CreateVmim(name) => self.create_vmim(vm, name, call.answered),
            Request::DeleteVmi { version } => {
                let same = |vmi: &Vmi| vmi.uid == task.command.vmi && vmi.version == version;
                if it.live().is_some_and(same) {
                    emit!(self.agenda, "Decant deletes the VMI of {}", it.id);
                    self.agenda.count("VMI deleted");
                    let evacuation = task.evacuation.as_ref();
                    self.checker.deleting_vmi(&self.world, vm, evacuation);
                    self.world.delete_vmi(vm, &mut self.agenda);
                }
                Outcome::Working
            }
            Request::Start => {
                self.agenda.count("VM started");
                self.world.request_start(vm, &mut self.agenda);
                Outcome::Working
            }
            Request::ClearMark => {
                let mark = it.vmi.as_ref().and_then(|vmi| vmi.mark);
                let mark = mark.map(|host| self.world.hosts[host].id.name.clone());
                if mark.is_some_and(|mark| task.command.intent == VmIntent::ClearMark { mark }) {
                    emit!(self.agenda, "Decant clears the mark of {}", it.id);
                    self.agenda.count("mark cleared");
                    self.world.clear_mark(vm, &mut self.agenda);
                }
                Outcome::Done
            }
        };
        if !call.answered {
            return;
        }
        let state = self.state(vm);
        state.busy = false;
        let current = state
            .task
            .as_ref()
            .map(|task| (task.generation, &task.command));
        if current == Some((task.generation, &task.command)) {
            self.report_vm(vm, outcome);
        }
        // The watch may have had news meanwhile.
        let wake = (self.world.vms[vm].infra, Event::Wake(vm));
        self.agenda.after(50..2 * SECOND, wake);
    }

    fn create_vmim(&mut self, vm: usize, name: String, answered: bool) -> Outcome {
        let it = &self.world.vms[vm];
        let outcome = if it.vmi.is_none() {
            Outcome::Retrying
        } else if it.vmims.iter().any(|vmim| !vmim.is_finished()) {
            Outcome::Working
        } else if it.vmims.iter().any(|vmim| vmim.name == name) {
            Outcome::Done
        } else if !it.migratable || it.vmi.iter().any(|vmi| vmi.finished) || self.agenda.percent(3)
        {
            Outcome::Refused
        } else {
            self.agenda.count("VMIM created");
            self.world.create_vmim(vm, name.clone(), &mut self.agenda);
            Outcome::Done
        };
        let memory = &mut self.state(vm).memory;
        match outcome {
            Outcome::Done if answered => memory.created = Some(name),
            Outcome::Refused if answered => memory.refused = Some(name),
            _ => {}
        }
        outcome
    }

    fn report_vm(&mut self, vm: usize, outcome: Outcome) {
        let (infra, id) = (self.world.vms[vm].infra, self.world.vms[vm].id.clone());
        if outcome == Outcome::Retrying {
            let wake = (infra, Event::Wake(vm));
            self.agenda.after(SECOND..10 * SECOND, wake);
        }
        if let Some(task) = &mut self.state(vm).task
            && task.reported.replace(outcome) != Some(outcome)
        {
            let report = Report {
                outcome,
                ..Report::default()
            };
            let input = Input::Report(Target::Vm(id), task.generation, report);
            self.send_up(Peer::Infra(infra), input);
        }
    }
}
