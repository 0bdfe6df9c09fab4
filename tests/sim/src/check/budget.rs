//! Counting: a guest's budget, its control plane's quorum, and KubeVirt's migration slots.

use std::collections::{BTreeMap, BTreeSet};

use decant_core::{
    VmId,
    record::{OrderKind, Record, Status},
};

use super::{Case, Checker, Excuse, Verdict, Violation, require};
use crate::{agenda::span, world::World};

/// On what ground a node is taken down.
pub enum Slot {
    /// It fits into a budget of this many.
    Within(usize),
    /// It was down already, or an operator said so.
    Exempt,
}

impl Checker {
    pub(super) fn note_slot(&mut self, record: &Record, slot: Slot, world: &World) {
        match (slot, world.find_guest(&record.spec.guest)) {
            (Slot::Within(limit), Some(guest)) => {
                let allowance = self.allowances.entry(guest).or_default();
                *allowance = limit.max(*allowance);
            }
            _ => drop(self.exempt.insert(record.id.clone())),
        }
    }
}

/// How many VMs the records are about.
pub fn vms<'a>(records: impl Iterator<Item = &'a Record>) -> usize {
    records
        .map(|it| it.spec.vm())
        .collect::<BTreeSet<_>>()
        .len()
}

impl<'a> Case<'a> {
    /// The guest's other evacuations that hold a slot. A VM may have several.
    pub fn holders(&self, records: impl Iterator<Item = &'a Record>) -> Vec<&'a Record> {
        let (own, guest) = (self.record, &self.record.spec.guest);
        let holders = records.filter(|it| {
            it.id != own.id
                && it.spec.guest == *guest
                && it.status.phase.holds_slot()
                && it.status.ordered(OrderKind::Release).is_none()
                && self.terms.admits(guest, &it.spec.vm())
        });
        holders.collect()
    }

    pub fn check_slot(
        &self,
        before: Option<&Status>,
        beside: &[&'a Record],
    ) -> Result<Slot, Violation> {
        let (id, status) = (&self.record.id, &self.record.status);
        let (own, holders): (Vec<_>, Vec<_>) = (self.holders(beside.iter().copied()).into_iter())
            .partition(|it| it.spec.vm() == self.record.spec.vm());
        let name = |status: &'a Status| status.node.as_ref().map(|node| &node.name);
        let is_deleted = |it: &&'a Record| {
            let named = self.nodes().zip(name(&it.status));
            named.is_some_and(|(nodes, name)| !nodes.contains_key(name))
        };
        let still_down = (!own.is_empty() && !self.vm().is_some_and(|vm| vm.is_up()))
            || (self.node().is_none() && own.iter().any(is_deleted));
        if self
            .checker
            .excuses
            .allow(Excuse::Ordered, self.is_forced())
        {
            return Ok(Slot::Exempt);
        }
        self.check_quorum(&holders)?;
        if still_down || self.node().is_some_and(|node| !node.ready || node.cordoned) {
            return Ok(Slot::Exempt);
        }
        let Some(nodes) = self.nodes().filter(|_| self.node().is_some()) else {
            require!(
                Budget,
                holders.is_empty(),
                "{id} has no node in view, and does not go alone"
            );
            return Ok(Slot::Within(1));
        };
        let ours: BTreeSet<_> = holders.iter().filter_map(|it| name(&it.status)).collect();
        let others = nodes.iter().filter(|(it, node)| {
            (!node.ready || node.cordoned) && !ours.contains(it) && name(status) != Some(it)
        });
        // A holder without a node may be one of the others.
        let nameless = vms(holders
            .iter()
            .copied()
            .filter(|it| it.status.node.is_none()));
        let down = vms(holders.iter().copied()) + others.count().saturating_sub(nameless);
        let deleted = vms(holders.iter().copied().filter(is_deleted));
        let limit = self.terms.limit(nodes.len() + deleted);
        let stalled_since = before.and_then(|before| before.stalled_since);
        let stalled = self.has_passed(stalled_since.map(|it| it + span(self.terms.stall)));
        require!(
            Budget,
            down < limit
                || self
                    .checker
                    .excuses
                    .allow(Excuse::BudgetStalled, stalled && holders.is_empty()),
            "{id} takes a node down while {down} are, and the budget is {limit}"
        );
        Ok(Slot::Within(limit))
    }

    /// Members by the VMIs' labels. What only the Nodes say gives way after the `stall` time.
    fn check_quorum(&self, holders: &[&Record]) -> Verdict {
        let id = &self.record.id;
        if !self.vm().is_some_and(|vm| vm.control_plane) {
            return Ok(());
        }
        let member = |it: &&Record| {
            self.known
                .vms
                .get(&it.spec.vm())
                .is_some_and(|vm| vm.control_plane)
        };
        require!(
            Budget,
            !holders.iter().any(member),
            "{id} is the second member to go"
        );
        require!(
            Budget,
            self.nodes().is_some(),
            "{id} takes a member down blindly"
        );
        let (members, up) = self.members();
        require!(
            Budget,
            members < 3 || up > members / 2,
            "{id} leaves at most {up} of {members} members"
        );
        Ok(())
    }

    /// How many members there are, and how many of the others may be up.
    pub fn members(&self) -> (usize, usize) {
        let (guest, own) = (&self.record.spec.guest, self.record.spec.vm());
        let others = self.known.vms.iter().filter(|(id, vm)| {
            vm.control_plane
                && vm.guest.as_ref() == Some(guest)
                && self.terms.admits(guest, id)
                && **id != own
        });
        let up = others.clone().filter(|(id, vm)| {
            let named = |name: &str| name.trim_start_matches("node-") == &*id.name;
            let mut nodes = self.nodes().into_iter().flatten();
            let down = nodes.any(|(name, node)| named(name.as_str()) && !node.ready);
            vm.is_up()
                && (!down
                    || self
                        .checker
                        .excuses
                        .allow(Excuse::FalseNodes, self.has_doubles()))
        });
        (others.count() + 1, up.count())
    }

    /// Some Node claims a VM whose kubelet did not register it.
    fn has_doubles(&self) -> bool {
        self.nodes().into_iter().flatten().any(|(name, node)| {
            let vm = node.provider_id.rsplit('/').next().unwrap_or_default();
            !vm.is_empty() && name.as_str().trim_start_matches("node-") != vm
        })
    }

    /// Whether the migrations that are seen, and those of `records`, fill the host's or the
    /// cluster's slots. `at_least` counts a VM for a host only if that is beyond doubt.
    pub fn slots_are_full(
        &self,
        records: impl Iterator<Item = &'a Record>,
        at_least: bool,
    ) -> bool {
        let spec = &self.record.spec;
        let mut busy = BTreeMap::new();
        let mut count = |vm: VmId, here: bool| {
            if vm.infra == spec.infra && (!at_least || vm != spec.vm()) {
                let was = busy.entry(vm).or_insert(here);
                *was = if at_least { *was && here } else { *was || here };
            }
        };
        for (id, vm) in &self.known.vms {
            let host = vm.vmi.as_ref().and_then(|vmi| vmi.host.as_ref());
            if let Some(host) = host.filter(|_| vm.unfinished_migrations().next().is_some()) {
                // A VMI reaches its new host, and loses its mark, before our VMIM ends.
                let arrived = vm.vmi.as_ref().is_some_and(|vmi| vmi.mark.is_none())
                    && vm
                        .unfinished_migrations()
                        .all(|it| it.name.starts_with("decant-"));
                count(id.clone(), *host == spec.host && !(at_least && arrived));
            }
        }
        for record in records.filter(|record| record.status.phase.is_migration()) {
            let vmi = self
                .known
                .vms
                .get(&record.spec.vm())
                .and_then(|vm| vm.vmi.as_ref());
            let stays = vmi.is_some_and(|vmi| {
                vmi.uid == record.spec.vmi.uid && vmi.host.as_ref() == Some(&spec.host)
            });
            count(
                record.spec.vm(),
                record.spec.host == spec.host && (stays || !at_least),
            );
        }
        let limits = self.known.limits[&spec.infra];
        busy.len() >= limits.per_cluster
            || busy.values().filter(|here| **here).count() >= limits.per_host
    }
}
