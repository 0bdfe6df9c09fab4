//! May this node be taken down? The budget and the control plane's quorum (invariant 7).
//!
//! What a tenant can bring about by writing Nodes gives way after the `stall` time (invariant 8).
//! What the VMIs' labels say, and the nodes that we took down ourselves, never do.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    HostId, NodeName, VmId,
    matching::find_node,
    policy::Budget,
    record::Reason,
    view::{Node, Owner, Vm},
};

/// One guest, as one of its VMs that asks for a slot finds it.
pub(crate) struct Census<'a> {
    pub budget: Budget,
    /// Its VMs, and whether the view of each is current.
    pub vms: Vec<(&'a VmId, &'a Vm, bool)>,
    /// `None` while its agent is away.
    pub nodes: Option<&'a BTreeMap<NodeName, Node>>,
    /// An infra cluster that may hold some of its VMs is not in view.
    pub vms_may_be_missing: bool,
    pub asking: Asking<'a>,
}

pub(crate) struct Asking<'a> {
    pub vm: &'a VmId,
    pub node: Option<&'a NodeName>,
    /// The VMI's labels say that it is a control-plane member.
    pub labelled: bool,
    /// They do, or its Node does.
    pub control_plane: bool,
}

/// An evacuation of the guest that holds a slot.
#[derive(Clone)]
pub(crate) struct Holder {
    pub vm: VmId,
    pub node: Option<NodeName>,
    pub control_plane: bool,
    pub catching_up: bool,
    /// It cannot come back before this host is uncordoned.
    pub pinned_to: Option<HostId>,
}

#[derive(Debug)]
pub(crate) struct Obstacle {
    pub kind: Kind,
    pub reason: Reason,
    pub message: String,
}

/// In the order in which they are told.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    /// It ends when a node that we took down is back.
    Ours,
    /// Only a recovery or an operator ends it.
    Firm,
    /// The `stall` time ends it.
    Tenants,
}

/// A control-plane member: whether the VMIs' labels name it, and whether it is up.
struct Member {
    labelled: bool,
    up: bool,
}

impl Census<'_> {
    /// All that stands in the way while `holders` hold slots.
    pub fn obstacles(&self, holders: &[Holder]) -> Vec<Obstacle> {
        let others: Vec<_> = holders
            .iter()
            .filter(|holder| holder.vm != *self.asking.vm)
            .collect();
        let mut obstacles = Vec::new();
        if let Some(holder) = holders.iter().find(|holder| holder.catching_up) {
            let message = format!(
                "the tenant's hold on the restarted node of {} delays the next restart",
                holder.vm
            );
            obstacles.push(Obstacle {
                kind: Kind::Ours,
                reason: Reason::Held,
                message,
            });
        }
        if self.asking.control_plane {
            obstacles.extend(self.quorum(&others));
        }
        // A node counts once: an earlier evacuation of this VM has taken it down already.
        if !holders.iter().any(|holder| self.keeps_asking_down(holder)) {
            obstacles.extend(self.room(&others));
        }
        obstacles.sort_by_key(|obstacle| obstacle.kind);
        obstacles
    }

    /// Once the VM is back, the slot that it still holds does not cover taking it down again:
    /// others may have gone down since.
    fn keeps_asking_down(&self, holder: &Holder) -> bool {
        let is_down = |(id, vm, _): &(&VmId, &Vm, bool)| **id == holder.vm && !vm.is_up();
        holder.vm == *self.asking.vm
            && (self.vms.iter().any(is_down) || self.node_is_deleted(holder))
    }

    /// A cloud provider deletes the Node of a VM that is down. It is still one of the guest's.
    fn node_is_deleted(&self, holder: &Holder) -> bool {
        let named = self.nodes.zip(holder.node.as_ref());
        named.is_some_and(|(nodes, name)| !nodes.contains_key(name))
            && self.present_node(holder).is_none()
    }

    fn present_node(&self, holder: &Holder) -> Option<&NodeName> {
        let (id, vm, _) = self.vms.iter().find(|(id, ..)| **id == holder.vm)?;
        Some(self.node_of(id, vm)?.0)
    }

    /// A warning, if the asking VM is a member of a control plane that cannot keep a majority.
    pub fn warning(&self) -> Option<String> {
        let members = self
            .asking
            .control_plane
            .then(|| self.other_members().len() + 1)?;
        (members < 3).then(|| {
            format!("a control plane of {members} cannot keep a majority: it is unavailable during the restart")
        })
    }

    fn quorum(&self, holders: &[&Holder]) -> Vec<Obstacle> {
        let quorum = |kind, message| Obstacle {
            kind,
            reason: Reason::Quorum,
            message,
        };
        if let Some(holder) = holders.iter().find(|holder| holder.control_plane) {
            return vec![quorum(
                Kind::Ours,
                format!(
                    "control-plane members go one at a time, and {} is not back",
                    holder.vm
                ),
            )];
        }
        if self.nodes.is_none() {
            let kind = if self.asking.labelled {
                Kind::Firm
            } else {
                Kind::Tenants
            };
            return vec![quorum(
                kind,
                "the guest's agent is away, so the control plane's health is unknown".to_owned(),
            )];
        }
        let others = self.other_members();
        let short = |only_labelled: bool| {
            let counted = others
                .iter()
                .filter(|member| member.labelled || !only_labelled);
            let (members, up) = (
                counted.clone().count() + 1,
                counted.filter(|member| member.up).count(),
            );
            (members >= 3 && up <= members / 2).then(|| {
                format!("only {up} of the {members} control-plane members would be up, which is no majority")
            })
        };
        // Members in an infra cluster that is out of view show only as Nodes. Those can add to
        // what the labels forbid, and never take from it.
        let by_labels = || short(true).or_else(|| short(false).filter(|_| self.vms_may_be_missing));
        let firm = self.asking.labelled.then(by_labels).flatten();
        let firm = firm.map(|message| quorum(Kind::Firm, message));
        firm.into_iter()
            .chain(short(false).map(|message| quorum(Kind::Tenants, message)))
            .collect()
    }

    fn other_members(&self) -> Vec<Member> {
        let mut counted: BTreeSet<_> = self.asking.node.into_iter().collect();
        let mut members = Vec::new();
        for (id, vm, current) in &self.vms {
            if vm.control_plane && *id != self.asking.vm {
                let node = self.node_of(id, vm);
                counted.extend(node.map(|(name, _)| name));
                let up = *current && vm.is_up() && node.is_some_and(|(_, node)| node.ready);
                members.push(Member { labelled: true, up });
            }
        }
        let down = self.nodes_of_down_vms();
        for (name, node) in self.nodes.into_iter().flatten() {
            if node.control_plane && !counted.contains(name) {
                members.push(Member {
                    labelled: false,
                    up: node.ready && !down.contains(name),
                });
            }
        }
        members
    }

    fn room(&self, holders: &[&Holder]) -> Vec<Obstacle> {
        let ours = |message| Obstacle {
            kind: Kind::Ours,
            reason: Reason::Budget,
            message,
        };
        let own = self.asking.node.and_then(|name| self.nodes?.get(name));
        if own.is_some_and(|node| !node.ready || node.cordoned) {
            return Vec::new();
        }
        let (size, others_down) = self.count(holders);
        let limit = self.budget.of(size);
        // A VM that is evacuated again before it is back has two records, and counts once.
        let ours_down: BTreeSet<_> = holders.iter().map(|holder| &holder.vm).collect();
        let down = ours_down.len() + others_down;
        let mut obstacles = Vec::new();
        if let Some(holder) = holders.first() {
            if own.is_none() {
                obstacles.push(ours(format!(
                    "without a view of their nodes, VMs go one at a time, and {} is not back",
                    holder.vm
                )));
            } else if down >= limit {
                obstacles.push(ours(format!(
                    "{down} of {size} nodes are down, and the budget is {limit}; {} is not back",
                    holder.vm
                )));
            }
        }
        if others_down >= limit {
            let message = format!(
                "{others_down} of {size} nodes are down or cordoned, not by Decant, and the budget is {limit}"
            );
            obstacles.push(Obstacle {
                kind: Kind::Tenants,
                reason: Reason::Budget,
                message,
            });
        }
        obstacles
    }

    /// The guest's size, and how many of its nodes are down without our doing.
    fn count(&self, holders: &[&Holder]) -> (usize, usize) {
        let Some(nodes) = self.nodes else {
            let wanted = self
                .vms
                .iter()
                .filter(|(_, vm, _)| vm.owner != Owner::Stopping);
            let down = wanted.clone().filter(|(id, vm, _)| {
                !vm.is_up()
                    && *id != self.asking.vm
                    && holders.iter().all(|holder| holder.vm != **id)
            });
            return (wanted.count(), down.count());
        };
        let ours: BTreeSet<_> = holders
            .iter()
            .filter_map(|holder| holder.node.as_ref().or_else(|| self.present_node(holder)))
            .collect();
        let down_vms = self.nodes_of_down_vms();
        let down = nodes.iter().filter(|(name, node)| {
            (!node.ready || node.cordoned || down_vms.contains(name))
                && !ours.contains(name)
                && Some(*name) != self.asking.node
        });
        let deleted = holders.iter().filter(|holder| self.node_is_deleted(holder));
        let deleted: BTreeSet<_> = deleted.map(|holder| &holder.vm).collect();
        (nodes.len() + deleted.len(), down.count())
    }

    /// A Node stays Ready for the better part of a minute after its VM has stopped.
    fn nodes_of_down_vms(&self) -> BTreeSet<&NodeName> {
        let down = self.vms.iter().filter(|(_, vm, _)| !vm.is_up());
        down.filter_map(|(id, vm, _)| Some(self.node_of(id, vm)?.0))
            .collect()
    }

    fn node_of(&self, id: &VmId, vm: &Vm) -> Option<(&NodeName, &Node)> {
        find_node(id, vm, self.nodes?).one()
    }
}
