//! Hosts, and KubeVirt's own CR.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::Resources;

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
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Taint {
    pub key: String,
    pub value: String,
    pub effect: String,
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
            value: String::new(),
            effect: "NoSchedule".into(),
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
#[serde(default)]
struct NodeStatus {
    allocatable: Resources,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeMeta {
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
        Self {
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
    pub external_by_default: bool,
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
    eviction_strategy: String,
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
            external_by_default: eviction_strategy == "External",
            version: status.version,
        }
    }
}
