//! The Kubernetes objects that the actuator reads, cut down to the fields that it uses.
//!
//! Each type decodes from the whole object. Decoding is lenient: an absent field is an empty one.

mod cluster;
mod domain;
mod identity;
mod labels;
mod maintenance;
mod migration;
mod peers;
mod pod;
mod quantity;
mod resources;
mod storage;
mod trouble;
mod vm;
mod vmi;

#[cfg(test)]
pub mod fixtures;

use serde::{Deserialize, de::IgnoredAny};

pub use self::{
    cluster::{Host, KubeVirt, Revision, Taint},
    identity::{Identity, Strategy},
    labels::{Labels, Namespace, Symbol},
    maintenance::HostMark,
    migration::Migration,
    peers::{PeerRules, PeerTerm, Spread},
    pod::{Pod, Shape},
    quantity::Bytes,
    resources::Resources,
    storage::{Claim, DataSource, DataVolume, Volume},
    vm::{Addressing, Disk, DiskTemplate, Vm},
    vmi::Vmi,
};

/// An object as the API server sends it.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Object<Spec: Default, Status: Default> {
    metadata: Meta,
    spec: Spec,
    status: Status,
}

/// The metadata of any kind.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Meta {
    uid: String,
    resource_version: String,
    deletion_timestamp: Option<IgnoredAny>,
    labels: identity::Labels,
    annotations: identity::Annotations,
    owner_references: Vec<OwnerReference>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct OwnerReference {
    kind: String,
    uid: String,
}

/// A field that only names another object.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Named {
    name: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Condition {
    r#type: String,
    status: String,
    reason: String,
    message: String,
    last_transition_time: Option<String>,
}

impl Condition {
    fn find<'a>(all: &'a [Self], name: &str, status: &str) -> Option<&'a Self> {
        all.iter().find(|c| c.r#type == name && c.status == status)
    }
}
