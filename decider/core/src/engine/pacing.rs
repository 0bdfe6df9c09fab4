//! KubeVirt's migration slots in one infra cluster: who holds them, and whose turn is next.
//!
//! KubeVirt leaves a migration beyond its limits Pending, without a signal and out of order. A
//! window counted from submission would restart VMs that were only waiting, so they wait here.

use decant_guards::fault;
use imbl::OrdMap;
use jiff::Timestamp;

use crate::{
    GuestId, HostName, VmId,
    index::{Index, retain},
    view::MigrationLimits,
};

#[derive(Clone, Debug, Default)]
pub(crate) struct Pacing {
    /// VMs with an unfinished migration, whoever's, or with one that we have decided on.
    busy: OrdMap<VmId, HostName>,
    busy_by_host: Index<HostName, VmId>,
    freed_at: Option<Timestamp>,
    freed_at_by_host: OrdMap<HostName, Timestamp>,
    turn: u64,
    last_turns: OrdMap<GuestId, u64>,
}

impl Pacing {
    /// Notes which host's slot `vm` holds, and returns whether that frees one.
    pub fn set(&mut self, vm: &VmId, host: Option<HostName>, now: Timestamp) -> bool {
        if self.busy.get(vm) == host.as_ref() {
            return false;
        }
        let old = self.busy.remove(vm);
        if let Some(old) = &old {
            self.busy_by_host.set(old, vm, false);
            self.note_freed(old, now);
        }
        if let Some(host) = host {
            self.busy_by_host.set(&host, vm, true);
            self.busy.insert(vm.clone(), host);
        }
        old.is_some()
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
    pub fn moved_at(&self, host: &HostName, limits: MigrationLimits) -> Option<Timestamp> {
        if self.host_is_full(host, limits) {
            self.freed_at_by_host.get(host).copied()
        } else {
            self.freed_at
        }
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
