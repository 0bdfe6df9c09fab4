//! The decider's dealings with Cluster API: it lists Machines, and holds each to its command.

use decant_core::{
    Input,
    command::{Action, Dispatch, Target},
    machine::{Fence, Machine, MachineCommand, MachineId, Remediation},
};

use crate::{
    agenda::{SECOND, emit},
    decider::Event,
    sim::Sim,
};

pub struct Task {
    command: MachineCommand,
    tried: bool,
}

impl Sim {
    /// The fence is probed only once the Machines are known.
    pub fn list_machines(&mut self, term: usize) {
        let vms = self.world.vms.iter();
        let machines: Vec<_> = vms
            .filter_map(|vm| vm.machine_id.clone().zip(vm.machine.clone()))
            .collect();
        let unprobed = machines.iter().map(|(id, machine)| {
            let machine = Machine {
                fence: Fence::Unknown,
                ..machine.clone()
            };
            Input::Machine(id.clone(), Some(machine))
        });
        let probed = (machines.iter()).map(|(id, it)| Input::Machine(id.clone(), Some(it.clone())));
        for input in unprobed.chain([Input::MachinesSynced(true)]).chain(probed) {
            self.terms[term].watches[1].send(&mut self.agenda, (term, Event::Input(input)));
        }
    }

    pub fn command_machine(&mut self, term: usize, dispatch: Dispatch) {
        let Target::Machine(id) = dispatch.target else {
            return;
        };
        let commands = &mut self.terms[term].machine_tasks;
        commands.remove(&id);
        if let Some(Action::Machine(command)) = dispatch.command.map(|it| it.action) {
            commands.insert(
                id.clone(),
                Task {
                    command,
                    tried: false,
                },
            );
            let longest = self.agenda.pick(&[50, 50, 50, 20 * SECOND]);
            (self.agenda).after(1..longest, (term, Event::PatchMachine(id)));
        }
    }

    pub fn patch_machine(&mut self, term: usize, id: &MachineId) {
        let mut vms = self.world.vms.iter();
        let vm = vms.position(|vm| vm.machine.is_some() && vm.machine_id.as_ref() == Some(id));
        let (Some(vm), Some(Task { command, tried })) =
            (vm, self.terms[term].machine_tasks.get_mut(id))
        else {
            return;
        };
        *tried = true;
        emit!(self.agenda, "Machine {}: {command:?}", id.name);
        let (from, to) = match command {
            MachineCommand::SkipRemediation => (Remediation::Allowed, Remediation::SkippedByUs),
            MachineCommand::AllowRemediation => (Remediation::SkippedByUs, Remediation::Allowed),
            MachineCommand::ClearEviction => {
                return self.world.edit_machine(vm, |it| it.eviction = None);
            }
            MachineCommand::Delete { uid } => {
                if self.world.vms[vm].machine.iter().any(|it| it.uid == *uid) {
                    self.agenda.count("Machine deleted");
                    self.world.delete_machine(vm, &mut self.agenda);
                }
                return;
            }
        };
        self.agenda.count("remediation mark written");
        self.world.edit_machine(vm, |machine| {
            if machine.remediation == from {
                machine.remediation = to;
            }
        });
    }

    /// A write that was undone is made again when the watch shows so.
    pub fn saw_machine(&mut self, term: usize, id: &MachineId, machine: &Machine) {
        let Some(task) = self.terms[term].machine_tasks.get_mut(id) else {
            return;
        };
        let undone = match task.command {
            MachineCommand::SkipRemediation => machine.remediation == Remediation::Allowed,
            MachineCommand::AllowRemediation => machine.remediation == Remediation::SkippedByUs,
            _ => false,
        };
        if undone && std::mem::take(&mut task.tried) {
            self.agenda
                .after(1..50, (term, Event::PatchMachine(id.clone())));
        }
    }
}
