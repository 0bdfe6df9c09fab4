//! A guest's disruption budget, counted once for all who ask (invariant 7).
//!
//! It is counted against the nodes that the guest should have. Cluster API and cloud providers delete
//! the Node of a VM that is down, so going by the Nodes alone a guest would seem whole as it shrank.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::OnceLock,
};

use decant_guards::fault;

use super::etcd::Etcd;
use crate::{EvacuationId, HostId, InfraName, NodeName, VmId, model::guest::GuestView};

/// An evacuation that holds one of the guest's slots.
#[derive(Clone, Debug)]
pub(crate) struct Holder {
    pub id: EvacuationId,
    pub vm: VmId,
    pub node: Option<NodeName>,
    pub control_plane: bool,
    /// Its delete is commanded or done, or its node has failed by itself.
    pub taken_down: bool,
    /// Its node is missing or someone else has cordoned it, so it would be down even if it gave its slot back.
    pub down_anyway: bool,
    /// Its successor is being made first, and is no loss to the guest while it starts.
    pub surging: bool,
    pub catching_up: bool,
    /// It cannot come back before this host is uncordoned.
    pub pinned_to: Option<HostId>,
}

impl Holder {
    /// Its Node, unless that has been deleted or was never found.
    pub fn present_node<'a>(&'a self, guest: &'a GuestView) -> Option<&'a NodeName> {
        let named = self
            .node
            .as_ref()
            .filter(|name| guest.nodes.get(name).is_some());
        named.or_else(|| Some(guest.node_of(&self.vm)?.0))
    }
}

/// Some of the holders. A VM that is evacuated again before it is back has two, and counts once.
#[derive(Debug, Default)]
pub(crate) struct Slots {
    pub vms: BTreeSet<VmId>,
    members: BTreeSet<VmId>,
}

impl<'a> FromIterator<&'a Holder> for Slots {
    fn from_iter<I: IntoIterator<Item = &'a Holder>>(holders: I) -> Self {
        let mut slots = Self::default();
        for holder in holders {
            slots.vms.insert(holder.vm.clone());
            slots
                .members
                .extend(holder.control_plane.then(|| holder.vm.clone()));
        }
        slots
    }
}

impl Slots {
    /// How many other VMs there are, and one of them.
    pub fn besides(&self, vm: &VmId) -> Option<(usize, VmId)> {
        let other = self.vms.iter().find(|it| *it != vm)?.clone();
        Some((self.vms.len() - usize::from(self.vms.contains(vm)), other))
    }

    pub fn member_besides(&self, vm: &VmId) -> Option<VmId> {
        self.members.iter().find(|it| *it != vm).cloned()
    }
}

#[derive(Debug)]
pub(crate) struct DisruptionBudget {
    pub holders: Vec<Holder>,
    pub held: Slots,
    pub taken_down: Slots,
    pub pinned_to: BTreeSet<HostId>,
    pub catching_up: Vec<Holder>,
    pub size: usize,
    pub limit: usize,
    /// Nodes that are down or missing without Decant's doing.
    pub others_down: usize,
    unseen_infras: BTreeSet<InfraName>,
    etcd: OnceLock<Etcd>,
    serving: OnceLock<BTreeMap<String, usize>>,
}

impl DisruptionBudget {
    pub fn count(
        guest: &GuestView,
        holders: Vec<Holder>,
        unseen_infras: BTreeSet<InfraName>,
    ) -> Self {
        let counts = &guest.counts;
        let held: Slots = holders.iter().collect();
        // What is there, how much of that is down by others' doing, and how many holders are not there.
        let (present, down, absent_holders);
        let mut missing = 0;
        if guest.presence.synced {
            let ours: BTreeMap<_, _> = holders
                .iter()
                .filter_map(|it| Some((&it.vm, it.present_node(guest)?)))
                .collect();
            let ours_down: BTreeSet<_> = ours
                .values()
                .filter(|it| counts.down_nodes.contains(**it))
                .collect();
            present = guest.nodes.names().len();
            // Cluster API is about to cordon these.
            let leaving = counts
                .deleting_machines
                .iter()
                .flat_map(|id| guest.vms_by_machine.get(id))
                .filter(|vm| !held.vms.contains(vm))
                .filter_map(|vm| guest.node_of(vm))
                .filter(|(name, _)| !counts.down_nodes.contains(*name));
            down = counts.down_nodes.len() - ours_down.len() + leaving.count();
            absent_holders = held.vms.len() - ours.len();
            // A Node that no Machine stands behind does not make up for a Machine that is missing.
            let is_counted =
                |vm: &VmId| counts.wanted_vms.contains(vm) || guest.node_of(vm).is_some();
            let going = counts
                .deleting_machines
                .iter()
                .filter(|id| guest.vms_by_machine.get(*id).any(is_counted));
            let made = counts.wanted_machines.len() + going.count();
            let unmade = guest.replicas.values().sum::<usize>().saturating_sub(made);
            // A new Machine and its VM come by different watches.
            let vmless = &counts.vmless_machines;
            let unbuilt = vmless
                .iter()
                .filter(|id| counts.joining_machines.contains(*id));
            // A Machine that has lost its VM is missing, unless a Node that fits no VM may be its own.
            let strays =
                (present + counts.nodeless_vms.len()).saturating_sub(counts.wanted_vms.len());
            let unbuilt = unbuilt.count().max(vmless.len().saturating_sub(strays));
            missing = counts.nodeless_vms.len() + unbuilt + unmade;
        } else {
            let ours_in =
                |vms: &imbl::OrdSet<VmId>| held.vms.iter().filter(|it| vms.contains(*it)).count();
            present = counts.wanted_vms.len();
            down = counts.down_vms.len() - ours_in(&counts.down_vms);
            absent_holders = held.vms.len() - ours_in(&counts.wanted_vms);
        }
        let replicas = guest.replicas.values().sum();
        let machines = counts.wanted_machines.len().max(replicas);
        missing = missing
            .max(machines.saturating_sub(present))
            .max(absent_holders);
        if fault!("missing-nodes-not-counted") {
            missing = absent_holders;
        }
        let others_down = down + missing - absent_holders;
        let starting = holders
            .iter()
            .filter(|it| it.surging)
            .count()
            .min(others_down)
            .min(counts.wanted_machines.len().saturating_sub(replicas));
        // A Machine that is detached or being deleted, and its successor, are one of the nodes that the
        // guest should have.
        let detached = &counts.detached_machines;
        let deleting = counts
            .deleting_machines
            .iter()
            .filter(|id| !detached.contains(*id));
        let doubled = detached.len().min(holders.len()) + deleting.count();
        let size = present + missing - doubled.min((present + missing).saturating_sub(replicas));
        Self {
            taken_down: holders.iter().filter(|it| it.taken_down).collect(),
            pinned_to: holders
                .iter()
                .filter_map(|it| it.pinned_to.clone())
                .collect(),
            catching_up: holders
                .iter()
                .filter(|it| it.catching_up)
                .cloned()
                .collect(),
            limit: guest.rules.max_unavailable.of(size),
            others_down: others_down - starting,
            etcd: OnceLock::new(),
            serving: OnceLock::new(),
            holders,
            held,
            size,
            unseen_infras,
        }
    }

    /// `others_down`, leaving out the VM that asks and its node.
    pub fn others_down_besides(&self, guest: &GuestView, vm: &VmId) -> usize {
        let counts = &guest.counts;
        let counted = match guest.node_of(vm) {
            _ if self.held.vms.contains(vm) => false,
            _ if !guest.presence.synced => counts.down_vms.contains(vm),
            Some((name, _)) => counts.down_nodes.contains(name),
            None => counts.nodeless_vms.contains(vm),
        };
        self.others_down.saturating_sub(counted.into())
    }

    /// The holders that are not taken down, and whose nodes others have cordoned or deleted.
    pub fn holders_down_anyway(&self) -> impl Iterator<Item = &VmId> {
        let holders = self
            .holders
            .iter()
            .filter(|it| it.down_anyway && !self.taken_down.vms.contains(&it.vm));
        holders.map(|it| &it.vm)
    }

    pub fn etcd(&self, guest: &GuestView) -> &Etcd {
        self.etcd
            .get_or_init(|| Etcd::count(guest, &self.unseen_infras))
    }

    /// How many Machines of a pool have a running VM and, where that can be seen, a Ready node.
    pub fn serving_in(&self, guest: &GuestView, pool: &str) -> usize {
        let serving = self.serving.get_or_init(|| {
            let mut serving = BTreeMap::new();
            let is_ready = |vm| !guest.presence.synced || guest.ready_node_of(vm).is_some();
            for (pool, (_, id)) in guest.pools.iter() {
                *serving.entry(pool.clone()).or_default() +=
                    usize::from(guest.vm_up_for(id).is_some_and(is_ready));
            }
            serving
        });
        serving.get(pool).copied().unwrap_or(0)
    }
}
