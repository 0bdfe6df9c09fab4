//! Taking in what has happened, and marking what it touches.

use std::{collections::BTreeSet, mem, sync::Arc};

use decant_guards::fault;
use jiff::Timestamp;

use super::{Control, Core, Written, breaker::Breaker};
use crate::{
    EvacuationId, GuestId, HostId, InfraName, MaintenanceName, OrderRefused, VmId,
    clock::Clock,
    command::Target,
    index::put,
    machine::{Machine, MachineId},
    maintenance::Maintenance,
    policy::Policy,
    record::{Order, OrderKind, Record},
    view::{GuestUpdate, InfraUpdate, Migration, MigrationState, Report, Survey, Vm},
};

#[derive(Clone, Debug)]
pub enum Input {
    /// All the policies.
    Policies(Vec<Policy>),
    /// What is stored about an infra cluster.
    Control(InfraName, Control),
    /// The last time at which the leader before this one is known to have led.
    IdleSince(Timestamp),

    /// The store holds this record. Echoes of our own writes do no harm.
    Record(Box<Record>),
    /// The record was deleted, or its status can no longer be read.
    RecordLost(EvacuationId),
    Written(EvacuationId, Written),

    /// All the maintenances, as the watch shows them.
    Maintenances(Vec<Arc<Maintenance>>),
    /// The write on this version has failed, and may still land. The core writes again at once.
    MaintenanceNotWritten(MaintenanceName, String),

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
    /// The survey that the host's command of this generation asks for.
    Survey(HostId, u64, Survey),

    Machine(MachineId, Option<Machine>),
    /// How many Machines a pool of this guest asks for.
    Pool(GuestId, String, Option<usize>),
    /// Whether the Machines told so far are all there are. True at once without Cluster API.
    MachinesSynced(bool),
}

impl Core {
    pub fn apply(&mut self, input: Input, now: Timestamp) {
        self.maintenances.dirty = true;
        match input {
            Input::Policies(policies) => {
                self.fleet.set_policies(policies);
                self.touch_everything();
                self.touch_announced();
                self.prune_later(now);
            }
            Input::Control(infra, control) => {
                if let Some(resume) = &control.resume {
                    self.change_breaker(&infra, |breaker| breaker.reset(resume.at));
                }
                self.infra_state(&infra).control = control;
                self.touch_records_of(&infra);
            }
            Input::IdleSince(at) => self.fleet.set_idle_since(at),
            Input::Record(record) => self.found(*record),
            Input::RecordLost(id) => self.lost(&id),
            Input::Written(id, result) => self.written(&id, result, now),
            Input::Maintenances(all) => self.set_maintenances(all),
            Input::MaintenanceNotWritten(name, version) => {
                self.maintenance_write_failed(&name, &version)
            }
            Input::Survey(host, generation, survey) => self.note_survey(&host, generation, survey),
            Input::InfraSnapshot(infra, update) => {
                self.infra_lost(&infra, now);
                let present: BTreeSet<_> = update.vms.iter().map(|(id, _)| id).collect();
                let gone = self.fleet.vms_of(&infra).filter(|id| !present.contains(id));
                for id in gone.cloned().collect::<Vec<_>>() {
                    self.set_vm(&id, None, true, now);
                }
                let view = self.fleet.infra_mut(&infra);
                view.hosts.clear();
                view.presence.set(true, now);
                self.update_infra(&infra, update, true, now);
            }
            Input::InfraUpdate(infra, update) => self.update_infra(&infra, update, false, now),
            Input::InfraLost(infra) => self.infra_lost(&infra, now),
            Input::GuestSnapshot(id, nodes) => {
                self.guest_lost(&id, now);
                self.fleet.guest_mut(&id).presence.set(true, now);
                self.update_guest(&id, nodes);
            }
            Input::GuestUpdate(id, nodes) => self.update_guest(&id, nodes),
            Input::GuestLost(id) => self.guest_lost(&id, now),
            Input::Report(target, generation, report) => {
                if let Some(evacuation) = self.outbox.report(&target, generation, report) {
                    evacuation.iter().for_each(|id| self.touch_record(id));
                    if let Target::Vm(vm) = target {
                        self.dirty.vms.insert(vm);
                    }
                }
            }
            Input::Machine(id, machine) => {
                let deleting = |it: Option<&Machine>| it.is_some_and(|it| it.deleting);
                let cordon_changes =
                    deleting(self.fleet.machine(&id)) != deleting(machine.as_ref());
                for guest in self.fleet.set_machine(&id, machine) {
                    let detached = self.fleet.guests[&guest].counts.detached_machines.iter();
                    self.dirty.machines.extend(detached.cloned());
                    if cordon_changes {
                        // Its node is kept cordoned while it is being deleted.
                        self.touch_nodes(
                            &guest,
                            self.fleet.guests[&guest].counts.signed_nodes.clone(),
                        );
                    }
                    self.touch_guest(&guest);
                }
                self.dirty
                    .vms
                    .extend(self.fleet.vms_by_machine.get(&id).cloned());
                self.dirty
                    .vms
                    .extend(self.cache.live_of_machine(&id).map(|it| it.spec().vm()));
                self.dirty.machines.insert(id);
            }
            Input::Pool(guest, pool, replicas) => {
                put(&mut self.fleet.guest_mut(&guest).replicas, &pool, replicas);
                self.touch_guest(&guest);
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

    /// Accepts an order, and returns what it has become. It counts once [`super::Output::stored`]
    /// shows it in the record.
    pub fn order(
        &mut self,
        id: &EvacuationId,
        mut order: Order,
    ) -> Result<OrderKind, OrderRefused> {
        let entry = self.cache.get(id).ok_or(OrderRefused::Unknown)?;
        let evacuation = entry.latest();
        let mut earlier = evacuation.record.status.orders.iter().chain(&entry.orders);
        if let Some(first) =
            earlier.find(|it| order.repeats(it) && !fault!("repeated-order-counts"))
        {
            return Ok(first.action);
        }
        let clock = Clock::new(order.at);
        let action = evacuation.accept(order.action, &self.context(&evacuation.record, &clock))?;
        if evacuation.record.status.ordered(action).is_none() {
            order.action = action;
            self.edit(id, |entry| {
                entry.orders.retain(|earlier| earlier.action != action);
                entry.orders.push(order);
            });
            self.touch_record(id);
        }
        Ok(action)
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
            self.dirty.queues.insert(infra.clone());
        }
        for (name, host) in update.hosts {
            self.set_host(infra, name, host);
        }
        for (id, vm) in update.vms {
            self.set_vm(&id, vm, in_snapshot, now);
        }
    }

    pub(super) fn set_vm(&mut self, id: &VmId, vm: Option<Vm>, in_snapshot: bool, now: Timestamp) {
        // Anyone's migration that works shows that KubeVirt does.
        let known = |name: &str| Some(self.fleet.vm(id)?.migration(name)?.state);
        let has_just_succeeded = |it: &&Migration| {
            it.state == MigrationState::Succeeded && known(&it.name) != Some(it.state)
        };
        let successes = vm
            .iter()
            .flat_map(|vm| &vm.migrations)
            .filter(has_just_succeeded);
        if let Some(at) = successes
            .filter_map(|it| if in_snapshot { it.ended } else { Some(now) })
            .max()
        {
            self.change_breaker(&id.infra, |breaker| breaker.reset(at.min(now)));
        }
        if vm.is_none() {
            self.prune_later(now);
        }
        let hosts = [self.fleet.vm(id), vm.as_ref()].map(|vm| vm?.vmi.as_ref()?.host.clone());
        self.dirty
            .hosts
            .extend(hosts.into_iter().flatten().map(|name| HostId {
                infra: id.infra.clone(),
                name,
            }));
        for (guest, nodes) in self.fleet.set_vm(id, vm, in_snapshot, now) {
            self.touch_guest(&guest);
            self.touch_nodes(&guest, nodes);
        }
        // A VM keeps its slot when it loses its guest's label.
        let entries = self.cache.of_vm(id);
        let holders = entries.filter(|it| it.versions().any(|it| it.takes_node_down()));
        let guests: Vec<_> = holders.map(|it| it.spec().guest.clone()).collect();
        guests.iter().for_each(|it| self.touch_guest(it));
        self.dirty.vms.insert(id.clone());
    }

    fn infra_lost(&mut self, infra: &InfraName, now: Timestamp) {
        if !fault!("infra-snapshot-not-awaited") {
            self.fleet.infra_mut(infra).presence.set(false, now);
        }
        self.outbox.withdraw_all_in(infra);
        // A guest's VMs may be in several infra clusters.
        self.touch_records_and_cordons();
        self.prune_later(now);
    }

    fn update_guest(&mut self, id: &GuestId, nodes: GuestUpdate) {
        let touched = self.fleet.guest_mut(id).set_nodes(nodes);
        self.dirty.vms.extend(touched.vms);
        for name in &touched.nodes {
            self.dirty
                .vms
                .extend(self.cache.live_of_node(id, name).map(|it| it.spec().vm()));
        }
        self.touch_nodes(id, touched.nodes);
        self.touch_guest(id);
    }

    fn guest_lost(&mut self, id: &GuestId, now: Timestamp) {
        let guest = self.fleet.guest_mut(id);
        guest.presence.set(false, now);
        let nodes = guest
            .nodes
            .names()
            .map(|name| (name.clone(), None))
            .collect();
        self.update_guest(id, nodes);
        self.outbox.withdraw_nodes_of(id);
        self.dirty
            .vms
            .extend(self.cache.live_of_guest(id).map(|it| it.spec().vm()));
        self.prune_later(now);
    }

    pub(super) fn change_breaker(&mut self, infra: &InfraName, change: impl FnOnce(&mut Breaker)) {
        let breaker = &mut self.infras.entry(infra.clone()).or_default().breaker;
        let before = breaker.standing(&self.settings);
        change(breaker);
        if breaker.standing(&self.settings) != before {
            self.touch_records_of(infra);
        }
    }
}
