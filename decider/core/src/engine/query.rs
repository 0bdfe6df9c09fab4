//! Reading the core: for its own steps, and for the people who ask the decider.

use std::{collections::BTreeSet, sync::Arc};

use jiff::Timestamp;

use super::{Control, Core};
use crate::{
    EvacuationId, GuestId, HostId, InfraName, VmId,
    machine::{Fence, MachineId},
    policy::{Mode, OnDrainTimeout, Policy, Rules},
    record::{Order, Phase, Reason, Record, Spec, Status, VmiRef, is_our_migration},
    view::{Migration, Vm},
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
        self.ledger
            .all()
            .filter(|entry| entry.stored)
            .map(|entry| &entry.base)
    }

    pub fn active_records(&self) -> impl Iterator<Item = &Record> {
        self.ledger
            .live()
            .filter(|entry| entry.stored && entry.base.is_active())
            .map(|entry| &entry.base)
    }

    pub fn record(&self, id: &EvacuationId) -> Option<&Record> {
        self.ledger
            .get(id)
            .filter(|entry| entry.stored)
            .map(|entry| &entry.base)
    }

    pub fn policies(&self) -> &[Policy] {
        &self.policies
    }

    pub fn machines(&self) -> impl Iterator<Item = &MachineId> {
        self.fleet.machines.keys()
    }

    pub fn vms(&self) -> impl Iterator<Item = &VmId> {
        self.fleet.vms.keys()
    }

    /// Every infra cluster that has been heard from or that something stored names.
    pub fn infras(&self) -> BTreeSet<&InfraName> {
        self.fleet.infras.keys().chain(self.infras.keys()).collect()
    }

    /// The guests that some VM is a node of.
    pub fn guests(&self) -> impl Iterator<Item = &GuestId> {
        self.fleet
            .vms_by_guest
            .keys()
            .filter(|guest| self.members(guest).next().is_some())
    }

    /// Every host that is seen, that a VM is on, or that a record names.
    pub fn hosts(&self) -> BTreeSet<HostId> {
        let seen = self.fleet.infras.iter().flat_map(|(infra, state)| {
            state.hosts.keys().map(|name| HostId {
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
        let running = self
            .fleet
            .vms_by_host
            .get(host)
            .filter_map(|id| self.fleet.vms.get_key_value(id));
        let (mut vms, mut other_vms) = (Vec::new(), Vec::new());
        for (id, vm) in running.filter(|(_, vm)| vm.vmi.as_ref().is_some_and(|vmi| !vmi.finished)) {
            if vm.guest.is_some() {
                &mut vms
            } else {
                &mut other_vms
            }
            .push(id);
        }
        HostSummary {
            cordoned: self.fleet.is_cordoned(host),
            stale: !self.fleet.infra_presence(&host.infra).synced,
            vms,
            other_vms,
            evacuations: self
                .ledger
                .live_of_host(host)
                .filter(|entry| entry.stored && entry.base.is_active())
                .map(|entry| &entry.base)
                .collect(),
        }
    }

    pub fn vm_count(&self, infra: &InfraName) -> usize {
        self.fleet.vms_of(infra).count()
    }

    pub fn node_count(&self, guest: &GuestId) -> usize {
        self.fleet
            .guests
            .get(guest)
            .map_or(0, |guest| guest.nodes.len())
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
            .map(|state| state.control.clone())
            .unwrap_or_default()
    }

    pub fn pause(&self, infra: &InfraName) -> Option<&Order> {
        self.infras.get(infra)?.control.pause.as_ref()
    }

    pub fn breaker_is_open(&self, infra: &InfraName) -> bool {
        self.infras
            .get(infra)
            .is_some_and(|state| state.breaker.is_open(&self.settings, None))
    }

    pub(crate) fn breaker_stops(&self, record: &Record) -> bool {
        match self.infras.get(&record.spec.infra) {
            Some(state) => state.breaker.is_open(&self.settings, Some(record)),
            None => false,
        }
    }

    pub(crate) fn line_moved_at(&self, host: &HostId) -> Option<Timestamp> {
        let limits = self.fleet.infras.get(&host.infra)?.limits;
        self.infras
            .get(&host.infra)?
            .pacing
            .moved_at(&host.name, limits)
    }

    pub fn rules(&self, guest: &GuestId) -> Arc<Rules> {
        let mut cache = self.rules.borrow_mut();
        cache
            .entry(guest.clone())
            .or_insert_with(|| Arc::new(Rules::resolve(&self.policies, guest)))
            .clone()
    }

    /// Whether `vm` may be a node of `guest` (invariant 8).
    pub(crate) fn admits(&self, guest: &GuestId, vm: &VmId) -> bool {
        self.rules(guest)
            .admits(guest, vm, &self.settings.home_infra)
    }

    /// The VMs that name `guest`, and may.
    pub(crate) fn members(&self, guest: &GuestId) -> impl Iterator<Item = (&VmId, &Vm)> {
        let rules = self.rules(guest);
        let ids = self
            .fleet
            .vms_by_guest
            .get(guest)
            .filter(move |id| rules.admits(guest, id, &self.settings.home_infra));
        ids.filter_map(|id| self.fleet.vms.get_key_value(id))
    }

    /// Why nothing may be done about the VM of `spec`, if that is so.
    pub(crate) fn only_observed(&self, spec: &Spec) -> Option<Reason> {
        let rules = self.rules(&spec.guest);
        let fenced = |id| {
            self.fleet
                .machines
                .get(&id)
                .is_some_and(|machine| machine.fence == Fence::InForce)
        };
        if rules.mode == Mode::Observe {
            Some(Reason::Observing)
        } else {
            (rules.unfenced == Mode::Observe && !spec.machine().is_none_or(fenced))
                .then_some(Reason::Unfenced)
        }
    }

    /// Whether the VMI is deleted when the drain window ends, drained or not.
    pub(crate) fn forces(&self, record: &Record) -> bool {
        record.status.is_forced()
            || self.rules(&record.spec.guest).on_drain_timeout == OnDrainTimeout::Force
    }

    /// Whether Cluster API has had its say about a VM, or has had the time to.
    pub(crate) fn machine_is_in_view(&self, machine: Option<&MachineId>) -> bool {
        machine.is_none_or(|id| {
            let probed = self
                .fleet
                .machines
                .get(id)
                .is_none_or(|machine| machine.fence != Fence::Unknown);
            self.fleet.machines_overdue || (self.fleet.machines_synced && probed)
        })
    }

    /// The spec that an evacuation of this VM would have now, if it is Decant's, marked and running.
    pub(crate) fn spec_for(&self, id: &VmId, vm: &Vm) -> Option<Spec> {
        vm.vmi
            .as_ref()
            .filter(|vmi| vmi.mark.is_some() && vmi.is_live())?;
        self.spec_if_marked(id, vm)
    }

    pub(crate) fn spec_if_marked(&self, id: &VmId, vm: &Vm) -> Option<Spec> {
        let vmi = vm.vmi.as_ref()?;
        let latest = self
            .ledger
            .of_vm(id)
            .map(|entry| entry.base.spec.attempt)
            .max();
        Some(Spec {
            infra: id.infra.clone(),
            host: vmi.host.clone()?,
            guest: vm.guest.clone()?,
            vmi: VmiRef {
                namespace: id.namespace.clone(),
                name: id.name.clone(),
                uid: vmi.uid.clone(),
            },
            attempt: latest.map_or(1, |attempt| attempt.saturating_add(1)),
            machine: vm.capk_machine.clone(),
        })
    }

    /// An unfinished VMIM of ours that no stored record names, or that one followed and gave up on.
    pub(crate) fn stray_migration<'a>(&self, id: &VmId, vm: &'a Vm) -> Option<&'a Migration> {
        let named = |name: &String| {
            let stored = || self.ledger.of_vm(id).map(|entry| &entry.base.status);
            let gave_up =
                |status: &Status| status.phase >= Phase::Waiting && status.phase != Phase::Migrated;
            stored().any(|status| status.migration.as_ref() == Some(name))
                && !stored().any(|status| status.followed.as_ref() == Some(name) && gave_up(status))
        };
        vm.unfinished_migrations()
            .find(|it| is_our_migration(&it.name) && !it.withdrawn && !named(&it.name))
    }

    /// A record already stands for this VMI's mark.
    pub(crate) fn is_covered(&self, spec: &Spec) -> bool {
        self.ledger
            .of_vm(&spec.vm())
            .flat_map(|entry| entry.versions())
            .any(|record| {
                record.spec.vmi.uid == spec.vmi.uid
                    && (record.is_active() || record.status.left_mark.is_some())
            })
    }
}
