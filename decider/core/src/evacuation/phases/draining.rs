//! Draining: the node holds a slot, its pods leave, and it goes through the gates before a delete.

use decant_guards::{BlockerCause, fault};

use super::{Next, deleting};
use crate::{
    clock::show,
    command::{Action, DrainWindow, NodeCommand, NodeIntent, Target},
    evacuation::{
        context::{Context, Running, Visibility},
        desired::{self, Desired},
        gates::{self, BEFORE_DELETE, Candidate, Effect},
        record::{DrainProgress, FallbackCause},
        state::{Draining, Facts, Stage, Waiting},
        wait::Wait,
    },
    view::{Owner, Report},
};

pub(super) fn enter(facts: &mut Facts, cx: &Context, it: Running) -> Next {
    deleting::note_pinning(facts, it);
    let inherited = facts
        .inherited
        .deadline
        .take()
        .filter(|deadline| *deadline > cx.now());
    let deadline = inherited.or(Some(cx.deadline(cx.rules.drain)));
    Next::Enter(
        Stage::Draining(Draining {
            since: cx.now(),
            deadline,
        }),
        Wait::DrainBegun,
    )
}

impl Draining {
    pub(super) fn step(&mut self, facts: &mut Facts, cx: &Context, it: Running) -> Next {
        let shut = gates::first_shut(BEFORE_DELETE, &mut Candidate::new(cx, facts, it));
        if let Some((_, Effect::CallsOff)) = shut {
            // The tenant gets the node back. The drain has a whole window when it starts again.
            facts.note_fallback(
                FallbackCause::DeadlineUnreadable,
                "its drain had begun".to_owned(),
                cx.now(),
            );
            facts.drain = None;
            return Next::Enter(Stage::Waiting(Waiting::default()), Wait::Suspended);
        }
        let expired = cx
            .clock
            .passed(*self.deadline.get_or_insert(cx.deadline(cx.rules.drain)));
        // Once it is cordoned the node stays the same, whatever a tenant does to the other Nodes.
        if facts.node.is_none() {
            facts.node = cx.find_node(facts, it);
        }
        let report = drain_report(facts, cx);
        if let Some(progress) = report.and_then(|report| report.drain.as_ref()) {
            facts.drain = Some(progress.clone());
        }
        if let Some((wait, _)) = shut {
            return Next::Stay(wait);
        }

        if report.is_some_and(|report| report.is_done() || fault!("any-report-is-drained")) {
            if !expired && cx.machine().is_some_and(|it| it.remediation.is_possible()) {
                let trouble = cx.machine_trouble().map(|report| report.message.clone());
                return Next::Stay(Wait::HoldingRemediation(trouble));
            }
            return deleting::enter(facts, cx, it, "the node is drained");
        }
        let wait = not_drained(facts, cx, it, report);
        if !expired || matches!(cx.visibility(), Visibility::Awaited(_)) {
            Next::Stay(wait)
        } else if cx.forces(facts) || fault!("force-under-hold") {
            deleting::enter(
                facts,
                cx,
                it,
                &format!("the drain window ran out ({})", wait.message()),
            )
        } else {
            Next::Stay(Wait::DrainTimeout(wait.into()))
        }
    }

    pub(super) fn desired(&self, facts: &Facts, cx: &Context) -> Desired {
        let forces = cx.forces(facts);
        let intent = |cordon| match self.deadline {
            Some(deadline) => {
                // Pods are deleted past their PDBs only to spare them a delete that is certain.
                let force = forces && delete_is_certain(facts, cx);
                NodeIntent::Drain(
                    cordon,
                    DrainWindow {
                        start: self.since,
                        deadline,
                        force,
                    },
                )
            }
            None => NodeIntent::Cordon(cordon),
        };
        let when = match self.deadline {
            Some(latest) if forces => format!(
                "It is being drained, and is restarted by {} at the latest.",
                show(latest)
            ),
            _ => "It is being drained, and is restarted once its pods have left.".to_owned(),
        };
        Desired {
            vm: desired::withdraw(facts, cx, true),
            node: desired::cordon(facts, cx).map(intent),
            notice: desired::notice(facts, &when),
            machine: None,
            skips_remediation: true,
        }
    }
}

fn delete_is_certain(facts: &Facts, cx: &Context) -> bool {
    cx.vm.is_some_and(|vm| {
        let mut problems = vm.preflight.iter().flat_map(|it| &it.disk_problems);
        let comes_back =
            vm.owner == Owner::Active && !problems.any(|it| it.on_restart && !it.plan_only);
        (comes_back || facts.orders.forced) && vm.vmi.as_ref().is_some_and(|vmi| !vmi.post_copy)
    })
}

fn drain_report<'a>(facts: &Facts, cx: &Context<'a>) -> Option<&'a Report> {
    let (node, _) = cx.node(&facts.node)?;
    match cx.answered(&Target::Node(cx.spec.guest.clone(), node.clone()))? {
        (
            Action::Node(NodeCommand {
                intent: NodeIntent::Drain(..),
                ..
            }),
            report,
        ) => Some(report),
        _ => None,
    }
}

/// Why the node does not count as drained (invariant 5).
fn not_drained(facts: &Facts, cx: &Context, it: Running, report: Option<&Report>) -> Wait {
    if !cx.sees_guest() {
        return Wait::GuestAway;
    }
    let Some(node) = cx.node(&facts.node).map(|(name, _)| name.clone()) else {
        let fitting = cx.guest.nodes.fitting(&cx.vm_id, it.vm, usize::MAX);
        return match fitting[..] {
            [one, other, ..] => Wait::NodeAmbiguous {
                count: fitting.len(),
                such_as: [one.clone(), other.clone()],
            },
            _ => Wait::NodeNotFound,
        };
    };
    let (pods_left, volumes, blockers) = match report {
        Some(report) if report.is_failing() => {
            return Wait::DrainFailing {
                node,
                cause: report.message.clone(),
            };
        }
        Some(Report {
            drain:
                Some(DrainProgress {
                    pods_left,
                    volumes_left,
                    blockers,
                    ..
                }),
            ..
        }) => (*pods_left, *volumes_left, blockers),
        _ => return Wait::Evicting(node),
    };
    // A pod that is shutting down is listed, and is in nobody's way.
    match blockers
        .iter()
        .find(|it| it.cause.parse() != Ok(BlockerCause::Terminating))
    {
        Some(blocker) => Wait::PodsBlocked {
            node,
            blocker: blocker.clone().into(),
            left: pods_left,
        },
        None if pods_left == 0 && volumes > 0 => Wait::VolumesAttached { node, volumes },
        None => Wait::Evicting(node),
    }
}
