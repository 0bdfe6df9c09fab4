//! Queued, Submitted and Migrating: trying to move the VM without the guest noticing.

use super::{Next, POST_COPY, Step, alert, wait};
use crate::{
    clock::after,
    command::{Action, Target, VmIntent},
    record::{FallbackCause, Phase, Reason},
    view::{Migration, MigrationState, Outcome, Vm, Vmi},
};

const NO_SLOT: &str = "waiting for one of KubeVirt's migration slots";

impl Step<'_> {
    /// Starts acting on a mark.
    pub(super) fn begin(&mut self, vm: &Vm, vmi: &Vmi) -> Next {
        self.take_over(vm, vmi)
            .or_else(|| self.unless_migratable(vmi))
            .unwrap_or_else(|| self.queue())
    }

    fn queue(&mut self) -> Next {
        self.enter(
            Phase::Queued,
            Some(self.rules.stall),
            Reason::MigrationSlot,
            NO_SLOT,
        )
    }

    fn unless_migratable(&mut self, vmi: &Vmi) -> Option<Next> {
        let cause = vmi.not_migratable.as_ref().filter(|_| !vmi.migrating)?;
        Some(self.fall_back(
            FallbackCause::NotMigratable,
            format!("the VMI cannot migrate: {cause}"),
        ))
    }

    fn stop_if_observed(&mut self) -> Option<Next> {
        let reason = self.only_observed()?;
        Some(self.enter(
            Phase::Waiting,
            None,
            reason,
            "it is only observed from here on",
        ))
    }

    pub(super) fn queued(&mut self, vm: &Vm, vmi: &Vmi) -> Next {
        if let Some(next) = self.stop_if_observed() {
            return next;
        }
        if let Some(next) = self.unless_migratable(vmi) {
            return next;
        }
        if let Some(paused) = self.paused() {
            self.set_deadline(None);
            return paused;
        }
        // A migration that is under way has its slot, or its place in KubeVirt's own line.
        if self.has_turn || vm.unfinished_migrations().next().is_some() || self.line_has_stalled() {
            return self.submit(vm);
        }
        wait(Reason::MigrationSlot, NO_SLOT)
    }

    fn line_has_stalled(&mut self) -> bool {
        let deadline = self.deadline_or_fresh(self.rules.stall);
        if !self.clock.passed(deadline) {
            return false;
        }
        let moved = self.core.line_moved_at(&self.record.spec.host());
        let later = moved
            .map(|moved| after(moved, self.rules.stall))
            .filter(|later| !self.clock.passed(*later));
        self.set_deadline(later.or(Some(deadline)));
        later.is_none()
    }

    pub(super) fn submit(&mut self, vm: &Vm) -> Next {
        // If a record was deleted by hand, its VMIM is still ours to withdraw.
        let stray = self.core.stray_migration(&self.vm_id, vm);
        let name = stray.map_or_else(|| self.record.migration_name(), |stray| stray.name.clone());
        let message = format!(
            "migration {} has not started",
            self.record.status.migration.get_or_insert(name)
        );
        self.enter(
            Phase::Submitted,
            Some(self.rules.submission),
            Reason::MigrationPending,
            message,
        )
    }

    pub(super) fn submitted(&mut self, vm: &Vm, vmi: &Vmi) -> Next {
        let name = self.record.status.migration.clone().unwrap_or_default();
        // A start beats the deadline, even when both are learnt together after an outage.
        if let Some(started) = vm
            .migrations
            .iter()
            .find(|it| it.state == MigrationState::Started)
        {
            return self.follow(started, vmi);
        }
        let own = vm.migration(&name);
        // No VMIM is created while it is observed, so its window would run out untried.
        if own.is_none()
            && !vmi.migrating
            && let Some(next) = self.stop_if_observed()
        {
            return next;
        }
        let report = self.report(
            &Target::Vm(self.vm_id.clone()),
            |action| matches!(action, Action::Vm(command) if command.intent == VmIntent::Migrate),
        );
        let outcome = report.map(|report| (report.outcome, &report.message));
        if !vmi.migrating {
            if let Some(failed) = own.filter(|own| own.state == MigrationState::Failed) {
                return self.failed(&name, Some(failed));
            }
            if let Some((Outcome::Refused, cause)) = outcome {
                return self.fall_back(
                    FallbackCause::MigrationRefused,
                    format!("the migration was refused: {cause}"),
                );
            }
        }
        if let Some(next) =
            self.past_window(own, vmi, FallbackCause::SubmissionTimeout, "did not start")
        {
            return next;
        }
        match (own, vm.unfinished_migrations().next(), outcome) {
            (None, Some(other), _) => wait(
                Reason::OtherMigration,
                format!("someone else's migration {} has not started", other.name),
            ),
            (None, _, Some((Outcome::Retrying, cause))) => wait(
                Reason::MigrationPending,
                format!("migration {name} could not be created yet: {cause}"),
            ),
            _ => wait(
                Reason::MigrationPending,
                format!("migration {name} has not started"),
            ),
        }
    }

    pub(super) fn follow(&mut self, migration: &Migration, vmi: &Vmi) -> Next {
        let status = &mut self.record.status;
        let ours = status.migration.as_ref() == Some(&migration.name);
        // Only the first is followed with a retry of our own, or strangers could keep this going.
        if !ours && status.followed.is_some() {
            status.migration = None;
        }
        status.followed = (!ours).then(|| migration.name.clone());
        let (reason, message) = running(&migration.name, ours);
        self.enter(
            Phase::Migrating,
            Some(self.rules.migration_window(vmi.memory_bytes)),
            reason,
            message,
        )
    }

    pub(super) fn migrating(&mut self, vm: &Vm, vmi: &Vmi) -> Next {
        let status = &self.record.status;
        let ours = status.followed.is_none();
        let name = status
            .followed
            .clone()
            .or(status.migration.clone())
            .unwrap_or_default();
        let migration = vm.migration(&name);
        // A deleted VMIM can still succeed, and then vanishes before the VMI is seen to have moved.
        if !vmi.migrating
            && migration.is_none_or(|migration| migration.state == MigrationState::Failed)
        {
            let own_is_untried = status
                .migration
                .as_ref()
                .is_some_and(|own| vm.migration(own).is_none_or(Migration::is_unfinished));
            return if !ours && own_is_untried {
                self.queue()
            } else {
                self.failed(&name, migration)
            };
        }
        if let Some(next) = self.past_window(
            migration,
            vmi,
            FallbackCause::MigrationTimeout,
            "did not end",
        ) {
            return next;
        }
        if vmi.post_copy {
            return wait(Reason::PostCopy, POST_COPY);
        }
        let (reason, message) = running(&name, ours);
        wait(reason, message)
    }

    fn failed(&mut self, name: &str, migration: Option<&Migration>) -> Next {
        let message = match migration.map(|migration| migration.message.as_str()) {
            None => format!("migration {name} was removed before it ended"),
            Some("") => format!("migration {name} failed"),
            Some(cause) => format!("migration {name} failed: {cause}"),
        };
        self.fall_back(FallbackCause::MigrationFailed, message)
    }

    /// What follows if the window has run out, or its deadline cannot be read (invariant 3).
    fn past_window(
        &mut self,
        migration: Option<&Migration>,
        vmi: &Vmi,
        cause: FallbackCause,
        what: &str,
    ) -> Option<Next> {
        let deadline = self.record.status.deadline();
        if deadline.is_some_and(|deadline| !self.clock.passed(deadline)) {
            return None;
        }
        Some(if vmi.post_copy {
            alert(
                Reason::PostCopy,
                format!("{POST_COPY}; its window has run out"),
            )
        } else if migration.is_some_and(|migration| migration.state == MigrationState::Succeeded) {
            // It left and came back while nobody looked. The present mark is a new one.
            self.enter(
                Phase::Migrated,
                None,
                Reason::Migrated,
                "the VMI migrated, and has since come back",
            )
        } else if deadline.is_some() {
            self.fall_back(cause, format!("the migration {what} within its window"))
        } else {
            self.fall_back(
                FallbackCause::DeadlineUnreadable,
                "the migration's stored deadline could not be read".to_owned(),
            )
        })
    }
}

fn running(name: &str, ours: bool) -> (Reason, String) {
    if ours {
        (
            Reason::MigrationRunning,
            format!("migration {name} is running"),
        )
    } else {
        (
            Reason::OtherMigration,
            format!("following someone else's migration {name}"),
        )
    }
}
