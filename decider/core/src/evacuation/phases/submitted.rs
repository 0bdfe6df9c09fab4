//! Submitted: our VMIM is to exist, and has until the deadline to start.

use jiff::Timestamp;

use super::{Next, migrating, undecided, waiting};
use crate::{
    command::VmIntent,
    evacuation::{
        context::{Context, Running},
        desired::Desired,
        record::{FallbackCause, migration_name},
        state::{Facts, Stage, Submitted},
        wait::Wait,
    },
    view::{MigrationState, Outcome},
};

pub(super) fn enter(
    facts: &mut Facts,
    cx: &Context,
    it: Running,
    inherited: Option<Timestamp>,
) -> Next {
    // If a record was deleted by hand, its VMIM is still ours to withdraw.
    let name =
        facts
            .migration
            .get_or_insert_with(|| match cx.peers.stray_migration(&cx.vm_id, it.vm) {
                Some(stray) => stray.name.clone(),
                None => migration_name(cx.id, cx.started_at),
            });
    let deadline = inherited.or(Some(cx.deadline(cx.rules.submission)));
    Next::Enter(
        Stage::Submitted(Submitted { deadline }),
        Wait::MigrationPending(name.clone()),
    )
}

impl Submitted {
    pub(super) fn step(&mut self, facts: &mut Facts, cx: &Context, it: Running) -> Next {
        // A start beats the deadline, even when both are learnt together after an outage.
        if let Some(started) = it.vm.started_migration() {
            return migrating::enter(facts, cx, it, started, None);
        }
        let name = facts.migration.clone().unwrap_or_default();
        let own = it.vm.migration(&name);
        let report = cx.vm_report(|intent| *intent == VmIntent::Migrate);
        let outcome = report.map(|report| (report.outcome, report.message.clone()));
        if !it.vmi.migrating {
            if own.is_none()
                && let Some(next) = undecided::if_observed(cx)
            {
                return next;
            }
            if own.is_some_and(|own| own.state == MigrationState::Failed) {
                return migrating::failed(facts, cx, &name, own);
            }
            if let Some((Outcome::Refused, cause)) = outcome {
                let message = format!("the migration was refused: {cause}");
                return waiting::fall_back(facts, cx, FallbackCause::MigrationRefused, message);
            }
        }
        let timeout = (FallbackCause::SubmissionTimeout, "did not start");
        if let Some(next) = migrating::past_window(facts, cx, it, self.deadline, own, timeout) {
            return next;
        }
        Next::Stay(match (own, it.vm.unfinished_migrations().next(), outcome) {
            (None, Some(other), _) => Wait::OtherMigrationPending(other.name.clone()),
            (None, _, Some((Outcome::Retrying, cause))) => {
                Wait::MigrationNotCreated { name, cause }
            }
            _ => Wait::MigrationPending(name),
        })
    }
}

pub(super) fn desired(cx: &Context) -> Desired {
    Desired {
        vm: cx.observed().is_none().then_some(VmIntent::Migrate),
        ..Desired::default()
    }
}
