//! What the core knows, for the people who ask the decider.

use std::{collections::BTreeSet, sync::Arc};

use jiff::Timestamp;

use crate::{
    Control, Core, EvacuationId, GuestId, HostId, InfraName, NodeName, Settings, VmId,
    engine::cache::Entry,
    machine::MachineId,
    maintenance::Maintenance,
    policy::{Policy, Rules},
    record::Record,
    view::Unhandled,
};

/// What is on a host.
#[derive(Debug)]
pub struct HostSummary<'a> {
    pub cordoned: Option<bool>,
    /// Its infra actuator is away.
    pub stale: bool,
    pub vms: Vec<&'a VmId>,
    /// Those that are not Decant's.
    pub other_vms: Vec<&'a VmId>,
    pub evacuations: Vec<&'a Record>,
}

impl Core {
    /// The stored records.
    pub fn records(&self) -> impl Iterator<Item = &Record> {
        self.cache.all().filter_map(Entry::stored)
    }

    pub fn active_records(&self) -> impl Iterator<Item = &Record> {
        active(self.cache.live())
    }

    pub fn record(&self, id: &EvacuationId) -> Option<&Record> {
        self.cache.get(id)?.stored()
    }

    pub fn machine_of(&self, vm: &VmId) -> Option<MachineId> {
        self.fleet.vm(vm)?.machine()
    }

    /// The one node that fits a VM.
    pub fn node_of(&self, guest: &GuestId, vm: &VmId) -> Option<&NodeName> {
        Some(self.fleet.synced_guest(guest)?.node_of(vm)?.0)
    }

    pub fn unhandled(&self, vm: &VmId) -> Option<Unhandled> {
        Unhandled::of(self.fleet.vm(vm)?)
    }

    /// As they are stored.
    pub fn maintenances(&self) -> impl Iterator<Item = &Arc<Maintenance>> {
        self.maintenances.all()
    }

    pub fn policies(&self) -> &[Policy] {
        &self.fleet.policies
    }

    pub fn rules(&self, guest: &GuestId) -> Arc<Rules> {
        self.fleet.rules(guest)
    }

    pub fn machines(&self) -> impl Iterator<Item = &MachineId> {
        self.fleet.machines.keys()
    }

    pub fn vms(&self) -> impl Iterator<Item = &VmId> {
        self.fleet.vms.keys()
    }

    /// Every infra cluster that has been heard from, is paused, or has an evacuation under way.
    pub fn infras(&self) -> BTreeSet<&InfraName> {
        let paused = self
            .infras
            .keys()
            .filter(|infra| self.pause(infra).is_some());
        let busy = self.active_records().map(|record| &record.spec.infra);
        self.fleet.infras.keys().chain(paused).chain(busy).collect()
    }

    /// The guests that some VM is a node of.
    pub fn guests(&self) -> impl Iterator<Item = &GuestId> {
        let guests = self.fleet.guests.iter();
        guests
            .filter(|(_, guest)| !guest.members.is_empty())
            .map(|(id, _)| id)
    }

    /// The guests that some VM names, unless a part of the fleet is out of view (invariant 11).
    pub fn all_guests(&self) -> Option<Vec<GuestId>> {
        let infras = &self.fleet.infras;
        let is_complete = !infras.is_empty() && infras.values().all(|it| it.presence.synced);
        is_complete.then(|| self.fleet.vms_by_guest.keys().cloned().collect())
    }

    /// Every guest that a VM, an agent or a record has named.
    pub fn known_guests(&self) -> BTreeSet<&GuestId> {
        let recorded = self.cache.by_guest.keys();
        self.fleet.guests.keys().chain(recorded).collect()
    }

    /// The stored records of one VM.
    pub fn records_of(&self, vm: &VmId) -> impl Iterator<Item = &Record> + use<'_> {
        self.cache.of_vm(vm).filter_map(Entry::stored)
    }

    /// When the oldest finished record ended. The oldest go first, so no later one has expired.
    pub fn records_since(&self) -> Option<Timestamp> {
        self.cache.spent.next()
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Every host that is seen, that a VM is on, or that a record names.
    pub fn hosts(&self) -> BTreeSet<HostId> {
        let seen = self.fleet.infras.iter().flat_map(|(infra, view)| {
            view.hosts.keys().map(|name| HostId {
                infra: infra.clone(),
                name: name.clone(),
            })
        });
        let recorded = self.records().map(|record| record.spec.host());
        seen.chain(self.fleet.vms_by_host.keys().cloned())
            .chain(recorded)
            .collect()
    }

    pub fn host(&self, host: &HostId) -> HostSummary<'_> {
        let running = self.fleet.running_on(host).map(|(id, _)| id);
        let (vms, other_vms) = running.partition(|id| self.fleet.vms[*id].guest.is_some());
        HostSummary {
            cordoned: self.fleet.is_cordoned(host),
            stale: !self.fleet.infra_presence(&host.infra).synced,
            vms,
            other_vms,
            evacuations: active(self.cache.live_of_host(host)).collect(),
        }
    }

    /// The hosts that were last seen cordoned and without a VM.
    pub fn empty_cordoned_hosts(&self) -> impl Iterator<Item = HostId> {
        let hosts = self.fleet.infras.iter().flat_map(|(infra, view)| {
            view.hosts.keys().map(|name| HostId {
                infra: infra.clone(),
                name: name.clone(),
            })
        });
        let cordoned = hosts.filter(|id| self.fleet.is_cordoned(id) == Some(true));
        cordoned.filter(|id| {
            let host = self.host(id);
            host.vms.is_empty() && host.other_vms.is_empty()
        })
    }

    pub fn vm_count(&self, infra: &InfraName) -> usize {
        self.fleet.vms_of(infra).count()
    }

    pub fn node_count(&self, guest: &GuestId) -> usize {
        self.fleet
            .guests
            .get(guest)
            .map_or(0, |guest| guest.nodes.names().len())
    }

    /// Since when the view of an infra cluster has been complete, or has not.
    pub fn infra_since(&self, infra: &InfraName) -> Timestamp {
        self.fleet.infra_presence(infra).since
    }

    /// Since when the view of a guest has been complete, or has not.
    pub fn guest_since(&self, guest: &GuestId) -> Timestamp {
        self.fleet.guest_presence(guest).since
    }

    pub fn control(&self, infra: &InfraName) -> Control {
        self.infras
            .get(infra)
            .map(|it| it.control.clone())
            .unwrap_or_default()
    }
}

fn active<'a>(entries: impl Iterator<Item = &'a Entry>) -> impl Iterator<Item = &'a Record> {
    entries
        .filter_map(Entry::stored)
        .filter(|record| record.is_active())
}
