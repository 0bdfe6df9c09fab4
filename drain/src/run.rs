//! Connects a [`Drain`] to the API server and to the clock.

use std::time::Duration;

use decant_proto::v1::{DrainProgress, DrainRule, DrainWindow};
use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use jiff::Timestamp;
use kube::Client;
use tokio::time::{Instant, sleep_until};

use super::{
    Answer, Call, Drain, Node, Settings, State, Step, Target,
    calls::{Calls, result_word},
    rules::{Window, after},
};

/// Each report may cost a write to the decider's store. A change of state is not held back.
const REPORT_INTERVAL: Duration = Duration::from_secs(2);
/// Events that are already there are taken together, since each step looks at every pod.
const BATCH: usize = 1024;

/// What a command says of its drain. By default there is no deadline, and nothing is forced.
#[derive(Clone, Copy, Default)]
pub struct Terms<'a> {
    pub window: Option<DrainWindow>,
    pub rules: &'a [DrainRule],
    /// What an earlier process, or another replica, has reported.
    pub recorded: Option<&'a DrainProgress>,
}

/// One drain of one Node. It outlives a lost link or a changed command, and with it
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
        client: &Client,
        mut target: impl Target,
        terms: Terms<'_>,
        decider_now: Timestamp,
        report: impl Fn(State, DrainProgress),
    ) {
        let window = self.window(terms.window, decider_now);
        self.drain.resume(terms.rules);
        if let Some(recorded) = terms.recorded {
            self.drain.recall(recorded);
        }
        let name = target.name().to_owned();
        let calls = Calls {
            client,
            node: &name,
        };
        let namespaces = self.drain.view.rules.need_namespaces();
        let mut observations = calls.observations(namespaces).ready_chunks(BATCH);
        let mut in_flight = FuturesUnordered::new();
        let (mut reported, mut next_report) = (State::Working, Instant::now() + REPORT_INTERVAL);
        let mut reported_forced = self.drain.notes.harm.pods_forced;
        loop {
            let (node, now) = (target.current(), self.now());
            let Step { calls: due, wake } = self.drain.step(&node, window, now);
            in_flight.extend(due.into_iter().map(|call| {
                let action = match &call {
                    Call::Remove { action, .. } => Some(*action),
                    _ => None,
                };
                calls.make(call).map(move |answer| (action, answer))
            }));
            for note in self.drain.take_notes(&node, window, now) {
                target.emit(note);
            }

            let state = self.drain.state();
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
                () = target.changed() => {}
                Some((action, answer)) = in_flight.next() => {
                    if let (Some(action), Answer::Removed { result, .. }) = (action, &answer) {
                        target.count_call(action.name(), result_word(result));
                    }
                    self.drain.answered(answer, self.now());
                }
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
    client: &Client,
    name: &str,
    node: &Node,
    settings: &Settings,
    rules: &[DrainRule],
    now: Timestamp,
) -> Result<DrainProgress, String> {
    let calls = Calls { client, node: name };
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
