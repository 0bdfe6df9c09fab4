//! The decider's dealings with Cluster API: it lists Machines, and holds each to its command.

use decant_core::{
    EvacuationId, Input,
    command::{Action, Command, Dispatch, Target},
    machine::{Fence, Machine, MachineCommand, MachineId, Remediation},
};

use crate::{
    agenda::emit,
    check::{MACHINE_DELAY, Method},
    decider::Event,
    sim::Sim,
};

pub struct Task {
    command: MachineCommand,
    evacuation: EvacuationId,
    tried: bool,
}

impl Sim {
    /// The fence is probed only once the Machines are known.
    pub fn list_machines(&mut self, term: usize) {
        let vms = self.world.vms.iter().enumerate();
        let machines: Vec<_> = vms
            .filter_map(|(index, vm)| vm.machine_id.clone().zip(self.world.show_machine(index)))
            .collect();
        let unprobed = machines.iter().map(|(id, machine)| {
            let machine = Machine {
                fence: Fence::Unknown,
                ..machine.clone()
            };
            Input::Machine(id.clone(), Some(machine))
        });
        let probed = (machines.iter()).map(|(id, it)| Input::Machine(id.clone(), Some(it.clone())));
        let pools = (0..self.guests.len()).flat_map(|guest| self.pools(guest));
        let pools: Vec<_> = pools.collect();
        for input in unprobed
            .chain(pools)
            .chain([Input::MachinesSynced(true)])
            .chain(probed)
        {
            self.terms[term].watches[1].send(&mut self.agenda, (term, Event::Input(input)));
        }
    }

    pub fn pools(&self, guest: usize) -> Vec<Input> {
        let id = &self.world.guests[guest].id;
        let pools = self.world.replicas(guest).into_iter();
        pools
            .map(|(pool, replicas)| Input::Pool(id.clone(), pool.to_owned(), Some(replicas)))
            .collect()
    }

    pub fn command_machine(&mut self, term: usize, dispatch: Dispatch) {
        let Target::Machine(id) = dispatch.target else {
            return;
        };
        let commands = &mut self.terms[term].machine_tasks;
        commands.remove(&id);
        if let Some(Command {
            action: Action::Machine(command),
            evacuation,
        }) = dispatch.command
        {
            commands.insert(
                id.clone(),
                Task {
                    command,
                    evacuation: evacuation.unwrap_or_default(),
                    tried: false,
                },
            );
            let longest = self.agenda.pick(&[50, 50, 50, MACHINE_DELAY]);
            (self.agenda).after(1..longest, (term, Event::PatchMachine(id)));
        }
    }

    pub fn patch_machine(&mut self, term: usize, id: &MachineId) {
        let mut vms = self.world.vms.iter();
        let vm = vms.position(|vm| vm.machine.is_some() && vm.machine_id.as_ref() == Some(id));
        let (
            Some(vm),
            Some(Task {
                command,
                evacuation,
                tried,
            }),
        ) = (vm, self.terms[term].machine_tasks.get_mut(id))
        else {
            return;
        };
        *tried = true;
        emit!(self.agenda, "Machine {}: {command:?}", id.name);
        let (from, to) = match command {
            MachineCommand::SkipRemediation => (Remediation::Allowed, Remediation::SkippedByUs),
            MachineCommand::AllowRemediation => {
                self.checker
                    .allowing_remediation(&self.world, vm, self.agenda.now);
                (Remediation::SkippedByUs, Remediation::Allowed)
            }
            MachineCommand::Detach { newer_than, .. } => {
                return self.world.detach(vm, *newer_than, &mut self.agenda);
            }
            MachineCommand::Reattach { surplus } => {
                return self
                    .world
                    .put_back(vm, surplus.as_deref(), &mut self.agenda);
            }
            MachineCommand::ClearEviction => {
                return self.world.edit_machine(vm, |it| it.eviction = None);
            }
            MachineCommand::Delete { uid } => {
                if *self.world.vms[vm].id.name == **uid {
                    self.agenda.count("Machine deleted");
                    if self.world.vms[vm].machine.iter().all(|it| !it.deleting) {
                        let evacuation = evacuation.clone();
                        self.stopping(vm, Method::DeleteMachine, &evacuation);
                    }
                    self.world.edit_machine(vm, |it| it.skips_drain = true);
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
            MachineCommand::Detach { .. } => machine.detachment.is_none_or(|it| !it.complete),
            MachineCommand::Reattach { .. } => machine.detachment.is_some(),
            _ => false,
        };
        if undone && std::mem::take(&mut task.tried) {
            self.agenda
                .after(1..50, (term, Event::PatchMachine(id.clone())));
        }
    }
}
