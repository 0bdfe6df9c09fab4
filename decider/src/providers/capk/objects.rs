//! Cluster API's and CAPK's objects, cut down to the fields that are used.

use std::collections::BTreeMap;

use decant_core::machine::CapkEviction;
use decant_runtime::{
    detached::{DEPLOYMENT_NAME, DETACHED, Detached, MachineSet, POOL_LABELS},
    text,
};
use jiff::Timestamp;
use serde::{Deserialize, de::IgnoredAny};

use super::owners::{CLUSTER, DEPLOYMENT, SET};

pub const SKIP_REMEDIATION: &str = "cluster.x-k8s.io/skip-remediation";
/// On a KubevirtMachine, it makes the chart's fence refuse CAPK's report that the VMI has finished.
pub const RESTARTING: &str = "decant.dev/restarting";
/// Without them Cluster API drains a deleted Machine's node again, with no limit unless one is set.
pub const SKIP_DRAIN: [&str; 2] = [
    "machine.cluster.x-k8s.io/exclude-node-draining",
    "machine.cluster.x-k8s.io/exclude-wait-for-node-volume-detach",
];
const DELETE_HOOKS: [&str; 2] = [
    "pre-drain.delete.hook.machine.cluster.x-k8s.io",
    "pre-terminate.delete.hook.machine.cluster.x-k8s.io",
];
/// They are shown to people.
const HOOKS_KEPT: usize = 3;
/// A MachineSet that has too many removes such a Machine first. It looks only at the key.
pub const DELETE_FIRST: &str = "cluster.x-k8s.io/delete-machine";
pub const CAPK_EVICTION: [&str; 3] = [
    "capk.cluster.x-k8s.io/vmi-deletion-grace-time",
    "capk.cluster.x-k8s.io/migration-submitted",
    "capk.cluster.x-k8s.io/node-cordoned",
];
/// The conditions of either version that say why a deleted Machine is still there.
const WHY_NOT_GONE: [(&str, &str); 4] = [
    ("Deleting", "True"),
    ("DrainingSucceeded", "False"),
    ("VolumeDetachSucceeded", "False"),
    ("InfrastructureReady", "False"),
];
/// Those that say why a Machine is not Ready, in the order in which it gets past them.
const WHY_NOT_READY: [(&str, &str); 5] = [
    ("BootstrapConfigReady", "False"),
    ("BootstrapReady", "False"),
    ("InfrastructureReady", "False"),
    ("NodeHealthy", "False"),
    ("Ready", "False"),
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
    pub controller: Option<Reference>,
    pub labels: BTreeMap<String, String>,
    pool_labels: BTreeMap<String, String>,
    /// The note of any installation.
    pub detached: Option<Detached>,
    /// The value of [`DELETE_FIRST`].
    pub delete_first: Option<String>,
    /// By its own annotation or condition. What is above it may be paused as well.
    pub paused: bool,
    pub control_plane: bool,
    pub etcd_healthy: Option<bool>,
    pub skips_drain: bool,
    pub hooks: Vec<String>,
    pub created: Timestamp,
    pub deleting: bool,
    /// It has had no Node yet.
    pub joining: bool,
    /// What Cluster API says of why it is not Ready, or not gone.
    pub trouble: Option<String>,
    /// The value of [`SKIP_REMEDIATION`].
    pub skip_remediation: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Object")]
pub struct KubevirtMachine {
    pub resource_version: String,
    /// The Machine that owns it.
    pub owner: Option<Reference>,
    pub eviction: Option<CapkEviction>,
    /// The value of [`RESTARTING`].
    pub restarting: Option<String>,
}

/// A Cluster, MachineDeployment, MachineSet or control plane, of any version.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Object")]
pub struct Owner {
    pub cluster: Option<String>,
    /// One that is being deleted asks for none.
    pub replicas: Option<usize>,
    pub paused: bool,
    pub in_deployment: bool,
    pub labels: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Reference {
    pub api_version: String,
    pub kind: String,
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
    owner_references: Vec<Reference>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    cluster_name: String,
    infrastructure_ref: Reference,
    replicas: Option<usize>,
    paused: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    #[serde(rename = "nodeRef")]
    node_ref: Option<serde::de::IgnoredAny>,
    #[serde(rename = "failureMessage")]
    failure_message: Option<String>,
    conditions: Vec<Condition>,
    /// Where v1beta1 keeps the conditions of v1beta2.
    v1beta2: Option<Box<Status>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Condition {
    r#type: String,
    status: String,
    reason: String,
    message: String,
}

impl Status {
    fn stated(&self) -> impl Iterator<Item = &Condition> {
        let newer = self.v1beta2.iter().flat_map(|status| &status.conditions);
        self.conditions.iter().chain(newer)
    }

    fn trouble(&self, deleting: bool) -> Option<String> {
        let telling: &[_] = match &self.failure_message {
            _ if deleting => &WHY_NOT_GONE,
            Some(failure) => return Some(text::line(failure)),
            None => &WHY_NOT_READY,
        };
        let found = telling.iter().find_map(|(name, status)| {
            self.stated()
                .find(|it| it.r#type == *name && it.status == *status)
        })?;
        let words = [&found.message, &found.reason]
            .into_iter()
            .find(|it| !it.is_empty())?;
        Some(text::line(&format!("{}: {words}", found.r#type)))
    }

    /// Whether a condition is true wherever it is stated; `None` if it is stated nowhere.
    fn holds(&self, types: &[&str]) -> Option<bool> {
        self.stated()
            .filter(|condition| types.contains(&condition.r#type.as_str()))
            .map(|condition| condition.status == "True")
            .reduce(|all, this| all && this)
    }
}

impl Object {
    fn is_paused(&self) -> bool {
        self.spec.paused
            || self
                .metadata
                .annotations
                .contains_key("cluster.x-k8s.io/paused")
            || self.status.holds(&["Paused"]) == Some(true)
    }
}

impl Machine {
    /// The kind and name of what makes a new Machine in place of a deleted one. A Cluster or
    /// MachinePool does not.
    pub fn pool(&self) -> Option<(&str, &str)> {
        if let Some(note) = &self.detached {
            return Some((DEPLOYMENT, note.labels.get(DEPLOYMENT_NAME)?));
        }
        let owner = self.controller.as_ref()?;
        match (owner.kind.as_str(), self.pool_labels.get(DEPLOYMENT_NAME)) {
            (SET, Some(deployment)) => Some((DEPLOYMENT, deployment)),
            (kind, _) if kind == SET || kind.ends_with("ControlPlane") => Some((kind, &owner.name)),
            _ => None,
        }
    }

    /// Nothing selects or owns it any more.
    pub fn is_out_of_pool(&self) -> bool {
        self.pool_labels.is_empty() && self.controller.is_none()
    }

    /// The note to detach it with, if it is a MachineDeployment's. A set of its own may select by
    /// other labels, and would adopt the Machine again.
    pub fn note(&self, by: &str, newer_than: Timestamp) -> Option<Detached> {
        if let Some(note) = &self.detached {
            return (note.by == by).then(|| note.clone());
        }
        let Reference {
            api_version,
            name,
            uid,
            ..
        } = self.controller.clone()?;
        (self.pool()?.0 == DEPLOYMENT).then(|| Detached {
            by: by.to_owned(),
            newer_than,
            labels: self.pool_labels.clone(),
            set: MachineSet {
                api_version,
                name,
                uid,
            },
        })
    }
}

impl From<Object> for Machine {
    fn from(object: Object) -> Self {
        let paused = object.is_paused();
        let Object {
            api_version,
            mut metadata,
            spec,
            status,
        } = object;
        let infrastructure = spec.infrastructure_ref;
        let hooks = metadata
            .annotations
            .keys()
            .filter(|key| DELETE_HOOKS.iter().any(|it| key.starts_with(it)));
        Self {
            api_version,
            cluster: spec.cluster_name,
            kubevirt_machine: (infrastructure.kind == "KubevirtMachine")
                .then_some(infrastructure.name),
            controller: metadata
                .owner_references
                .into_iter()
                .find(|owner| owner.controller),
            labels: metadata.labels.clone(),
            pool_labels: POOL_LABELS
                .iter()
                .filter_map(|key| metadata.labels.remove_entry(*key))
                .collect(),
            detached: metadata
                .annotations
                .get(DETACHED)
                .and_then(|note| serde_json::from_str(note).ok()),
            delete_first: metadata.annotations.get(DELETE_FIRST).cloned(),
            paused,
            control_plane: metadata
                .labels
                .contains_key("cluster.x-k8s.io/control-plane"),
            // KubeadmControlPlane 1.10 asks one member for the list of all, and calls each one on
            // it healthy. That a member is not running shows only in the condition of its pod.
            etcd_healthy: status.holds(&["EtcdMemberHealthy", "EtcdPodHealthy"]),
            skips_drain: SKIP_DRAIN
                .iter()
                .all(|key| metadata.annotations.contains_key(*key)),
            hooks: hooks.take(HOOKS_KEPT).cloned().collect(),
            created: metadata.creation_timestamp,
            deleting: metadata.deletion_timestamp.is_some(),
            joining: status.node_ref.is_none(),
            trouble: status.trouble(metadata.deletion_timestamp.is_some()),
            skip_remediation: metadata.annotations.remove(SKIP_REMEDIATION),
            resource_version: metadata.resource_version,
            uid: metadata.uid,
        }
    }
}

impl From<Object> for Owner {
    fn from(object: Object) -> Self {
        let paused = object.is_paused();
        let Object { metadata, spec, .. } = object;
        // A control plane has no clusterName, and is owned by its Cluster instead.
        let mut owners = metadata.owner_references.into_iter();
        let cluster = match spec.cluster_name {
            name if name.is_empty() => owners.find(|it| it.kind == CLUSTER).map(|it| it.name),
            name => Some(name),
        };
        let replicas = match metadata.deletion_timestamp {
            Some(_) => Some(0),
            None => spec.replicas,
        };
        Self {
            cluster,
            replicas,
            paused,
            in_deployment: metadata.labels.contains_key(DEPLOYMENT_NAME),
            labels: metadata.labels,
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
            restarting: metadata.annotations.remove(RESTARTING),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn machine(object: Value) -> Machine {
        serde_json::from_value(object).unwrap()
    }

    fn conditions(stated: &[(&str, &str)]) -> Value {
        let each = stated
            .iter()
            .map(|(kind, status)| json!({"type": kind, "status": status}));
        json!({"conditions": each.collect::<Value>()})
    }

    #[test]
    fn only_a_machine_set_or_a_control_plane_replaces_a_machine() {
        let of = |owner: &str, labels: Value| {
            let owners = json!([{"kind": owner, "name": "a", "controller": true}]);
            machine(json!({"metadata": {"ownerReferences": owners, "labels": labels}}))
        };
        assert_eq!(of(SET, json!({})).pool(), Some((SET, "a")));
        assert_eq!(
            of("TalosControlPlane", json!({})).pool(),
            Some(("TalosControlPlane", "a"))
        );
        assert_eq!(of(CLUSTER, json!({})).pool(), None);
        assert_eq!(
            of(SET, json!({DEPLOYMENT_NAME: "md"})).pool(),
            Some((DEPLOYMENT, "md"))
        );
    }

    #[test]
    fn a_pause_is_read_in_each_form_of_either_version() {
        let condition = conditions(&[("Paused", "True")]);
        for object in [
            json!({"status": {"v1beta2": condition}}),
            json!({"status": condition}),
            json!({"spec": {"paused": true}}),
            json!({"metadata": {"annotations": {"cluster.x-k8s.io/paused": ""}}}),
        ] {
            assert!(Owner::deserialize(&object).unwrap().paused, "{object}");
            assert!(machine(object).paused);
        }
        assert!(!machine(json!({"status": conditions(&[("Paused", "False")])})).paused);
    }

    #[test]
    fn an_etcd_member_is_healthy_only_if_nothing_that_is_reported_doubts_it() {
        let (member, pod) = ("EtcdMemberHealthy", "EtcdPodHealthy");
        for (stated, healthy) in [
            (&[("Ready", "True")][..], None),
            (&[(member, "True")], Some(true)),
            (&[(member, "True"), (pod, "True")], Some(true)),
            (&[(member, "True"), (pod, "False")], Some(false)),
            (&[(member, "Unknown"), (pod, "True")], Some(false)),
        ] {
            for status in [conditions(stated), json!({"v1beta2": conditions(stated)})] {
                assert_eq!(
                    machine(json!({"status": status})).etcd_healthy,
                    healthy,
                    "{status}"
                );
            }
        }
    }

    #[test]
    fn a_control_plane_belongs_to_the_cluster_that_owns_it_and_asks_for_none_once_deleted() {
        let mut object = json!({"metadata": {"ownerReferences": [{"kind": CLUSTER, "name": "blue"}]}, "spec": {"replicas": 3}});
        let owner = Owner::deserialize(&object).unwrap();
        assert_eq!(
            (owner.cluster.as_deref(), owner.replicas),
            (Some("blue"), Some(3))
        );
        object["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z".into();
        assert_eq!(Owner::deserialize(&object).unwrap().replicas, Some(0));
    }

    #[test]
    fn a_machines_trouble_is_its_earliest_step_that_is_not_done() {
        let trouble = |deleted: Option<&str>, status: Value| {
            machine(json!({"metadata": {"deletionTimestamp": deleted}, "status": status})).trouble
        };
        let status = json!({
            "conditions": [
                {"type": "Ready", "status": "False", "message": "1 of 2 completed"},
                {"type": "InfrastructureReady", "status": "False", "reason": "VMCreateFailed"},
            ],
            "v1beta2": {"conditions": [{"type": "Deleting", "status": "True", "message": "Drain not\ncompleted"}]},
        });
        assert_eq!(
            trouble(None, status.clone()).unwrap(),
            "InfrastructureReady: VMCreateFailed"
        );
        assert_eq!(
            trouble(Some("2026-01-01T00:00:00Z"), status).unwrap(),
            "Deleting: Drain not completed"
        );
        assert_eq!(
            trouble(None, json!({"failureMessage": "no image"})).unwrap(),
            "no image"
        );
        assert_eq!(trouble(None, conditions(&[("Ready", "True")])), None);
    }
}
