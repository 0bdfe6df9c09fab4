//! Submitted: our VMIM is to exist, and has until the deadline to start.

use decant_guards::fault;
use jiff::{SignedDuration, Timestamp};

use super::{Next, migrating, queued, undecided, waiting};
use crate::{
    command::VmIntent,
    evacuation::{
        context::{Context, Running},
        desired::{self, Desired},
        record::{FallbackCause, migration_name},
        state::{Facts, Stage, Submitted},
        wait::Wait,
    },
    view::{Migration, MigrationState, Outcome},
};

/// Where only the scheduler says that there is no room, the only way to ask again is a new VMIM.
pub(super) const ROOM_PAUSE: SignedDuration = SignedDuration::from_mins(1);

pub(super) fn enter(
    facts: &mut Facts,
    cx: &Context,
    it: Running,
    inherited: Option<Timestamp>,
) -> Next {
    let (stage, wait) = submit(facts, cx, it, inherited);
    Next::Enter(Stage::Submitted(stage), wait)
}

pub(super) fn submit(
    facts: &mut Facts,
    cx: &Context,
    it: Running,
    inherited: Option<Timestamp>,
) -> (Submitted, Wait) {
    if facts.migration.is_none() || is_given_up(facts, cx) {
        // If a record was deleted by hand, its VMIM is still ours to withdraw.
        let stray = (facts.attempts.ended == 0)
            .then(|| cx.peers.stray_migration(&cx.vm_id, it.vm))
            .flatten();
        facts.migration = Some(stray.map_or_else(|| next_name(facts, cx), |it| it.name.clone()));
    }
    facts.attempts.lacked_room = false;
    let deadline = inherited.or(Some(cx.deadline(cx.rules.submission)));
    let name = facts.migration.clone().unwrap_or_default();
    (
        Submitted {
            behind_others: false,
            deadline,
        },
        Wait::MigrationPending(name),
    )
}

fn next_name(facts: &Facts, cx: &Context) -> String {
    migration_name(cx.id, cx.started_at, facts.attempts.ended)
}

/// The VMIM that the record names is of an attempt that is over.
pub(super) fn is_given_up(facts: &Facts, cx: &Context) -> bool {
    facts.attempts.ended > 0 && facts.migration != Some(next_name(facts, cx))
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
                // The VMIM may be on its way, and is then withdrawn. The actuator would take its
                // name, used again, for a migration that someone has removed on purpose.
                facts.attempts.ended += 1;
                return next;
            }
            if let Some(next) = unless_room(facts, cx, it, own) {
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
        if self.stands_in_line(cx, it, own) {
            return Next::Stay(Wait::BehindOthers(name));
        }
        let timeout = (
            cx.rules.submission,
            FallbackCause::SubmissionTimeout,
            "did not start",
        );
        if let Some(next) = migrating::past_window(facts, cx, it, &mut self.deadline, own, timeout)
        {
            return next;
        }
        let held_up = own.and_then(|own| own.held_up.clone());
        Next::Stay(
            match (own, held_up, it.vm.unfinished_migrations().next(), outcome) {
                (_, Some(cause), ..) => Wait::MigrationHeldUp { name, cause },
                (None, _, Some(other), _) => Wait::OtherMigrationPending(other.name.clone()),
                (None, _, _, Some((Outcome::Retrying, cause))) => {
                    Wait::MigrationNotCreated { name, cause }
                }
                (Some(own), ..) if !own.message.is_empty() => Wait::MigrationHeldUp {
                    name,
                    cause: own.message.clone(),
                },
                _ => Wait::MigrationPending(name),
            },
        )
    }

    /// KubeVirt's own evacuations have a priority that nobody else may set, and overtake ours. The
    /// window starts afresh once ours could have a slot.
    fn stands_in_line(&mut self, cx: &Context, it: Running, own: Option<&Migration>) -> bool {
        let behind = own.is_none_or(Migration::is_unfinished)
            && !it
                .vm
                .unfinished_migrations()
                .any(|it| it.has_target || it.held_up.is_some())
            && cx.peers.slots_are_full(cx)
            && !cx.is_too_late_to_migrate()
            && !fault!("submission-runs-in-line");
        let expired = self
            .deadline
            .is_some_and(|deadline| cx.clock.passed(deadline));
        if (behind && expired) || (self.behind_others && !behind && self.deadline.is_some()) {
            self.deadline = Some(cx.deadline(cx.rules.submission));
        }
        self.behind_others = behind && self.deadline.is_some();
        self.deadline
            .inspect(|deadline| cx.clock.wake_at(*deadline));
        self.behind_others
    }
}

/// A migration that has nowhere to go is withdrawn, and is no attempt.
fn unless_room(
    facts: &mut Facts,
    cx: &Context,
    it: Running,
    own: Option<&Migration>,
) -> Option<Next> {
    let unplaced = own.is_some_and(|own| own.unschedulable.is_some());
    facts.attempts.lacked_room = unplaced;
    if cx.pinned(it.vm).is_some() || (own.is_none() && it.vmi.not_migratable.is_some()) {
        return queued::unless_migratable(facts, cx, it);
    }
    let wait = Wait::NoRoom(it.vm.lack_of_room()?.clone());
    let pause = if unplaced {
        ROOM_PAUSE
    } else {
        queued::RETRY_PAUSE
    };
    Some(queued::enter_again(facts, cx, pause, wait))
}

pub(super) fn desired(facts: &Facts, cx: &Context) -> Desired {
    Desired {
        vm: cx.observed().is_none().then_some(VmIntent::Migrate),
        notice: desired::notice_while_migrating(facts),
        ..Desired::default()
    }
}
