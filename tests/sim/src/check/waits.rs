//! Once the leader has caught up: is every wait real, and is its end in sight or a person called?
//!
//! A wait without a deadline counts as alerted, since an alert rule covers those. Its cause must be
//! there all the same.

use decant_core::{
    Core, Input, Output,
    command::Dispatch,
    machine::Remediation,
    record::{Phase, Reason, Record, Status},
    view::{Outcome, Owner},
};
use jiff::Timestamp;

use super::{
    Case, Checker, Excuse, Rule, Verdict, Violation, budget::vms, precedes_delete, require,
};
use crate::{agenda::span, store::Store, terms::INFRAS, trace};

impl Checker {
    pub fn calm(&mut self, term: usize, now: Timestamp, store: &Store) {
        // A write of an earlier leader, or one that was given up on, may still change the store.
        if !self.pending.is_empty() {
            return;
        }
        let verdict = store
            .records()
            .filter(|it| it.is_active())
            .try_for_each(|record| {
                let case = self.case(term, record, now);
                case.check_wait(store)
            });
        self.note(verdict);
    }

    /// The core decides again only what an input touches. Made to look at everything, a copy of it
    /// must find nothing to do.
    pub fn check_full_reconcile(&mut self, term: usize, core: &Core, now: Timestamp) {
        let mut copy = core.clone();
        copy.apply(Input::Policies(core.policies().to_vec()), now);
        let Output {
            writes, dispatches, ..
        } = copy.reconcile(now);
        let all = writes.len();
        let writes = writes.iter().filter(|it| {
            let stands = |it: &Record| (it.status.phase, it.status.deadline());
            let awaited = core.record(&it.id).map(stands) == Some(stands(it))
                && self.terms[term].awaits_report(&it.id);
            !self.excuses.allow(Excuse::ReportAwaited, awaited)
        });
        let news = |it: &&Dispatch| !self.terms[term].stands(it) && writes.clone().count() == all;
        let dispatches = dispatches.iter().filter(news).map(trace::dispatch);
        let mut overlooked = writes.clone().map(trace::record).chain(dispatches);
        let overlooked = overlooked.next();
        if let Some(what) = overlooked {
            self.note(Err(Violation::new(
                Rule::Ends,
                format!("the leader overlooks {what}"),
            )));
        }
    }
}

impl<'a> Case<'a> {
    fn check_wait(&self, store: &'a Store) -> Verdict {
        let (id, status) = (&self.record.id, &self.record.status);
        let (phase, reason) = (status.phase, status.reason);
        require!(
            Ends,
            status.message != Status::CIRCLING,
            "{id} goes in circles"
        );
        if self.is_blind() {
            let infra = self.known.infra(&self.record.spec.infra);
            let says_so = reason == Reason::InfraAway && status.alert;
            let early = infra.synced || self.known.within_grace(infra.since, self.now);
            require!(
                Reasons,
                says_so || early,
                "{id} does not say that its infra is away"
            );
            return Ok(());
        }
        require!(
            OneWay,
            !self.has_left() || self.machine_is_going(),
            "{id} goes on after its VMI has left"
        );
        if precedes_delete(phase) {
            require!(Ends, self.vmi().is_some(), "{id} goes on without its VMI");
            let called_off = self.is_called_off() && !self.in_post_copy();
            require!(
                Restraint,
                !called_off,
                "{id} goes on after it was called off"
            );
        }
        if self.has_passed(status.deadline()) && !status.alert {
            require!(
                OneWay,
                !phase.is_migration(),
                "{id} migrates past its deadline"
            );
            let barred = matches!(reason, Reason::VmStopping | Reason::CheckingWayBack);
            let awaited = phase == Phase::Draining && self.guest_is_awaited();
            require!(
                Reasons,
                barred || awaited,
                "{id} is past its deadline in {phase}/{reason}"
            );
        }
        let holders = self.holders(store.records());
        let holding = vms(holders.iter().copied());
        let stalls_ahead = |it: &Record| {
            it.spec.guest == self.record.spec.guest
                && it.status.started_at <= status.started_at
                && it.status.reason == Reason::Budget
                && it.status.deadline().is_some()
        };
        let behind_own_guest = match (phase, reason, status.deadline()) {
            (Phase::Waiting, Reason::Budget, None) => {
                holding > 0 || store.records().any(stalls_ahead)
            }
            (Phase::Waiting, Reason::Held, None) => holders.iter().any(|it| is_held(it)),
            (Phase::Waiting, Reason::Quorum, None) if !status.alert => !holders.is_empty(),
            (Phase::Queued, Reason::MigrationSlot, _) => {
                self.slots_are_full(store.records(), false)
            }
            _ => true,
        };
        require!(
            Isolation,
            behind_own_guest,
            "{id} waits for {reason} with nothing in its way"
        );
        let bounded = match (reason, status.held_since) {
            (Reason::Held, Some(since)) if status.deadline().is_some() => {
                self.now < since + span(self.terms.max_hold)
            }
            (Reason::DrainTimeout, _) => self.terms.holds,

            _ => true,
        };
        require!(
            Tenants,
            bounded,
            "{id} lets its tenant hold the host for {reason}"
        );
        let pinned = holders.iter().copied().filter(|it| {
            let vm = self.known.vms.get(&it.spec.vm()).filter(|vm| vm.is_up());
            let booted = vm
                .and_then(|vm| vm.vmi.as_ref())
                .is_some_and(|vmi| vmi.uid != it.spec.vmi.uid);
            it.status.pinned
                && !booted
                && it.spec.vm() != self.record.spec.vm()
                && it.spec.host() == self.record.spec.host()
                && it.status.restart.iter().all(|it| it.back_at.is_none())
                && self.host_cordoned() == Some(true)
        });
        let pinned = vms(pinned);
        let size = self.nodes().map_or(0, |nodes| nodes.len()) + self.known.vms.len();
        let deadlock =
            (phase, reason) == (Phase::Waiting, Reason::Budget) && pinned >= self.terms.limit(size);
        require!(
            Reasons,
            !deadlock,
            "{id} does not say that it is in a deadlock"
        );
        require!(
            Reasons,
            self.has_cause(store) && (reason != Reason::Deadlock || pinned > 0),
            "{id} waits in {phase}/{reason}, which is not so"
        );
        Ok(())
    }

    fn machine_is_going(&self) -> bool {
        self.record.spec.machine.is_some() && self.machine().is_none_or(|it| it.deleting)
    }

    fn has_cause(&self, store: &Store) -> bool {
        let (spec, status, terms) = (&self.record.spec, &self.record.status, self.terms);
        let limited = status.deadline().is_some();
        let real = match status.reason {
            Reason::Paused => self.is_paused(),
            Reason::PostCopy => self.in_post_copy(),
            Reason::Observing => terms.observe,
            Reason::Unfenced => self.is_unfenced(),
            Reason::NotGranted => !self.is_granted(),
            Reason::PolicyInvalid => terms.invalid,
            Reason::BreakerOpen => self.failures() >= self.checker.settings.breaker_failures,
            Reason::HostNotCordoned => self.host_cordoned() != Some(true),
            Reason::CheckingWayBack => self.disks_missing().is_none(),
            Reason::NoVm => self.owner() == Some(Owner::None),
            Reason::VmStopping => self.owner() == Some(Owner::Stopping) || self.machine_is_going(),
            Reason::DisksMissing => self.disks_missing() == Some(true),
            Reason::DeleteRefused => {
                let for_room = self.lacks_room() && !self.is_pinned() && !self.is_forced();
                self.vm_outcome() == Some(Outcome::Refused) && !for_room
            }
            Reason::AwaitingHost => status.pinned && self.host_cordoned() == Some(true),
            Reason::DrainTimeout => self.has_passed(status.deadline()),
            Reason::Overdue => {
                let unplaced = self
                    .new_vmi()
                    .is_some_and(|vmi| vmi.unschedulable.is_some());
                let restarts = self.owner() == Some(Owner::Active)
                    && status.restart.iter().all(|it| it.replacement.is_none());
                self.has_passed(status.deadline())
                    && !(unplaced && restarts && !self.machine_is_going())
            }
            Reason::Budget | Reason::Held | Reason::Deadlock => true,
            Reason::NoSuccessor => terms.replaces_first || status.detached.is_some(),
            Reason::Quorum | Reason::LastMember => self.is_member(),
            Reason::NoRoom => {
                (self.lacks_room() && !self.is_pinned())
                    || status.attempts.lacked_room
                    || self
                        .new_vmi()
                        .is_some_and(|vmi| vmi.unschedulable.is_some())
            }
            Reason::CannotStart => {
                let preflight = self.vm().and_then(|vm| vm.preflight.as_ref());
                preflight.is_some_and(|it| it.cannot_start.is_some())
                    || self.machine().is_some_and(|it| it.paused)
            }
            Reason::AwaitingGuest => {
                let away = INFRAS.map(|infra| self.known.infra(&infra.into()).synced);
                limited && (self.guest_is_awaited() || away.contains(&false))
            }

            Reason::Schedule => limited && terms.freeze.is_some(),
            Reason::GuestAway => limited && self.nodes().is_none(),
            Reason::NodeNotFound | Reason::NodeAmbiguous => limited && self.node().is_none(),
            Reason::HoldingRemediation => {
                limited
                    && self
                        .machine()
                        .is_some_and(|it| it.remediation == Remediation::Allowed)
            }
            Reason::InfraAway | Reason::FallingBack | Reason::Unknown => false,
            _ => limited,
        };
        let twin = |it: &Record| {
            it.id < self.record.id
                && it.spec.vmi == spec.vmi
                && it.spec.infra == spec.infra
                && it.is_active()
        };
        let doubled = store
            .records()
            .any(|it| twin(it) && !self.checker.excuse_tampering(&it.id))
            && !self.checker.excuse_tampering(&self.record.id);
        real && !doubled
    }

    /// The most migrations that can have failed in a row in this infra cluster.
    fn failures(&self) -> usize {
        let failed = self.checker.failed_migrations.values();
        failed.filter(|it| **it == self.record.spec.infra).count()
    }
}

pub fn is_held(record: &Record) -> bool {
    record.status.phase == Phase::Restarting
        && (record.status.restart.iter()).any(|restart| restart.catching_up)
}
