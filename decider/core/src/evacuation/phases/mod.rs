//! One file for each stage: how it is entered, its step, and the commands that it wants.

mod deleting;
mod drained;
mod draining;
mod ended;
mod migrating;
mod queued;
mod returning;
mod submitted;
mod surging;
mod undecided;
mod waiting;

pub(super) use self::{queued::obstacle, undecided::note_adoption};
use super::{
    context::{Context, Running},
    desired::Desired,
    record::{FallbackCause, Method, Reason},
    state::{Ended, Facts, Stage},
    wait::Wait,
};
use crate::view::Owner;

/// What a stage makes of the present view.
pub(super) enum Next {
    Stay(Wait),
    /// Another stage begins, and the history shows this as its first wait.
    Enter(Stage, Wait),
    /// Another stage of the same phase goes on.
    Become(Stage),
    End(Ended, Reason, String),
    /// It has ended before.
    Rest,
}

pub(super) fn step(stage: &mut Stage, facts: &mut Facts, cx: &Context, has_turn: bool) -> Next {
    match stage {
        Stage::Undecided => before_delete(facts, cx, |facts, it| undecided::step(facts, cx, it)),
        Stage::Queued(stage) => {
            before_delete(facts, cx, |facts, it| stage.step(facts, cx, it, has_turn))
        }
        Stage::Submitted(stage) => before_delete(facts, cx, |facts, it| stage.step(facts, cx, it)),
        Stage::Migrating(stage) => before_delete(facts, cx, |facts, it| stage.step(facts, cx, it)),
        Stage::Waiting(stage) => before_delete(facts, cx, |facts, it| stage.step(facts, cx, it)),
        Stage::Surging(stage) => before_delete(facts, cx, |facts, it| stage.step(facts, cx, it)),
        Stage::Draining(stage) => before_delete(facts, cx, |facts, it| stage.step(facts, cx, it)),
        Stage::Drained(stage) => before_delete(facts, cx, |facts, it| stage.step(facts, cx, it)),
        Stage::Deleting(stage) => stage.step(facts, cx),
        Stage::Returning(stage) => stage.step(facts, cx),
        Stage::Ended(stage) => stage.step(facts, cx),
    }
}

pub(super) fn desired(stage: &Stage, facts: &Facts, cx: &Context) -> Desired {
    match stage {
        Stage::Undecided => waiting::desired(&Default::default(), facts, cx),
        Stage::Queued(_) => queued::desired(facts, cx),
        Stage::Submitted(_) => submitted::desired(facts, cx),
        Stage::Migrating(_) => migrating::desired(facts),
        Stage::Drained(stage) => stage.desired(facts, cx),
        Stage::Waiting(stage) => waiting::desired(&stage.forecast, facts, cx),
        Stage::Surging(_) => surging::desired(facts),
        Stage::Draining(stage) => stage.desired(facts, cx),
        Stage::Deleting(stage) => stage.desired(facts, cx),
        Stage::Returning(stage) => stage.desired(facts, cx),
        Stage::Ended(stage) => stage.desired(facts, cx),
    }
}

/// The ways out that all stages share while the VMI is still there.
fn before_delete(
    facts: &mut Facts,
    cx: &Context,
    step: impl FnOnce(&mut Facts, Running) -> Next,
) -> Next {
    let Some(it) = cx
        .running()
        .filter(|it| it.vmi.is_live() || awaits_new_machine(cx, *it))
    else {
        return ended::gone();
    };
    if cx.has_left(it.vmi) {
        return ended::migrated(facts, it.vmi);
    }
    if !it.vmi.post_copy {
        if let Some(why) = ended::called_off(facts, cx, it) {
            return ended::cancel(why, it.vmi);
        }
        if let (Some(order), None) = (&facts.orders.skip_drain, cx.observed()) {
            let message = format!("{} forced it: {}", order.by, order.reason);
            facts.note_fallback(FallbackCause::Forced, message, cx.now());
            return deleting::enter(facts, cx, it, "an operator forced the restart");
        }
    }
    if it.vmi.finished && facts.fallback.is_none() {
        let message = "the VMI has finished, and only a new Machine brings its node back";
        return waiting::fall_back(facts, cx, FallbackCause::NotMigratable, message.to_owned());
    }
    step(facts, it)
}

/// Whether a VMI that has finished by itself leaves a node that only a replacement brings back.
fn awaits_new_machine(cx: &Context, Running { vm, vmi }: Running) -> bool {
    !vmi.terminating
        && !vmi.post_copy
        && vm.owner == Owner::Active
        && vm.needs_new_machine()
        && cx.method(vm) == Method::Replace
        && cx.observed().is_none()
}
