//! One term of leadership: a single task owns the core, and everything else sends it jobs.
//!
//! After each batch of jobs it reconciles the core, starts the writes and sends the commands. A job
//! never waits, and whatever only reads takes a [`Snapshot`] away with it, so no guest, operator or
//! slow API server can hold up another.

pub mod agents;
mod drains;
mod gauges;
mod maintenances;
mod metrics;
pub mod roster;
mod runner;
mod snapshot;
mod telemetry;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use decant_core::{
    Core, EvacuationId, Input, Written,
    command::{Action, Dispatch, Target},
    maintenance::Maintenance,
    record::Record,
};
use decant_proto::v1::{
    self as pb, link_response::Message, watch_evacuations_response::Event as Change,
};
use decant_runtime::{
    backoff::Backoff,
    k8s::{self, Event},
    lease::Term,
};
use tokio::{
    sync::{broadcast, mpsc, oneshot, watch},
    task::JoinSet,
    time::{Instant, sleep_until},
};
use tonic::Status;

use self::{agents::Agents, metrics::Metrics, roster::Subject};
pub use self::{
    runner::{LeaderHandle, LeaderRunner},
    snapshot::{Snapshot, Workers},
};
use crate::{
    clock::Clock,
    providers::capk::{self, Capk},
    store::{
        controls::Controls,
        coverage,
        evacuations::Evacuations,
        maintenances::Maintenances,
        object::{Object, Version},
    },
    wire::outbound,
};

/// Senders wait when this many jobs do, which slows their streams and nothing else.
const JOBS: usize = 1024;
/// Gauges and Events are brought up to date this long after a change, out of the commands' way.
const EMIT_AFTER: Duration = Duration::from_millis(250);

type Job = Box<dyn FnOnce(&mut Leader) + Send>;

/// Sends jobs to one term's leader task. Fails once that term is over.
#[derive(Clone)]
pub struct Mailbox(mpsc::Sender<Job>);

impl Mailbox {
    /// Runs `job` in the leader's task.
    pub async fn ask<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Leader) -> T + Send + 'static,
    ) -> Result<T, Status> {
        let (answer, answered) = oneshot::channel();
        self.send(move |leader| drop(answer.send(job(leader))))
            .await?;
        answered.await.map_err(|_| term_over())
    }

    /// Like [`Self::ask`], without waiting for the job to run.
    pub async fn send(&self, job: impl FnOnce(&mut Leader) + Send + 'static) -> Result<(), Status> {
        self.0.send(Box::new(job)).await.map_err(|_| term_over())
    }
}

pub fn term_over() -> Status {
    Status::unavailable("this replica no longer leads; call again")
}

pub struct Leader {
    pub core: Core,
    pub agents: Agents,
    pub capk: Capk,
    pub clock: Clock,
    /// Each change to a stored record.
    pub changes: broadcast::Sender<Arc<Change>>,
    /// The pauses and resumes that the core has applied.
    pub controls: watch::Sender<Controls>,
    /// The maintenances that the core has applied.
    pub maintenances: watch::Sender<Vec<Arc<Maintenance>>>,
    maintenance_store: Maintenances,
    coverage: watch::Sender<coverage::Subjects>,
    term: Term,
    installation: String,
    mailbox: Mailbox,
    store: Evacuations,
    versions: BTreeMap<EvacuationId, Version>,
    /// The pace of the writes that have failed since the last reconcile, which is when the core
    /// writes again or gives the record up.
    backoffs: BTreeMap<EvacuationId, Backoff>,
    metrics: Metrics,
    events: Vec<(Subject, pb::VmEvent)>,
    /// An input has been applied since the core was last reconciled.
    needs_reconcile: bool,
    /// Dropped with the term, and its tasks with it.
    tasks: JoinSet<()>,
}

impl Leader {
    pub fn apply(&mut self, input: Input) {
        self.core.apply(input, self.clock.now());
        self.needs_reconcile = true;
    }

    /// Returns the later epoch that the store has shown, if that is what ended the term.
    async fn run(mut self, mut jobs: mpsc::Receiver<Job>) -> Option<u64> {
        let (mut batch, mut emit_at) = (Vec::new(), None);
        while self.term.still_leader() && self.core.deposed_by().is_none() {
            let wake = self.reconcile();
            let now = Instant::now();
            if emit_at.take_if(|at| *at <= now).is_some() {
                self.emit();
            } else {
                emit_at.get_or_insert(now + EMIT_AFTER);
            }
            let wake = wake
                .into_iter()
                .chain(emit_at)
                .chain(self.needs_reconcile.then_some(now))
                .min();
            tokio::select! {
                _ = jobs.recv_many(&mut batch, JOBS) => {}
                event = self.capk.next() => self.machines_changed(event),
                () = sleep_until(wake.unwrap_or(now)), if wake.is_some() => {}
            }
            for job in batch.drain(..) {
                job(&mut self);
            }
            while self.tasks.try_join_next().is_some() {}
        }
        self.core.deposed_by()
    }

    /// Returns when the core next wants to be reconciled.
    fn reconcile(&mut self) -> Option<Instant> {
        self.needs_reconcile = false;
        let output = self.core.reconcile(self.clock.now());
        let mut backoffs = std::mem::take(&mut self.backoffs);
        for record in output.writes {
            let backoff = backoffs.remove(&record.id).unwrap_or_default();
            self.write(record, backoff);
        }
        for maintenance in output.maintenance_writes {
            self.write_maintenance(maintenance);
        }
        for dispatch in output.dispatches {
            self.dispatch(dispatch);
        }
        for (before, record) in output.stored {
            self.announce(before.as_ref(), &record);
        }
        for id in output.expired {
            self.remove(id);
        }
        output.wake.map(|wake| self.clock.instant(wake))
    }

    fn write(&mut self, record: Record, mut backoff: Backoff) {
        let (id, store, term, mailbox) = (
            record.id.clone(),
            self.store.clone(),
            self.term.clone(),
            self.mailbox.clone(),
        );
        let (version, clock) = (self.versions.get(&id).cloned(), self.clock);
        self.tasks.spawn(async move {
            let result = store.write(record, version, clock, || term.still_leader()).await;
            if let Err(error) = &result {
                tracing::warn!(evacuation = %id, error = k8s::describe(error), "cannot store it; nothing new is commanded until that works");
                backoff.wait().await;
            }
            let result = result.map_err(|_| backoff);
            let _ = mailbox.send(|leader| leader.written(id, result)).await;
        });
    }

    fn written(&mut self, id: EvacuationId, result: Result<(Written, Version), Backoff>) {
        let written = match result {
            Ok((written, version)) => {
                self.note_version(&id, &version);
                written
            }
            Err(backoff) => {
                self.backoffs.insert(id.clone(), backoff);
                Written::Failed
            }
        };
        self.metrics.count_write(&written);
        self.apply(Input::Written(id, written));
    }

    /// Returns whether `version` is later than the one known.
    fn note_version(&mut self, id: &EvacuationId, version: &Version) -> bool {
        let known = self.versions.entry(id.clone()).or_default();
        let is_later = version.number > known.number;
        if is_later {
            known.clone_from(version);
        }
        is_later
    }

    fn store_changed(&mut self, event: Event<Object>) {
        match event {
            Event::Applied(_, object) if self.note_version(&object.id, &object.version) => {
                let id = object.id.clone();
                let input = match object.record(self.clock.now()) {
                    Ok(record) => Input::Record(Box::new(record)),
                    Err(_) => Input::RecordLost(id),
                };
                self.apply(input);
            }
            Event::Deleted(key) => {
                let id = EvacuationId::from(key.name);
                let known = self.versions.remove(&id).is_some();
                self.apply(Input::RecordLost(id.clone()));
                if self.core.record(&id).is_some() {
                    tracing::warn!(evacuation = %id, "it was deleted while it still matters, and is written again; cancel or release it instead");
                } else if known {
                    self.publish(|_| Change::Removed(id.to_string()));
                }
            }
            _ => {}
        }
    }

    fn machines_changed(&mut self, event: capk::Event) {
        match event {
            capk::Event::Partial(cause) => {
                tracing::debug!(cause, "the view of Machines is incomplete");
                self.apply(Input::MachinesSynced(false));
            }
            capk::Event::Snapshot(machines) => {
                let mut all: BTreeMap<_, _> =
                    self.core.machines().map(|id| (id.clone(), None)).collect();
                all.extend(
                    machines
                        .into_iter()
                        .map(|(id, machine)| (id, Some(machine))),
                );
                self.machines_changed(capk::Event::Update(all.into_iter().collect()));
                self.apply(Input::MachinesSynced(true));
                self.refresh_drains();
            }
            capk::Event::DrainRules => self.refresh_drains(),
            capk::Event::Update(machines) => {
                for (id, machine) in machines {
                    self.apply(Input::Machine(id, machine));
                }
            }
            capk::Event::Pool(guest, name, replicas) => {
                self.apply(Input::Pool(guest, name, replicas))
            }
            capk::Event::Report {
                machine,
                generation,
                report,
            } => self.apply(Input::Report(Target::Machine(machine), generation, report)),
        }
    }

    fn remove(&mut self, id: EvacuationId) {
        let Some(version) = self.versions.get(&id).filter(|it| !it.newer).cloned() else {
            return;
        };
        let store = self.store.clone();
        self.tasks.spawn(async move {
            let mut backoff = Backoff::default();
            while let Err(error) = store.delete(&id, &version).await {
                tracing::warn!(evacuation = %id, error = k8s::describe(&error), "cannot remove the finished record");
                backoff.wait().await;
            }
        });
    }

    fn dispatch(
        &mut self,
        Dispatch {
            target,
            generation,
            command,
        }: Dispatch,
    ) {
        let record = command
            .as_ref()
            .and_then(|command| self.core.record(command.evacuation.as_ref()?));
        let traceparent = record.map(telemetry::traceparent).unwrap_or_default();
        let (subject, key, vm) = match &target {
            Target::Vm(id) => (Subject::Infra(id.infra.clone()), id.to_string(), Some(id)),
            Target::Node(guest, node) => (Subject::Guest(guest.clone()), node.to_string(), None),
            Target::Host(id) => (Subject::Infra(id.infra.clone()), id.name.to_string(), None),
            Target::Machine(id) => {
                let command = command.and_then(|command| match command.action {
                    Action::Machine(command) => Some(command),
                    _ => None,
                });
                return self
                    .capk
                    .command(id.clone(), generation, command, traceparent);
            }
        };
        let mut command = pb::Command {
            evacuation: record
                .map(|record| record.id.to_string())
                .unwrap_or_default(),
            action: command.and_then(|command| outbound::action(command.action, vm, &key)),
            key,
            generation,
            traceparent,
        };
        let drain = record.and_then(|record| self.complete_drain(&mut command, record));
        self.note_drain(&subject, &command.key, drain);
        self.send(&subject, Message::Command(command));
    }

    /// Reports a stored change: in the log, the trace, the metrics, watches and Events.
    fn announce(&mut self, before: Option<&Record>, record: &Record) {
        telemetry::log(before, record);
        for span in telemetry::export_spans(before, record) {
            self.metrics.observe_phase(span);
        }
        self.metrics.count_change(before, record);
        let subject = Subject::Infra(record.spec.infra.clone());
        self.events
            .extend(telemetry::events(before, record).map(|event| (subject.clone(), event)));
        self.publish(|core| {
            Change::Evacuation(outbound::evacuation(core, record, self.clock.now()))
        });
    }

    fn publish(&self, change: impl FnOnce(&Core) -> Change) {
        if self.changes.receiver_count() > 0 {
            let _ = self.changes.send(Arc::new(change(&self.core)));
        }
    }

    fn emit(&mut self) {
        for (subject, event) in std::mem::take(&mut self.events) {
            self.send(&subject, Message::Event(event));
        }
        let guests = self.core.all_guests();
        self.coverage
            .send_if_modified(|it| std::mem::replace(&mut it.guests, guests) != it.guests);
        self.metrics.start_counting(self.core.infras());
        self.metrics.gauges.set(Some(self.snapshot()));
    }
}
