//! Draining: the node holds a slot, its pods leave, and it goes through the gates before a delete.

use decant_guards::{BlockerCause, fault};
use jiff::{SignedDuration, Timestamp};

use super::{Next, deleting, drained, waiting};
use crate::{
    clock::{after, show},
    command::{Action, DrainWindow, NodeCommand, NodeIntent, Target},
    evacuation::{
        context::{Context, Running, Visibility},
        desired::{self, Desired},
        gates::{self, Effect},
        record::{DrainProgress, FallbackCause, Override},
        state::{Draining, Facts, Stage, Waiting},
        wait::Wait,
        window::{self, Needs},
    },
    policy::OnDrainTimeout,
    view::Report,
};

/// From a volume's detachment in the guest until KubeVirt calls the VMI migratable again.
const UNPLUG_TIME: SignedDuration = SignedDuration::from_secs(30);
/// No pod is forced while a gate is shut. When it opens late, the pods have this long to shut down.
const LATE_GRACE: SignedDuration = SignedDuration::from_mins(2);

pub(super) fn enter(facts: &mut Facts, cx: &Context, it: Running) -> Next {
    deleting::note_pinning(facts, cx, it);
    let inherited = facts
        .inherited
        .deadline
        .take()
        .filter(|deadline| *deadline > cx.now());
    Next::Enter(stage(cx, inherited), Wait::DrainBegun)
}

pub(super) fn resume(cx: &Context, cause: String) -> Next {
    Next::Enter(stage(cx, None), Wait::DrainResumed(cause))
}

fn stage(cx: &Context, deadline: Option<Timestamp>) -> Stage {
    let deadline = deadline.or(Some(cx.deadline(cx.rules.drain)));
    Stage::Draining(Draining {
        since: cx.now(),
        deadline,
        drained_at: None,
        node_found_at: None,
        held: false,
    })
}

/// The tenant gets the node back. The drain has a whole window when it starts again.
pub(super) fn suspend(facts: &mut Facts, cx: &Context, why: Wait) -> Next {
    facts.note_fallback(
        FallbackCause::DeadlineUnreadable,
        "its drain had begun".to_owned(),
        cx.now(),
    );
    // What the drain has cost the tenant stays on record.
    facts
        .drain
        .take_if(|it| it.pods_forced == 0 && it.pods_lost == 0);
    facts.detached = None;
    Next::Enter(
        Stage::Waiting(Waiting::default()),
        Wait::Suspended(why.into()),
    )
}

impl Draining {
    pub(super) fn step(&mut self, facts: &mut Facts, cx: &Context, it: Running) -> Next {
        // Once it is cordoned the node stays the same, whatever a tenant does to the other Nodes.
        if facts.node.is_none() {
            facts.node = cx.find_node(facts, it);
            self.node_found_at = facts.node.is_some().then(|| cx.now());
            // The VM has been kept past a window in which no pod could be evicted, and past its extension.
            let is_spent = facts.window_extended && self.held && cx.emergency().is_none();
            if facts.node.is_some() && is_spent {
                return Next::Enter(stage(cx, None), Wait::DrainBegun);
            }
        }
        let report = drain_report(facts, cx);
        if let Some(progress) = report.and_then(|report| report.drain.as_ref()) {
            facts.drain = Some(progress.clone());
        }
        let shut;
        (shut, facts.tenant.stalled_since) = gates::at_delete(facts, cx, it);
        if let Some((why, Effect::CallsOff)) = shut {
            return suspend(facts, cx, why);
        }
        let drained =
            report.is_some_and(|report| report.is_done() || fault!("any-report-is-drained"));
        let expired = self.window_has_ended(facts, cx);
        // The scheduler's word that there is no room is as old as the wait that ends now.
        if self.held && shut.is_none() && facts.attempts.lacked_room {
            facts.attempts.after_drain = false;
        }
        if (drained || expired)
            && let Some(next) = drained::enter(facts, cx, it, drained)
        {
            return next;
        }
        match shut {
            Some((wait, _)) if expired => {
                self.held = true;
                return Next::Stay(Wait::HeldAtDelete(wait.into()));
            }
            Some((wait, _)) => return Next::Stay(wait),
            None if drained => return self.finish(facts, cx, it, expired),
            None => {}
        }

        let wait = not_drained(facts, cx, it, report);
        if !expired {
            Next::Stay(wait)
        } else if !cx.forces(facts) && !fault!("force-under-hold") {
            Next::Stay(Wait::DrainTimeout(wait.into()))
        } else if self.held && !facts.window_extended && cx.sees_guest() {
            facts.window_extended = true;
            self.deadline = Some(cx.deadline(cx.rules.drain.min(LATE_GRACE)));
            self.step(facts, cx, it)
        } else {
            note_forcing(facts, cx);
            deleting::enter(
                facts,
                cx,
                it,
                &format!("the drain window ran out ({})", wait.message()),
            )
        }
    }

    fn window_has_ended(&mut self, facts: &mut Facts, cx: &Context) -> bool {
        let deadline = self.deadline.get_or_insert(cx.deadline(cx.rules.drain));
        // An extension that began before the agent is back would be used up waiting for it.
        let awaited = matches!(cx.visibility(), Visibility::Awaited(_));
        if awaited
            || !window::has_ended(
                cx,
                deadline,
                cx.rules.drain,
                Needs::InfraAndGuest,
                &mut facts.window_extended,
            )
        {
            return false;
        }
        // No pod could be evicted before the node was found (invariant 2).
        if let Some(found) = self
            .node_found_at
            .filter(|_| !facts.window_extended && cx.emergency().is_none())
        {
            facts.window_extended = true;
            *deadline = after(found, cx.rules.drain).max(*deadline);
        }
        cx.clock.passed(*deadline)
    }

    /// The node is drained, and every gate is open.
    fn finish(&mut self, facts: &mut Facts, cx: &Context, it: Running, expired: bool) -> Next {
        if it.vmi.hotplug_blocks_migration && drained::is_worth_trying(facts, true) && !expired {
            let since = *self.drained_at.get_or_insert(cx.now());
            if !cx.clock.passed(after(since, UNPLUG_TIME)) {
                return Next::Stay(Wait::Unplugging);
            }
        }
        if !expired && cx.machine().is_some_and(|it| it.remediation.is_possible()) {
            let trouble = cx.machine_trouble().map(|report| report.message.clone());
            return Next::Stay(Wait::HoldingRemediation(trouble));
        }
        let why = match facts.drain.as_ref().map_or(0, |it| it.pods_forced) {
            0 => "the node is drained".to_owned(),
            forced => {
                note_forcing(facts, cx);
                format!("the node is empty, with {forced} of its pods deleted past what held them")
            }
        };
        deleting::enter(facts, cx, it, &why)
    }

    pub(super) fn desired(&self, facts: &Facts, cx: &Context) -> Desired {
        let forces = cx.forces(facts);
        let intent = |cordon| match self.deadline {
            Some(deadline) => {
                // Pods are deleted past their PDBs only to spare them a delete that is certain.
                let force = forces
                    && cx
                        .running()
                        .is_some_and(|it| delete_is_certain(facts, cx, it));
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
            skips_remediation: true,
            ..Desired::default()
        }
    }
}

fn note_forcing(facts: &mut Facts, cx: &Context) {
    if !facts.orders.forced && cx.rules.on_drain_timeout == OnDrainTimeout::Hold {
        facts.note_override(Override::OnDrainTimeout);
    }
}

fn delete_is_certain(facts: &Facts, cx: &Context, it: Running) -> bool {
    let migrates_first =
        drained::is_worth_trying(facts, false) && waiting::could_migrate(facts, cx, it);
    cx.infra.synced
        && cx.machine_is_in_view
        && !migrates_first
        && gates::at_delete(facts, cx, it).0.is_none()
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
