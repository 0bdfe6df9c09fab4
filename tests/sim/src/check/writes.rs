//! Is the step from the stored record to this one allowed, by what the leader has been told?

use std::collections::{BTreeMap, BTreeSet};

use decant_core::{
    command::{Action, NodeIntent, Target},
    machine::Machine,
    policy::FallbackMode,
    record::{FallbackCause, LastMigration, OrderKind, Phase, Reason, Record, Status},
    view::{MigrationState, Outcome, Owner, Vm},
};
use jiff::Timestamp;

use super::{Case, Excuse, Verdict, require, waits::is_held};
use crate::{
    agenda::{MINUTE, Ms, SECOND, ms, span},
    decider::MOST_SKEW,
    terms::INFRAS,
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

    /// What must hold both for a drain and for a delete.
    fn check_taking_down(&self) -> Verdict {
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
    fn check_breaker(&self, beside: &[&Record]) -> Verdict {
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
    fn check_second_look(&self, before: Option<&Status>) -> Verdict {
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
    fn check_catching_up(&self, beside: &[&Record]) -> Verdict {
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

    fn check_tenants_time(&self) -> Verdict {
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

    /// Whether the node is drained is the word of the guest's agent, which harms only its own guest.
    fn check_delete(&self, before: Option<&Status>) -> Verdict {
        let (id, status) = (&self.record.id, &self.record.status);
        let draining = before.filter(|before| before.phase == Phase::Draining);
        let drained = status.node.as_ref().is_some_and(|node| {
            let target = Target::Node(self.record.spec.guest.clone(), node.name.clone());
            let drain = |action: &Action| {
                matches!(action, Action::Node(it) if matches!(it.intent, NodeIntent::Drain(..)))
            };
            self.outcome(&target, drain) == Some(Outcome::Done)
        });
        let ran_out = self.has_passed(draining.and_then(Status::deadline));
        require!(
            Delete,
            (draining.is_some() && drained)
                || (ran_out && (!self.terms.holds || self.in_emergency()))
                || self.is_forced(),
            "{id} deletes a VMI whose node is not drained"
        );
        Ok(())
    }

    /// A detached Machine goes only while a newer one runs, unless its pool is whole without it.
    fn check_successor(&self, world: &World) -> Verdict {
        let Record { id, spec, status } = self.record;
        let Some(detached) = status.detached.as_ref().filter(|_| !self.is_forced()) else {
            return Ok(());
        };
        let is_newer = |vm: &Vm| {
            let machine = vm.machine().and_then(|id| self.known.machines.get(&id));
            machine.is_some_and(|it| {
                it.guest == spec.guest && it.created > detached.newer_than && !it.deleting
            })
        };
        let runs = self.known.vms.values().any(|vm| is_newer(vm) && vm.is_up());
        let own = world.find_vm(&spec.vm()).map(|vm| &world.vms[vm]);
        let is_whole = own.is_none_or(|own| {
            let in_pool = |it: &Machine| {
                it.guest == spec.guest
                    && it.pool.as_ref() == Some(&detached.pool)
                    && !it.deleting
                    && it.detachment.is_none()
            };
            let machines = self
                .known
                .vms
                .values()
                .filter(|vm| vm.is_up())
                .filter_map(|vm| self.known.machines.get(&vm.machine()?));
            let asked = world.replicas(own.guest).get(own.pool()).copied();
            machines.filter(|it| in_pool(it)).count() >= asked.unwrap_or(0)
        });
        let has_spare = world.vms.iter().any(|it| {
            it.id.namespace == spec.guest.namespace
                && (it.retired
                    || it
                        .machine
                        .iter()
                        .any(|it| it.succeeded && it.detached.is_none()))
        });
        require!(
            Delete,
            runs || is_whole || has_spare,
            "{id} is deleted, and its successor does not run"
        );
        Ok(())
    }

    fn check_recovery(&self, beside: &[&Record]) -> Verdict {
        let (id, spec, status) = (&self.record.id, &self.record.spec, &self.record.status);
        let released = self.checker.was_ordered(id, &[OrderKind::Release]);
        let succeeded = self.checker.pasts.values().flat_map(|past| &past.versions);
        let mut others = succeeded.map(|it| &**it).chain(beside.iter().copied());
        let superseded = others.any(|other| {
            other.spec.vm() == spec.vm() && other.id != *id && other.status.phase.holds_slot()
        });
        let recovered = match status.reason {
            Reason::Released => released,
            Reason::Superseded => superseded,
            _ => self.is_back(),
        };
        require!(
            Budget,
            recovered,
            "{id} gives up its slot before its node is back"
        );
        Ok(())
    }

    /// The new VMI is Ready and, if its node can be seen, that is Ready from a new boot.
    pub fn is_back(&self) -> bool {
        let status = &self.record.status;
        let rebooted = match (&status.node, self.nodes(), self.node()) {
            (Some(before), _, Some(node)) => node.ready && node.boot_id != before.boot_id,
            // It may have registered under another name.
            (Some(before), Some(nodes), None) => {
                (nodes.values()).any(|node| node.ready && node.boot_id != before.boot_id)
            }
            _ => !self.guest_just_left(),
        };
        self.new_vmi()
            .is_some_and(|vmi| vmi.ready && !vmi.terminating)
            && rebooted
    }
}
