//! CAPK's controller of KubevirtMachines.

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::{Capk, annotation, release};
use crate::{Object, kind};

pub const DEADLINE: &str = "capk.cluster.x-k8s.io/vmi-deletion-grace-time";
pub const SUBMITTED: &str = "capk.cluster.x-k8s.io/migration-submitted";
pub const CORDONED: &str = "capk.cluster.x-k8s.io/node-cordoned";
/// The words of CAPK's that the fence goes by.
pub const FINISHED: &str = "permanent finalized state";
const WINDOW: SignedDuration = SignedDuration::from_secs(600);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Release {
    /// It looks for the host's name among the guest's nodes, and so deletes the VMI undrained.
    V0_1_10,
    /// It cordons the node, notes that it has, and drains it.
    Main,
    /// Cozystack's backport: like `Main`, but it first submits a migration.
    Backport,
}

fn deadline() -> Value {
    format!("{:.0}", Timestamp::now() + WINDOW).into()
}

impl Capk<'_> {
    /// One pass over a KubevirtMachine. It stops at the first write that fails, and then still
    /// writes the status, as CAPK does. The error names both refusals.
    pub async fn reconcile(&self, name: &str) -> Result<()> {
        let (api, namespace) = (&self.account, &self.pool.namespace);
        let machine = api.get(kind::KUBEVIRT_MACHINE, namespace, name).await?;
        if machine.terminating() {
            return match api.find(kind::VM, namespace, name).await? {
                Some(_) => api.delete(kind::VM, namespace, name).await,
                None => release(api, kind::KUBEVIRT_MACHINE, &machine).await,
            };
        }
        let vmi = api
            .find(kind::VMI, namespace, name)
            .await?
            .unwrap_or_default();
        let marked = !vmi.text("/status/evacuationNodeName").is_empty() && !vmi.finished();
        let evicted = match marked && vmi.is("Ready") && !vmi.terminating() {
            true => self.evict(&machine, &vmi).await,
            false if annotation(&machine, DEADLINE).is_some() => {
                self.annotate(name, DEADLINE, Value::Null).await
            }
            false => Ok(()),
        };
        let vm = api
            .find(kind::VM, namespace, name)
            .await?
            .unwrap_or_default();
        let failure = match vm.text("/spec/runStrategy") {
            _ if marked && !vmi.is("LiveMigratable") => Some("the VM's pod is marked for eviction"),
            "Once" | "Halted" if vmi.finished() => Some(FINISHED),
            "RerunOnFailure" if vmi.phase() == "Succeeded" => Some(FINISHED),
            _ => None,
        };
        let mut status = json!({"ready": vmi.is("Ready")});
        if let Some(failure) = failure {
            status["failureReason"] = "UpdateError".into();
            status["failureMessage"] = failure.into();
        }
        let (path, status) = (format!("{name}/status"), json!({"status": status}));
        match (
            evicted,
            api.patch(kind::KUBEVIRT_MACHINE, namespace, &path, status)
                .await,
        ) {
            (Err(first), Err(second)) => Err(first.context(format!("{second:#}"))),
            (evicted, written) => evicted.and(written.map(drop)),
        }
    }

    async fn evict(&self, machine: &Value, vmi: &Value) -> Result<()> {
        let (api, namespace, name) = (&self.account, &self.pool.namespace, machine.name());
        if self.release == Release::Backport {
            match annotation(machine, SUBMITTED) {
                None if vmi.is("LiveMigratable") => {
                    let metadata = json!({"generateName": format!("{name}-migration-")});
                    let vmim = json!({"metadata": metadata, "spec": {"vmiName": name}});
                    api.create(kind::VMIM, namespace, vmim).await?;
                    return self.annotate(name, SUBMITTED, deadline()).await;
                }
                Some(marker)
                    if marker
                        .parse()
                        .is_ok_and(|end: Timestamp| end > Timestamp::now()) =>
                {
                    return Ok(());
                }
                Some("draining") => {}
                _ => self.annotate(name, SUBMITTED, "draining".into()).await?,
            }
        }
        if annotation(machine, DEADLINE).is_none() {
            self.annotate(name, DEADLINE, deadline()).await?;
        }
        let host = vmi.text("/status/evacuationNodeName");
        let is_drained = match self.release {
            Release::V0_1_10 => {
                self.guest.find(kind::NODE, "", host).await?.is_none()
                    || self.evict_pods(host).await?
            }
            _ => self.drain(name).await?,
        };
        if !is_drained {
            return Ok(());
        }
        let foreground = json!({"propagationPolicy": "Foreground"});
        api.call("DELETE", &kind::VMI.path(namespace, name), &foreground)
            .await?;
        self.annotate(name, DEADLINE, Value::Null).await
    }

    async fn drain(&self, node: &str) -> Result<bool> {
        self.guest.set_cordon(node, true).await?;
        self.annotate(node, CORDONED, "true".into()).await?;
        self.evict_pods(node).await
    }

    /// One round of a drain. Says whether the node was empty.
    pub(super) async fn evict_pods(&self, node: &str) -> Result<bool> {
        self.guest.set_cordon(node, true).await?;
        let pods = self.guest.pods_on(node).await?;
        for pod in &pods {
            let path = kind::POD.path(pod.namespace(), &format!("{}/eviction", pod.name()));
            let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name()}});
            // A PDB's refusal waits for the next round.
            let _ = self.guest.call("POST", &path, &eviction).await;
        }
        Ok(pods.is_empty())
    }

    /// Sets or removes an annotation of a KubevirtMachine, as CAPK.
    pub async fn annotate(&self, name: &str, key: &str, value: Value) -> Result<()> {
        let patch = json!({"metadata": {"annotations": {key: value}}});
        self.account
            .patch(kind::KUBEVIRT_MACHINE, &self.pool.namespace, name, patch)
            .await
            .map(drop)
    }
}
