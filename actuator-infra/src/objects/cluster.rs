//! Hosts, and KubeVirt's own CR.

use std::collections::BTreeMap;

use serde::Deserialize;

/// A Node of the infra cluster.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Node")]
pub struct Host {
    pub cordoned: bool,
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

#[derive(Default, Deserialize)]
#[serde(default)]
struct Node {
    metadata: NodeMeta,
    spec: NodeSpec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeMeta {
    labels: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeSpec {
    unschedulable: bool,
    taints: Vec<Taint>,
}

impl From<Node> for Host {
    fn from(Node { metadata, spec }: Node) -> Self {
        Self {
            cordoned: spec.unschedulable,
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
            external_by_default: eviction_strategy == "External",
            version: status.version,
        }
    }
}
