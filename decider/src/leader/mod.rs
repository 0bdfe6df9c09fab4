//! One term of leadership: a single task owns the core, and everything else sends it jobs.
//!
//! After each batch of jobs it reconciles the core, starts the writes and sends the commands. A job
//! never waits, and whatever only reads takes a [`Snapshot`] away with it, so no guest, operator or
//! slow API server can hold up another.

pub mod agents;
mod dispatch;
mod drains;
mod gauges;
mod maintenances;
mod metrics;
mod records;
pub mod roster;
mod runner;
mod snapshot;
mod telemetry;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use decant_core::{
    Core, EvacuationId, Input, command::Target, maintenance::Maintenance, record::Record,
};
use decant_proto::v1::{link_response::Message, watch_evacuations_response::Event as Change};
use decant_runtime::{backoff::Backoff, lease::Term};
use tokio::{
    sync::{broadcast, mpsc, oneshot, watch},
    task::JoinSet,
    time::{Instant, sleep_until},
};
use tonic::Status;

use self::{agents::Agents, metrics::Metrics, roster::Subject, telemetry::maintenance::host_span};
pub use self::{
    runner::{LeaderHandle, LeaderRunner},
    snapshot::{Snapshot, Workers},
};
use crate::{
    clock::Clock,
    providers::capk::{self, Capk},
    store::{
        controls::Controls, coverage, evacuations::Evacuations, maintenances::Maintenances,
        object::Version,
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
    events: Vec<(Subject, Message)>,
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

    /// Reports a stored change: in the log, the trace, the metrics, watches and Events.
    fn announce(&mut self, before: Option<&Record>, record: &Record) {
        telemetry::log::change(before, record);
        let maintenance = record.status.maintenance.as_ref();
        let host = maintenance.and_then(|name| host_span(&self.core, name, &record.spec.host));
        for span in telemetry::spans::export(before, record, host) {
            self.metrics.observe_phase(span);
        }
        self.metrics.count_change(before, record);
        self.events
            .extend(telemetry::events::of_change(&self.core, before, record));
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
            self.send(&subject, event);
        }
        let guests = self.core.all_guests();
        self.coverage
            .send_if_modified(|it| std::mem::replace(&mut it.guests, guests) != it.guests);
        self.metrics.start_counting(self.core.infras());
        self.metrics.gauges.set(Some(self.snapshot()));
    }
}
