//! One guest: its nodes, its VMs and its Machines, matched to each other.
//!
//! A tenant decides how many Nodes there are and how often they change, so the counts that the
//! budget needs are kept up to date with each change instead of being made for each question.

use std::{collections::BTreeSet, sync::Arc};

use imbl::{OrdMap, OrdSet};
use jiff::Timestamp;

use super::matching::{Nodes, keys_of_vm};
use crate::{
    EvacuationId, NodeName, VmId,
    index::{Index, put, set_member},
    machine::{Machine, MachineId},
    policy::Rules,
    view::{GuestUpdate, Node, Owner, Presence, Vm},
};

#[derive(Clone, Debug)]
pub(crate) struct GuestView {
    pub presence: Presence,
    pub rules: Arc<Rules>,
    /// Empty while its agent is away.
    pub nodes: Nodes,
    /// The VMs that name this guest, and may (invariant 8).
    pub members: OrdMap<VmId, Member>,
    pub machines: OrdMap<MachineId, Arc<Machine>>,
    pub counts: Counts,
    /// Each pool's Machines, oldest first, without those that we have detached.
    pub pools: Index<String, (Timestamp, MachineId)>,
    /// How many each pool asks for.
    pub replicas: OrdMap<String, usize>,
    pub vms_by_node: Index<NodeName, VmId>,
    pub vms_by_machine: Index<MachineId, VmId>,
    pub nodes_by_cordon: Index<EvacuationId, NodeName>,
    /// Whom a Node's change may concern. Most of a VM's keys have the same text, and so one entry.
    vms_by_key: Index<Arc<str>, VmId>,
}

#[derive(Clone, Debug)]
pub(crate) struct Member {
    pub vm: Arc<Vm>,
    pub node: Option<NodeName>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Counts {
    /// Not Ready, cordoned, or without a running VM: a Node stays Ready for the better part of a
    /// minute after its VM has stopped.
    pub down_nodes: OrdSet<NodeName>,
    /// Those with the control-plane role or the etcd role.
    pub control_plane_nodes: OrdSet<NodeName>,
    pub etcd_nodes: OrdSet<NodeName>,
    /// The nodes that carry our cordon or our notice.
    pub signed_nodes: OrdSet<NodeName>,
    /// The VMs that nobody is stopping.
    pub wanted_vms: OrdSet<VmId>,
    /// Those of them that are not up.
    pub down_vms: OrdSet<VmId>,
    pub control_plane_vms: OrdSet<VmId>,
    /// The wanted VMs that no single node fits.
    pub nodeless_vms: OrdSet<VmId>,
    /// The Machines that nobody is deleting.
    pub wanted_machines: OrdSet<MachineId>,
    /// Those of them that have had no Node yet.
    pub joining_machines: OrdSet<MachineId>,
    /// Those of them that no VM names.
    pub vmless_machines: OrdSet<MachineId>,
    pub deleting_machines: OrdSet<MachineId>,
    pub control_plane_machines: OrdSet<MachineId>,
    pub detached_machines: OrdSet<MachineId>,
}

/// What a change has reached.
#[derive(Default)]
pub(crate) struct Touched {
    pub vms: BTreeSet<VmId>,
    pub nodes: BTreeSet<NodeName>,
}

impl GuestView {
    pub fn new(presence: Presence, rules: Arc<Rules>) -> Self {
        Self {
            presence,
            rules,
            nodes: Nodes::default(),
            members: OrdMap::new(),
            machines: OrdMap::new(),
            counts: Counts::default(),
            vms_by_machine: Index::default(),
            pools: Index::default(),
            replicas: OrdMap::new(),
            vms_by_node: Index::default(),
            nodes_by_cordon: Index::default(),
            vms_by_key: Index::default(),
        }
    }

    /// The one node that fits a member.
    pub fn node_of(&self, vm: &VmId) -> Option<(&NodeName, &Node)> {
        let name = self.members.get(vm)?.node.as_ref()?;
        Some((name, self.nodes.get(name)?))
    }

    pub fn machine_of(&self, vm: &Vm) -> Option<&Machine> {
        self.machines.get(&vm.machine()?).map(Arc::as_ref)
    }

    /// Where a control plane reports on its etcd members, one that has no report yet is not up.
    pub fn etcd_is_well(&self, machine: &Machine) -> bool {
        let mut peers = self.counts.control_plane_machines.iter();
        let reported = machine.kubeadm && peers.any(|id| self.machines[id].etcd_healthy.is_some());
        machine.etcd_healthy.unwrap_or(!reported)
    }

    /// The running VM of a Machine that is well and that nobody is deleting.
    pub fn vm_up_for(&self, id: &MachineId) -> Option<&VmId> {
        self.machines
            .get(id)
            .filter(|it| !it.deleting && self.etcd_is_well(it))?;
        self.vms_by_machine
            .get(id)
            .find(|vm| self.members[*vm].vm.is_up())
    }

    /// The VM's node if it is Ready, unless our cordon shows that to be from the boot of an earlier VMI.
    pub fn ready_node_of(&self, id: &VmId) -> Option<&Node> {
        let (_, node) = self.node_of(id)?;
        let vm = &self.members.get(id)?.vm;
        let mut cordon = node.cordon.iter();
        let is_stale = cordon.any(|it| it.boot_id == node.boot_id && vm.runs_another_than(&it.vmi));
        (node.ready && !is_stale).then_some(node)
    }

    pub fn has_down_vm(&self, node: &NodeName) -> bool {
        let mut members = self
            .vms_by_node
            .get(node)
            .filter_map(|id| self.members.get(id));
        members.any(|member| !member.vm.is_up())
    }

    pub fn set_nodes(&mut self, update: GuestUpdate) -> Touched {
        let mut touched = Touched::default();
        let mut keys = BTreeSet::new();
        for (name, node) in update {
            for (node, present) in [(self.nodes.get(&name), false), (node.as_ref(), true)] {
                if let Some(cordon) = node.and_then(|node| node.cordon.as_ref()) {
                    self.nodes_by_cordon.set(&cordon.evacuation, &name, present);
                }
            }
            keys.extend(self.nodes.set(&name, node));
            touched.vms.extend(self.vms_by_node.get(&name).cloned());
            touched.nodes.insert(name);
        }
        let candidates = keys.iter().flat_map(|key| self.vms_by_key.get(&key.text()));
        for id in candidates.cloned().collect::<BTreeSet<_>>() {
            let vm = self.members.get(&id).map(|member| member.vm.clone());
            touched.nodes.extend(self.set_vm(&id, vm));
            touched.vms.insert(id);
        }
        for name in &touched.nodes {
            self.count_node(name);
        }
        touched
    }

    /// Adds, replaces or removes a member, and returns the nodes that it had and has.
    pub fn set_vm(&mut self, id: &VmId, vm: Option<Arc<Vm>>) -> Vec<NodeName> {
        let wanted = vm.clone().filter(|vm| vm.owner != Owner::Stopping);
        let counts = &mut self.counts;
        set_member(&mut counts.wanted_vms, id, wanted.is_some());
        set_member(
            &mut counts.down_vms,
            id,
            wanted.as_ref().is_some_and(|vm| !vm.is_up()),
        );
        let labelled = vm.as_ref().is_some_and(|vm| vm.control_plane);
        set_member(&mut counts.control_plane_vms, id, labelled);

        let new = vm.map(|vm| Member {
            node: self.nodes.find(id, &vm).cloned(),
            vm,
        });
        let nodeless = wanted.is_some() && new.as_ref().is_some_and(|it| it.node.is_none());
        set_member(&mut self.counts.nodeless_vms, id, nodeless);
        let old = put(&mut self.members, id, new.clone());
        let keys =
            |member: &Option<Member>| member.as_ref().map(|it| keys_of_vm(id, &it.vm).concat());
        let (old_keys, new_keys) = (keys(&old), keys(&new));
        if old_keys != new_keys {
            old_keys
                .iter()
                .flatten()
                .for_each(|key| self.vms_by_key.set(&key.text(), id, false));
            new_keys
                .iter()
                .flatten()
                .for_each(|key| self.vms_by_key.set(&key.text(), id, true));
        }
        let mut nodes = Vec::new();
        for (member, present) in [(old, false), (new, true)] {
            let Some(Member { vm, node }) = member else {
                continue;
            };
            if let Some(machine) = vm.machine() {
                self.vms_by_machine.set(&machine, id, present);
                self.count_vmless(&machine);
            }
            if let Some(name) = node {
                self.vms_by_node.set(&name, id, present);
                nodes.push(name);
            }
        }
        nodes.dedup();
        nodes.iter().for_each(|name| self.count_node(name));
        nodes
    }

    pub fn set_machine(&mut self, id: &MachineId, new: Option<Arc<Machine>>) {
        let is = |test: fn(&Machine) -> bool| new.as_deref().is_some_and(test);
        set_member(&mut self.counts.wanted_machines, id, is(|it| !it.deleting));
        set_member(
            &mut self.counts.joining_machines,
            id,
            is(|it| it.joining && !it.deleting),
        );
        set_member(&mut self.counts.deleting_machines, id, is(|it| it.deleting));
        set_member(
            &mut self.counts.control_plane_machines,
            id,
            is(|it| it.control_plane),
        );
        set_member(
            &mut self.counts.detached_machines,
            id,
            is(|it| it.detachment.is_some()),
        );
        self.count_vmless(id);
        let old = put(&mut self.machines, id, new.clone());
        for (machine, present) in [(old, false), (new, true)] {
            if let Some(Machine {
                pool: Some(pool),
                created,
                detachment: None,
                ..
            }) = machine.as_deref()
            {
                self.pools.set(pool, &(*created, id.clone()), present);
            }
        }
    }

    fn count_vmless(&mut self, id: &MachineId) {
        let vmless = self.counts.wanted_machines.contains(id) && !self.vms_by_machine.has(id);
        set_member(&mut self.counts.vmless_machines, id, vmless);
    }

    fn count_node(&mut self, name: &NodeName) {
        let is = |test: &dyn Fn(&Node) -> bool| self.nodes.get(name).is_some_and(test);
        let down = is(&|node| !node.ready || node.cordoned || self.has_down_vm(name));
        let control_plane = is(&|node| node.control_plane || node.etcd);
        let etcd = is(&|node| node.etcd);
        let signed = is(&|node| node.cordon.is_some() || node.announced);
        set_member(&mut self.counts.down_nodes, name, down);
        set_member(&mut self.counts.control_plane_nodes, name, control_plane);
        set_member(&mut self.counts.etcd_nodes, name, etcd);
        set_member(&mut self.counts.signed_nodes, name, signed);
    }
}
