//! Machines and KubevirtMachines, cut down to the fields that are used.

use std::collections::BTreeMap;

use decant_core::machine::CapkEviction;
use jiff::Timestamp;
use serde::{Deserialize, de::IgnoredAny};

pub const SKIP_REMEDIATION: &str = "cluster.x-k8s.io/skip-remediation";
pub const CAPK_EVICTION: [&str; 3] = [
    "capk.cluster.x-k8s.io/vmi-deletion-grace-time",
    "capk.cluster.x-k8s.io/migration-submitted",
    "capk.cluster.x-k8s.io/node-cordoned",
];

/// A Machine of v1beta1 or v1beta2.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Object")]
pub struct Machine {
    pub api_version: String,
    pub resource_version: String,
    pub uid: String,
    pub cluster: String,
    /// `None` for a Machine of another provider.
    pub kubevirt_machine: Option<String>,
    pub pool: Option<String>,
    pub created: Timestamp,
    pub deleting: bool,
    /// The value of [`SKIP_REMEDIATION`].
    pub skip_remediation: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Object")]
pub struct KubevirtMachine {
    pub resource_version: String,
    /// The Machine that owns it.
    pub owner: Option<Owner>,
    pub eviction: Option<CapkEviction>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Owner {
    kind: String,
    pub name: String,
    pub uid: String,
    controller: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Object {
    api_version: String,
    metadata: Meta,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Meta {
    uid: String,
    resource_version: String,
    creation_timestamp: Timestamp,
    deletion_timestamp: Option<IgnoredAny>,
    labels: BTreeMap<String, String>,
    annotations: BTreeMap<String, String>,
    owner_references: Vec<Owner>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    cluster_name: String,
    infrastructure_ref: Owner,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    conditions: Vec<Condition>,
    /// Where v1beta1 keeps the conditions of v1beta2.
    v1beta2: Option<Box<Status>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Condition {
    r#type: String,
    status: String,
}

impl Status {
    /// Cluster API sets this condition also when it is the Cluster that is paused.
    fn is_paused(&self) -> bool {
        self.conditions
            .iter()
            .any(|c| c.r#type == "Paused" && c.status == "True")
            || self
                .v1beta2
                .as_ref()
                .is_some_and(|status| status.is_paused())
    }
}

impl Meta {
    /// What makes a new Machine in place of a deleted one. A Cluster or MachinePool does not.
    fn pool(&self) -> Option<String> {
        let owner = self
            .owner_references
            .iter()
            .find(|owner| owner.controller)?;
        match (
            owner.kind.as_str(),
            self.labels.get("cluster.x-k8s.io/deployment-name"),
        ) {
            ("MachineSet", Some(deployment)) => Some(format!("MachineDeployment/{deployment}")),
            (kind, _) if kind == "MachineSet" || kind.ends_with("ControlPlane") => {
                Some(format!("{kind}/{}", owner.name))
            }
            _ => None,
        }
    }
}

impl From<Object> for Machine {
    fn from(
        Object {
            api_version,
            mut metadata,
            spec,
            status,
        }: Object,
    ) -> Self {
        let paused =
            status.is_paused() || metadata.annotations.contains_key("cluster.x-k8s.io/paused");
        let infrastructure = spec.infrastructure_ref;
        Self {
            api_version,
            cluster: spec.cluster_name,
            kubevirt_machine: (infrastructure.kind == "KubevirtMachine")
                .then_some(infrastructure.name),
            pool: metadata.pool().filter(|_| !paused),
            created: metadata.creation_timestamp,
            deleting: metadata.deletion_timestamp.is_some(),
            skip_remediation: metadata.annotations.remove(SKIP_REMEDIATION),
            resource_version: metadata.resource_version,
            uid: metadata.uid,
        }
    }
}

impl From<Object> for KubevirtMachine {
    fn from(Object { mut metadata, .. }: Object) -> Self {
        let [deadline, submitted, cordoned] =
            CAPK_EVICTION.map(|key| metadata.annotations.remove(key));
        let eviction = CapkEviction {
            deadline,
            submitted,
            cordoned: cordoned.is_some(),
        };
        Self {
            resource_version: metadata.resource_version,
            owner: metadata
                .owner_references
                .into_iter()
                .find(|owner| owner.kind == "Machine"),
            eviction: (eviction != CapkEviction::default()).then_some(eviction),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn pool(owner: &str, labels: Value, status: Value) -> Option<String> {
        let owners = json!([{"kind": owner, "name": "a", "controller": true}]);
        let machine =
            json!({"metadata": {"ownerReferences": owners, "labels": labels}, "status": status});
        serde_json::from_value::<Machine>(machine).unwrap().pool
    }

    #[test]
    fn only_a_machine_set_or_a_control_plane_replaces_a_machine() {
        let of = |owner| pool(owner, json!({}), json!({}));
        assert_eq!(of("MachineSet").unwrap(), "MachineSet/a");
        assert_eq!(of("KubeadmControlPlane").unwrap(), "KubeadmControlPlane/a");
        assert_eq!(of("Cluster"), None);
        let labels = json!({"cluster.x-k8s.io/deployment-name": "md"});
        assert_eq!(
            pool("MachineSet", labels, json!({})).unwrap(),
            "MachineDeployment/md"
        );
    }

    #[test]
    fn nothing_replaces_a_paused_machine_in_either_version() {
        let paused = json!({"conditions": [{"type": "Paused", "status": "True"}]});
        assert_eq!(
            pool("MachineSet", json!({}), json!({"v1beta2": paused})),
            None
        );
        assert_eq!(pool("MachineSet", json!({}), paused), None);
    }
}
