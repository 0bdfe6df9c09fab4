//! The stand-in for every kubelet of a cluster, and for the node controller.
//!
//! A pod on a Ready Node runs at once, and exits at once when deleted, unless its annotations say
//! otherwise. A pod on a Node that is down is not Ready and never exits.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use serde_json::{Value, json};
use tokio::{sync::Semaphore, time::sleep};

use super::{
    Cluster, Object, kind,
    mirror::Mirror,
    object::{now, push, set_condition},
};

/// A pod annotation: the seconds that it takes to exit, cut to its grace period, or `never`.
pub const EXIT: &str = "sandbox.decant.dev/exit";
/// A pod annotation: `false` keeps a running pod from being Ready. It may change at any time.
pub const READY: &str = "sandbox.decant.dev/ready";
/// A pod annotation: the phase that it takes in place of `Running`.
pub const PHASE: &str = "sandbox.decant.dev/phase";
/// A pod annotation: report its containers' states too, which the real virt-controller reads.
pub const CONTAINERS: &str = "sandbox.decant.dev/containers";

const UNREACHABLE: &str = "node.kubernetes.io/unreachable";

/// Bounds the connections that a thousand pods open at once.
const PARALLEL_CALLS: usize = 16;

impl Cluster {
    /// Registers a Ready Node, or boots it again if it exists.
    pub async fn add_node(&self, name: &str) -> Result<()> {
        self.boot_node(json!({"metadata": {"name": name}}), "192.0.2.1")
            .await
    }

    /// Registers `node` unless it exists, and reports it Ready at `address` with a new boot ID.
    pub async fn boot_node(&self, mut node: Value, address: &str) -> Result<()> {
        let name = node.name().to_owned();
        node["metadata"]["labels"]["kubernetes.io/hostname"] = name.as_str().into();
        node["metadata"]["labels"]["kubernetes.io/os"] = "linux".into();
        self.ensure(kind::NODE, "", node).await?;
        self.taint_unreachable(&name, false).await?;
        let room = json!({"cpu": "64", "memory": "1Ti", "pods": "2000"});
        let boot = format!("{:032x}", fastrand::u128(..));
        self.update(kind::NODE, "", &format!("{name}/status"), |node| {
            set_ready(node, "True", "KubeletReady");
            let status = &mut node["status"];
            status["capacity"] = room.clone();
            status["allocatable"] = room.clone();
            status["nodeInfo"]["bootID"] = boot.as_str().into();
            status["addresses"] = json!([
                {"type": "InternalIP", "address": address},
                {"type": "Hostname", "address": name},
            ]);
        })
        .await
    }

    /// Reports a Node Ready again and leaves the rest of it alone, but for a `new_boot`'s ID.
    pub async fn revive_node(&self, name: &str, new_boot: bool) -> Result<()> {
        let boot = format!("{:032x}", fastrand::u128(..));
        self.update(kind::NODE, "", &format!("{name}/status"), |node| {
            set_ready(node, "True", "KubeletReady");
            if new_boot {
                node["status"]["nodeInfo"]["bootID"] = boot.as_str().into();
            }
        })
        .await?;
        self.taint_unreachable(name, false).await
    }

    /// Makes a Node unreachable, as the node controller does once its kubelet falls silent.
    pub async fn halt_node(&self, name: &str) -> Result<()> {
        let silent = |node: &mut Value| set_ready(node, "Unknown", "NodeStatusUnknown");
        self.update(kind::NODE, "", &format!("{name}/status"), silent)
            .await?;
        self.taint_unreachable(name, true).await
    }

    /// Cordons a Node or uncordons it, as `kubectl` does.
    pub async fn set_cordon(&self, name: &str, cordoned: bool) -> Result<()> {
        let patch = json!({"spec": {"unschedulable": cordoned.then_some(true)}});
        self.patch(kind::NODE, "", name, patch).await.map(drop)
    }

    pub async fn is_cordoned(&self, name: &str) -> Result<bool> {
        Ok(self.get(kind::NODE, "", name).await?["spec"]["unschedulable"] == true)
    }

    /// The pods bound to a Node, in all namespaces.
    pub async fn pods_on(&self, node: &str) -> Result<Vec<Value>> {
        self.select(
            kind::POD,
            "",
            &format!("fieldSelector=spec.nodeName={node}"),
        )
        .await
    }

    async fn taint_unreachable(&self, name: &str, tainted: bool) -> Result<()> {
        self.update(kind::NODE, "", name, |node| {
            if let Some(Value::Array(taints)) = node.pointer_mut("/spec/taints") {
                taints.retain(|taint| taint["key"] != UNREACHABLE);
            }
            if tainted {
                let taint = json!({"key": UNREACHABLE, "effect": "NoSchedule"});
                push(&mut node["spec"]["taints"], taint);
            }
        })
        .await
    }
}

fn set_ready(node: &mut Value, status: &str, reason: &str) {
    let ready = json!({
        "status": status, "reason": reason,
        "lastHeartbeatTime": now(), "lastTransitionTime": now(),
    });
    set_condition(node, "Ready", Some(ready));
}

struct Kubelet {
    cluster: Cluster,
    nodes: Mirror,
    pods: Mirror,
    calls: Semaphore,
}

pub(super) async fn run(cluster: Cluster) {
    let kubelet = Arc::new(Kubelet {
        cluster,
        nodes: Mirror::default(),
        pods: Mirror::default(),
        calls: Semaphore::new(PARALLEL_CALLS),
    });
    let cluster = &kubelet.cluster;
    let nodes = kubelet.nodes.follow(cluster, kind::NODE, "", |old, new| {
        let Some(node) = new.filter(|new| old.is_none_or(|old| old.is("Ready") != new.is("Ready")))
        else {
            return;
        };
        let pods = kubelet.pods.all().into_iter();
        pods.filter(|pod| pod.text("/spec/nodeName") == node.name())
            .for_each(|pod| kubelet.sync(pod));
    });
    let pods = kubelet.pods.follow(cluster, kind::POD, "", |_, pod| {
        pod.into_iter().for_each(|pod| kubelet.sync(pod.clone()));
    });
    tokio::join!(nodes, pods);
}

impl Kubelet {
    fn sync(self: &Arc<Self>, pod: Arc<Value>) {
        let Some(node) = self.nodes.get("", pod.text("/spec/nodeName")) else {
            return;
        };
        let up = node.is("Ready");
        let this = self.clone();
        if pod.terminating() {
            let Some(delay) = exit_time(&pod).filter(|_| up) else {
                return;
            };
            self.cluster.spawn(async move {
                if !delay.is_zero() {
                    sleep(delay).await;
                }
                let _turn = this.calls.acquire().await?;
                this.cluster.remove(kind::POD, &pod).await
            });
        } else if let Some(status) = next_status(&pod, up) {
            self.cluster.spawn(async move {
                let _turn = this.calls.acquire().await?;
                // A conflict means a newer event, which syncs the pod again.
                let version = &pod["metadata"]["resourceVersion"];
                let patch = json!({"metadata": {"resourceVersion": version}, "status": status});
                let name = format!("{}/status", pod.name());
                let _ = this
                    .cluster
                    .patch(kind::POD, pod.namespace(), &name, patch)
                    .await;
                Ok(())
            });
        }
    }
}

fn exit_time(pod: &Value) -> Option<Duration> {
    let grace = pod["metadata"]["deletionGracePeriodSeconds"]
        .as_f64()
        .unwrap_or_default();
    let wanted = pod["metadata"]["annotations"][EXIT].as_str().unwrap_or("0");
    Some(Duration::from_secs_f64(
        wanted.parse::<f64>().ok()?.min(grace),
    ))
}

fn next_status(pod: &Value, node_up: bool) -> Option<Value> {
    let annotations = &pod["metadata"]["annotations"];
    let phase = match node_up {
        true => annotations[PHASE].as_str().unwrap_or("Running"),
        false => pod.phase(),
    };
    let ready = node_up && phase == "Running" && annotations[READY] != "false";
    if pod.finished() || (pod.phase() == phase && pod.is("Ready") == ready) {
        return None;
    }
    let mut next =
        json!({"status": {"phase": phase, "conditions": pod.items("/status/conditions")}});
    let status = if ready { "True" } else { "False" };
    set_condition(
        &mut next,
        "Ready",
        Some(json!({"status": status, "lastTransitionTime": now()})),
    );
    if annotations[CONTAINERS].is_string() {
        let state = match phase {
            "Running" => json!({"running": {"startedAt": now()}}),
            "Pending" => json!({"waiting": {"reason": "ContainerCreating"}}),
            _ => json!({"terminated": {"exitCode": 0}}),
        };
        let report = |it: &Value| json!({"name": it["name"], "image": it["image"], "imageID": "", "restartCount": 0, "ready": ready, "state": state});
        next["status"]["containerStatuses"] =
            pod.items("/spec/containers").iter().map(report).collect();
    }
    Some(next["status"].take())
}
