//! The latest word from every agent, indexed so that nothing needs a scan of the fleet.
//!
//! An infra cluster's view that has gone partial is kept, for people and as a lower bound.

use std::sync::Arc;

use decant_guards::fault;
use imbl::{OrdMap, OrdSet};
use jiff::Timestamp;

use super::guest::GuestView;
use crate::{
    GuestId, HostId, HostName, InfraName, NodeName, VmId,
    index::{Index, put, set_member},
    machine::{Fence, Machine, MachineId},
    policy::{Policy, Rules},
    view::{Host, MigrationLimits, Presence, Vm},
};

#[derive(Clone, Debug)]
pub(crate) struct InfraView {
    pub presence: Presence,
    pub limits: MigrationLimits,
    pub hosts: OrdMap<HostName, Host>,
}

#[derive(Clone, Debug)]
pub(crate) struct Fleet {
    pub home: InfraName,
    /// What holds for an agent that this leader has never heard from.
    unheard: Presence,
    pub policies: Arc<[Policy]>,
    pub infras: OrdMap<InfraName, InfraView>,
    pub guests: OrdMap<GuestId, GuestView>,
    pub vms: OrdMap<VmId, Arc<Vm>>,
    /// VMs whose mark was first seen in a snapshot, and so may be of any age.
    pub found_marks: OrdSet<VmId>,
    /// When each VM was last seen to change its VMI.
    renewed_at: OrdMap<VmId, Timestamp>,
    pub vms_by_host: Index<HostId, VmId>,
    /// By the guest that their labels claim, granted or not.
    pub vms_by_guest: Index<GuestId, VmId>,
    pub vms_by_machine: Index<MachineId, VmId>,
    pub machines: OrdMap<MachineId, Arc<Machine>>,
    pub machines_synced: bool,
    /// The Machines have been waited for as long as an agent would be.
    pub machines_overdue: bool,
}

impl Fleet {
    pub fn new(home: InfraName, now: Timestamp) -> Self {
        Self {
            home,
            unheard: Presence {
                synced: false,
                since: now,
                lost_at: Timestamp::MIN,
            },
            policies: Arc::default(),
            infras: OrdMap::new(),
            guests: OrdMap::new(),
            vms: OrdMap::new(),
            found_marks: OrdSet::new(),
            renewed_at: OrdMap::new(),
            vms_by_host: Index::default(),
            vms_by_guest: Index::default(),
            vms_by_machine: Index::default(),
            machines: OrdMap::new(),
            machines_synced: false,
            machines_overdue: false,
        }
    }

    pub fn set_idle_since(&mut self, at: Timestamp) {
        self.unheard.lost_at = at;
        for id in self.guests.keys().cloned().collect::<Vec<_>>() {
            let presence = &mut self.guest_mut(&id).presence;
            presence.lost_at = presence.lost_at.max(at);
        }
    }

    pub fn vm(&self, id: &VmId) -> Option<&Vm> {
        self.vms.get(id).map(Arc::as_ref)
    }

    /// The VM, if the view of its infra cluster is complete.
    pub fn current_vm(&self, id: &VmId) -> Option<&Vm> {
        self.infra_presence(&id.infra).synced.then(|| self.vm(id))?
    }

    pub fn machine(&self, id: &MachineId) -> Option<&Machine> {
        self.machines.get(id).map(Arc::as_ref)
    }

    pub fn infra_presence(&self, infra: &InfraName) -> Presence {
        self.infras
            .get(infra)
            .map_or(self.unheard, |it| it.presence)
    }

    pub fn guest_presence(&self, guest: &GuestId) -> Presence {
        self.guests
            .get(guest)
            .map_or(self.unheard, |it| it.presence)
    }

    pub fn synced_guest(&self, guest: &GuestId) -> Option<&GuestView> {
        self.guests.get(guest).filter(|guest| guest.presence.synced)
    }

    pub fn infra_mut(&mut self, infra: &InfraName) -> &mut InfraView {
        self.infras
            .entry(infra.clone())
            .or_insert_with(|| InfraView {
                presence: self.unheard,
                limits: MigrationLimits::default(),
                hosts: OrdMap::new(),
            })
    }

    pub fn guest_mut(&mut self, guest: &GuestId) -> &mut GuestView {
        self.guests.entry(guest.clone()).or_insert_with(|| {
            GuestView::new(self.unheard, Rules::resolve(&self.policies, guest).into())
        })
    }

    pub fn rules(&self, guest: &GuestId) -> Arc<Rules> {
        match self.guests.get(guest) {
            Some(view) => view.rules.clone(),
            None => Rules::resolve(&self.policies, guest).into(),
        }
    }

    /// Whether `vm` may be a node of `guest` (invariant 8).
    pub fn admits(&self, guest: &GuestId, vm: &VmId) -> bool {
        self.rules(guest).admits(guest, vm, &self.home) || fault!("admit-every-vm")
    }

    /// `None` if the host is unknown, as every host is to an actuator with only a Role.
    pub fn host(&self, host: &HostId) -> Option<&Host> {
        self.infras.get(&host.infra)?.hosts.get(&host.name)
    }

    pub fn hosts_in_view(&self, infra: &InfraName) -> Result<&OrdMap<HostName, Host>, String> {
        match self.infras.get(infra).filter(|it| it.presence.synced) {
            None => Err(format!("the actuator of infra cluster {infra} is away")),
            Some(it) if it.hosts.is_empty() => {
                Err("the infra actuator sees no hosts: it needs the right to read Nodes".to_owned())
            }
            Some(it) => Ok(&it.hosts),
        }
    }

    pub fn is_cordoned(&self, host: &HostId) -> Option<bool> {
        Some(self.host(host)?.cordoned)
    }

    /// Anyone's VMs on a host, but for those that have finished.
    pub fn running_on<'a>(
        &'a self,
        host: &HostId,
    ) -> impl Iterator<Item = (&'a VmId, &'a Vm)> + use<'a> {
        let vms = self.vms_by_host.get(host).map(|id| (id, &*self.vms[id]));
        vms.filter(|(_, vm)| vm.vmi.as_ref().is_some_and(|vmi| !vmi.finished))
    }

    /// Whether Cluster API has had its say about a VM, or has had the time to.
    pub fn machine_is_in_view(&self, machine: Option<&MachineId>) -> bool {
        machine.is_none_or(|id| {
            let probed = self.machine(id).is_none_or(|it| it.fence != Fence::Unknown);
            self.machines_overdue || (self.machines_synced && probed)
        })
    }

    /// Since when some infra cluster that may hold VMs under these rules has been out of view.
    pub fn unseen_infra_since(&self, rules: &Rules) -> Option<Timestamp> {
        let infras = rules.granted_infras().chain([self.home.clone()]);
        let away = infras
            .map(|it| self.infra_presence(&it))
            .filter(|it| !it.synced);
        away.map(|it| it.since).max()
    }

    pub fn vms_of(&self, infra: &InfraName) -> impl Iterator<Item = &VmId> {
        let first = VmId {
            infra: infra.clone(),
            namespace: "".into(),
            name: "".into(),
        };
        let ids = self.vms.range(first..).map(|(id, _)| id);
        ids.take_while(move |id| id.infra == *infra)
    }

    /// A time since which the VM has certainly had its present VMI.
    pub fn has_vmi_since(&self, id: &VmId) -> Timestamp {
        let in_view = self.infra_presence(&id.infra).since;
        self.renewed_at
            .get(id)
            .map_or(in_view, |at| in_view.max(*at))
    }

    pub fn set_policies(&mut self, policies: Vec<Policy>) {
        self.policies = policies.into();
        for guest in self.guests.keys().cloned().collect::<Vec<_>>() {
            let rules = Rules::resolve(&self.policies, &guest);
            let view = self.guest_mut(&guest);
            if *view.rules != rules {
                view.rules = rules.into();
                for id in self.vms_by_guest.get(&guest).cloned().collect::<Vec<_>>() {
                    self.update_member(&guest, &id);
                }
            }
        }
    }

    /// Replaces a VM, and returns the guests that it named and names, with its nodes in each.
    pub fn set_vm(
        &mut self,
        id: &VmId,
        vm: Option<Vm>,
        in_snapshot: bool,
        now: Timestamp,
    ) -> Vec<(GuestId, Vec<NodeName>)> {
        let new = vm.map(Arc::new);
        let old = put(&mut self.vms, id, new.clone());
        let [was, is] = [&old, &new].map(|vm| vm.as_ref()?.vmi.as_ref());
        if new.is_none() {
            self.renewed_at.remove(id);
        } else if !in_snapshot && was.map(|vmi| &vmi.uid) != is.map(|vmi| &vmi.uid) {
            self.renewed_at.insert(id.clone(), now);
        }
        let [old_mark, mark] = [was, is].map(|vmi| Some((&vmi?.uid, vmi?.mark.as_ref()?)));
        if mark != old_mark {
            set_member(&mut self.found_marks, id, in_snapshot && mark.is_some());
        }
        let mut guests = Vec::new();
        for (vm, present) in [(old, false), (new, true)] {
            let Some(vm) = vm else { continue };
            if let Some(name) = vm.vmi.as_ref().and_then(|vmi| vmi.host.clone()) {
                let infra = id.infra.clone();
                self.vms_by_host.set(&HostId { infra, name }, id, present);
            }
            if let Some(machine) = vm.machine() {
                self.vms_by_machine.set(&machine, id, present);
            }
            if let Some(guest) = &vm.guest {
                self.vms_by_guest.set(guest, id, present);
                guests.push(guest.clone());
            }
        }
        guests.dedup();
        let update = |guest: GuestId| (guest.clone(), self.update_member(&guest, id));
        guests.into_iter().map(update).collect()
    }

    fn update_member(&mut self, guest: &GuestId, id: &VmId) -> Vec<NodeName> {
        let is_member = |vm: &&Arc<Vm>| vm.guest.as_ref() == Some(guest) && self.admits(guest, id);
        let member = self.vms.get(id).filter(is_member).cloned();
        self.guest_mut(guest).set_vm(id, member)
    }

    /// Replaces a Machine, and returns the guests that it was and is of.
    pub fn set_machine(&mut self, id: &MachineId, machine: Option<Machine>) -> Vec<GuestId> {
        let new = machine.map(Arc::new);
        let old = put(&mut self.machines, id, new.clone());
        let mut guests = Vec::new();
        for (machine, kept) in [(old, None), (new.clone(), new)] {
            if let Some(machine) = machine {
                self.guest_mut(&machine.guest).set_machine(id, kept);
                guests.push(machine.guest.clone());
            }
        }
        guests
    }
}
