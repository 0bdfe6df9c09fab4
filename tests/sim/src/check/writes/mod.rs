//! Is the step from the stored record to this one allowed, by what the leader has been told?

mod delete;
mod gates;

use decant_core::{
    record::{FallbackCause, LastMigration, Phase, Reason, Record, Status},
    view::{MigrationState, Outcome},
};

use super::{Case, Excuse, Verdict, require};
use crate::{
    agenda::{MINUTE, SECOND, span},
    world::{Naming, World},
};

/// How often an evacuation may go back to migrating (invariant 3).
const MOST_SECOND_LOOKS: u32 = 3;

pub fn keeps_its_fallback(old: &Status, new: &Status) -> bool {
    let looks = new.attempts.second_looks;
    let looks_again = looks > old.attempts.second_looks && looks <= MOST_SECOND_LOOKS;
    let migrates = new.phase == Phase::Queued || new.phase.is_migration();
    old.fallback.is_none() || (old.fallback == new.fallback && !migrates) || looks_again
}

/// Its window is the one for submission, which does not run while others fill KubeVirt's slots.
pub fn awaits_start(status: &Status) -> bool {
    status.phase == Phase::Submitted || status.last_migration == Some(LastMigration::Submitted)
}

pub fn is_same_window(old: &Status, new: &Status) -> bool {
    let window = |it: &Status| {
        (
            it.phase,
            it.phase_since,
            it.last_migration,
            it.attempts.ended,
            it.awaiting_successor,
        )
    };
    window(old) == window(new) && old.followed == new.followed
}

impl Case<'_> {
    /// `beside` holds the other active records.
    pub fn check_write(
        &self,
        before: Option<&Record>,
        beside: &[&Record],
        world: &World,
    ) -> Verdict {
        let (id, status) = (&self.record.id, &self.record.status);
        let before = before.map(|record| &record.status);
        let entered = before.is_none_or(|before| before.phase != status.phase);
        if self.is_blind() {
            let same = before.map_or(status.phase == Phase::Waiting, |before| {
                (before.phase, &before.deadline, &before.fallback)
                    == (status.phase, &status.deadline, &status.fallback)
            });
            require!(PartialView, same, "{id} moves on without a view of its VM");
            return Ok(());
        }
        require!(
            Reasons,
            !self.record.is_active()
                || (status.reason != Reason::Unknown && !status.message.is_empty()),
            "{id} does not say what it waits for"
        );
        self.check_fallback(before)?;
        self.check_deadline(before)?;
        self.check_node(before, world)?;
        if !entered {
            return Ok(());
        }
        match status.phase {
            Phase::Submitted => self.check_pacing(before, beside)?,
            Phase::Draining => {
                self.check_tenants_time()?;
                self.check_breaker(beside)?;
                self.check_second_look(before)?;
                self.check_catching_up(beside)?;
                self.check_taking_down()?;
            }
            Phase::Restarting => {
                self.check_taking_down()?;
                self.check_delete(before)?;
                self.check_successor(world)?;
            }
            Phase::Cancelled => require!(OneWay, !self.has_left(), "{id} overlooks a late success"),
            Phase::Restarted => self.check_recovery(beside)?,
            _ => {}
        }
        Ok(())
    }

    fn check_fallback(&self, before: Option<&Status>) -> Verdict {
        let (id, status) = (&self.record.id, &self.record.status);
        require!(
            MigrateFirst,
            status.fallback.is_some() || !status.phase.holds_slot(),
            "{id} takes its node down without having fallen back"
        );
        if let Some(before) = before.filter(|before| before.fallback.is_some()) {
            require!(
                OneWay,
                keeps_its_fallback(before, status),
                "{id} goes back to migrating"
            );
            return Ok(());
        }
        let (Some(fallback), Some(vm), Some(vmi)) = (&status.fallback, self.vm(), self.vmi())
        else {
            return Ok(());
        };
        let tried = before.filter(|before| before.phase.is_migration());
        let alive = |name: &String| {
            (vm.migration(name)).is_some_and(|it| it.state != MigrationState::Failed)
        };
        let justified = match fallback.cause {
            FallbackCause::NotMigratable => {
                vmi.not_migratable.is_some() || vmi.finished || self.is_pinned()
            }
            FallbackCause::MigrationRefused => self.vm_outcome() == Some(Outcome::Refused),
            FallbackCause::MigrationFailed => {
                !vmi.migrating && !status.followed.iter().chain(&status.migration).all(alive)
            }
            FallbackCause::SubmissionTimeout | FallbackCause::MigrationTimeout => {
                self.has_passed(tried.and_then(Status::deadline))
                    || (self.has_passed(before.and_then(Status::deadline)) && self.in_emergency())
            }
            FallbackCause::DeadlineUnreadable => tried.is_some_and(|it| it.deadline().is_none()),
            FallbackCause::TakenOver => self.machine().is_some_and(|it| it.eviction.is_some()),
            FallbackCause::Forced => self.is_forced(),
        };
        let cause = fallback.cause;
        require!(
            MigrateFirst,
            justified,
            "{id} falls back for {cause}, which is not so"
        );
        require!(
            MigrateFirst,
            !vmi.post_copy,
            "{id} gives up on a migration in post-copy"
        );
        Ok(())
    }

    fn others_migrate(&self) -> bool {
        let mut vms = self.known.vms.iter();
        vms.any(|(id, vm)| *id != self.record.spec.vm() && !vm.migrations.is_empty())
    }

    fn check_deadline(&self, before: Option<&Status>) -> Verdict {
        let (id, status, terms) = (&self.record.id, &self.record.status, self.terms);
        let kubevirts = self.vmi().map_or(0, |vmi| {
            vmi.migration_timeout_seconds.cast_signed() * SECOND
        });
        let window = match (status.phase, status.last_migration) {
            (Phase::Submitted, _) | (Phase::Draining, Some(LastMigration::Submitted)) => {
                terms.submission
            }
            (Phase::Migrating, _) | (Phase::Draining, Some(LastMigration::Started)) => terms
                .migration
                .unwrap_or((kubevirts + MINUTE).max(10 * MINUTE)),
            (Phase::Draining, None) if status.awaiting_successor => terms.r#return,
            (Phase::Draining, None) => terms.drain,
            _ => return Ok(()),
        };
        let end = Some(self.now + span(window));
        let fresh = status.deadline() == end;
        let right = match before.filter(|it| is_same_window(it, status)) {
            None => fresh || (status.taken_over && status.deadline() > Some(self.now)),
            Some(before) if before.deadline().is_some() => {
                let extended = status.window_extended
                    && !before.window_extended
                    && self.has_passed(before.deadline());
                before.deadline == status.deadline
                    || (extended && status.deadline() <= end)
                    || (fresh
                        && awaits_start(status)
                        && (before.behind_others || self.others_migrate()))
            }
            // Nothing can be done about post-copy.
            Some(_) if status.alert && status.deadline().is_none() => true,
            Some(_) => fresh && !status.phase.is_migration(),
        };
        let running = before.filter(|it| is_same_window(it, status));
        let latest = end.max(running.and_then(Status::deadline));
        require!(
            Deadlines,
            right || (status.deadline() <= latest && self.in_emergency()),
            "{id} has a wrong deadline in {}",
            status.phase
        );
        Ok(())
    }

    /// Only a tenant who forges Nodes can make Decant take one of its nodes for another.
    fn check_node(&self, before: Option<&Status>, world: &World) -> Verdict {
        let (id, spec) = (&self.record.id, &self.record.spec);
        let name = |status: &'_ Status| status.node.as_ref().map(|node| node.name.clone());
        let found =
            name(&self.record.status).filter(|it| before.and_then(name).as_ref() != Some(it));
        let (Some(found), Some(vm)) = (found, world.find_vm(&spec.vm())) else {
            return Ok(());
        };
        require!(
            Tenants,
            self.is_granted(),
            "{id} reaches into {}",
            spec.guest
        );
        let (vm, guest) = (&world.vms[vm], &world.guests[world.vms[vm].guest]);
        let claims = (self.nodes().into_iter().flatten()).filter(|(_, node)| {
            node.provider_id.strip_prefix("kubevirt://") == Some(&vm.id.to_string())
        });
        let right = match vm.naming {
            Naming::Twice => claims.count() == 1,
            Naming::Nothing => false,
            _ => vm.node.as_ref().is_none_or(|own| *own == found),
        };
        require!(
            Identity,
            right || self.checker.excuses.allow(Excuse::FalseNodes, guest.forged),
            "{id} takes {found} for its node"
        );
        Ok(())
    }

    fn check_pacing(&self, before: Option<&Status>, beside: &[&Record]) -> Verdict {
        let id = &self.record.id;
        require!(
            Restraint,
            !self.is_observed(),
            "{id} migrates, and is only observed"
        );
        let queued = before.filter(|before| before.phase == Phase::Queued);
        let needs_no_slot = self.record.status.taken_over
            || self
                .vm()
                .is_some_and(|vm| vm.unfinished_migrations().next().is_some());
        let others = beside.iter().copied();
        let moves = |it: &&Record| {
            it.id != *id
                && it.spec.host() == self.record.spec.host()
                && self.takes_migration_slot(it)
                && it.status.deadline() > Some(self.now)
        };
        let stalled =
            self.has_passed(queued.and_then(Status::deadline)) && !beside.iter().any(moves);
        require!(
            Restraint,
            needs_no_slot
                || !self.slots_are_full(others.filter(|it| it.id != *id), true)
                || self.checker.excuses.allow(Excuse::LineStalled, stalled),
            "{id} is submitted beyond KubeVirt's limits"
        );
        let paused = self.is_paused() && !self.record.status.taken_over;
        require!(Restraint, !paused, "{id} is submitted during a pause");
        Ok(())
    }
}
