//! The note on a Machine that `replaceFirst` has detached from its MachineDeployment.
//!
//! It is written together with the detachment and holds all that is needed to undo it, so the
//! decider can do so without a record, and `doctor` can say how after an uninstall.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// The annotation that holds the note, and a label to find such Machines by.
pub const DETACHED: &str = "decant.dev/detached";
pub const DEPLOYMENT_NAME: &str = "cluster.x-k8s.io/deployment-name";
/// Those by which a MachineSet, its deployment and a health check select a Machine.
pub const POOL_LABELS: [&str; 3] = [
    "cluster.x-k8s.io/set-name",
    DEPLOYMENT_NAME,
    "machine-template-hash",
];

/// Every later release must read it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Detached {
    /// The installation, as `decant.dev/NAMESPACE`.
    pub by: String,
    /// The creation time of the pool's newest Machine before it.
    pub newer_than: Timestamp,
    pub labels: BTreeMap<String, String>,
    pub set: MachineSet,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MachineSet {
    pub api_version: String,
    pub name: String,
    pub uid: String,
}

impl Detached {
    /// The `metadata` of the merge patch that detaches the Machine.
    pub fn detach(&self) -> Value {
        let mut labels = Value::from_iter(POOL_LABELS.map(|key| (key, Value::Null)));
        labels[DETACHED] = "true".into();
        json!({"labels": labels, "annotations": {DETACHED: json!(self).to_string()}, "ownerReferences": null})
    }

    /// The `metadata` of the merge patch that puts it back. If a rollout has removed its set meanwhile,
    /// the garbage collector deletes the Machine, which its deployment has replaced already.
    pub fn put_back(&self) -> Value {
        let mut labels =
            Value::from_iter(POOL_LABELS.map(|key| (key, self.labels.get(key).cloned())));
        labels[DETACHED] = Value::Null;
        let MachineSet {
            api_version,
            name,
            uid,
        } = &self.set;
        let owner = json!({"apiVersion": api_version, "kind": "MachineSet", "name": name, "uid": uid, "controller": true});
        json!({"labels": labels, "annotations": {DETACHED: null}, "ownerReferences": [owner]})
    }
}
