//! Carries out the decider's commands, by repeating an [`Attempt`] whenever its VM changes.
//!
//! A VM has at most one attempt under way, whatever becomes of its command. An attempt starts no
//! further call once its command is replaced or withdrawn, the link is lost or the view has a gap.

mod attempt;
mod create_error;

use std::{
    collections::{HashMap, VecDeque},
    time::Duration,
};

use decant_proto::v1::{self, Command, Outcome, Report, VmCommand, VmIntent, command::Action};
use decant_runtime::{backoff::Backoff, k8s::Key, telemetry, text};
use tokio::task::{AbortHandle, JoinSet};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use self::attempt::{Attempt, History, Retry, Verdict};
use crate::{
    api::Api,
    view::{Admission, Departure, Entry, View},
};

/// Each holds a connection. Far above KubeVirt's slots, so that slow calls rarely hold up others.
const MAX_ATTEMPTS: usize = 64;
/// Starts short, since the usual cause is a resourceVersion that has just moved.
const RETRY: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(10));
/// For a cause that takes an operator to mend, such as a missing right.
const RARE_RETRY: Duration = Duration::from_secs(300);

pub struct Commands {
    api: Api,
    vms: HashMap<Key, VmState>,
    /// The VMs that are due and have no attempt under way, each once.
    queue: VecDeque<Key>,
    attempts: JoinSet<(Attempt, Verdict)>,
    timers: JoinSet<Key>,
    /// The parent of every attempt's permit. `None` while nothing may be done.
    permit: Option<CancellationToken>,
}

/// Outlives its command for as long as the VM exists, if there is a history to keep.
#[derive(Default)]
struct VmState {
    task: Option<Task>,
    history: History,
    /// The permit of the attempt under way.
    running: Option<CancellationToken>,
    /// That attempt was told that there is room.
    counts_on_room: bool,
    due: bool,
}

struct Task {
    command: Command,
    report: Option<Report>,
    backoff: Backoff,
    timer: Option<AbortHandle>,
}

impl Task {
    fn action(&self) -> Option<&VmCommand> {
        match &self.command.action {
            Some(Action::Vm(action)) => Some(action),
            _ => None,
        }
    }
}

impl Commands {
    pub fn new(api: Api) -> Self {
        Self {
            api,
            vms: HashMap::new(),
            queue: VecDeque::new(),
            attempts: JoinSet::new(),
            timers: JoinSet::new(),
            permit: None,
        }
    }

    /// Replaces a VM's command, or withdraws it.
    pub fn set(&mut self, key: &Key, command: Option<Command>) {
        let vm = self.vms.entry(key.clone()).or_default();
        vm.running.iter().for_each(CancellationToken::cancel);
        if let Some(timer) = vm.task.take().and_then(|task| task.timer) {
            timer.abort();
        }
        vm.task = command.map(|command| Task {
            command,
            report: None,
            backoff: RETRY,
            timer: None,
        });
        self.wake(key);
    }

    /// Has a VM's command looked at again.
    pub fn wake(&mut self, key: &Key) {
        if let Some(vm) = self.vms.get_mut(key)
            && !std::mem::replace(&mut vm.due, true)
            && vm.running.is_none()
        {
            self.queue.push_back(key.clone());
        }
    }

    pub fn wake_all(&mut self, intent: VmIntent) {
        let has_intent = |vm: &VmState| {
            vm.task
                .iter()
                .filter_map(Task::action)
                .any(|it| it.intent() == intent)
        };
        let keys = self
            .vms
            .iter()
            .filter(|(_, vm)| has_intent(vm))
            .map(|(key, _)| key.clone());
        for key in keys.collect::<Vec<_>>() {
            self.wake(&key);
        }
    }

    /// Stops an attempt that was admitted, and is still reading, from going on to its delete.
    pub fn lose_room(&mut self, key: &Key) {
        if let Some(vm) = self.vms.get(key).filter(|vm| vm.counts_on_room) {
            vm.running.iter().for_each(CancellationToken::cancel);
        }
    }

    /// Lets calls be made until `session` is cancelled, or [`Self::pause`] is called.
    pub fn resume(&mut self, session: CancellationToken) {
        self.pause();
        self.permit = Some(session);
        for key in self.vms.keys().cloned().collect::<Vec<_>>() {
            self.wake(&key);
        }
    }

    pub fn pause(&mut self) {
        self.permit
            .take()
            .iter()
            .for_each(CancellationToken::cancel);
    }

    /// Drops every command.
    pub fn clear(&mut self) {
        self.pause();
        self.vms.values_mut().for_each(|vm| vm.task = None);
    }

    /// Starts the attempts that are due.
    pub fn start(&mut self, view: &mut View) {
        let Some(permit) = &self.permit else { return };
        while self.attempts.len() < MAX_ATTEMPTS
            && let Some(key) = self.queue.pop_front()
            && let Some(vm) = self.vms.get_mut(&key)
        {
            vm.due = false;
            let Some((task, command)) = vm.task.as_ref().and_then(|t| Some((t, t.action()?)))
            else {
                let exists = view
                    .entry(&key)
                    .is_some_and(|entry| entry.identity().is_some());
                if !exists || vm.history == History::default() {
                    self.vms.remove(&key);
                }
                continue;
            };
            let name = command
                .intent()
                .as_str_name()
                .trim_start_matches("VM_INTENT_")
                .to_lowercase();
            let span = telemetry::span(&name, &task.command.traceparent);
            let admission = match departure(command, view.entry(&key), &vm.history) {
                Some(departure) => view.admit(&key, departure),
                None => Admission::FREE,
            };
            vm.counts_on_room =
                command.needs_room && matches!(admission, Admission::Granted { .. });
            let mut attempt = Attempt {
                admission,
                departed: false,
                api: self
                    .api
                    .until(vm.running.insert(permit.child_token()).clone()),
                command: command.clone(),
                seen: view.entry(&key).cloned().unwrap_or_default(),
                history: vm.history.clone(),
                key,
            };
            let run = async move {
                let verdict = attempt.run().await;
                (attempt, verdict)
            };
            self.attempts.spawn(run.instrument(span));
        }
    }

    /// Waits for an attempt or a retry delay to end, and returns a report if it has changed.
    /// Cancel safe. Call [`Self::start`] afterwards.
    pub async fn next(&mut self, view: &mut View) -> Option<Report> {
        tokio::select! {
            Some(ended) = self.attempts.join_next() => match ended {
                Ok((attempt, verdict)) => {
                    if attempt.admission == (Admission::Granted { reserved: true }) && !attempt.departed {
                        view.cancel_reservation(&attempt.key);
                    }
                    self.finish(attempt, verdict)
                }
                // A panic loses the attempt's history, so the process ends: a new one assumes nothing.
                Err(error) => std::panic::resume_unwind(error.try_into_panic().ok()?),
            },
            Some(fired) = self.timers.join_next() => {
                self.wake(&fired.ok()?);
                None
            }
            else => std::future::pending().await,
        }
    }

    fn finish(
        &mut self,
        Attempt { key, history, .. }: Attempt,
        verdict: Verdict,
    ) -> Option<Report> {
        let vm = self.vms.get_mut(&key)?;
        vm.history = history;
        let revoked = vm.running.take()?.is_cancelled();
        if vm.due {
            self.queue.push_back(key.clone());
        }
        let task = vm.task.as_mut().filter(|_| !revoked)?;
        task.timer.take().iter().for_each(AbortHandle::abort);
        if let Some(retry) = verdict.retry {
            let delay = match retry {
                Retry::Soon => task.backoff.delay(),
                Retry::Rarely => RARE_RETRY,
            };
            let (delay, key) = (tokio::time::sleep(delay), key.clone());
            task.timer = Some(self.timers.spawn(async move {
                delay.await;
                key
            }));
        } else {
            task.backoff.reset();
        }
        let report = Report {
            key: task.command.key.clone(),
            generation: task.command.generation,
            outcome: verdict.outcome.into(),
            message: text::line(&verdict.message),
            ..Report::default()
        };
        if task.report.as_ref() == Some(&report) {
            return None;
        }
        if matches!(verdict.outcome, Outcome::Retrying | Outcome::Refused) {
            let Command {
                evacuation,
                traceparent,
                ..
            } = &task.command;
            telemetry::span("report", traceparent).in_scope(|| {
                tracing::warn!(vm = %key, evacuation, outcome = ?verdict.outcome, "{}", report.message);
            });
        }
        Some(task.report.insert(report).clone())
    }

    pub fn has(&self, key: &Key) -> bool {
        self.vms.get(key).is_some_and(|vm| vm.task.is_some())
    }

    pub fn describe(&self) -> Vec<v1::Task> {
        let mut tasks: Vec<_> = self
            .vms
            .values()
            .filter_map(|vm| vm.task.as_ref())
            .collect();
        tasks.sort_by_key(|task| &task.command.key);
        let describe = |task: &Task| v1::Task {
            command: Some(task.command.clone()),
            report: task.report.clone(),
        };
        tasks.into_iter().map(describe).collect()
    }
}

/// How the next attempt at a command would send its VM off, if that takes admission.
fn departure(command: &VmCommand, entry: Option<&Entry>, history: &History) -> Option<Departure> {
    let entry = entry?;
    let vmi = &entry.vmi.as_ref()?.state;
    if vmi.uid != command.vmi_uid || vmi.host != command.host || vmi.terminating {
        return None;
    }
    let needs_room = command.needs_room && !command.forced;
    let name = &command.migration;
    match command.intent() {
        VmIntent::Migrate if !entry.migrations.contains_key(name) && !history.has_tried(name) => {
            Some(Departure::Migration)
        }
        VmIntent::Restart if needs_room => Some(Departure::Restart),
        VmIntent::Confirm if needs_room => Some(Departure::Replacement),
        _ => None,
    }
}

#[cfg(test)]
mod tests;
