//! A guest's disruption budget and quorum, counted once for all who ask (invariant 7).

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::OnceLock,
};

use crate::{EvacuationId, HostId, InfraName, NodeName, VmId, model::guest::GuestView};

/// An evacuation that holds one of the guest's slots.
#[derive(Clone, Debug)]
pub(crate) struct Holder {
    pub id: EvacuationId,
    pub vm: VmId,
    pub node: Option<NodeName>,
    pub control_plane: bool,
    pub catching_up: bool,
    /// It cannot come back before this host is uncordoned.
    pub pinned_to: Option<HostId>,
}

impl Holder {
    /// A cloud provider deletes the Node of a VM that is down. It is still one of the guest's.
    pub fn node_is_deleted(&self, guest: &GuestView) -> bool {
        let missing = |name| guest.nodes.get(name).is_none();
        guest.presence.synced
            && self.node.as_ref().is_some_and(missing)
            && guest.node_of(&self.vm).is_none()
    }
}

#[derive(Debug)]
pub(crate) struct DisruptionBudget {
    pub holders: Vec<Holder>,
    /// A VM that is evacuated again before it is back has two holders, and counts once.
    pub vms: BTreeSet<VmId>,
    nodes: BTreeSet<NodeName>,
    pub pinned_to: BTreeSet<HostId>,
    pub member_away: Option<VmId>,
    pub catching_up: Option<VmId>,
    pub size: usize,
    pub limit: usize,
    /// Nodes that are down without Decant's doing.
    pub others_down: usize,
    unseen_infras: BTreeSet<InfraName>,
    control_plane: OnceLock<ControlPlane>,
}

impl DisruptionBudget {
    pub fn count(
        guest: &GuestView,
        holders: Vec<Holder>,
        unseen_infras: BTreeSet<InfraName>,
    ) -> Self {
        let counts = &guest.counts;
        let vms: BTreeSet<_> = holders.iter().map(|it| it.vm.clone()).collect();
        let node = |it: &Holder| {
            it.node
                .clone()
                .or_else(|| Some(guest.node_of(&it.vm)?.0.clone()))
        };
        let nodes: BTreeSet<_> = holders.iter().filter_map(node).collect();
        let (size, others_down) = if guest.presence.synced {
            let deleted = holders.iter().filter(|it| it.node_is_deleted(guest));
            let deleted: BTreeSet<_> = deleted.map(|it| &it.vm).collect();
            let ours = nodes.iter().filter(|it| counts.down_nodes.contains(*it));
            (
                guest.nodes.names().len() + deleted.len(),
                counts.down_nodes.len() - ours.count(),
            )
        } else {
            let ours = vms.iter().filter(|it| counts.down_vms.contains(*it));
            (
                counts.wanted_vms.len(),
                counts.down_vms.len() - ours.count(),
            )
        };
        let first = |is: fn(&&Holder) -> bool| holders.iter().find(is).map(|it| it.vm.clone());
        Self {
            pinned_to: holders
                .iter()
                .filter_map(|it| it.pinned_to.clone())
                .collect(),
            member_away: first(|it| it.control_plane),
            catching_up: first(|it| it.catching_up),
            limit: guest.rules.max_unavailable.of(size),
            control_plane: OnceLock::new(),
            holders,
            vms,
            nodes,
            size,
            others_down,
            unseen_infras,
        }
    }

    /// The same count, had only some of the holders a slot.
    pub fn with_only(&self, guest: &GuestView, keep: impl Fn(&&Holder) -> bool) -> Self {
        let holders = self.holders.iter().filter(keep).cloned().collect();
        Self::count(guest, holders, self.unseen_infras.clone())
    }

    /// `others_down`, leaving out the VM that asks and its node.
    pub fn others_down_besides(
        &self,
        guest: &GuestView,
        vm: &VmId,
        node: Option<&NodeName>,
    ) -> usize {
        let counted = if guest.presence.synced {
            node.is_some_and(|it| guest.counts.down_nodes.contains(it) && !self.nodes.contains(it))
        } else {
            guest.counts.down_vms.contains(vm)
        };
        self.others_down - usize::from(counted)
    }

    pub fn control_plane(&self, guest: &GuestView) -> &ControlPlane {
        self.control_plane
            .get_or_init(|| ControlPlane::count(guest, &self.unseen_infras))
    }
}

/// The control plane's members, and whether each is up.
#[derive(Debug, Default)]
pub(crate) struct ControlPlane {
    /// Those that their VMIs' labels name. A tenant's Nodes cannot add to these.
    labelled: BTreeMap<VmId, bool>,
    labelled_up: usize,
    /// Those that only their Nodes' roles name.
    by_role: BTreeMap<NodeName, bool>,
    by_role_up: usize,
}

/// A control plane while one of its members is down.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tally {
    pub members: usize,
    pub up: usize,
}

impl ControlPlane {
    fn count(guest: &GuestView, unseen_infras: &BTreeSet<InfraName>) -> Self {
        let mut it = Self::default();
        for name in &guest.counts.control_plane_nodes {
            let ready = guest.nodes.get(name).is_some_and(|node| node.ready);
            it.by_role
                .insert(name.clone(), ready && !guest.has_down_vm(name));
        }
        for id in &guest.counts.control_plane_vms {
            let node = guest.node_of(id);
            let runs = guest.members[id].vm.is_up() && !unseen_infras.contains(&id.infra);
            it.labelled
                .insert(id.clone(), runs && node.is_some_and(|(_, node)| node.ready));
            if let Some((name, _)) = node {
                it.by_role.remove(name);
            }
        }
        it.labelled_up = it.labelled.values().filter(|up| **up).count();
        it.by_role_up = it.by_role.values().filter(|up| **up).count();
        it
    }

    /// By the VMIs' labels alone, without `vm`.
    pub fn labelled_without(&self, vm: &VmId) -> Tally {
        let own = self.labelled.get(vm);
        Tally {
            members: self.labelled.len() + usize::from(own.is_none()),
            up: self.labelled_up - usize::from(own == Some(&true)),
        }
    }

    /// By labels and roles, without `vm` and its node.
    pub fn without(&self, vm: &VmId, node: Option<&NodeName>) -> Tally {
        let labelled = self.labelled_without(vm);
        let own = node.and_then(|name| self.by_role.get(name));
        Tally {
            members: labelled.members + self.by_role.len() - usize::from(own.is_some()),
            up: labelled.up + self.by_role_up - usize::from(own == Some(&true)),
        }
    }
}
