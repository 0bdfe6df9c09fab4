//! Waiting: all that must hold before a node is drained, in the order in which it is checked.

use jiff::Timestamp;

use super::{Next, POST_COPY, Step, alert, scene::Sight, wait};
use crate::{
    budget::{Asking, Census, Holder, Kind},
    clock::{after, show},
    policy::OnDrainTimeout,
    record::{InheritedCordon, Method, Reason},
    view::{Vm, Vmi},
};

impl Step<'_> {
    pub(super) fn waiting(&mut self, vm: &Vm, vmi: &Vmi) -> Next {
        // Here the deadline only shows when the present wait ends. Each wait has its own stored start.
        self.set_deadline(None);
        (
            self.record.status.earliest_start,
            self.record.status.restart_by,
        ) = (None, None);
        if self.only_observed().is_none() && self.record.status.fallback.is_none() {
            return self.begin(vm, vmi);
        }
        if let Some(bar) = self.bar(vm, vmi) {
            // No restart is coming for now, so the tenant gets the node back, and later a new notice.
            let status = &mut self.record.status;
            status.announced_at = None;
            if !matches!(&bar, Next::Stay(wait) if wait.reason == Reason::CheckingWayBack) {
                status
                    .inherited_cordon
                    .take_if(|cordon| *cordon == InheritedCordon::Adopted);
            }
            return bar;
        }
        if let Sight::Awaited(until) = self.sight() {
            self.set_deadline(Some(until));
            return wait(
                Reason::AwaitingGuest,
                "waiting a little for the guest's agent to send its view",
            );
        }
        self.find_node(vm, vmi);
        if !self.record.status.is_forced()
            && let Some(wait) = self.tenants_time().or_else(|| self.slot(vm))
        {
            return wait;
        }
        self.record.status.warning = self.census(vm).warning();
        self.begin_drain(vm)
    }

    fn bar(&self, vm: &Vm, vmi: &Vmi) -> Option<Next> {
        if let Some(reason) = self.only_observed() {
            return Some(self.observing(reason, vm, vmi));
        }
        if vmi.post_copy {
            return Some(alert(Reason::PostCopy, POST_COPY));
        }
        self.bar_to_fallback()
            .or_else(|| self.bar_by_caution())
            .or_else(|| self.bar_to_delete(vm))
    }

    fn bar_by_caution(&self) -> Option<Next> {
        let status = &self.record.status;
        if status.is_forced() {
            return None;
        }
        if status.needs_cordon && !status.host_cordoned {
            let unseen = if self.host_cordoned().is_none() {
                "; the infra actuator cannot see this host"
            } else {
                ""
            };
            let message = format!(
                "the mark is the descheduler's, or older than Decant's view: the VM is restarted only once its host is cordoned{unseen}"
            );
            return Some(wait(Reason::HostNotCordoned, message));
        }
        let migratable = status
            .fallback
            .as_ref()
            .is_some_and(|fallback| fallback.cause.is_failed_migration());
        (migratable && self.core.breaker_stops(&self.record)).then(|| {
            alert(Reason::BreakerOpen, "too many migrations have failed in a row in this infra cluster, which points at KubeVirt and not at the VMs")
        })
    }

    fn observing(&self, reason: Reason, vm: &Vm, vmi: &Vmi) -> Next {
        let fallback = match (self.bar_to_delete(vm), self.method(vm)) {
            (Some(Next::Stay(bar)), _) if bar.alert => format!("wait, since {}", bar.message),
            (_, Method::Restart) => "drain its node and restart it".to_owned(),
            (_, Method::Replace) => "drain its node and replace its Machine".to_owned(),
        };
        let would = match (&self.record.status.fallback, &vmi.not_migratable) {
            (Some(cause), _) => format!("{}, so Decant would {fallback}", cause.message),
            (None, Some(cause)) => {
                format!("the VMI cannot migrate ({cause}), so Decant would {fallback}")
            }
            (None, None) => "Decant would migrate the VMI".to_owned(),
        };
        if reason == Reason::Observing {
            wait(
                reason,
                format!("only observed, as the policy says: {would}"),
            )
        } else {
            alert(
                reason,
                format!(
                    "only observed, since CAPK is not seen to be fenced off from this VM: {would}"
                ),
            )
        }
    }

    /// The notice period, the tenant's hold and the calendar.
    fn tenants_time(&mut self) -> Option<Next> {
        let (now, held) = (
            self.clock.now,
            self.node().is_some_and(|(_, node)| node.held),
        );
        let (rules, status) = (&self.rules, &mut self.record.status);
        let notice_ends = after(*status.announced_at.get_or_insert(now), rules.notice);
        // Counted from the first hold, so that lifting it and setting it again gains nothing.
        let hold_ends = held.then(|| after(*status.held_since.get_or_insert(now), rules.max_hold));
        let ready = notice_ends.max(hold_ends.unwrap_or(Timestamp::MIN));
        let earliest = rules.earliest(ready.max(now));
        if earliest == now {
            return None;
        }
        status.earliest_start =
            Some(rules.earliest(notice_ends.max(now))).filter(|start| *start > now);
        status.restart_by =
            (rules.on_drain_timeout == OnDrainTimeout::Force).then(|| after(earliest, rules.drain));
        let (until, next) = if !self.clock.passed(notice_ends) {
            (
                notice_ends,
                wait(
                    Reason::Notice,
                    "the tenant has been told, and the notice period is running",
                ),
            )
        } else if !self.clock.passed(ready) {
            (
                ready,
                wait(
                    Reason::Held,
                    "the tenant holds the node with decant.dev/hold",
                ),
            )
        } else {
            let what = match rules
                .freezes
                .iter()
                .find(|freeze| freeze.covers(now))
                .map(|freeze| &freeze.reason)
            {
                Some(Some(reason)) => format!("a freeze ({reason})"),
                Some(None) => "a freeze".to_owned(),
                None => "the restart schedule".to_owned(),
            };
            (
                earliest,
                wait(
                    Reason::Schedule,
                    format!("{what} allows no drain before {}", show(earliest)),
                ),
            )
        };
        // The earliest start may come during a hold, and is then no longer shown.
        for time in status.earliest_start.into_iter().chain([until]) {
            self.clock.wake_at(time);
        }
        self.set_deadline(Some(until));
        Some(next)
    }

    /// `None` if the node may be taken down now.
    fn slot(&mut self, vm: &Vm) -> Option<Next> {
        if let Some(until) = self.unheard_infra_until() {
            self.set_deadline(Some(until));
            return Some(wait(
                Reason::AwaitingGuest,
                "waiting a little for the other infra clusters that may hold the guest's VMs",
            ));
        }
        let holders = self.holders();
        let host = self.record.spec.host();
        let stuck: Vec<_> = holders
            .iter()
            .filter(|holder| holder.pinned_to.as_ref() == Some(&host))
            .cloned()
            .collect();
        let census = self.census(vm);
        let obstacles = census.obstacles(&holders);
        let deadlock = census
            .obstacles(&stuck)
            .into_iter()
            .find(|obstacle| obstacle.kind == Kind::Ours);

        let status = &mut self.record.status;
        let tenants = obstacles
            .iter()
            .any(|obstacle| obstacle.kind == Kind::Tenants);
        status.stalled_since = tenants.then(|| status.stalled_since.unwrap_or(self.clock.now));
        let stall_ends = status
            .stalled_since
            .map(|since| after(since, self.rules.stall));
        let stalled = stall_ends.is_some_and(|end| self.clock.passed(end));

        if let (Some(obstacle), Some(holder)) = (deadlock, stuck.first()) {
            let way_out = if obstacle.reason == Reason::Budget {
                "only force or a larger budget"
            } else {
                "only force"
            };
            let message = format!(
                "{} is pinned to this host and keeps its slot until the host is uncordoned, which waits for this VM: {way_out} ends it",
                holder.vm
            );
            return Some(alert(Reason::Deadlock, message));
        }
        let obstacle = obstacles.into_iter().next()?;
        match (
            obstacle.kind,
            holders.iter().find(|holder| holder.vm != self.vm_id),
        ) {
            (Kind::Ours, _) => Some(wait(obstacle.reason, obstacle.message)),
            (Kind::Firm, _) => Some(alert(obstacle.reason, obstacle.message)),
            (Kind::Tenants, _) if !stalled => {
                self.set_deadline(stall_ends);
                Some(wait(obstacle.reason, obstacle.message))
            }
            (Kind::Tenants, Some(holder)) => Some(wait(
                obstacle.reason,
                format!(
                    "{}; going on one at a time, and {} is not back",
                    obstacle.message, holder.vm
                ),
            )),
            (Kind::Tenants, None) => None,
        }
    }

    fn holders(&self) -> Vec<Holder> {
        let (core, guest) = (self.core, &self.record.spec.guest);
        let records = core
            .ledger
            .live_of_guest(guest)
            .filter_map(|entry| entry.slot_holder());
        records
            .filter(|record| record.id != self.record.id && core.admits(guest, &record.spec.vm()))
            .map(|record| {
                let (status, vm, host) = (&record.status, record.spec.vm(), record.spec.host());
                let restart = status.restart.as_ref();
                let has_booted = core
                    .fleet
                    .vms
                    .get(&vm)
                    .is_some_and(|vm| vm.runs_another_than(&record.spec.vmi.uid));
                let stuck = status.pinned
                    && restart.is_none_or(|restart| restart.back_at.is_none())
                    && !has_booted
                    && core.fleet.is_cordoned(&host) == Some(true);
                Holder {
                    control_plane: status.node.as_ref().is_some_and(|node| node.control_plane)
                        || restart.is_some_and(|restart| restart.control_plane)
                        || core.fleet.vms.get(&vm).is_some_and(|vm| vm.control_plane),
                    catching_up: restart.is_some_and(|restart| restart.catching_up),
                    node: status.node.as_ref().map(|node| node.name.clone()),
                    pinned_to: stuck.then_some(host),
                    vm,
                }
            })
            .collect()
    }

    fn census(&self, vm: &Vm) -> Census<'_> {
        let (fleet, guest) = (&self.core.fleet, &self.record.spec.guest);
        let node = self.record.status.node.as_ref();
        Census {
            budget: self.rules.max_unavailable,
            vms: self
                .core
                .members(guest)
                .map(|(id, vm)| (id, vm, fleet.infra_presence(&id.infra).synced))
                .collect(),
            nodes: match self.sight() {
                Sight::Full(guest) => Some(&guest.nodes),
                _ => None,
            },
            vms_may_be_missing: self.unsynced_infras().next().is_some(),
            asking: Asking {
                vm: &self.vm_id,
                node: node.map(|node| &node.name),
                labelled: vm.control_plane,
                control_plane: vm.control_plane || node.is_some_and(|node| node.control_plane),
            },
        }
    }

    /// For each infra cluster that may hold the guest's VMs and is not in view, since when.
    fn unsynced_infras(&self) -> impl Iterator<Item = Timestamp> {
        let infras = self
            .rules
            .granted_infras()
            .chain([self.core.settings.home_infra.clone()]);
        infras
            .map(|infra| self.core.fleet.infra_presence(&infra))
            .filter(|infra| !infra.synced)
            .map(|infra| infra.since)
    }

    fn unheard_infra_until(&self) -> Option<Timestamp> {
        let until = after(
            self.unsynced_infras().max()?,
            self.core.settings.agent_grace,
        );
        (!self.clock.passed(until)).then_some(until)
    }
}
