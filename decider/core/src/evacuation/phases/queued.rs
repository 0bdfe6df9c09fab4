//! Queued: in line for one of KubeVirt's migration slots, for room, or for the next attempt.

use decant_guards::fault;
use jiff::SignedDuration;

use super::{Next, submitted, undecided, waiting};
use crate::{
    clock::after,
    evacuation::{
        context::{Context, Running},
        desired::{self, Desired},
        record::FallbackCause,
        state::{Facts, Queued, Stage},
        wait::Wait,
        window::{self, Needs},
    },
    view::Room,
};

/// Time for the failed migration's target pod to go, and for a passing fault to pass.
pub(super) const RETRY_PAUSE: SignedDuration = SignedDuration::from_secs(5);

pub(super) fn enter(cx: &Context) -> Next {
    let deadline = Some(cx.deadline(cx.rules.stall));
    Next::Enter(
        Stage::Queued(Queued {
            retry_at: None,
            deadline,
        }),
        Wait::MigrationSlot,
    )
}

/// Gives the present VMIM up. The next has a new name, since KubeVirt keeps finished ones.
pub(super) fn enter_again(
    facts: &mut Facts,
    cx: &Context,
    pause: SignedDuration,
    why: Wait,
) -> Next {
    facts.attempts.ended += 1;
    facts.followed = None;
    let retry_at = Some(cx.deadline(pause));
    Next::Enter(
        Stage::Queued(Queued {
            retry_at,
            deadline: retry_at,
        }),
        why,
    )
}

/// Why no migration of the VM could start.
pub(in crate::evacuation) fn obstacle(cx: &Context, it: Running) -> Option<String> {
    let pinned = || cx.pinned(it.vm).filter(|_| !fault!("migrate-pinned"));
    it.vmi.not_migratable.clone().or_else(pinned)
}

pub(super) fn unless_migratable(facts: &mut Facts, cx: &Context, it: Running) -> Option<Next> {
    let message = format!("the VMI cannot migrate: {}", obstacle(cx, it)?);
    (!it.vmi.migrating)
        .then(|| waiting::fall_back(facts, cx, FallbackCause::NotMigratable, message))
}

impl Queued {
    pub(super) fn step(
        &mut self,
        facts: &mut Facts,
        cx: &Context,
        it: Running,
        has_turn: bool,
    ) -> Next {
        if let Some(next) = undecided::if_observed(cx).or_else(|| unless_migratable(facts, cx, it))
        {
            return next;
        }
        if let Some(order) = cx.pause {
            self.deadline = None;
            return Next::Stay(Wait::Paused(order.clone()));
        }
        // Its target pod could take the place that a restarted VM is about to need.
        if let (Some(lack), false) = (it.vm.lack_of_room(), it.vmi.migrating) {
            let is_counted = it
                .vm
                .preflight
                .as_ref()
                .is_some_and(|it| matches!(it.room, Room::None(_)));
            if is_counted && !it.vm.has_unfinished_migration() {
                // The actuator will say when there is room, so no pause is needed.
                self.retry_at = None;
            }
            self.deadline = None;
            return Next::Stay(Wait::NoRoom(lack.clone()));
        }
        if let Some(retry_at) = self.retry_at.take() {
            self.deadline = None;
            if !cx.clock.passed(retry_at) {
                *self = Self {
                    retry_at: Some(retry_at),
                    deadline: Some(retry_at),
                };
                return Next::Stay(pausing(facts, cx));
            }
        }
        // A migration that is under way has its slot, or its place in KubeVirt's own line.
        if has_turn || it.vm.has_unfinished_migration() {
            return submitted::enter(facts, cx, it, None);
        }
        if self.deadline.is_none() {
            // As a stage that begins anew, it has its share of an emergency's time.
            return Next::Become(Stage::Queued(Self {
                retry_at: None,
                deadline: Some(cx.deadline(cx.rules.stall)),
            }));
        }
        if !self.line_has_stalled(facts, cx) {
            Next::Stay(Wait::MigrationSlot)
        } else if cx.is_too_late_to_migrate() {
            let message = "no migration slot came free in the emergency's time";
            waiting::fall_back(
                facts,
                cx,
                FallbackCause::SubmissionTimeout,
                message.to_owned(),
            )
        } else {
            submitted::enter(facts, cx, it, None)
        }
    }

    /// The first VM that this lets through takes a slot, and is inside its window, so the line
    /// moves again for the others.
    fn line_has_stalled(&mut self, facts: &mut Facts, cx: &Context) -> bool {
        let stall = cx.rules.stall;
        let deadline = self.deadline.get_or_insert(cx.deadline(stall));
        if !window::has_ended(
            cx,
            deadline,
            stall,
            Needs::Infra,
            &mut facts.window_extended,
        ) {
            return false;
        }
        if let Some(moved) = cx.peers.line_moved_at(&cx.spec.host(), cx.now())
            && !cx.is_too_late_to_migrate()
        {
            *deadline = after(moved, stall);
        }
        cx.clock.passed(*deadline)
    }
}

fn pausing(facts: &Facts, cx: &Context) -> Wait {
    if facts.attempts.lacked_room {
        return Wait::NoRoom("the scheduler found no host for its last migration".to_owned());
    }
    Wait::Retrying {
        failed: facts.attempts.failed,
        allowed: cx.rules.migration_attempts,
    }
}

pub(super) fn desired(facts: &Facts, cx: &Context) -> Desired {
    let given_up = submitted::is_given_up(facts, cx);
    Desired {
        vm: given_up
            .then(|| desired::withdraw(facts, cx, true))
            .flatten(),
        notice: desired::notice_while_migrating(facts),
        ..Desired::default()
    }
}
