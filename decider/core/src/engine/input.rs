//! Taking in what has happened, and marking what it touches.

use std::{collections::BTreeSet, mem};

use jiff::Timestamp;

use super::{Control, Core, Written};
use crate::{
    EvacuationId, GuestId, HostId, InfraName, VmId,
    breaker::Breaker,
    command::Target,
    machine::{Machine, MachineId},
    policy::Policy,
    record::Record,
    view::{GuestUpdate, InfraUpdate, MigrationState, Report, Vm},
};

#[derive(Clone, Debug)]
pub enum Input {
    /// All the policies.
    Policies(Vec<Policy>),
    /// What is stored about an infra cluster.
    Control(InfraName, Control),

    /// The store holds this record. Echoes of our own writes do no harm.
    Record(Box<Record>),
    /// The record was deleted, or its status can no longer be read.
    RecordLost(EvacuationId),
    Written(EvacuationId, Written),

    /// A complete view, which replaces the earlier one.
    InfraSnapshot(InfraName, InfraUpdate),
    InfraUpdate(InfraName, InfraUpdate),
    /// The agent has left or its view has a gap. Its commands are withdrawn until the next snapshot.
    InfraLost(InfraName),
    GuestSnapshot(GuestId, GuestUpdate),
    GuestUpdate(GuestId, GuestUpdate),
    GuestLost(GuestId),
    /// The report on the command of this generation.
    Report(Target, u64, Report),

    Machine(MachineId, Option<Machine>),
    /// Whether the Machines told so far are all there are. True at once without Cluster API.
    MachinesSynced(bool),
}

impl Core {
    pub fn apply(&mut self, input: Input, now: Timestamp) {
        match input {
            Input::Policies(policies) => {
                self.policies = policies;
                self.rules.get_mut().clear();
                self.touch_everything();
            }
            Input::Control(infra, control) => {
                if let Some(resume) = &control.resume {
                    self.change_breaker(&infra, |breaker| breaker.reset(resume.at));
                }
                self.infra_state(&infra).control = control;
                self.touch_records(Some(&infra));
            }
            Input::Record(record) => self.found(*record),
            Input::RecordLost(id) => self.lost(&id),
            Input::Written(id, result) => self.written(&id, result, now),
            Input::InfraSnapshot(infra, update) => {
                self.infra_lost(&infra, now);
                let present: BTreeSet<_> = update.vms.iter().map(|(id, _)| id).collect();
                let gone: Vec<_> = self
                    .fleet
                    .vms_of(&infra)
                    .map(|(id, _)| id)
                    .filter(|id| !present.contains(id))
                    .cloned()
                    .collect();
                for id in gone {
                    self.set_vm(&id, None, true, now);
                }
                let state = self.fleet.infra_mut(&infra);
                state.hosts.clear();
                state.presence.set(true, now);
                self.update_infra(&infra, update, true, now);
            }
            Input::InfraUpdate(infra, update) => self.update_infra(&infra, update, false, now),
            Input::InfraLost(infra) => self.infra_lost(&infra, now),
            Input::GuestSnapshot(id, nodes) => {
                self.guest_lost(&id, now);
                let guest = self.fleet.guest_mut(&id);
                guest.presence.set(true, now);
                guest.update(nodes);
            }
            Input::GuestUpdate(id, nodes) => {
                self.fleet.guest_mut(&id).update(nodes);
                self.touch_guest(&id);
            }
            Input::GuestLost(id) => self.guest_lost(&id, now),
            Input::Report(target, generation, report) => {
                if self.commands.report(&target, generation, report) {
                    self.touch_target(target);
                }
            }
            Input::Machine(id, machine) => {
                let guests = [self.fleet.machines.get(&id), machine.as_ref()]
                    .map(|machine| machine.map(|machine| machine.guest.clone()));
                self.dirty.censuses.extend(guests.into_iter().flatten());
                self.fleet.set_machine(&id, machine);
                self.dirty
                    .vms
                    .extend(self.fleet.vms_by_machine.get(&id).cloned());
                self.dirty.machines.insert(id);
            }
            Input::MachinesSynced(synced) => {
                if mem::replace(&mut self.fleet.machines_synced, synced) && !synced {
                    self.await_machines(now);
                }
                self.dirty
                    .machines
                    .extend(self.fleet.machines.keys().cloned());
                self.touch_everything();
            }
        }
    }

    fn update_infra(
        &mut self,
        infra: &InfraName,
        update: InfraUpdate,
        in_snapshot: bool,
        now: Timestamp,
    ) {
        if let Some(limits) = update.limits {
            self.fleet.infra_mut(infra).limits = limits;
            self.dirty.lines.insert(infra.clone());
        }
        for (name, cordoned) in update.hosts {
            let hosts = &mut self.fleet.infra_mut(infra).hosts;
            match cordoned {
                Some(cordoned) => hosts.insert(name.clone(), cordoned),
                None => hosts.remove(&name),
            };
            let host = HostId {
                infra: infra.clone(),
                name,
            };
            self.dirty
                .vms
                .extend(self.fleet.vms_by_host.get(&host).cloned());
            for entry in self.ledger.live_of_host(&host) {
                self.dirty.vms.insert(entry.base.spec.vm());
                self.dirty.censuses.insert(entry.base.spec.guest.clone());
            }
        }
        for (id, vm) in update.vms {
            self.set_vm(&id, vm, in_snapshot, now);
        }
    }

    fn set_vm(&mut self, id: &VmId, vm: Option<Vm>, in_snapshot: bool, now: Timestamp) {
        let succeeded = vm
            .iter()
            .flat_map(|vm| &vm.migrations)
            .filter(|migration| migration.state == MigrationState::Succeeded);
        let known = self.fleet.vms.get(id);
        let news = succeeded.filter(|new| {
            known
                .and_then(|vm| vm.migration(&new.name))
                .is_none_or(|old| old.state != new.state)
        });
        // Anyone's migration that works shows that KubeVirt does.
        let success = news
            .filter_map(|migration| {
                if in_snapshot {
                    migration.ended
                } else {
                    Some(now)
                }
            })
            .max();
        if let Some(at) = success {
            self.change_breaker(&id.infra, |breaker| breaker.reset(at.min(now)));
        }
        let guest = vm.as_ref().and_then(|vm| vm.guest.clone());
        let old = self.fleet.set_vm(id, vm, in_snapshot, now);
        for guest in guest.into_iter().chain(old.and_then(|vm| vm.guest)) {
            self.touch_guest(&guest);
        }
        self.dirty.vms.insert(id.clone());
    }

    fn infra_lost(&mut self, infra: &InfraName, now: Timestamp) {
        self.fleet.infra_mut(infra).presence.set(false, now);
        let commanded = self
            .commands
            .targets()
            .filter(|target| matches!(target, Target::Vm(id) if id.infra == *infra));
        for target in commanded.cloned().collect::<Vec<_>>() {
            self.commands.set(target, None);
        }
        // A guest's VMs may be in several infra clusters.
        self.touch_records(None);
        self.dirty.nodes.extend(self.fleet.guests.keys().cloned());
    }

    fn guest_lost(&mut self, id: &GuestId, now: Timestamp) {
        let guest = self.fleet.guest_mut(id);
        guest.presence.set(false, now);
        guest.nodes.clear();
        guest.touched.clear();
        for node in self.commands.nodes(id) {
            self.commands.set(Target::Node(id.clone(), node), None);
        }
        self.touch_guest(id);
    }

    pub(super) fn change_breaker(&mut self, infra: &InfraName, change: impl FnOnce(&mut Breaker)) {
        let was_open = self.breaker_is_open(infra);
        change(&mut self.infra_state(infra).breaker);
        if self.breaker_is_open(infra) != was_open {
            self.touch_records(Some(infra));
        }
    }

    pub(super) fn touch_guest(&mut self, guest: &GuestId) {
        self.dirty.censuses.insert(guest.clone());
        self.dirty.nodes.insert(guest.clone());
    }

    fn touch_target(&mut self, target: Target) {
        let evacuation = self
            .commands
            .get(&target)
            .and_then(|issued| issued.command.evacuation.as_ref());
        self.dirty.vms.extend(
            evacuation
                .and_then(|id| self.ledger.get(id))
                .map(|entry| entry.base.spec.vm()),
        );
        if let Target::Vm(vm) = target {
            self.dirty.vms.insert(vm);
        }
    }

    fn touch_records(&mut self, infra: Option<&InfraName>) {
        let vms = self.ledger.live().map(|entry| entry.base.spec.vm());
        self.dirty
            .vms
            .extend(vms.filter(|vm| infra.is_none_or(|infra| vm.infra == *infra)));
    }

    pub(crate) fn touch_everything(&mut self) {
        self.touch_records(None);
        let leaving = self.fleet.vms.iter().filter(|(_, vm)| {
            vm.vmi.as_ref().is_some_and(|vmi| vmi.mark.is_some())
                || vm.unfinished_migrations().next().is_some()
        });
        self.dirty.vms.extend(leaving.map(|(id, _)| id.clone()));
        self.dirty.nodes.extend(self.fleet.guests.keys().cloned());
    }
}
