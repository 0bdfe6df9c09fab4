//! The guest actuator on a real API server, with the real disruption controller. Most tests play
//! the decider themselves.

mod evacuations;
mod nodes;
mod pods;
mod refusals;
mod waits;
mod webhook;

use std::{ops::Deref, time::Duration};

use anyhow::{Result, ensure};
use decant_proto::v1::{Blocker, Cordon, DrainProgress, NodeCommand, NodeIntent, Outcome, Report};
use decant_tests::{
    Guest, Object,
    cluster::Request,
    eventually,
    guest::pod_template,
    harness::{FakeDecider, Launch, Program, Proxy, Received, Service, in_guest_kubeconfig},
    kind, secs, stays,
};
use serde_json::{Value, json};

const GUEST: &str = "tenant/guest";
const NODE: &str = "node";
const HOUR: Duration = secs(3600);

/// A guest with one Node, its agent, and a decider played by the test. It derefs to the guest.
struct Rig {
    agent: Service,
    decider: FakeDecider,
    /// The agent's ways to the decider and to the API server.
    link: Proxy,
    api: Proxy,
    guest: Guest,
}

impl Rig {
    async fn start() -> Result<Self> {
        Self::with(Guest::lease().await?, |launch| launch).await
    }

    async fn with(guest: Guest, adjust: impl FnOnce(Launch) -> Launch) -> Result<Self> {
        guest.add_node(NODE).await?;
        let decider = FakeDecider::start().await?;
        let (link, api) = (
            Proxy::to(decider.addr).await?,
            Proxy::to(guest.addr()).await?,
        );
        let kubeconfig = in_guest_kubeconfig(&guest).await?;
        let launch = decider.actuator(&api.kubeconfig(&kubeconfig)?)?;
        let launch = launch
            .flag("--guest", GUEST)
            .flag("--decider", link.addr.to_string());
        let rig = Self {
            agent: adjust(launch).start()?,
            decider,
            link,
            api,
            guest,
        };
        rig.until(|received| received.synced).await?;
        Ok(rig)
    }

    async fn until(&self, check: impl Fn(&Received) -> bool) -> Result<Received> {
        self.decider.until(GUEST, check).await
    }

    fn give(&self, command: NodeCommand) {
        self.decider.command(GUEST, NODE, Some(command));
    }

    /// Drains under `Hold`, with all the time in the world.
    fn drain(&self) {
        self.drain_within(HOUR, false);
    }

    fn drain_within(&self, length: Duration, force: bool) {
        let window = Some(FakeDecider::window(length, force));
        self.give(NodeCommand {
            window,
            ..command(NodeIntent::Drain)
        });
    }

    async fn reports(&self, outcome: Outcome) -> Result<Report> {
        self.decider
            .report(GUEST, NODE, |report| report.outcome() == outcome)
            .await
    }

    async fn done(&self) -> Result<DrainProgress> {
        Ok(self.reports(Outcome::Done).await?.drain.unwrap_or_default())
    }

    /// Waits for a drain that is not done to show this progress.
    async fn progress(&self, check: impl Fn(&DrainProgress) -> bool) -> Result<DrainProgress> {
        let passes =
            |r: &Report| r.outcome() != Outcome::Done && r.drain.as_ref().is_some_and(&check);
        Ok(self
            .decider
            .report(GUEST, NODE, passes)
            .await?
            .drain
            .unwrap_or_default())
    }

    /// Waits until the drain names this pod as a blocker with this cause.
    async fn blocker(&self, pod: &str, cause: &str) -> Result<Blocker> {
        let pod = format!("/{pod}");
        let is = |blocker: &Blocker| blocker.pod.ends_with(&pod) && blocker.cause == cause;
        let progress = self
            .progress(|progress| progress.blockers.iter().any(is))
            .await?;
        Ok(progress.blockers.into_iter().find(is).unwrap())
    }

    /// Adds a bare pod to the node, and waits until the kubelet has taken it up.
    async fn pod(&self, name: &str, extra: Value) -> Result<Value> {
        self.add_pod(name, NODE, extra).await?;
        self.wait(kind::POD, &self.namespace, name, |pod| {
            pod.phase() != "Pending"
        })
        .await
    }

    /// Adds a pod with a PDB of the same name that allows no disruption.
    async fn protected_pod(&self, name: &str, extra: Value) -> Result<()> {
        self.pod(name, extra).await?;
        self.add_pdb(name, 1).await
    }

    async fn open_pdb(&self, name: &str) -> Result<()> {
        let open = json!({"spec": {"minAvailable": 0}});
        self.patch(kind::PDB, &self.namespace, name, open)
            .await
            .map(drop)
    }

    /// Adds a DaemonSet or a ReplicaSet of pods labelled `app=NAME`, and waits until one is Ready.
    async fn controller(&self, kind: kind::Kind, name: &str, pod_spec: Value) -> Result<Value> {
        let mut template = pod_template(name);
        decant_tests::cluster::object::merge(&mut template["spec"], &pod_spec);
        let spec = json!({"selector": {"matchLabels": {"app": name}}, "template": template});
        self.create(
            kind,
            &self.namespace,
            json!({"metadata": {"name": name}, "spec": spec}),
        )
        .await?;
        let ready =
            |set: &Value| set["status"]["numberReady"] == 1 || set["status"]["readyReplicas"] == 1;
        self.wait(kind, &self.namespace, name, ready).await
    }

    /// The `app` label of each pod on the node that is not terminating, sorted.
    async fn apps(&self) -> Result<Vec<String>> {
        let pods = self.pods_on(NODE).await?;
        let pods = pods.iter().filter(|pod| !pod.terminating());
        let mut apps: Vec<_> = pods
            .map(|pod| pod.text("/metadata/labels/app").to_owned())
            .collect();
        apps.sort();
        Ok(apps)
    }

    async fn keeps(&self, apps: &[&str]) -> Result<()> {
        stays("the pods are left alone", secs(2), async || {
            assert_eq!(self.apps().await?, apps);
            Ok(())
        })
        .await
    }

    /// The agent's writes, once there are at least `count` that pass `filter`: the audit log lags.
    async fn writes(
        &self,
        count: usize,
        filter: impl Fn(&Request) -> bool,
    ) -> Result<Vec<Request>> {
        eventually("the agent's writes are logged", async || {
            let mut requests = self.requests(&self.namespace)?;
            requests.retain(|request| request.is_write() && filter(request));
            ensure!(requests.len() >= count, "{requests:#?}");
            Ok(requests)
        })
        .await
    }

    async fn evictions(&self, count: usize) -> Result<Vec<Request>> {
        self.writes(count, |request| request.resource == "pods/eviction")
            .await
    }

    /// The message of the Node's Event with this reason.
    async fn event(&self, reason: &str) -> Result<String> {
        let uid = self.get(kind::NODE, "", NODE).await?.uid().to_owned();
        let query = format!("fieldSelector=involvedObject.uid={uid},reason={reason}");
        eventually(&format!("the Node has the Event {reason}"), async || {
            let events = self.select(kind::EVENT, "default", &query).await?;
            ensure!(!events.is_empty());
            Ok(events[0].text("/message").to_owned())
        })
        .await
    }
}

impl Deref for Rig {
    type Target = Guest;

    fn deref(&self) -> &Guest {
        &self.guest
    }
}

fn mark() -> Cordon {
    Cordon {
        evacuation: "evacuation".into(),
        vmi_uid: "vmi".into(),
        boot_id: "boot".into(),
    }
}

fn command(intent: NodeIntent) -> NodeCommand {
    NodeCommand {
        node: NODE.into(),
        intent: intent.into(),
        cordon: Some(mark()),
        ..<_>::default()
    }
}

fn annotated(name: &str, value: &str) -> Value {
    json!({"metadata": {"annotations": {name: value}}})
}

fn drain_label(value: &str) -> Value {
    json!({"metadata": {"labels": {"cluster.x-k8s.io/drain": value}}})
}
