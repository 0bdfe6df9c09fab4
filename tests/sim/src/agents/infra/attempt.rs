//! One attempt at a VM's command, which calls the guards that the real actuator calls.
//!
//! An attempt reads the watch where the real one does, and the truth where that reads afresh. Its
//! call takes effect a moment later, whatever has become of the command by then.

use decant_core::{
    Input, VmiUid,
    command::{Target, VmCommand, VmIntent},
    view::{self, Outcome, Owner, Report},
};
use decant_guards::vm::{self as guards, Migrate, Objection, Restart, Start};

use super::{Event, Task};
use crate::{
    agenda::{Ms, SECOND, emit},
    agents::Peer,
    check::{Deed, Method},
    sim::Sim,
    world::{Room, Run, Vmi, World},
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

fn target(command: &VmCommand) -> guards::Target<'_> {
    guards::Target {
        vmi_uid: command.vmi.as_str(),
        host: command.host.as_str(),
    }
}

fn watched(vmi: Option<&view::Vmi>) -> Option<guards::Vmi<'_>> {
    vmi.map(|vmi| guards::Vmi {
        uid: vmi.uid.as_str(),
        host: vmi.host.as_ref().map_or("", |host| host.as_str()),
        mark: vmi.mark.as_ref().map(|host| host.as_str()),
        terminating: vmi.terminating,
        post_copy: vmi.post_copy,
    })
}

fn read_afresh(world: &World, vm: usize) -> Option<guards::Vmi<'_>> {
    let name = |host: usize| world.hosts[host].id.name.as_str();
    world.vms[vm].vmi.as_ref().map(|vmi| guards::Vmi {
        uid: vmi.uid.as_str(),
        host: vmi.host.map_or("", name),
        mark: vmi.mark.map(name),
        terminating: vmi.terminating,
        post_copy: vmi.post_copy,
    })
}

impl Sim {
    pub(super) fn attempt(&mut self, vm: usize) {
        let infra = self.world.vms[vm].infra;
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
                (_, VmIntent::Confirm) => self.confirm(vm, command),
                (_, VmIntent::ClearMark { mark }) => self.clear_mark(vm, command, mark.as_str()),
                (withdrawal, _) => Decision::Report(withdrawal),
            },
        };
        let deed = match &step {
            Decision::Report(Outcome::Done) => Some(Deed::Done),
            Decision::Call(Request::CreateVmim(_)) => Some(Deed::CreateVmim),
            Decision::Call(Request::DeleteVmi { .. }) => Some(Deed::DeleteVmi),
            Decision::Call(Request::Start) => Some(Deed::Start),
            Decision::Report(_) | Decision::Call(Request::ClearMark) => None,
        };
        if let Some(deed) = deed {
            self.submit_to_checker(vm, command, deed);
        }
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

    fn submit_to_checker(&mut self, vm: usize, command: &VmCommand, deed: Deed) {
        let infra = self.world.vms[vm].infra;
        let state = self.infras[infra].vms.entry(vm).or_default();
        let watched = state.seen.as_ref().and_then(|seen| seen.vm.vmi.as_ref());
        let verdict = (state.promises).check(deed, command, watched, &self.world, vm);
        self.checker.note(verdict);
    }

    fn migrate(&mut self, vm: usize, command: &VmCommand) -> Decision {
        let Some(name) = &command.migration else {
            return Decision::Report(Outcome::Refused);
        };
        let exists = self.world.vms[vm].vmims.iter().any(|it| it.name == *name);
        let in_place = guards::in_place(target(command), read_afresh(&self.world, vm)).is_ok();
        let state = self.state(vm);
        let seen = state.vmims.iter().any(|vmim| vmim.name == *name);
        if seen {
            state.memory.created = Some(name.clone());
        }
        let vmim = guards::Vmim {
            seen,
            existed: state.memory.created.as_ref() == Some(name),
            refused: (state.memory.refused.as_deref()).filter(|refused| refused == name),
            any_unfinished: state.vmims.iter().any(|it| !it.is_finished()),
        };
        Decision::Report(
            match guards::before_migrating(target(command), watched(state.vmi()), vmim) {
                Migrate::Create => return Decision::Call(Request::CreateVmim(name.clone())),
                Migrate::Withdraw => self.withdraw(vm, command),
                Migrate::Exists => Outcome::Done,
                Migrate::Missing if exists => Outcome::Done,
                Migrate::Missing if in_place => Outcome::Refused,
                Migrate::Missing | Migrate::Wait => Outcome::Working,
                Migrate::Refused(_) => Outcome::Refused,
            },
        )
    }

    fn withdraw(&mut self, vm: usize, command: &VmCommand) -> Outcome {
        let it = &self.world.vms[vm];
        let mut unfinished = it.vmims.iter().filter(|it| !it.is_finished());
        let Some(ours) = unfinished.find(|it| Some(&it.name) == command.migration.as_ref()) else {
            return Outcome::Done;
        };
        let runs_it = it.vmi.iter().any(|vmi| vmi.migration == Some(ours.id()));
        if guards::before_withdrawing(read_afresh(&self.world, vm), runs_it).is_err() {
            return Outcome::Refused;
        }
        let name = ours.name.clone();
        self.submit_to_checker(vm, command, Deed::DeleteVmim);
        self.world.delete_vmim(vm, &name, &mut self.agenda);
        Outcome::Done
    }

    fn room(&self, vm: usize, command: &VmCommand) -> guards::Room<'static> {
        if command.needs_room && self.world.vms[vm].room == Room::None {
            guards::Room::Lacking("every host is full")
        } else {
            guards::Room::Enough
        }
    }

    fn confirm(&mut self, vm: usize, command: &VmCommand) -> Decision {
        let in_doubt = self.state(vm).memory.in_doubt_until > self.agenda.now;
        let vmi = read_afresh(&self.world, vm);
        Decision::Report(
            match guards::before_confirming(target(command), vmi, in_doubt, self.room(vm, command))
            {
                Ok(()) => Outcome::Done,
                Err(Objection::DeleteInDoubt) => Outcome::Retrying,
                Err(_) => Outcome::Refused,
            },
        )
    }

    fn clear_mark(&mut self, vm: usize, command: &VmCommand, mark: &str) -> Decision {
        if !guards::has_mark(target(command), watched(self.state(vm).vmi()), mark) {
            Decision::Report(Outcome::Done)
        } else if self.world.infras[self.world.vms[vm].infra].clears_marks {
            Decision::Call(Request::ClearMark)
        } else {
            Decision::Report(Outcome::Refused)
        }
    }

    fn restart(&mut self, vm: usize, command: &VmCommand, forced: bool) -> Decision {
        let state = self.state(vm);
        let replaced = state.memory.replaced.as_ref() == Some(&command.vmi);
        match guards::restart_stage(target(command), watched(state.vmi()), replaced) {
            Restart::Replaced => {
                state.memory.replaced = Some(command.vmi.clone());
                Decision::Report(Outcome::Done)
            }
            Restart::Wait => Decision::Report(Outcome::Working),
            Restart::Delete => self.delete(vm, command, forced),
            Restart::Start => self.start(vm),
        }
    }

    fn delete(&self, vm: usize, command: &VmCommand, forced: bool) -> Decision {
        let it = &self.world.vms[vm];
        let preflight = guards::Preflight {
            cannot_start: it.changing_volumes.then_some("its volumes are changing"),
            room: self.room(vm, command),
            owner: match it.run {
                Run::Bare => guards::Owner::None,
                _ if it.is_wanted() => guards::Owner::Active,
                _ => guards::Owner::Stopping,
            },
            disk_problem: it.disks_missing.then_some("a disk is missing"),
        };
        let vmi = read_afresh(&self.world, vm);
        match guards::before_deleting(target(command), vmi, preflight, forced) {
            Ok(()) => {
                let version = it.vmi.as_ref().map_or(0, |vmi| vmi.version);
                Decision::Call(Request::DeleteVmi { version })
            }
            Err(Objection::Gone | Objection::Terminating) => Decision::Report(Outcome::Working),
            Err(_) => Decision::Report(Outcome::Refused),
        }
    }

    fn start(&mut self, vm: usize) -> Decision {
        let owner = self.state(vm).seen.as_ref().map(|seen| seen.vm.owner);
        let it = &self.world.vms[vm];
        let afresh = guards::Vm {
            stopping: !it.is_wanted(),
            needs_start: it.run == Run::Manual,
            start_requested: it.start_requested,
        };
        let watched = owner.map(|owner| guards::Vm {
            stopping: owner != Owner::Active,
            ..afresh
        });
        let afresh = (!it.removed && it.run != Run::Bare).then_some(afresh);
        match guards::before_starting(watched).and_then(|_| guards::before_starting(afresh)) {
            Ok(Start::Call) => Decision::Call(Request::Start),
            Ok(Start::Wait) => Decision::Report(Outcome::Working),
            Err(_) => Decision::Report(Outcome::Refused),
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
                    let evacuation = task.evacuation.clone().unwrap_or_default();
                    self.checker.deleting_vmi(&self.world, vm, &evacuation);
                    self.stopping(vm, Method::DeleteVmi, &evacuation);
                    self.world.vms[vm].restarting = true;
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
        } else if !it.is_migratable()
            || it.vmi.iter().any(|vmi| vmi.finished)
            || (!self.world.faultless && self.agenda.percent(3))
        {
            Outcome::Refused
        } else {
            self.agenda.count("VMIM created");
            self.world.create_vmim(vm, name.clone(), &mut self.agenda);
            Outcome::Done
        };
        if outcome == Outcome::Refused && self.world.vms[vm].is_migratable() {
            self.checker.facts.vms[vm].tries.given_up = true;
        }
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
