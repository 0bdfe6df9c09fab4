//! Surging: under `replaceFirst` the Machine is detached from its MachineDeployment, which makes a
//! successor at once. The node holds a slot, and serves untouched until that one is Ready.
//!
//! `replicas` is never written, since an autoscaler or a GitOps tool owns it.

use super::{Next, deleting, draining};
use crate::evacuation::{
    context::{Context, Running},
    desired::{self, Desired},
    gates::{self, Effect},
    record::Override,
    state::{Facts, Stage, Surging, Waiting},
    successor,
    wait::Wait,
    window::{self, Needs},
};

/// `None` if the drain is to begin at once.
pub(super) fn enter(facts: &mut Facts, cx: &Context, it: Running) -> Option<Next> {
    let applies = successor::comes_first(cx, it.vm, it.vmi) && !facts.orders.forced;
    if applies && cx.emergency().is_some() {
        facts.note_override(Override::ReplaceFirst);
        return None;
    }
    facts.detached = Some(applies.then(|| deleting::machine_of(cx))??);
    facts.no_successor = None;
    let deadline = Some(cx.deadline(cx.rules.r#return));
    Some(Next::Enter(
        Stage::Surging(Surging { deadline }),
        Wait::Detaching(None),
    ))
}

impl Surging {
    pub(super) fn step(&mut self, facts: &mut Facts, cx: &Context, it: Running) -> Next {
        let wait = match gates::at_delete(facts, cx, it).0 {
            Some((why, Effect::CallsOff)) => return draining::suspend(facts, cx, why),
            _ if facts.orders.forced => return draining::enter(facts, cx, it),
            _ if !cx
                .machine()
                .is_some_and(|it| it.detachment.is_some_and(|it| it.complete)) =>
            {
                Wait::Detaching(cx.machine_trouble().map(|report| report.message.clone()))
            }
            _ => match facts.detached.as_mut().map(|it| successor::find(it, cx)) {
                Some(Err(state)) => Wait::AwaitingSuccessor(state),
                Some(Ok(_)) | None => return draining::enter(facts, cx, it),
            },
        };
        let window = cx.rules.r#return;
        let deadline = self.deadline.get_or_insert(cx.deadline(window));
        if !window::has_ended(
            cx,
            deadline,
            window,
            Needs::Infra,
            &mut facts.window_extended,
        ) {
            return Next::Stay(wait);
        }
        // A successor that cannot start now would not start after the delete either.
        let cause = match wait {
            Wait::AwaitingSuccessor(state) => state,
            wait => wait.message(),
        };
        facts.detached = None;
        facts.no_successor = Some(cause.clone());
        Next::Enter(Stage::Waiting(Waiting::default()), Wait::NoSuccessor(cause))
    }
}

pub(super) fn desired(facts: &Facts) -> Desired {
    Desired {
        notice: desired::notice(
            facts,
            "A new node is being started, and this one is drained once that is Ready.",
        ),
        ..Desired::default()
    }
}
