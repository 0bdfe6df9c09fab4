//! Forgetting clusters and hosts that have gone for good, so that a long term does not grow and a
//! retired infra cluster stops alerting.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};

use super::{Control, Core, Timer};
use crate::{HostId, InfraName, clock::after};

/// Long enough for the alert on an absent actuator to have been seen.
const FORGET_AFTER: SignedDuration = SignedDuration::from_hours(1);

impl Core {
    pub(super) fn prune_later(&mut self, now: Timestamp) {
        if self.timers.get(&Timer::Prune).is_none() {
            self.timers
                .set(&Timer::Prune, Some(after(now, FORGET_AFTER)));
        }
    }

    pub(super) fn prune(&mut self, now: Timestamp) {
        let mut due = Vec::new();
        let mut has_gone = |since| {
            due.push(after(since, FORGET_AFTER));
            after(since, FORGET_AFTER) <= now
        };
        let busy: BTreeSet<_> = self
            .cache
            .live()
            .map(|it| it.spec().infra.clone())
            .collect();
        for (infra, view) in &self.fleet.infras.clone() {
            if !view.presence.synced
                && !self.is_expected(infra)
                && has_gone(view.presence.since)
                && !busy.contains(infra)
            {
                for id in self.fleet.vms_of(infra).cloned().collect::<Vec<_>>() {
                    self.set_vm(&id, None, true, now);
                }
                self.fleet.infras.remove(infra);
            }
        }
        for (id, guest) in &self.fleet.guests.clone() {
            let named = self.fleet.vms_by_guest.has(id)
                || self.cache.by_guest.has(id)
                || !guest.machines.is_empty()
                || !guest.replicas.is_empty()
                || guest.presence.synced;
            if !named && has_gone(guest.presence.since) {
                self.fleet.guests.remove(id);
                self.lines.forget_guest(id);
            }
        }
        for (infra, mut state) in std::mem::take(&mut self.infras) {
            let in_use = |name: &_| {
                self.fleet.vms_by_host.has(&HostId {
                    infra: infra.clone(),
                    name: Clone::clone(name),
                })
            };
            state
                .pacing
                .retain(in_use, |guest| self.fleet.guests.contains_key(guest));
            if self.fleet.infras.contains_key(&infra)
                || self.is_expected(&infra)
                || busy.contains(&infra)
                || state.control != Control::default()
            {
                self.infras.insert(infra, state);
            }
        }
        self.timers
            .set(&Timer::Prune, due.into_iter().filter(|at| *at > now).min());
    }

    fn is_expected(&self, infra: &InfraName) -> bool {
        *infra == self.settings.home_infra
            || self.pause(infra).is_some()
            || self.fleet.policies.iter().any(|it| it.grants(infra))
    }
}
