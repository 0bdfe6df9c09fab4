//! A pod, as the scheduler sees it.

use std::sync::Arc;

use decant_runtime::{k8s::Key, text};
use serde::{Deserialize, de::IgnoredAny};

use super::{Condition, Labels, Resources, Symbol, trouble::ContainerState, vm::ClaimSource};
use crate::preflight::Placement;

/// KubeVirt's label with the UID of a launcher pod's VMI.
const CREATED_BY: &str = "kubevirt.io/created-by";
/// Selectors that KubeVirt, or whoever asked for the migration, adds to a target pod alone. The
/// VM's own come back from its template.
const ONLY_FOR_MIGRATION: [&str; 4] = [
    "cpu-model-migration.node.kubevirt.io/",
    "cpu-feature.node.kubevirt.io/",
    "cpu-vendor.node.kubevirt.io/",
    "kubernetes.io/hostname",
];

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Object")]
pub struct Pod {
    pub key: Key,
    pub host: Option<Symbol>,
    pub labels: Labels,
    pub terminating: bool,
    /// The scheduler's words, while it finds no host.
    pub unschedulable: String,
    /// It has no host, and would take room on one at any moment.
    pub wants_room: bool,
    pub shape: Arc<Shape>,
    pub launcher: Option<Box<Launcher>>,
}

/// What many pods have in common, and so share.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Shape {
    pub requests: Resources,
    pub placement: Placement,
}

/// The pod in which a VMI runs.
#[derive(Clone, Debug, PartialEq)]
pub struct Launcher {
    pub vm: String,
    pub vmi_uid: Symbol,
    /// The VMIM whose target it is, or was.
    pub migration_uid: Option<Symbol>,
    pub claims: Box<[String]>,
    /// It has devices by Dynamic Resource Allocation.
    pub has_resource_claims: bool,
    /// Kube-OVN has tied its address to the VM's name.
    pub keeps_address: bool,
    /// Why one of its containers does not start.
    trouble: Option<Box<str>>,
}

impl Pod {
    /// Why it does not start, if it is a launcher.
    pub fn trouble(&self) -> Option<&str> {
        self.launcher.as_ref()?.trouble.as_deref()
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Object {
    metadata: Meta,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Meta {
    namespace: String,
    name: String,
    deletion_timestamp: Option<IgnoredAny>,
    labels: Labels,
    annotations: Annotations,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Annotations {
    #[serde(rename = "kubevirt.io/domain")]
    vm: Option<String>,
    #[serde(rename = "ovn.kubernetes.io/virtualmachine")]
    kube_ovn_vm: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: Option<Symbol>,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
    resources: Requirements,
    overhead: Resources,
    volumes: Vec<Volume>,
    resource_claims: Vec<IgnoredAny>,
    scheduling_gates: Vec<IgnoredAny>,
    #[serde(flatten)]
    placement: Placement,
}

/// A container, or its status.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    name: String,
    resources: Requirements,
    allocated_resources: Resources,
    restart_policy: String,
    image: String,
    state: ContainerState,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Requirements {
    requests: Resources,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Volume {
    persistent_volume_claim: Option<ClaimSource>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    conditions: Vec<Condition>,
    container_statuses: Vec<Container>,
    init_container_statuses: Vec<Container>,
}

/// The scheduler's sum: `PodRequests` in k8s.io/component-helpers/resource.
fn requests(spec: &Spec, status: &Status) -> Resources {
    // A container that is being resized in place holds the larger of its two sizes.
    let of = |container: &Container| {
        let mut requests = container.resources.requests.clone();
        let statuses = status
            .container_statuses
            .iter()
            .chain(&status.init_container_statuses);
        for actual in statuses.filter(|actual| actual.name == container.name) {
            requests.combine(&actual.resources.requests, i64::max);
            requests.combine(&actual.allocated_resources, i64::max);
        }
        requests
    };
    let (mut running, mut peak) = (Resources::default(), Resources::default());
    for container in &spec.init_containers {
        let mut meanwhile = running.clone();
        meanwhile.combine(&of(container), i64::saturating_add);
        peak.combine(&meanwhile, i64::max);
        if container.restart_policy == "Always" {
            running = meanwhile;
        }
    }
    for container in &spec.containers {
        running.combine(&of(container), i64::saturating_add);
    }
    running.combine(&peak, i64::max);
    running.combine(&spec.resources.requests, |_, whole_pod| whole_pod);
    running.combine(&spec.overhead, i64::saturating_add);
    running.set("pods", 1);
    running
}

/// Whether the scheduler's complaint is one that room would not mend, such as an unbound claim.
/// Such a pod can wait for months, and must not hold a place meanwhile.
fn waits_for_something_else(complaint: &str) -> bool {
    let complaint = complaint.to_lowercase();
    let says = |word| complaint.contains(word);
    ["volume", "claim", "free ports"].into_iter().any(says) && !says("insufficient")
}

impl From<Object> for Pod {
    fn from(
        Object {
            metadata,
            spec,
            status,
        }: Object,
    ) -> Self {
        let requests = requests(&spec, &status);
        let label = |key: &str| metadata.labels.get(Symbol::of(key));
        let claims = spec
            .volumes
            .into_iter()
            .filter_map(|volume| volume.persistent_volume_claim);
        let launcher = metadata
            .annotations
            .vm
            .zip(label(CREATED_BY))
            .map(|(vm, vmi_uid)| Launcher {
                vm,
                vmi_uid,
                migration_uid: label("kubevirt.io/migrationJobUID"),
                claims: claims.map(|claim| claim.claim_name).collect(),
                has_resource_claims: !spec.resource_claims.is_empty(),
                keeps_address: metadata.annotations.kube_ovn_vm.is_some(),
                trouble: (status.init_container_statuses.iter())
                    .chain(&status.container_statuses)
                    .find_map(|it| it.state.trouble(&it.image)),
            });
        let mut placement = spec.placement;
        placement
            .peers
            .resolve(&metadata.namespace, &metadata.labels);
        match &launcher {
            Some(launcher) if launcher.migration_uid.is_some() => {
                placement.retain_selector(|key| {
                    !ONLY_FOR_MIGRATION.iter().any(|only| key.starts_with(only))
                });
                // This term keeps a target pod off the host of its source.
                placement.peers.anti_affinity.retain(|term| {
                    !(term.label_selector.iter())
                        .any(|selector| selector.mentions(Symbol::of(CREATED_BY)))
                });
            }
            // Of a pod that stays where it is, only the anti-affinity binds others.
            None if spec.node_name.is_some() => {
                let anti_affinity = placement.peers.anti_affinity;
                placement = Placement::default();
                placement.peers.anti_affinity = anti_affinity;
            }
            _ => {}
        }
        let terminating = metadata.deletion_timestamp.is_some();
        let waiting = spec.node_name.is_none() && !terminating;
        let unschedulable = if waiting {
            Condition::unschedulable(&status.conditions)
        } else {
            String::new()
        };
        Self {
            key: Key {
                namespace: metadata.namespace,
                name: metadata.name,
            },
            host: spec.node_name,
            labels: metadata.labels,
            terminating,
            wants_room: waiting
                && spec.scheduling_gates.is_empty()
                && !waits_for_something_else(&unschedulable),
            unschedulable,
            shape: Arc::new(Shape {
                requests,
                placement,
            }),
            launcher: launcher.map(Box::new),
        }
    }
}

impl Condition {
    /// The scheduler's words on a pod, which KubeVirt also copies to the VMI.
    pub(super) fn unschedulable(all: &[Self]) -> String {
        match Self::find(all, "PodScheduled", "False") {
            Some(found) if found.reason != "Unschedulable" => String::new(),
            Some(found) if found.message.is_empty() => found.reason.clone(),
            Some(found) => text::line(&found.message),
            None => String::new(),
        }
    }
}
