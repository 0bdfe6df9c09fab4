//! What a drain reports: how far it has come, or what it would meet.

use decant_proto::v1::{DrainProgress, LostPod};
use decant_runtime::k8s::{Key, Severity};
use jiff::Timestamp;

use super::{
    Drain, Kind, Node, State, blocker,
    budget::expected_refusal,
    notes::{LIST_LIMIT, Note, push},
    rules::{MOST_RETURNS, Need, Tracked, Window, need},
};

fn count(number: usize) -> u32 {
    number.try_into().unwrap_or(u32::MAX)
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
        self.notes.take()
    }

    /// Pods that need a person come first, and of those the longest blocked.
    pub(super) fn progress(&self, node: &Node, window: Window, now: Timestamp) -> DrainProgress {
        let mut awaited = self.needs(node, window, now);
        awaited.retain(|(.., need)| need.is_awaited());
        awaited.sort_by_key(|(_, t, _)| (t.terminating_since, t.refused.as_ref().map(|r| r.1)));
        let blockers = awaited
            .iter()
            .filter_map(|&(key, tracked, need)| blocker::of(key, tracked, need));
        DrainProgress {
            pods_done: self.view.done,
            pods_left: count(awaited.len()),
            volumes_left: count(self.volumes_left),
            blockers: blockers.take(LIST_LIMIT).collect(),
            ..self.notes.harm.clone()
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
            if let Some(blocker) = blocker::waiting(key, tracked, need) {
                push(&mut preview.blockers, blocker);
            }
            if need != Need::Eviction {
                continue;
            }
            if let Some(refusal) = expected_refusal(&tracked.pod, &tracked.budgets) {
                push(
                    &mut preview.blockers,
                    blocker::refused(key, tracked, &refusal, now),
                );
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

    /// Counts on from what an earlier process, or another replica, has reported.
    pub(super) fn recall(&mut self, recorded: &DrainProgress) {
        self.view.done = self.view.done.max(recorded.pods_done);
        self.notes.recall(recorded);
    }

    pub(super) fn state(&self) -> State {
        if self.is_done() {
            return State::Done;
        }
        if self.view.kind == Kind::Host
            && let Some(words) = self.view.missing_right()
        {
            return State::Refused(words.to_owned());
        }
        self.trouble().map_or(State::Working, State::Retrying)
    }

    /// What has failed and is being tried again.
    pub(super) fn trouble(&self) -> Option<String> {
        self.view.trouble().or_else(|| self.read.error.clone())
    }
}
