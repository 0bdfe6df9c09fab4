//! Hosts, and KubeVirt's own CR.

use std::collections::{BTreeMap, BTreeSet};

use decant_drain::CSI_PREFIX;
use serde::{Deserialize, Serialize};

use super::{Condition, HostMark, Named, Resources, Strategy, maintenance::Annotations};

/// A Node of the infra cluster.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Node")]
pub struct Host {
    pub name: String,
    pub cordoned: bool,
    /// The key of a taint under which some tool drains it. The view fills this in.
    pub drain_taint: Option<String>,
    pub allocatable: Resources,
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    pub ready: bool,
    /// Its kubelet has fallen silent.
    pub unreachable: bool,
    pub boot_id: String,
    /// It may be another installation's.
    pub mark: Option<HostMark>,
    /// The boot that a maintenance's label is for.
    pub signalled_boot: Option<String>,
    /// The view takes this out, so that a heartbeat changes no host.
    pub revision: Revision,
}

/// What only a write or a drain needs of a Node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Revision {
    pub uid: String,
    pub version: String,
    /// The unique names of its attached CSI volumes.
    pub volumes: BTreeSet<String>,
}

/// With every field, since a write replaces the whole list.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Taint {
    pub key: String,
    pub value: String,
    pub effect: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time_added: Option<String>,
}

impl Host {
    pub fn is_drained(&self) -> bool {
        self.cordoned || self.drain_taint.is_some()
    }
}

impl Taint {
    /// The one that Kubernetes puts on a cordoned Node.
    pub fn cordon() -> Self {
        Self {
            key: "node.kubernetes.io/unschedulable".into(),
            effect: "NoSchedule".into(),
            ..Self::default()
        }
    }

    pub fn is_binding(&self) -> bool {
        self.effect != "PreferNoSchedule"
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Node {
    metadata: NodeMeta,
    spec: NodeSpec,
    status: NodeStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeStatus {
    allocatable: Resources,
    conditions: Vec<Condition>,
    node_info: NodeInfo,
    volumes_attached: Vec<Named>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeInfo {
    #[serde(rename = "bootID")]
    boot_id: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeMeta {
    uid: String,
    resource_version: String,
    annotations: Annotations,
    name: String,
    labels: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeSpec {
    unschedulable: bool,
    taints: Vec<Taint>,
}

impl From<Node> for Host {
    fn from(
        Node {
            metadata,
            spec,
            status,
        }: Node,
    ) -> Self {
        let ready_is = |value| Condition::find(&status.conditions, "Ready", value).is_some();
        let volumes = status.volumes_attached.into_iter().map(|it| it.name);
        Self {
            ready: ready_is("True"),
            unreachable: ready_is("Unknown"),
            boot_id: status.node_info.boot_id,
            mark: metadata.annotations.mark.as_deref().map(HostMark::read),
            signalled_boot: metadata.annotations.boot_id,
            revision: Revision {
                uid: metadata.uid,
                version: metadata.resource_version,
                volumes: volumes.filter(|it| it.starts_with(CSI_PREFIX)).collect(),
            },
            name: metadata.name,
            cordoned: spec.unschedulable,
            drain_taint: None,
            allocatable: status.allocatable,
            labels: metadata.labels,
            taints: spec.taints,
        }
    }
}

/// KubeVirt's settings and version.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Object")]
pub struct KubeVirt {
    pub migrations_per_cluster: Option<u32>,
    pub migrations_per_host: Option<u32>,
    pub completion_timeout_per_gib: Option<u64>,
    pub drain_taint: Option<String>,
    /// For a VM that names none.
    pub eviction_strategy: Strategy,
    pub version: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Object {
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    configuration: Configuration,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Configuration {
    eviction_strategy: Strategy,
    migrations: Migrations,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Migrations {
    parallel_migrations_per_cluster: Option<u32>,
    parallel_outbound_migrations_per_node: Option<u32>,
    #[serde(rename = "completionTimeoutPerGiB")]
    completion_timeout_per_gib: Option<u64>,
    node_drain_taint_key: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    #[serde(rename = "observedKubeVirtVersion")]
    version: String,
}

impl KubeVirt {
    pub fn external_by_default(&self) -> bool {
        self.eviction_strategy == Strategy::External
    }
}

impl From<Object> for KubeVirt {
    fn from(Object { spec, status }: Object) -> Self {
        let Configuration {
            eviction_strategy,
            migrations,
        } = spec.configuration;
        Self {
            migrations_per_cluster: migrations.parallel_migrations_per_cluster,
            migrations_per_host: migrations.parallel_outbound_migrations_per_node,
            completion_timeout_per_gib: migrations.completion_timeout_per_gib,
            drain_taint: migrations.node_drain_taint_key,
            eviction_strategy,
            version: status.version,
        }
    }
}
