//! What must be decided again. Every change of a record goes through here, so that none is missed.

use std::collections::BTreeSet;

use super::{Core, cache::Entry};
use crate::{EvacuationId, GuestId, HostId, InfraName, NodeName, VmId, machine::MachineId};

#[derive(Clone, Debug, Default)]
pub(super) struct Dirty {
    pub vms: BTreeSet<VmId>,
    /// Guests whose budget or pools may have changed.
    pub guests: BTreeSet<GuestId>,
    pub nodes: BTreeSet<(GuestId, NodeName)>,
    pub machines: BTreeSet<MachineId>,
    pub hosts: BTreeSet<HostId>,
    /// Infra clusters in which a migration slot may be to give.
    pub queues: BTreeSet<InfraName>,
    pub drafts: BTreeSet<EvacuationId>,
}

impl Core {
    pub(super) fn edit<T>(
        &mut self,
        id: &EvacuationId,
        change: impl FnOnce(&mut Entry) -> T,
    ) -> Option<T> {
        let mut entry = self.cache.get(id)?.clone();
        let result = change(&mut entry);
        self.set_entry(id, Some(entry));
        Some(result)
    }

    pub(super) fn set_entry(&mut self, id: &EvacuationId, entry: Option<Entry>) {
        for entry in [self.cache.get(id).cloned(), entry.clone()]
            .iter()
            .flatten()
        {
            // A step's context borrows the view of its guest, which must therefore exist.
            self.fleet.guest_mut(&entry.spec().guest);
            self.dirty.touch_targets(entry);
            if entry
                .versions()
                .any(|it| it.takes_node_down() || it.record.replacement().is_some())
            {
                self.touch_guest(&entry.spec().guest);
                // A successor that it claims is no longer another's to remove.
                let counts = &self.fleet.guests[&entry.spec().guest].counts;
                self.dirty
                    .machines
                    .extend(counts.detached_machines.iter().cloned());
            }
        }
        self.cache.set(id, entry);
    }

    pub(super) fn touch_record(&mut self, id: &EvacuationId) {
        let Some(spec) = self.cache.get(id).map(Entry::spec) else {
            return;
        };
        self.dirty.vms.insert(spec.vm());
        let signed = self.fleet.guests[&spec.guest].nodes_by_cordon.get(id);
        self.dirty
            .nodes
            .extend(signed.map(|name| (spec.guest.clone(), name.clone())));
    }

    pub(super) fn touch_guest(&mut self, guest: &GuestId) {
        self.lines.forget_budget(guest);
        self.dirty.guests.insert(guest.clone());
    }

    pub(super) fn touch_nodes(
        &mut self,
        guest: &GuestId,
        nodes: impl IntoIterator<Item = NodeName>,
    ) {
        self.dirty
            .nodes
            .extend(nodes.into_iter().map(|name| (guest.clone(), name)));
    }

    pub(super) fn touch_records_of(&mut self, infra: &InfraName) {
        let vms = self.cache.live().map(|entry| entry.spec().vm());
        self.dirty.vms.extend(vms.filter(|vm| vm.infra == *infra));
    }

    pub(super) fn touch_records_and_cordons(&mut self) {
        self.dirty
            .vms
            .extend(self.cache.live().map(|entry| entry.spec().vm()));
        for (id, guest) in &self.fleet.guests.clone() {
            self.touch_guest(id);
            self.touch_nodes(id, guest.counts.signed_nodes.iter().cloned());
        }
    }

    pub(crate) fn touch_everything(&mut self) {
        self.touch_marked_hosts();
        self.touch_records_and_cordons();
        for (id, vm) in &self.fleet.vms {
            if vm.vmi.as_ref().is_some_and(|vmi| vmi.mark.is_some())
                || vm.has_unfinished_migration()
            {
                self.dirty.vms.insert(id.clone());
            }
        }
    }
}

impl Dirty {
    /// The node and the Machine that a record may have commands for.
    pub fn touch_targets(&mut self, entry: &Entry) {
        let spec = entry.spec();
        let nodes = entry.versions().filter_map(|it| it.node());
        self.nodes
            .extend(nodes.map(|name| (spec.guest.clone(), name.clone())));
        self.machines.extend(spec.machine());
    }
}
