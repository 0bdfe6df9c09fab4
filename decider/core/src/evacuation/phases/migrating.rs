//! Migrating: a migration has started, and has until the deadline to end. It needs no command.

use decant_guards::fault;
use jiff::{SignedDuration, Timestamp};

use super::{Next, ended, queued, waiting};
use crate::{
    evacuation::{
        context::{Context, Running},
        desired::{self, Desired},
        record::{FallbackCause, Phase, Reason},
        state::{Facts, Migrating, Stage},
        wait::{Wait, because},
        window::{self, Needs},
    },
    view::{Migration, MigrationState},
};

pub(super) fn enter(
    facts: &mut Facts,
    cx: &Context,
    it: Running,
    migration: &Migration,
    inherited: Option<Timestamp>,
) -> Next {
    let ours = facts.migration.as_ref() == Some(&migration.name);
    // Only the first is followed with a retry of our own, or strangers could keep this going.
    if !ours && facts.followed.is_some() {
        facts.migration = None;
    }
    facts.followed = (!ours).then(|| migration.name.clone());
    let deadline = inherited.or(Some(cx.deadline(cx.rules.migration_window(it.vmi))));
    Next::Enter(
        Stage::Migrating(Migrating { deadline }),
        running(migration.name.clone(), ours),
    )
}

impl Migrating {
    pub(super) fn step(&mut self, facts: &mut Facts, cx: &Context, it: Running) -> Next {
        let ours = facts.followed.is_none();
        let name = facts
            .followed
            .clone()
            .or(facts.migration.clone())
            .unwrap_or_default();
        let migration = it.vm.migration(&name);
        // A deleted VMIM can still succeed, and then vanishes before the VMI is seen to have moved.
        if !it.vmi.migrating && migration.is_none_or(|it| it.state == MigrationState::Failed) {
            let untried = |own: &String| it.vm.migration(own).is_none_or(Migration::is_unfinished);
            if !ours && facts.migration.as_ref().is_some_and(untried) {
                return queued::enter(cx);
            }
            return failed(facts, cx, &name, migration);
        }
        let timeout = (
            cx.rules.migration_window(it.vmi),
            FallbackCause::MigrationTimeout,
            "did not end",
        );
        match past_window(facts, cx, it, &mut self.deadline, migration, timeout) {
            Some(next) => next,
            None if it.vmi.post_copy => Next::Stay(Wait::PostCopyInWindow),
            None => Next::Stay(running(name, ours)),
        }
    }
}

fn running(name: String, ours: bool) -> Wait {
    if ours {
        Wait::MigrationRunning(name)
    } else {
        Wait::OtherMigrationRunning(name)
    }
}

pub(super) fn failed(
    facts: &mut Facts,
    cx: &Context,
    name: &str,
    migration: Option<&Migration>,
) -> Next {
    let message = match migration.map(|migration| migration.message.as_str()) {
        None => format!("migration {name} was removed before it ended"),
        Some("") => format!("migration {name} failed"),
        Some(cause) => format!("migration {name} failed: {cause}"),
    };
    facts.attempts.failed += 1;
    if facts.attempts.failed < cx.rules.migration_attempts
        && !cx.is_too_late_to_migrate()
        && !fault!("no-second-attempt")
    {
        return queued::enter_again(
            facts,
            cx,
            queued::RETRY_PAUSE,
            Wait::MigratingAgain(message),
        );
    }
    waiting::fall_back(facts, cx, FallbackCause::MigrationFailed, message)
}

/// What follows if the window has run out, or its deadline cannot be read (invariant 3).
pub(super) fn past_window(
    facts: &mut Facts,
    cx: &Context,
    it: Running,
    deadline: &mut Option<Timestamp>,
    migration: Option<&Migration>,
    (window, cause, what): (SignedDuration, FallbackCause, &str),
) -> Option<Next> {
    let extended = &mut facts.window_extended;
    if deadline
        .as_mut()
        .is_some_and(|it| !window::has_ended(cx, it, window, Needs::Infra, extended))
        && !fault!("give-up-early")
    {
        return None;
    }
    Some(if it.vmi.post_copy && !fault!("give-up-in-post-copy") {
        Next::Stay(Wait::PostCopyPastWindow)
    } else if migration.is_some_and(|it| it.state == MigrationState::Succeeded) {
        // It left and came back while nobody looked. The present mark is a new one.
        ended::end(
            Phase::Migrated,
            Reason::Migrated,
            "the VMI migrated, and has since come back",
        )
    } else if deadline.is_some() {
        let words = migration.map(|it| it.held_up.as_ref().unwrap_or(&it.message));
        let why = because(&words.filter(|it| !it.is_empty()));
        waiting::fall_back(
            facts,
            cx,
            cause,
            format!("the migration {what} within its window{why}"),
        )
    } else {
        let message = "the migration's stored deadline could not be read";
        waiting::fall_back(
            facts,
            cx,
            FallbackCause::DeadlineUnreadable,
            message.to_owned(),
        )
    })
}

pub(super) fn desired(facts: &Facts) -> Desired {
    Desired {
        notice: desired::notice_while_migrating(facts),
        ..Desired::default()
    }
}
