//! May this VM be taken down now?

use std::collections::{BTreeMap, BTreeSet};

use decant_core::{
    policy::FallbackMode,
    record::{OrderKind, Reason, Record, Status},
    view::Owner,
};
use jiff::Timestamp;

use crate::{
    agenda::{MINUTE, Ms, SECOND, ms, span},
    check::{Case, Verdict, require, waits::is_held},
    decider::MOST_SKEW,
    terms::INFRAS,
};

impl Case<'_> {
    /// What must hold both for a drain and for a delete.
    pub(super) fn check_taking_down(&self) -> Verdict {
        let (id, status) = (&self.record.id, &self.record.status);
        require!(
            OneWay,
            !self.has_left(),
            "{id} goes on after its VMI has left"
        );
        require!(Delete, !self.in_post_copy(), "{id} goes on in post-copy");
        require!(
            Restraint,
            !self.is_observed(),
            "{id} acts, and is only observed"
        );
        require!(
            Restraint,
            !self.is_called_off(),
            "{id} goes on after it was called off"
        );
        if self.is_forced() {
            return Ok(());
        }
        require!(Tenants, self.is_granted(), "{id} acts without a grant");
        require!(
            PartialView,
            !self.guest_just_left(),
            "{id} does not wait for its guest"
        );
        require!(
            Delete,
            self.owner() == Some(Owner::Active) && self.disks_missing() == Some(false),
            "nothing is known to bring the VM of {id} back"
        );
        let preflight = self.vm().and_then(|vm| vm.preflight.as_ref());
        let stopping = self.machine().is_some_and(|it| it.deleting);
        require!(
            Delete,
            !stopping && preflight.is_none_or(|it| it.cannot_start.is_none()),
            "the VM of {id} would not start again"
        );
        let needs_machine = preflight.is_some_and(|it| it.needs_new_machine.is_some())
            && self.terms.fallback != FallbackMode::Restart;
        require!(
            Delete,
            !(needs_machine && self.machine().is_some_and(|it| it.paused)),
            "{id} needs a new Machine, and its pool is paused"
        );
        require!(
            Delete,
            !self.lacks_room() || self.is_pinned(),
            "{id} goes on without room"
        );
        let reachable = &INFRAS[..=usize::from(self.terms.grants_edge)];
        let mut views = reachable.iter().map(|it| self.known.infra(&(*it).into()));
        let awaited = views.any(|it| !it.synced && self.known.within_grace(it.since, self.now));
        require!(
            PartialView,
            !awaited,
            "{id} does not wait for an infra cluster"
        );
        require!(Restraint, !self.is_paused(), "{id} acts during a pause");
        require!(
            Restraint,
            !self.terms.invalid,
            "{id} acts under an invalid policy"
        );
        let cordoned = status.host_cordoned || self.host_cordoned() == Some(true);
        let descheduled = self.vmi().is_some_and(|vmi| vmi.descheduled);
        require!(
            Restraint,
            cordoned || !descheduled,
            "{id} restarts for the descheduler"
        );
        Ok(())
    }

    pub fn is_called_off(&self) -> bool {
        let status = &self.record.status;
        status.ordered(OrderKind::Cancel).is_some()
            || (status.host_cordoned && self.host_cordoned() == Some(false))
            || self.vmi().is_some_and(|vmi| vmi.mark.is_none())
    }

    /// Counts only the failures that certainly came after the last success.
    pub(super) fn check_breaker(&self, beside: &[&Record]) -> Verdict {
        let (id, settings) = (&self.record.id, &self.checker.settings);
        let since = self.known.reassured + span(2 * MOST_SKEW);
        let failed = |record: &&Record| {
            let mut fallback = record.status.fallback.iter();
            record.spec.infra == self.record.spec.infra
                && record.status.emergency.is_none()
                && fallback.any(|it| it.cause.is_failed_migration() && it.at > since)
        };
        let failures = beside.iter().copied().chain([self.record]).filter(failed);
        let failures: BTreeMap<_, _> = failures
            .map(|it| (it.spec.vm(), &it.spec.vmi.namespace))
            .collect();
        let open = failures.len() >= settings.breaker_failures
            && failures.values().collect::<BTreeSet<_>>().len() >= settings.breaker_namespaces;
        let stopped = open && failed(&self.record) && !self.is_forced();
        require!(Restraint, !stopped, "{id} drains while the breaker is open");
        Ok(())
    }

    /// A failure of long ago is no reason to drain today.
    pub(super) fn check_second_look(&self, before: Option<&Status>) -> Verdict {
        let (id, status) = (&self.record.id, &self.record.status);
        let mut fallback = before.iter().flat_map(|it| &it.fallback);
        let stale = fallback.any(|it| {
            it.cause.is_failed_migration() && self.has_passed(Some(it.at + span(MINUTE)))
        });
        let idle = self
            .vm()
            .is_some_and(|vm| vm.unfinished_migrations().next().is_none());
        let able = self
            .vmi()
            .is_some_and(|vmi| vmi.not_migratable.is_none() && vmi.is_live() && !vmi.migrating);
        let due = stale && idle && able && !self.is_pinned() && !self.is_forced();
        require!(
            MigrateFirst,
            !due || status.attempts.second_looks > 0 || self.in_emergency(),
            "{id} drains without looking again"
        );
        Ok(())
    }

    /// `beside` may hold several versions of one record.
    pub(super) fn check_catching_up(&self, beside: &[&Record]) -> Verdict {
        let id = &self.record.id;
        let holders = self.holders(beside.iter().copied());
        let held = holders.iter().any(|holder| {
            beside.iter().all(|it| it.id != holder.id || is_held(it)) && self.still_holds(holder)
        });
        require!(
            Restraint,
            !held || self.is_forced() || self.in_emergency(),
            "{id} ignores the hold on a restarted node"
        );
        Ok(())
    }

    fn still_holds(&self, holder: &Record) -> bool {
        let node = holder
            .status
            .node
            .as_ref()
            .and_then(|node| self.nodes()?.get(&node.name));
        let ends = holder
            .status
            .held_since
            .map(|it| it + span(self.terms.max_hold));
        let up = self
            .known
            .vms
            .get(&holder.spec.vm())
            .is_some_and(|vm| vm.is_up());
        up && node.is_some_and(|it| it.held && it.ready)
            && ends > Some(self.now)
            && holder.status.reason == Reason::Held
    }

    pub(super) fn check_tenants_time(&self) -> Verdict {
        let (id, status, terms) = (&self.record.id, &self.record.status, self.terms);
        let over =
            |since: Option<Timestamp>, time| self.has_passed(since.map(|it| it + span(time)));
        if self.is_forced()
            || self.node().is_some_and(|it| it.restart_allowed)
            || self.in_emergency()
        {
            return Ok(());
        }
        require!(
            Restraint,
            over(
                status.announced_at,
                terms.notice - Ms::from(status.notice_given) * SECOND
            ),
            "{id} cuts the notice short"
        );
        let held = self.node().is_some_and(|node| node.held);
        require!(
            Restraint,
            !held
                || over(
                    status.held_since,
                    terms.max_hold - Ms::from(status.hold_given) * SECOND
                ),
            "{id} ignores a hold"
        );
        let frozen = terms
            .freeze
            .as_ref()
            .is_some_and(|it| it.contains(&ms(self.now)));
        require!(Restraint, !frozen, "{id} drains during a freeze");
        Ok(())
    }
}
