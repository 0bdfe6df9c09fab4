//! The latest word from every agent, indexed so that nothing needs a scan of the fleet.
//!
//! A view that has gone partial is kept, for people and as a lower bound, and is marked so.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use crate::{
    GuestId, HostId, HostName, InfraName, NodeName, VmId,
    index::Index,
    machine::{Machine, MachineId},
    record::Spec,
    view::{GuestUpdate, MigrationLimits, Node, Vm},
};

/// Whether a view is complete, and since when that has been so or not.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Presence {
    pub synced: bool,
    pub since: Timestamp,
}

impl Presence {
    pub fn set(&mut self, synced: bool, now: Timestamp) {
        // An agent that keeps connecting without ever completing a snapshot stays away.
        if synced != self.synced {
            *self = Self { synced, since: now };
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Infra {
    pub presence: Presence,
    pub limits: MigrationLimits,
    /// Whether each host is cordoned.
    pub hosts: BTreeMap<HostName, bool>,
}

#[derive(Clone, Debug)]
pub(crate) struct Guest {
    pub presence: Presence,
    pub nodes: BTreeMap<NodeName, Node>,
    /// The nodes that carry our cordon or our notice.
    pub touched: BTreeSet<NodeName>,
}

impl Guest {
    pub fn update(&mut self, update: GuestUpdate) {
        for (name, node) in update {
            if node
                .as_ref()
                .is_some_and(|node| node.cordon.is_some() || node.announced)
            {
                self.touched.insert(name.clone());
            } else {
                self.touched.remove(&name);
            }
            match node {
                Some(node) => self.nodes.insert(name, node),
                None => self.nodes.remove(&name),
            };
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Fleet {
    /// What holds for an agent that this leader has never heard from.
    unheard: Presence,
    pub infras: BTreeMap<InfraName, Infra>,
    pub guests: BTreeMap<GuestId, Guest>,
    pub vms: BTreeMap<VmId, Vm>,
    /// VMs whose mark was first seen in a snapshot, and so may be of any age.
    pub found_marks: BTreeSet<VmId>,
    /// When each VM was last seen to change its VMI.
    renewed_at: BTreeMap<VmId, Timestamp>,
    pub vms_by_host: Index<HostId, VmId>,
    /// By the guest that their labels claim, granted or not.
    pub vms_by_guest: Index<GuestId, VmId>,
    pub vms_by_machine: Index<MachineId, VmId>,
    pub machines: BTreeMap<MachineId, Machine>,
    pub machines_by_guest: Index<GuestId, MachineId>,
    pub machines_synced: bool,
    /// The Machines have been waited for as long as an agent would be.
    pub machines_overdue: bool,
}

impl Fleet {
    pub fn new(now: Timestamp) -> Self {
        let unheard = Presence {
            synced: false,
            since: now,
        };
        Self {
            unheard,
            infras: BTreeMap::new(),
            guests: BTreeMap::new(),
            vms: BTreeMap::new(),
            found_marks: BTreeSet::new(),
            renewed_at: BTreeMap::new(),
            vms_by_host: Index::default(),
            vms_by_guest: Index::default(),
            vms_by_machine: Index::default(),
            machines: BTreeMap::new(),
            machines_by_guest: Index::default(),
            machines_synced: false,
            machines_overdue: false,
        }
    }

    pub fn infra_presence(&self, infra: &InfraName) -> Presence {
        self.infras
            .get(infra)
            .map_or(self.unheard, |infra| infra.presence)
    }

    pub fn guest_presence(&self, guest: &GuestId) -> Presence {
        self.guests
            .get(guest)
            .map_or(self.unheard, |guest| guest.presence)
    }

    pub fn synced_guest(&self, guest: &GuestId) -> Option<&Guest> {
        self.guests.get(guest).filter(|guest| guest.presence.synced)
    }

    pub fn infra_mut(&mut self, infra: &InfraName) -> &mut Infra {
        self.infras.entry(infra.clone()).or_insert_with(|| Infra {
            presence: self.unheard,
            limits: MigrationLimits::default(),
            hosts: BTreeMap::new(),
        })
    }

    pub fn guest_mut(&mut self, guest: &GuestId) -> &mut Guest {
        self.guests.entry(guest.clone()).or_insert_with(|| Guest {
            presence: self.unheard,
            nodes: BTreeMap::new(),
            touched: BTreeSet::new(),
        })
    }

    /// `None` if the host is unknown, as every host is to an actuator with only a Role.
    pub fn is_cordoned(&self, host: &HostId) -> Option<bool> {
        self.infras.get(&host.infra)?.hosts.get(&host.name).copied()
    }

    /// The Machine that an evacuation names, whichever guest it is of.
    pub fn machine_of(&self, spec: &Spec) -> Option<&Machine> {
        self.machines.get(&spec.machine()?)
    }

    pub fn vms_of(&self, infra: &InfraName) -> impl Iterator<Item = (&VmId, &Vm)> {
        let first = VmId {
            infra: infra.clone(),
            namespace: "".into(),
            name: "".into(),
        };
        self.vms
            .range(first..)
            .take_while(move |(id, _)| id.infra == *infra)
    }

    /// A time since which the VM has certainly had its present VMI.
    pub fn has_vmi_since(&self, id: &VmId) -> Timestamp {
        let in_view = self.infra_presence(&id.infra).since;
        self.renewed_at
            .get(id)
            .map_or(in_view, |at| in_view.max(*at))
    }

    /// Replaces a VM, and returns what it was.
    pub fn set_vm(
        &mut self,
        id: &VmId,
        vm: Option<Vm>,
        in_snapshot: bool,
        now: Timestamp,
    ) -> Option<Vm> {
        let old = self.vms.remove(id);
        let uid = |vm: &Option<Vm>| Some(vm.as_ref()?.vmi.as_ref()?.uid.clone());
        if vm.is_none() {
            self.renewed_at.remove(id);
        } else if !in_snapshot && uid(&vm) != uid(&old) {
            self.renewed_at.insert(id.clone(), now);
        }
        let mark = |vm: &Option<Vm>| {
            let vmi = vm.as_ref()?.vmi.as_ref()?;
            Some((vmi.uid.clone(), vmi.mark.clone()?))
        };
        if mark(&vm) != mark(&old) {
            if in_snapshot && mark(&vm).is_some() {
                self.found_marks.insert(id.clone());
            } else {
                self.found_marks.remove(id);
            }
        }
        if let Some(old) = &old {
            self.index_vm(id, old, false);
        }
        if let Some(vm) = vm {
            self.index_vm(id, &vm, true);
            self.vms.insert(id.clone(), vm);
        }
        old
    }

    fn index_vm(&mut self, id: &VmId, vm: &Vm, present: bool) {
        if let Some(name) = vm.vmi.as_ref().and_then(|vmi| vmi.host.clone()) {
            self.vms_by_host.set(
                &HostId {
                    infra: id.infra.clone(),
                    name,
                },
                id,
                present,
            );
        }
        if let Some(guest) = &vm.guest {
            self.vms_by_guest.set(guest, id, present);
        }
        if let Some(machine) = vm.machine() {
            self.vms_by_machine.set(&machine, id, present);
        }
    }

    pub fn set_machine(&mut self, id: &MachineId, machine: Option<Machine>) {
        if let Some(old) = self.machines.remove(id) {
            self.machines_by_guest.set(&old.guest, id, false);
        }
        if let Some(machine) = machine {
            self.machines_by_guest.set(&machine.guest, id, true);
            self.machines.insert(id.clone(), machine);
        }
    }
}
