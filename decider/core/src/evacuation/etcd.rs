//! Who holds a guest's etcd, and which of them are up.
//!
//! As a rule that is the control plane. RKE2 and k3s can keep etcd on nodes of its own, which then
//! have the etcd role, and control-plane nodes without that role hold none.

use std::collections::{BTreeMap, BTreeSet};

use decant_guards::fault;

use crate::{InfraName, VmId, model::guest::GuestView};

#[derive(Debug)]
pub(crate) struct Etcd {
    /// The members that are VMs of the guest, and whether each is up.
    vms: BTreeMap<VmId, bool>,
    vms_up: usize,
    /// Members that Cluster API should have made, and that nothing stands for.
    missing: usize,
    /// Members that show only as Nodes: other machines, or what a tenant has made up.
    nodes_only: Tally,
}

/// What is left of etcd while one member is down.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Quorum {
    /// Of the members that a VM or a Machine stands for.
    pub certain: Tally,
    pub all: Tally,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tally {
    pub members: usize,
    pub up: usize,
}

impl Tally {
    pub fn is_majority(self) -> bool {
        self.up > self.members / 2
    }
}

impl Etcd {
    pub fn count(guest: &GuestView, unseen_infras: &BTreeSet<InfraName>) -> Self {
        let counts = &guest.counts;
        let by_role = !counts.etcd_nodes.is_empty() && !fault!("etcd-role-ignored");
        let mut candidates: BTreeSet<_> = counts.control_plane_vms.iter().collect();
        let mut nodes_only = Tally::default();
        let mut other_nodes_up = 0;
        for name in &counts.control_plane_nodes {
            candidates.extend(guest.vms_by_node.get(name));
            if let Some(node) = guest
                .nodes
                .get(name)
                .filter(|_| !guest.vms_by_node.has(name))
            {
                let holds_etcd = node.etcd || !by_role;
                other_nodes_up += usize::from(node.ready);
                nodes_only.members += usize::from(holds_etcd);
                nodes_only.up += usize::from(holds_etcd && node.ready);
            }
        }
        let mut pools = BTreeSet::new();
        let mut machines = 0;
        let mut dead_without_vm = 0;
        for id in &counts.control_plane_machines {
            candidates.extend(guest.vms_by_machine.get(id));
            pools.extend(&guest.machines[id].pool);
            machines += 1;
            let dead = guest.machines[id].etcd_healthy == Some(false);
            dead_without_vm += usize::from(dead && !guest.vms_by_machine.has(id));
        }
        let wanted = machines.max(
            pools
                .into_iter()
                .filter_map(|it| guest.replicas.get(it))
                .sum(),
        );
        // The Node of a VM that has been deleted stays Ready for a while.
        let missing = wanted
            .saturating_sub(candidates.len() + other_nodes_up)
            .max(dead_without_vm);

        let mut vms = BTreeMap::new();
        for id in candidates {
            let vm = &guest.members[id].vm;
            let (node, machine) = (
                guest.node_of(id).map(|(_, node)| node),
                guest.machine_of(vm),
            );
            let reported = machine.is_some_and(|it| it.etcd_healthy.is_some());
            if reported || !by_role || node.is_none_or(|it| it.etcd) {
                let well = machine.is_none_or(|it| {
                    !it.deleting && (guest.etcd_is_well(it) || fault!("etcd-health-ignored"))
                });
                let runs = vm.is_up() && !unseen_infras.contains(&id.infra);
                vms.insert(id.clone(), well && runs && node.is_some_and(|it| it.ready));
            }
        }
        let vms_up = vms.values().filter(|up| **up).count();
        Self {
            vms,
            vms_up,
            missing,
            nodes_only,
        }
    }

    /// `None` if the VM is no member.
    pub fn without(&self, vm: &VmId) -> Option<Quorum> {
        let up = self.vms_up - usize::from(*self.vms.get(vm)?);
        // A member whose Machine has gone may have left its Node behind, and counts once.
        let others = self
            .nodes_only
            .members
            .max(self.missing + self.nodes_only.up);
        Some(Quorum {
            certain: Tally {
                members: self.vms.len() + self.missing,
                up,
            },
            all: Tally {
                members: self.vms.len() + others,
                up: up + self.nodes_only.up,
            },
        })
    }
}
