//! Counting, as a leader can: who holds a guest's slots, and who holds KubeVirt's.

use std::collections::{BTreeMap, BTreeSet};

use decant_core::{
    VmId,
    record::{OrderKind, Record},
};

use super::Case;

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

    /// KubeVirt does not count a migration that a quota holds up.
    pub fn takes_migration_slot(&self, record: &Record) -> bool {
        let vm = self.known.vms.get(&record.spec.vm());
        let held_up =
            vm.is_some_and(|vm| vm.unfinished_migrations().any(|it| it.held_up.is_some()));
        (record.status.phase.is_migration() || record.status.last_migration.is_some()) && !held_up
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
            if let Some(host) =
                host.filter(|_| vm.unfinished_migrations().any(|it| it.held_up.is_none()))
            {
                // A VMI reaches its new host, and loses its mark, before our VMIM ends.
                let arrived = vm.vmi.as_ref().is_some_and(|vmi| vmi.mark.is_none())
                    && vm
                        .unfinished_migrations()
                        .all(|it| it.name.starts_with("decant-"));
                count(id.clone(), *host == spec.host && !(at_least && arrived));
            }
        }
        for record in records.filter(|record| self.takes_migration_slot(record)) {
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
