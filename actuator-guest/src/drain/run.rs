//! Connects a [`Drain`] to the API server and to the clock.

use std::time::Duration;

use decant_proto::v1::{DrainProgress, DrainRule, DrainWindow, NodeCommand};
use futures::{StreamExt, stream::FuturesUnordered};
use jiff::Timestamp;
use tokio::time::{Instant, sleep_until};

use super::{
    Drain, Settings, Step,
    calls::Calls,
    rules::{Window, after},
};
use crate::{
    cluster::{Cluster, NodeWatch},
    node::Node,
    status::State,
};

/// Each report may cost a write to the decider's store. A change of state is not held back.
const REPORT_INTERVAL: Duration = Duration::from_secs(2);
/// Events that are already there are taken together, since each step looks at every pod.
const BATCH: usize = 1024;

/// One evacuation's drain of one node. It outlives a lost link or a changed command, and with it
/// the tally, the backoffs and the time that each pod has been blocked.
pub struct Job {
    drain: Drain,
    /// The decider's clock when the job began. Waits are measured from it on our own clock, since a
    /// new leader whose clock is ahead would otherwise cut a pod's grace period short.
    origin: (Instant, Timestamp),
}

impl Job {
    pub fn new(node: &str, settings: &Settings, decider_now: Timestamp) -> Self {
        Self {
            drain: Drain::new(node, settings),
            origin: (Instant::now(), decider_now),
        }
    }

    fn now(&self) -> Timestamp {
        super::later(self.origin.1, self.origin.0.elapsed())
    }

    /// Without a readable window, nothing is forced.
    fn window(&self, window: Option<DrainWindow>, decider_now: Timestamp) -> Window {
        let now = self.now();
        let ours = |time| {
            Some(after(
                now,
                decant_proto::time(time)?.duration_since(decider_now),
            ))
        };
        let readable = window.and_then(|window| {
            Some(Window {
                start: ours(window.start_time?)?,
                deadline: ours(window.deadline?)?,
                force: window.force,
            })
        });
        readable.unwrap_or(Window {
            start: now,
            deadline: now,
            force: false,
        })
    }

    /// Drains until it is dropped: a pod may still arrive after the node was found empty.
    pub async fn run(
        &mut self,
        cluster: &Cluster,
        mut nodes: NodeWatch,
        command: &NodeCommand,
        decider_now: Timestamp,
        report: impl Fn(State, DrainProgress),
    ) {
        let window = self.window(command.window, decider_now);
        self.drain.resume(&command.drain_rules);
        if let Some(recorded) = &command.recorded {
            self.drain.recall(recorded);
        }
        let name = nodes.name().to_owned();
        let calls = Calls {
            client: &cluster.client,
            node: &name,
            metrics: &cluster.metrics,
        };
        let namespaces = self.drain.view.rules.need_namespaces();
        let mut observations = calls.observations(namespaces).ready_chunks(BATCH);
        let mut in_flight = FuturesUnordered::new();
        let (mut reported, mut next_report) = (State::Working, Instant::now() + REPORT_INTERVAL);
        let mut reported_forced = self.drain.notes.harm.pods_forced;
        loop {
            // A missing Node reads as one that is not cordoned, which holds everything up.
            let (node, now) = (nodes.current().unwrap_or_default(), self.now());
            let Step { calls: due, wake } = self.drain.step(&node, window, now);
            in_flight.extend(due.into_iter().map(|call| calls.make(call)));
            for note in self.drain.take_notes(&node, window, now) {
                cluster.emit(&node, note.severity, note.reason, note.message);
            }

            let state = match self.drain.trouble() {
                _ if self.drain.is_done() => State::Done,
                Some(trouble) => State::Retrying(trouble),
                None => State::Working,
            };
            // A pod may be forced a second before the VM goes, which ends this command.
            let forced = self.drain.notes.harm.pods_forced;
            let held_back =
                state == reported && forced == reported_forced && Instant::now() < next_report;
            if !held_back {
                report(state.clone(), self.drain.progress(&node, window, now));
                reported = state;
                reported_forced = forced;
                next_report = Instant::now() + REPORT_INTERVAL;
            }

            let wait = wake.map(|at| at.duration_since(now).try_into().unwrap_or_default());
            tokio::select! {
                biased;
                () = nodes.changed() => {}
                Some(answer) = in_flight.next() => self.drain.answered(answer, self.now()),
                Some(batch) = observations.next() => {
                    let now = self.now();
                    batch.into_iter().for_each(|seen| self.drain.view.observe(seen, now));
                }
                () = tokio::time::sleep(wait.unwrap_or_default()), if wait.is_some() => {}
                () = sleep_until(next_report), if held_back => {}
            }
        }
    }
}

/// What a drain of the node would meet. It only reads.
pub async fn preview(
    cluster: &Cluster,
    node: &Node,
    settings: &Settings,
    rules: &[DrainRule],
    now: Timestamp,
) -> Result<DrainProgress, String> {
    let name = &node.seen.name;
    let calls = Calls {
        client: &cluster.client,
        node: name,
        metrics: &cluster.metrics,
    };
    let mut drain = Drain::new(name, settings);
    drain.resume(rules);
    let mut observations = calls.observations(drain.view.rules.need_namespaces());
    while let Some(seen) = observations.next().await {
        drain.view.observe(seen, now);
        if let Some(trouble) = drain
            .view
            .trouble()
            .or_else(|| drain.view.blind_to_budgets())
        {
            return Err(trouble);
        }
        if drain.view.is_listed() {
            break;
        }
    }
    Ok(drain.preview(node, now))
}
