//! Guest clusters. An agent sees every Node of its cluster, so a test leases a whole one, which is
//! wiped before the next test gets it.

use std::{ops::Deref, sync::Mutex};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use serde_json::{Value, json};
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::{
    Cluster, Object,
    cluster::{object::merge, unique},
    eventually, kind,
};

/// Each costs about 600 MB, and seconds of CPU to start.
const MOST: usize = 5;

static LEASES: Semaphore = Semaphore::const_new(MOST);
static IDLE: Mutex<Vec<Cluster>> = Mutex::new(Vec::new());

/// Owners come before what they would create again.
const WIPED: [kind::Kind; 14] = [
    kind::VALIDATING_WEBHOOK,
    kind::MUTATING_WEBHOOK,
    kind::ADMISSION_POLICY_BINDING,
    kind::DEPLOYMENT,
    kind::REPLICA_SET,
    kind::DAEMON_SET,
    kind::STATEFUL_SET,
    kind::JOB,
    kind::PDB,
    kind::POD,
    kind::VOLUME_ATTACHMENT,
    kind::PVC,
    kind::PV,
    kind::NODE,
];

/// A leased cluster with no Nodes and no workloads. It derefs to [`Cluster`].
pub struct Guest {
    cluster: Cluster,
    /// What its VMs are labelled with: unique, unless the test sets it.
    pub name: String,
    /// A fresh namespace for the test's workloads.
    pub namespace: String,
    lease: Option<SemaphorePermit<'static>>,
}

impl Guest {
    pub async fn lease() -> Result<Self> {
        Self::lease_many(1).await?.pop().context("no guest")
    }

    /// Leases all the guests that a test needs. Two tests that each leased one and then waited for
    /// a second could wait for ever.
    pub async fn lease_many(count: usize) -> Result<Vec<Self>> {
        ensure!(count <= MOST, "at most {MOST} guest clusters run at once");
        let mut leases = LEASES.acquire_many(count.try_into()?).await?;
        let leases: Vec<_> = (0..count).map(|_| leases.split(1)).collect();
        try_join_all(
            leases
                .into_iter()
                .map(async |lease| Self::new(idle_or_new().await?, lease).await),
        )
        .await
    }

    /// A guest on a cluster of the test's own, whose API server it may stop.
    pub async fn own(cluster: Cluster) -> Result<Self> {
        Self::new(cluster, None).await
    }

    async fn new(cluster: Cluster, lease: Option<SemaphorePermit<'static>>) -> Result<Self> {
        let namespace = unique("apps-");
        cluster.add_namespace(&namespace).await?;
        Ok(Self {
            cluster,
            name: unique("guest-"),
            namespace,
            lease,
        })
    }

    /// Runs a pod labelled `app=NAME` on a node. `extra` is merged into it.
    pub async fn add_pod(&self, name: &str, node: &str, extra: Value) -> Result<Value> {
        let mut pod = pod_template(name);
        pod["metadata"]["name"] = name.into();
        pod["spec"]["nodeName"] = node.into();
        merge(&mut pod, &extra);
        self.create(kind::POD, &self.namespace, pod).await
    }

    /// Runs a Deployment of pods labelled `app=NAME`, spread over the nodes, until all are Ready.
    pub async fn add_deployment(&self, name: &str, replicas: u32) -> Result<()> {
        self.add_deployment_with(name, replicas, json!({})).await
    }

    /// The same, with `extra` merged into its pods.
    pub async fn add_deployment_with(&self, name: &str, replicas: u32, extra: Value) -> Result<()> {
        let selector = json!({"matchLabels": {"app": name}});
        let mut template = pod_template(name);
        template["spec"]["topologySpreadConstraints"] = json!([{
            "maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "labelSelector": selector,
            "whenUnsatisfiable": "ScheduleAnyway",
        }]);
        merge(&mut template, &extra);
        let spec = json!({"replicas": replicas, "selector": selector, "template": template});
        let deployment = json!({"metadata": {"name": name}, "spec": spec});
        self.create(kind::DEPLOYMENT, &self.namespace, deployment)
            .await?;
        let ready = |d: &Value| d["status"]["readyReplicas"] == replicas;
        self.wait(kind::DEPLOYMENT, &self.namespace, name, ready)
            .await
            .map(drop)
    }

    /// Protects the pods labelled `app=NAME`, and waits until the PDB counts enough of them.
    pub async fn add_pdb(&self, name: &str, min_available: u32) -> Result<()> {
        let spec =
            json!({"minAvailable": min_available, "selector": {"matchLabels": {"app": name}}});
        let pdb = json!({"metadata": {"name": name}, "spec": spec});
        self.create(kind::PDB, &self.namespace, pdb).await?;
        let counted = |pdb: &Value| {
            let status = &pdb["status"];
            status["observedGeneration"] == 1
                && status["currentHealthy"].as_u64() >= Some(min_available.into())
        };
        self.wait(kind::PDB, &self.namespace, name, counted)
            .await
            .map(drop)
    }

    /// Puts a pod on a node that a PDB keeps from being evicted. Both have the node's name.
    pub async fn block_drain(&self, node: &str) -> Result<()> {
        self.add_pod(node, node, json!({})).await?;
        self.add_pdb(node, 1).await
    }

    pub async fn unblock_drain(&self, node: &str) -> Result<()> {
        self.delete(kind::PDB, &self.namespace, node).await
    }

    /// Sets or removes the annotation `decant.dev/hold`.
    pub async fn set_hold(&self, node: &str, held: bool) -> Result<()> {
        let patch =
            json!({"metadata": {"annotations": {"decant.dev/hold": held.then_some("busy")}}});
        self.patch(kind::NODE, "", node, patch).await.map(drop)
    }

    /// The names of the cordoned nodes.
    pub async fn cordoned(&self) -> Result<Vec<String>> {
        let mut nodes = self.list(kind::NODE, "").await?;
        nodes.retain(|node| node["spec"]["unschedulable"] == true);
        Ok(nodes.iter().map(|node| node.name().into()).collect())
    }

    /// Waits until a node is Ready and schedulable.
    pub async fn wait_in_service(&self, node: &str) -> Result<Value> {
        let serves = |node: &Value| node.is("Ready") && node["spec"]["unschedulable"] != true;
        self.wait(kind::NODE, "", node, serves).await
    }
}

/// A pod labelled `app=APP`.
pub fn pod_template(app: &str) -> Value {
    json!({
        "metadata": {"labels": {"app": app}},
        "spec": {"containers": [{"name": "main", "image": crate::nodes::IMAGE}]},
    })
}

async fn idle_or_new() -> Result<Cluster> {
    // While one cluster starts, another may become idle and spare us the next.
    static GROWING: Semaphore = Semaphore::const_new(1);
    let take = || IDLE.lock().unwrap().pop();
    if let Some(cluster) = take() {
        return wipe(cluster).await;
    }
    let turn = GROWING.acquire().await?;
    match take() {
        Some(cluster) => {
            drop(turn);
            wipe(cluster).await
        }
        None => Cluster::start("guest").await,
    }
}

async fn wipe(cluster: Cluster) -> Result<Cluster> {
    eventually("the guest cluster is empty", async || {
        let mut found = 0;
        for kind in WIPED {
            found += cluster.purge(kind, "").await?;
        }
        ensure!(found == 0, "{found} objects keep coming back");
        Ok(())
    })
    .await?;
    // Events about Nodes are kept here.
    cluster.delete(kind::EVENT, "default", "").await?;
    Ok(cluster)
}

impl Deref for Guest {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        if self.lease.is_some() {
            IDLE.lock().unwrap().push(self.cluster.clone());
        }
    }
}
