//! Runs a leader for each term of the Lease. A term starts from a fresh read of all that is stored,
//! since another replica may have led in between.

use std::{
    collections::{BTreeMap, BTreeSet},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use decant_core::{Core, Input, Settings, record::Record};
use decant_runtime::{
    Process,
    http::Condition,
    k8s::Event,
    lease::{Leadership, Term},
};
use futures::{Stream, StreamExt};
use kube::Client;
use tokio::{
    sync::{broadcast, mpsc, watch},
    task::JoinSet,
};
use tonic::Status;

use super::{JOBS, Leader, Mailbox, Snapshot, Workers, agents::Agents, metrics::Metrics};
use crate::{
    clock::{self, Clock},
    flags::Flags,
    providers::capk::Capk,
    store::{
        controls::{self, Controls},
        coverage,
        evacuations::Evacuations,
        maintenances::{self, Maintenances},
        object::Object,
        policies::{self, Found},
    },
};

/// A call that comes while the records are being read waits this long for them.
const TERM_WAIT: Duration = Duration::from_secs(10);
/// How far a watcher may fall behind: a change for each of a few thousand evacuations.
const CHANGES: usize = 4096;
/// A read takes milliseconds, so a few threads serve all, and leave the deciding its share of the CPU.
const READS_AT_ONCE: usize = 2;

pub struct LeaderRunner {
    client: Client,
    namespace: Arc<str>,
    installation: String,
    settings: Settings,
    metrics: Metrics,
    mailbox: watch::Sender<Option<Mailbox>>,
    readers: Workers,
    /// Evacuations, policies and controls. A follower reads none of them, and is ready.
    conditions: [Condition; 3],
}

/// Reaches the leader of whichever term is current. The gRPC services hold it across terms.
#[derive(Clone)]
pub struct LeaderHandle {
    pub client: Client,
    pub namespace: Arc<str>,
    pub maintenances: Maintenances,
    mailbox: watch::Receiver<Option<Mailbox>>,
    readers: Workers,
}

impl LeaderHandle {
    pub async fn mailbox(&self) -> Result<Mailbox, Status> {
        let mut mailbox = self.mailbox.clone();
        let open = async { mailbox.wait_for(Option::is_some).await.ok()?.clone() };
        let open = tokio::time::timeout(TERM_WAIT, open).await.ok().flatten();
        open.ok_or_else(|| {
            Status::unavailable("the decider has not read its records yet; its /readyz says why")
        })
    }

    /// Runs `read` on a snapshot, outside the leader's task.
    pub async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Snapshot) -> Result<T, Status> + Send + 'static,
    ) -> Result<T, Status> {
        self.read_with(|_| (), |snapshot, ()| read(snapshot)).await
    }

    /// Like [`Self::read`], with what `take` gets from the leader at the moment of the snapshot.
    pub async fn read_with<W: Send + 'static, T: Send + 'static>(
        &self,
        take: impl FnOnce(&Leader) -> W + Send + 'static,
        read: impl FnOnce(&Snapshot, W) -> Result<T, Status> + Send + 'static,
    ) -> Result<T, Status> {
        let mailbox = self.mailbox().await?;
        let reader = self.readers.acquire().await?;
        let (snapshot, taken) = mailbox
            .ask(|leader| (leader.snapshot(), take(leader)))
            .await?;
        reader.run(move || read(&snapshot, taken)).await
    }
}

impl LeaderRunner {
    pub fn new(client: Client, flags: &Flags, process: &Process) -> Self {
        Self {
            client,
            namespace: flags.namespace.as_str().into(),
            installation: flags
                .installation
                .as_ref()
                .unwrap_or(&flags.namespace)
                .clone(),
            settings: flags.settings(),
            metrics: Metrics::register(&process.metrics, &flags.settings().home_infra),
            mailbox: watch::Sender::new(None),
            readers: Workers::new(READS_AT_ONCE),
            conditions: ["evacuations", "policies", "pauses"]
                .map(|name| process.readiness.condition(name)),
        }
    }

    pub fn handle(&self) -> LeaderHandle {
        LeaderHandle {
            client: self.client.clone(),
            namespace: self.namespace.clone(),
            maintenances: Maintenances::new(self.client.clone(), self.installation.clone()),
            mailbox: self.mailbox.subscribe(),
            readers: self.readers.clone(),
        }
    }

    /// Leads whenever this replica has the Lease.
    pub async fn run(self, leadership: Leadership) {
        loop {
            self.conditions.iter().for_each(Condition::ready);
            let term = leadership.acquired().await;
            tokio::select! {
                () = term.lost() => {}
                later = self.lead(term.clone()) => {
                    // Records restored from another cluster's backup can carry any epoch.
                    leadership.exceed(later.unwrap_or_default());
                    term.lost().await;
                }
            }
            self.mailbox.send_replace(None);
            self.metrics.gauges.set(None);
        }
    }

    async fn lead(&self, term: Term) -> Option<u64> {
        let [records_ready, policies_ready, controls_ready] = self.conditions.clone();
        let store = Evacuations::new(self.client.clone(), &self.namespace);
        let mut changes = store.watch(records_ready);
        let mut policies = policies::watch(self.client.clone(), policies_ready).boxed();
        let mut controls =
            controls::watch(self.client.clone(), &self.namespace, controls_ready).boxed();
        let mut maintenances =
            maintenances::watch(self.client.clone(), self.installation.clone()).boxed();
        let (objects, first_policies, first_controls, first_maintenances, clock) = tokio::join!(
            list(&mut changes),
            policies.next(),
            controls.next(),
            maintenances.next(),
            Clock::local().checked(&self.client)
        );

        let now = clock.now();
        let versions = objects
            .iter()
            .map(|object| (object.id.clone(), object.version.clone()))
            .collect();
        let old = objects
            .iter()
            .filter_map(|it| Some((it.finished_without_condition()?, it.version.clone())));
        let completing = store.clone().complete_old(old.collect());
        let records: Vec<_> = objects
            .into_iter()
            .map(|object| {
                let id = object.id.clone();
                object
                    .record(now)
                    .unwrap_or_else(|spec| Record::damaged(id, *spec, now))
            })
            .collect();
        tracing::info!(epoch = term.epoch(), records = records.len(), "leading");

        let (sender, jobs) = mpsc::channel(JOBS);
        let mailbox = Mailbox(sender);
        let mut leader = Leader {
            core: Core::new(self.settings.clone(), term.epoch(), records, now),
            agents: Agents::default(),
            installation: self.installation.clone(),
            capk: Capk::start(self.client.clone(), term.clone(), &self.namespace),
            clock,
            changes: broadcast::Sender::new(CHANGES),
            controls: watch::Sender::default(),
            maintenances: watch::Sender::default(),
            maintenance_store: self.handle().maintenances,
            coverage: watch::Sender::default(),
            term,
            mailbox: mailbox.clone(),
            store,
            versions,
            backoffs: BTreeMap::new(),
            metrics: self.metrics.clone(),
            events: Vec::new(),
            needs_reconcile: false,
            tasks: JoinSet::new(),
        };
        if let Some(renewal) = leader.term.last_renewal() {
            leader.apply(Input::IdleSince(clock.of_wall_time(renewal)));
        }
        leader.tasks.spawn(completing);
        leader.tasks.spawn(coverage::keep(
            self.client.clone(),
            self.installation.clone(),
            leader.coverage.subscribe(),
        ));
        let mut set_policies = policy_setter(self.client.clone());
        set_policies(&mut leader, first_policies.unwrap_or_default());
        set_controls(&mut leader, first_controls.unwrap_or_default());
        leader.maintenances_changed(first_maintenances.flatten());

        leader.follow(changes, Leader::store_changed);
        leader.follow(policies, set_policies);
        leader.follow(controls, set_controls);
        leader.follow(maintenances, Leader::maintenances_changed);
        leader.follow(clock_checks(clock, self.client.clone()), |leader, clock| {
            leader.clock = clock
        });
        self.mailbox.send_replace(Some(mailbox));
        leader.run(jobs).await
    }
}

impl Leader {
    /// Hands each item of `stream` to `take`, for the rest of the term.
    fn follow<T: Send + 'static>(
        &mut self,
        stream: impl Stream<Item = T> + Send + 'static,
        take: impl FnMut(&mut Self, T) + Clone + Send + 'static,
    ) {
        let mailbox = self.mailbox.clone();
        self.tasks.spawn(async move {
            let mut stream = pin!(stream);
            while let Some(item) = stream.next().await {
                let mut take = take.clone();
                let _ = mailbox.send(move |leader| take(leader, item)).await;
            }
        });
    }
}

/// Reads up to the end of the first complete list.
async fn list(changes: &mut (impl Stream<Item = Event<Object>> + Unpin)) -> Vec<Object> {
    let mut objects = BTreeMap::new();
    while let Some(event) = changes.next().await {
        match event {
            Event::Applied(key, object) => drop(objects.insert(key, object)),
            Event::Deleted(key) | Event::Malformed(key, _) => drop(objects.remove(&key)),
            Event::Partial(_) => {}
            Event::Complete => break,
        }
    }
    objects.into_values().collect()
}

fn policy_setter(client: Client) -> impl FnMut(&mut Leader, Vec<Found>) + Clone + Send + 'static {
    move |leader, found| {
        let policies: Vec<_> = found.iter().map(|found| found.policy.clone()).collect();
        if policies != leader.core.policies() {
            leader.apply(Input::Policies(policies));
        }
        leader.coverage.send_modify(|it| it.set_policies(&found));
        leader
            .tasks
            .spawn(policies::write_conditions(client.clone(), found));
    }
}

fn set_controls(leader: &mut Leader, controls: Controls) {
    let before = leader.controls.send_replace(controls.clone());
    let infras: BTreeSet<_> = before.keys().chain(controls.keys()).collect();
    for infra in infras {
        // An entry outlives its infra cluster. Told of it again, the core would await that cluster anew.
        let control = controls.get(infra);
        if control != before.get(infra) {
            let control = control.cloned().unwrap_or_default();
            leader.apply(Input::Control(infra.clone(), control));
        }
    }
}

fn clock_checks(clock: Clock, client: Client) -> impl Stream<Item = Clock> {
    futures::stream::unfold((clock, client), |(clock, client)| async move {
        tokio::time::sleep(clock::CHECK_EVERY).await;
        let clock = clock.checked(&client).await;
        Some((clock, (clock, client)))
    })
}
