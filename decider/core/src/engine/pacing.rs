//! KubeVirt's migration slots in one infra cluster: who holds them, and whose turn is next.
//!
//! KubeVirt leaves a migration beyond its limits Pending, without a signal and out of order. A
//! window counted from submission would restart VMs that were only waiting, so they wait here.

use decant_guards::fault;
use imbl::OrdMap;
use jiff::Timestamp;

use crate::{
    GuestId, HostName, VmId,
    index::{Index, put, retain},
    view::MigrationLimits,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Slot {
    pub host: HostName,
    /// It has a target pod, which is what KubeVirt itself counts.
    pub running: bool,
    /// Ours has the deadline of its record. Someone else's is given as long as ours would be.
    pub window_ends: Timestamp,
    pub ours: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Pacing {
    /// VMs with an unfinished migration, whoever's, or with one that we have decided on.
    busy: OrdMap<VmId, Slot>,
    busy_by_host: Index<HostName, VmId>,
    freed_at: Option<Timestamp>,
    freed_at_by_host: OrdMap<HostName, Timestamp>,
    turn: u64,
    last_turns: OrdMap<GuestId, u64>,
}

impl Pacing {
    /// Notes which slot `vm` holds, and returns whether that may concern other VMs.
    pub(super) fn set(&mut self, vm: &VmId, mut new: Option<Slot>, now: Timestamp) -> bool {
        let place = |slot: &Slot| (slot.host.clone(), slot.running, slot.ours);
        let old = self.busy.get(vm).cloned();
        let moved = old.as_ref().map(place) != new.as_ref().map(place);
        if let (Some(old), Some(new), false) = (&old, &mut new, moved)
            && !new.ours
        {
            new.window_ends = old.window_ends;
        }
        if let Some(old) = old.filter(|old| new.as_ref().is_none_or(|new| new.host != old.host)) {
            self.busy_by_host.set(&old.host, vm, false);
            self.note_freed(&old.host, now);
        }
        new.iter()
            .for_each(|new| self.busy_by_host.set(&new.host, vm, true));
        let is_inside = |slot: &Slot| slot.window_ends > now;
        let now_inside = new.as_ref().is_some_and(is_inside);
        let old = put(&mut self.busy, vm, new);
        let ends_sooner = old
            .as_ref()
            .zip(self.busy.get(vm))
            .is_some_and(|(old, new)| new.window_ends < old.window_ends);
        moved || ends_sooner || old.as_ref().is_some_and(is_inside) != now_inside
    }

    /// The VMs whose VMIMs have no slot of KubeVirt's yet.
    pub fn pending(&self) -> impl Iterator<Item = &VmId> {
        self.busy
            .iter()
            .filter(|(_, it)| !it.running)
            .map(|(vm, _)| vm)
    }

    pub fn others_fill(
        &self,
        vm: &VmId,
        host: &HostName,
        limits: MigrationLimits,
        counts: impl Fn(Timestamp) -> bool,
    ) -> bool {
        let others = self
            .busy
            .iter()
            .filter(|(id, it)| *id != vm && it.running && counts(it.window_ends));
        let hosts: Vec<_> = others.map(|(_, it)| &it.host).collect();
        hosts.len() >= limits.per_cluster
            || hosts.iter().filter(|it| **it == host).count() >= limits.per_host
    }

    pub fn note_freed(&mut self, host: &HostName, at: Timestamp) {
        self.freed_at = self.freed_at.max(Some(at));
        let by_host = self.freed_at_by_host.entry(host.clone()).or_insert(at);
        *by_host = at.max(*by_host);
    }

    pub fn cluster_is_full(&self, limits: MigrationLimits) -> bool {
        self.busy.len() >= limits.per_cluster && !fault!("slots-not-counted")
    }

    pub fn host_is_full(&self, host: &HostName, limits: MigrationLimits) -> bool {
        self.busy_by_host.get(host).count() >= limits.per_host && !fault!("host-slots-not-counted")
    }

    /// When the line that a VM on `host` stands in last moved.
    pub fn moved_at(
        &self,
        host: &HostName,
        limits: MigrationLimits,
        now: Timestamp,
    ) -> Option<Timestamp> {
        let by_host = self.host_is_full(host, limits);
        let freed_at = if by_host {
            self.freed_at_by_host.get(host).copied()
        } else {
            self.freed_at
        };
        let slots = self
            .busy
            .values()
            .filter(|it| (!by_host || it.host == *host) && !fault!("long-migration-stalls"));
        slots
            .map(|it| it.window_ends.min(now))
            .chain(freed_at)
            .max()
    }

    pub fn retain(&mut self, host: impl Fn(&HostName) -> bool, guest: impl Fn(&GuestId) -> bool) {
        retain(&mut self.freed_at_by_host, |it, _| host(it));
        retain(&mut self.last_turns, |it, _| guest(it));
    }

    /// The guest with the lowest goes next.
    pub fn last_turn(&self, guest: &GuestId) -> u64 {
        self.last_turns.get(guest).copied().unwrap_or(0)
    }

    pub fn take_turn(&mut self, guest: &GuestId) {
        self.turn += 1;
        self.last_turns.insert(guest.clone(), self.turn);
    }
}
