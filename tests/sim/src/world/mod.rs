//! The truth: infra clusters with KubeVirt, guests with their kubelets, and Cluster API.
//!
//! Things are numbered by their place in [`World`]'s lists, from which nothing is ever removed.
//! Whatever is changed is noted in [`World::changes`], from where the watches take it.

mod build;
mod guest;
mod host;
mod kubevirt;
mod machine;
mod migration;
mod room;
mod surge;

use std::collections::BTreeMap;

use decant_core::{
    GuestId, HostId, InfraName, NodeName, VmId, VmiUid,
    machine::MachineId,
    view::{self, MigrationLimits},
};

pub use self::{
    machine::Machine,
    migration::{Stage, Vmim, VmimId},
    room::Room,
};
use crate::{
    agenda::{Agenda, Ms},
    terms::PlainPolicy,
};

#[derive(Default)]
pub struct World {
    pub infras: Vec<Infra>,
    pub hosts: Vec<Host>,
    pub guests: Vec<Guest>,
    pub vms: Vec<Vm>,
    pub changes: Vec<Change>,
    /// Whatever can work does, and in good time.
    pub faultless: bool,
}

pub struct Infra {
    pub name: InfraName,
    pub limits: MigrationLimits,
    /// Its KubeVirt has `evacuate/cancel`.
    pub clears_marks: bool,
    /// Its actuator may read hosts.
    pub shows_hosts: bool,
    /// It may read their pods too, and so checks for room.
    pub checks_room: bool,
    /// Every migration fails.
    pub broken: bool,
}

#[derive(Default)]
pub struct Host {
    pub id: HostId,
    pub infra: usize,
    pub cordoned: bool,
    /// `kubectl drain` is running, and marks every VMI on it.
    pub draining: bool,
    /// How many VMIs it can hold. All are of one size.
    pub capacity: usize,
    /// Its Node is not Ready. Its VMs run on, as when only the kubelet has failed.
    pub down: bool,
    rebooting: bool,
    pub boots: u32,
    pub mark: Option<view::HostMark>,
    signalled_boot: Option<u32>,
}

pub struct Guest {
    pub id: GuestId,
    pub terms: PlainPolicy,
    pub nodes: BTreeMap<NodeName, Node>,
    /// Its cloud provider deletes the Node of a VM that is down.
    pub deletes_nodes: bool,
    /// Its tenant has at some time written Nodes that are not true.
    pub forged: bool,
    /// A ResourceQuota admits no migration's target pod.
    pub quota_full: bool,
    /// After how long a MachineHealthCheck deletes the Machine of a node that is down.
    pub health_check: Option<Ms>,
    /// A KubeadmControlPlane owns its members' Machines.
    pub kubeadm: bool,
    /// Its pools make no Machines.
    pub paused: bool,
}

#[derive(Clone)]
pub struct Node {
    pub shown: view::Node,
    pub version: u64,
    pub notice: Option<String>,
    pub has_pods: bool,
    /// A PodDisruptionBudget allows no eviction.
    pub blocked: bool,
    /// The tenant cordoned it, and nothing suggests that the cordon is Decant's or CAPK's.
    pub tenants_cordon: bool,
}

#[derive(Clone)]
pub struct Vm {
    pub id: VmId,
    pub infra: usize,
    pub guest: usize,
    /// Its labels name its guest.
    pub labelled: bool,
    /// KubeVirt itself evacuates it, and it is nobody's node.
    pub neighbour: bool,
    /// The place in its guest that it fills: the first VM to have filled it.
    pub seat: usize,
    /// Its pool was scaled down, and no longer asks for this seat.
    pub retired: bool,
    /// Its labels and its Node say so.
    pub control_plane: bool,
    /// It holds a member of etcd. Without `control_plane`, only its Node's role says so.
    pub etcd: bool,
    /// That member does not run, though the node may be Ready.
    pub etcd_dead: bool,
    pub address: Address,
    /// The Node that its kubelet registers. An intruder from another namespace has none.
    pub node: Option<NodeName>,
    pub naming: Naming,
    pub run: Run,
    /// A person has stopped it.
    pub stopped: bool,
    /// The VirtualMachine is deleted.
    pub removed: bool,
    pub start_requested: bool,
    pub migratable: bool,
    /// A hotplugged volume keeps it from migrating until its node is drained.
    pub hotplug: bool,
    /// Its pods dirty its memory faster than a migration copies it.
    pub busy: bool,
    /// When KubeVirt gives up on a migration, or switches it to post-copy.
    pub migration_timeout: Ms,
    /// KubeVirt is changing its volumes, and would not start it again.
    pub changing_volumes: bool,
    /// What the infra actuator has last worked out.
    pub room: Room,
    /// Decant has deleted its VMI, and there is no new one yet.
    pub restarting: bool,
    pub pinned: Option<usize>,
    pub disks_missing: bool,
    pub ephemeral: bool,
    /// Its kubelet comes up after a boot.
    pub rejoins: bool,
    pub vmi: Option<Vmi>,
    pub vmims: Vec<Vmim>,
    /// Present for CAPK's VMs, and outlasts the Machine.
    pub machine_id: Option<MachineId>,
    pub machine: Option<Machine>,
    /// CAPK has at some time said that it cordoned the node.
    pub capk_cordoned: bool,
}

/// What a restart does to a VM's address.
#[derive(Clone, Copy, PartialEq)]
pub enum Address {
    Kept,
    /// It is kept, and nothing says so.
    Uncertain,
    Changes,
}

/// What ties a Node to its VM.
#[derive(Clone, Copy, PartialEq)]
pub enum Naming {
    ProviderId,
    Name,
    Hostname,
    Annotation,
    Nothing,
    /// A second Node has the same provider ID.
    Twice,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Run {
    Always,
    Manual,
    /// A VMI without a VirtualMachine.
    Bare,
}

#[derive(Clone)]
pub struct Vmi {
    pub uid: VmiUid,
    pub version: u64,
    pub host: Option<usize>,
    pub mark: Option<usize>,
    pub marked_at: Ms,
    pub descheduled: bool,
    /// The scheduler has found no host for it.
    pub unschedulable: bool,
    pub ready: bool,
    pub terminating: bool,
    /// Its operating system has shut down.
    pub finished: bool,
    /// The VMIM that its migrationState names, and whether that is still under way.
    pub migration: Option<VmimId>,
    pub migrating: bool,
    pub post_copy: bool,
}

#[derive(Clone, PartialEq)]
pub enum Change {
    Host(usize),
    /// The VirtualMachine or its VMI.
    Vm(usize),
    Vmims(usize),
    Node(usize, NodeName),
    Machine(usize),
    /// How many Machines the pools of this guest ask for.
    Pools(usize),
    /// No watch that is modelled shows it.
    Pods,
}

/// What a controller does next. One that no longer fits how things stand does nothing.
pub enum Event {
    Evict(usize),
    /// One eviction, by the infra actuator.
    EvictOnce(usize),
    Reboot(usize),
    HostUp(usize),
    /// A MachineSet removes the Machines that it has too many of.
    TrimPools(usize),
    /// KubeVirt acts on a VirtualMachine that was stopped or deleted.
    Stop(usize),
    Start(usize),
    Boot(usize, VmiUid),
    Terminated(usize, VmiUid),
    /// The VMIM of this name leaves this stage.
    Advance(usize, String, Stage),
    Join(usize, VmiUid),
    MissHeartbeats(usize),
    /// The volume of a drained node detaches.
    Detach(usize),
    /// Cluster API goes on deleting the VM's Machine.
    RemoveMachine(usize),
    HealthCheck(usize),
    FillPools(usize),
    /// A tool drains the host, and has this many more tries after it has timed out.
    Drain(usize, u8),
    DrainTimesOut(usize, u8),
}

impl World {
    pub fn handle(&mut self, event: Event, agenda: &mut Agenda) {
        match event {
            Event::Evict(vm) => self.evict(vm, agenda),
            Event::EvictOnce(vm) => self.evict_once(vm, agenda),
            Event::Reboot(host) => self.reboot(host, agenda),
            Event::HostUp(host) => self.host_up(host, agenda),
            Event::TrimPools(guest) => self.trim_pools(guest, agenda),
            Event::Stop(vm) if self.vms[vm].stopped => self.delete_vmi(vm, agenda),
            Event::Stop(_) => {}
            Event::Start(vm) => self.start(vm, agenda),
            Event::Boot(vm, uid) => self.boot(vm, &uid, agenda),
            Event::Terminated(vm, uid) => self.terminated(vm, &uid, agenda),
            Event::Advance(vm, name, stage) => self.advance(vm, &name, stage, agenda),
            Event::Join(vm, uid) => self.join(vm, &uid, agenda),
            Event::MissHeartbeats(vm) => self.miss_heartbeats(vm, agenda),
            Event::Detach(vm) => self.edit_vm(vm).hotplug = false,
            Event::RemoveMachine(vm) => self.remove_machine(vm, agenda),
            Event::HealthCheck(vm) => self.check_health(vm, agenda),
            Event::FillPools(guest) => self.fill_pools(guest, agenda),
            Event::Drain(host, tries) => self.try_drain(host, tries, agenda),
            Event::DrainTimesOut(host, tries) => self.time_out(host, tries, agenda),
        }
    }

    /// Works out all that follows at once from the changes so far.
    pub fn derive(&mut self, agenda: &mut Agenda) {
        self.hand_out_room();
        (0..self.vms.len()).for_each(|vm| self.update_machine_status(vm, agenda));
    }

    pub fn vm_of(&self, guest: usize, node: &NodeName) -> Option<usize> {
        (self.vms.iter()).position(|vm| vm.guest == guest && vm.node.as_ref() == Some(node))
    }

    pub fn node_of(&self, vm: usize) -> Option<&Node> {
        let vm = &self.vms[vm];
        self.guests[vm.guest].nodes.get(vm.node.as_ref()?)
    }

    fn changed(&mut self, change: Change) {
        if !self.changes.contains(&change) {
            self.changes.push(change);
        }
    }

    pub fn edit_vm(&mut self, vm: usize) -> &mut Vm {
        self.changed(Change::Vm(vm));
        &mut self.vms[vm]
    }

    pub fn edit_vmi(&mut self, vm: usize, edit: impl FnOnce(&mut Vmi)) {
        if let Some(vmi) = &mut self.edit_vm(vm).vmi {
            vmi.version += 1;
            edit(vmi);
        }
    }

    pub fn find_vm(&self, id: &VmId) -> Option<usize> {
        self.vms.iter().position(|vm| vm.id == *id)
    }

    pub fn find_host(&self, id: &HostId) -> Option<usize> {
        self.hosts.iter().position(|host| host.id == *id)
    }

    pub fn find_guest(&self, id: &GuestId) -> Option<usize> {
        self.guests.iter().position(|guest| guest.id == *id)
    }
}

impl Vm {
    /// Its VMI, unless that is on its way out.
    pub fn live(&self) -> Option<&Vmi> {
        self.vmi.as_ref().filter(|vmi| !vmi.terminating)
    }

    pub fn is_up(&self) -> bool {
        self.live().is_some_and(|vmi| vmi.ready)
    }

    /// If its VMI went, another could run.
    pub fn can_start(&self) -> bool {
        self.is_wanted() && !self.disks_missing && !self.changing_volumes
    }

    /// KubeVirt admits a migration of it.
    pub fn is_migratable(&self) -> bool {
        self.migratable && !self.hotplug
    }

    pub fn address_of(&self, vmi: &Vmi) -> String {
        match self.address {
            Address::Kept | Address::Uncertain => self.id.to_string(),
            Address::Changes => vmi.uid.to_string(),
        }
    }

    pub fn host(&self) -> Option<usize> {
        self.vmi.as_ref()?.host
    }

    /// It has a VirtualMachine that nobody has stopped or deleted.
    pub fn is_wanted(&self) -> bool {
        self.run != Run::Bare && !self.stopped && !self.removed
    }
}
