//! What a drain tells people: its progress for the operator, and notes for the tenant.

use std::collections::HashMap;

use decant_guards::BlockerCause as Cause;
use decant_proto::v1::{Blocker, DrainProgress, LostPod};
use decant_runtime::{
    k8s::{Key, Severity},
    text,
};
use jiff::Timestamp;

use super::{
    Drain,
    budget::expected_refusal,
    pod::{Behavior, DRAIN_LABEL},
    refusal::Refusal,
    rules::{Action, MOST_RETURNS, Need, Tracked, Window, need},
    view::Departure,
};
use crate::node::Node;

/// The length of each list in the progress, and the Events of one reason in one drain.
const LIST_LIMIT: usize = 10;
const PDB_NAMES_LIMIT: usize = 256;

/// Becomes an Event on the Node.
#[derive(Clone, Debug, PartialEq)]
pub struct Note {
    pub severity: Severity,
    pub reason: &'static str,
    pub message: String,
}

#[derive(Debug, Default)]
pub struct Notes {
    pending: Vec<Note>,
    written: HashMap<&'static str, usize>,
    pods_lost: u32,
    lost: Vec<LostPod>,
    drained: bool,
}

impl Notes {
    fn add(&mut self, severity: Severity, reason: &'static str, message: String) {
        let written = self.written.entry(reason).or_default();
        if *written < LIST_LIMIT {
            *written += 1;
            self.pending.push(Note {
                severity,
                reason,
                message,
            });
        }
    }

    pub fn blocked(&mut self, pod: &Key, refusal: &Refusal) {
        let message = format!(
            "Cannot evict {pod} ({}): {}",
            refusal.cause, refusal.message
        );
        self.add(Severity::Warning, "DrainBlocked", message);
    }

    fn departed(&mut self, Departure { pod, action, loss }: Departure) {
        if let Action::Delete { grace_seconds } = action {
            let message = format!(
                "Deleted {pod} with {grace_seconds} s to shut down, because the drain's time is nearly up"
            );
            self.add(Severity::Warning, "PodDeleted", message);
        }
        if let Some(cause) = loss {
            self.pods_lost += 1;
            push(
                &mut self.lost,
                LostPod {
                    pod: pod.to_string(),
                    cause: cause.to_string(),
                },
            );
            let message = format!("Removed {pod}, which cannot be had again as it was ({cause})");
            self.add(Severity::Warning, "PodLost", message);
        }
    }
}

fn push<T>(list: &mut Vec<T>, item: T) {
    if list.len() < LIST_LIMIT {
        list.push(item);
    }
}

fn count(number: usize) -> u32 {
    number.try_into().unwrap_or(u32::MAX)
}

fn blocker(key: &Key, cause: Cause, message: &str, since: Timestamp) -> Blocker {
    Blocker {
        pod: key.to_string(),
        pdb: String::new(),
        cause: cause.to_string(),
        message: message.into(),
        since: Some(decant_proto::timestamp(since)),
    }
}

fn refused(key: &Key, tracked: &Tracked, refusal: &Refusal, since: Timestamp) -> Blocker {
    let mut blocker = blocker(key, refusal.cause, &refusal.message, since);
    if refusal.cause.is_budget() {
        let names: Vec<_> = tracked.budgets.iter().map(|b| b.name.as_str()).collect();
        blocker.pdb = text::clean(&names.join(","), PDB_NAMES_LIMIT);
    }
    blocker
}

/// Why a pod is waited for although we ask nothing for it.
fn waiting(key: &Key, tracked: &Tracked, need: Need) -> Option<Blocker> {
    let (cause, message) = match need {
        Need::Completion => (
            Cause::WaitCompleted,
            format!("its label {DRAIN_LABEL} asks to let it finish"),
        ),
        Need::Budget => {
            let message = "it keeps coming back, with more such pods than its PDB lets go down";
            let refusal = Refusal::new(Cause::DisruptionBudget, message);
            return Some(refused(key, tracked, &refusal, tracked.first_seen));
        }
        Need::Unknown if tracked.pod.behavior == Behavior::Unreadable => {
            (Cause::Unreadable, "the pod does not decode".into())
        }
        _ => return None,
    };
    Some(blocker(key, cause, &message, tracked.first_seen))
}

impl Drain {
    fn needs(&self, node: &Node, window: Window, now: Timestamp) -> Vec<(&Key, &Tracked, Need)> {
        self.with_facts(node, window, now, |facts| {
            self.view
                .pods
                .iter()
                .map(|(key, tracked)| (key, tracked, need(tracked, facts)))
                .collect()
        })
    }

    /// The notes since the last time. Call it before [`Drain::progress`].
    pub(super) fn take_notes(&mut self, node: &Node, window: Window, now: Timestamp) -> Vec<Note> {
        self.view
            .departures
            .drain(..)
            .for_each(|departure| self.notes.departed(departure));
        if self.is_done() && !std::mem::replace(&mut self.notes.drained, true) {
            let left = self
                .needs(node, window, now)
                .into_iter()
                .filter_map(|(key, _, need)| {
                    Some(match need {
                        Need::Stuck if node.unreachable => {
                            format!("Left {key}: the node is unreachable")
                        }
                        Need::Stuck => format!("Left {key}: it is stuck terminating"),
                        Need::KeepsReturning => {
                            format!("Left {key}: it came back {MOST_RETURNS} times")
                        }
                        _ => return None,
                    })
                });
            for message in left.collect::<Vec<_>>() {
                self.notes.add(Severity::Warning, "PodLeft", message);
            }
            let message = format!("The node is drained; pods gone: {}", self.view.done);
            self.notes.add(Severity::Normal, "Drained", message);
        }
        std::mem::take(&mut self.notes.pending)
    }

    /// Pods that need a person come first, and of those the longest blocked.
    pub(super) fn progress(&self, node: &Node, window: Window, now: Timestamp) -> DrainProgress {
        let mut awaited = self.needs(node, window, now);
        awaited.retain(|(.., need)| need.is_awaited());
        awaited.sort_by_key(|(_, t, _)| (t.terminating_since, t.refused.as_ref().map(|r| r.1)));
        let blockers = awaited.iter().filter_map(|&(key, tracked, need)| {
            match (tracked.terminating_since, &tracked.refused) {
                (Some(since), _) => Some(blocker(
                    key,
                    Cause::Terminating,
                    "it is shutting down",
                    since,
                )),
                (None, Some((refusal, since))) => Some(refused(key, tracked, refusal, *since)),
                (None, None) => waiting(key, tracked, need),
            }
        });
        DrainProgress {
            pods_done: self.view.done,
            pods_left: count(awaited.len()),
            volumes_left: count(self.volumes_left),
            blockers: blockers.take(LIST_LIMIT).collect(),
            pods_lost: self.notes.pods_lost,
            lost: self.notes.lost.clone(),
            ..Default::default()
        }
    }

    /// What a drain that began now would meet.
    pub(super) fn preview(&self, node: &Node, now: Timestamp) -> DrainProgress {
        let mut preview = DrainProgress::default();
        let window = Window {
            start: now,
            deadline: now,
            force: false,
        };
        for (key, tracked, need) in self.needs(node, window, now) {
            preview.pods_left += u32::from(need.is_awaited());
            if let Some(blocker) = waiting(key, tracked, need) {
                push(&mut preview.blockers, blocker);
            }
            if need != Need::Eviction {
                continue;
            }
            if let Some(refusal) = expected_refusal(&tracked.pod, &tracked.budgets) {
                push(&mut preview.blockers, refused(key, tracked, &refusal, now));
            }
            if let Some(cause) = tracked.pod.loss() {
                preview.pods_lost += 1;
                push(
                    &mut preview.lost,
                    LostPod {
                        pod: key.to_string(),
                        cause: cause.to_string(),
                    },
                );
            }
        }
        preview
    }

    /// What has failed and is being tried again.
    pub(super) fn trouble(&self) -> Option<String> {
        self.view.trouble().or_else(|| self.read.error.clone())
    }
}
