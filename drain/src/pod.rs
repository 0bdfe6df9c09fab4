//! What a drain keeps of a pod.

use std::collections::BTreeMap;

use decant_guards::LossCause;
use jiff::SignedDuration;
use serde::Deserialize;

use crate::object::{Condition, Object};

const MIRROR: &str = "kubernetes.io/config.mirror";
/// KubeVirt names the VM in this annotation, and its VMI in that label.
const VM_NAME: &str = "kubevirt.io/domain";
const CREATED_BY: &str = "kubevirt.io/created-by";
pub const DRAIN_LABEL: &str = "cluster.x-k8s.io/drain";
const CRITICAL_CLASSES: [&str; 2] = ["system-cluster-critical", "system-node-critical"];
/// Kubernetes' default.
const GRACE_SECONDS: i64 = 30;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Wire")]
pub struct Pod {
    pub uid: String,
    pub labels: BTreeMap<String, String>,
    pub behavior: Behavior,
    /// The UID of the DaemonSet that controls it.
    pub daemon_set: Option<String>,
    /// What it has in common with the pod that would replace it.
    pub family: String,
    pub controlled: bool,
    pub critical: bool,
    pub phase: Phase,
    pub ready: bool,
    pub terminating: bool,
    pub grace: SignedDuration,
    pub empty_dir: bool,
    /// The names of its PersistentVolumeClaims.
    pub claims: Vec<String>,
    /// The VM that runs in it.
    pub vm: Option<String>,
}

/// What a pod asks of a drain.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Behavior {
    #[default]
    Evict,
    Skip,
    WaitCompleted,
    /// The pod does not decode. It is there, so the node is not drained.
    Unreadable,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    Pending,
    #[default]
    Running,
    Finished,
}

type Wire = Object<Spec, Status>;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    priority_class_name: String,
    termination_grace_period_seconds: Option<i64>,
    volumes: Vec<Volume>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Volume {
    name: String,
    empty_dir: Option<serde::de::IgnoredAny>,
    ephemeral: Option<serde::de::IgnoredAny>,
    persistent_volume_claim: Option<Claim>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Claim {
    claim_name: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    phase: String,
    conditions: Vec<Condition>,
}

impl From<Wire> for Pod {
    fn from(wire: Wire) -> Self {
        let Wire {
            metadata,
            spec,
            status,
        } = wire;
        let controller = metadata
            .owner_references
            .iter()
            .find(|owner| owner.controller);
        let daemon_set =
            controller.filter(|owner| owner.kind == "DaemonSet" && owner.api_version == "apps/v1");
        // Cluster API takes any case, with or without the hyphen.
        let label = metadata
            .labels
            .get(DRAIN_LABEL)
            .map(|v| v.to_lowercase().replace('-', ""));
        let grace = metadata
            .deletion_grace_period_seconds
            .or(spec.termination_grace_period_seconds);
        let claim = |volume: &Volume| match &volume.persistent_volume_claim {
            Some(claim) => Some(claim.claim_name.clone()),
            None => volume
                .ephemeral
                .map(|_| format!("{}-{}", metadata.name, volume.name)),
        };
        let is_launcher = metadata.labels.contains_key(CREATED_BY);
        let vm = metadata.annotations.get(VM_NAME).cloned();
        Self {
            vm: if is_launcher { vm } else { None },
            behavior: match label.as_deref() {
                _ if metadata.annotations.contains_key(MIRROR) => Behavior::Skip,
                Some("skip") => Behavior::Skip,
                Some("waitcompleted") => Behavior::WaitCompleted,
                _ => Behavior::Evict,
            },
            daemon_set: daemon_set.map(|owner| owner.uid.clone()),
            family: match controller {
                Some(owner) => owner.uid.clone(),
                None if metadata.generate_name.is_empty() => metadata.name.clone(),
                None => metadata.generate_name.clone(),
            },
            controlled: controller.is_some(),
            critical: CRITICAL_CLASSES.contains(&spec.priority_class_name.as_str()),
            phase: match status.phase.as_str() {
                "Pending" => Phase::Pending,
                "Succeeded" | "Failed" => Phase::Finished,
                _ => Phase::Running,
            },
            ready: Condition::find(&status.conditions, "Ready").is_some_and(|c| c.status == "True"),
            terminating: metadata.deletion_timestamp.is_some(),
            // The bound keeps sums of times from overflowing.
            grace: SignedDuration::from_secs(
                grace.unwrap_or(GRACE_SECONDS).clamp(0, i32::MAX.into()),
            ),
            empty_dir: spec.volumes.iter().any(|volume| volume.empty_dir.is_some()),
            claims: spec.volumes.iter().filter_map(claim).collect(),
            uid: metadata.uid,
            labels: metadata.labels,
        }
    }
}

impl Pod {
    /// Why evicting it loses something. A DaemonSet's pod is evicted only as an orphan.
    pub fn loss(&self) -> Option<LossCause> {
        if self.vm.is_some() {
            None
        } else if !self.controlled || self.daemon_set.is_some() {
            Some(LossCause::NoController)
        } else {
            self.empty_dir.then_some(LossCause::EmptyDir)
        }
    }
}
