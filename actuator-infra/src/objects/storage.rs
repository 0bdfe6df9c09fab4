//! PersistentVolumeClaims, PersistentVolumes and CDI's DataVolumes and DataSources.

use decant_runtime::{k8s::Key, text};
use serde::Deserialize;

use super::{Bytes, Condition, DiskTemplate};
use crate::preflight::HostSelector;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Object<ClaimSpec>")]
pub struct Claim {
    /// It goes as soon as no VMI uses it.
    pub terminating: bool,
    pub size: Bytes,
    pub class: Option<String>,
    /// The PersistentVolume that it is bound to.
    pub volume: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Object<DataVolumeSpec>")]
pub struct DataVolume {
    pub terminating: bool,
    pub failed: bool,
    /// Its phase, unless KubeVirt starts a VM in that phase.
    pub unready: Option<String>,
    pub size: Bytes,
    pub class: Option<String>,
}

/// Points to a golden image, which may change beneath it.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Object<DataSourceSpec>")]
pub struct DataSource {
    /// `None` for a snapshot. Its namespace is empty when it is the DataSource's.
    pub image: Option<Key>,
    /// CDI's words, while it says that nothing can be cloned from it.
    pub not_ready: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Object<VolumeSpec>")]
pub struct Volume {
    /// The hosts that can reach it, if not all can.
    pub hosts: Option<HostSelector>,
}

type Object<Spec> = super::Object<Spec, Status>;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    phase: String,
    source: Source,
    conditions: Vec<Condition>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ClaimSpec {
    resources: Resources,
    storage_class_name: Option<String>,
    volume_name: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Resources {
    requests: Requests,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Requests {
    storage: Bytes,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct DataVolumeSpec {
    source: Source,
    /// CDI allows no other kind here than DataSource.
    source_ref: Option<Reference>,
    storage: Option<ClaimSpec>,
    pvc: Option<ClaimSpec>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct DataSourceSpec {
    source: Source,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Source {
    pvc: Option<Reference>,
    data_source: Option<Reference>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Reference {
    namespace: String,
    name: String,
}

impl Reference {
    fn key(&self) -> Key {
        Key {
            namespace: self.namespace.clone(),
            name: self.name.clone(),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct VolumeSpec {
    node_affinity: VolumeAffinity,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct VolumeAffinity {
    required: Option<HostSelector>,
}

impl DataVolumeSpec {
    pub(super) fn template(&self) -> DiskTemplate {
        let claim = self.storage.as_ref().or(self.pvc.as_ref());
        DiskTemplate {
            image: self.source.pvc.as_ref().map(Reference::key),
            data_source: self.source_ref.as_ref().map(Reference::key),
            size: claim
                .map(|claim| claim.resources.requests.storage)
                .unwrap_or_default(),
            class: claim.and_then(|claim| claim.storage_class_name.clone()),
        }
    }
}

impl From<Object<ClaimSpec>> for Claim {
    fn from(Object { metadata, spec, .. }: Object<ClaimSpec>) -> Self {
        Self {
            terminating: metadata.deletion_timestamp.is_some(),
            size: spec.resources.requests.storage,
            class: spec.storage_class_name,
            volume: spec.volume_name.filter(|name| !name.is_empty()),
        }
    }
}

impl From<Object<DataVolumeSpec>> for DataVolume {
    fn from(
        Object {
            metadata,
            spec,
            status,
        }: Object<DataVolumeSpec>,
    ) -> Self {
        let DiskTemplate { size, class, .. } = spec.template();
        let terminating = metadata.deletion_timestamp.is_some();
        let ready = matches!(
            &*status.phase,
            "Succeeded" | "WaitForFirstConsumer" | "PendingPopulation"
        );
        Self {
            terminating,
            failed: status.phase == "Failed",
            unready: (!ready).then(|| text::line(&status.phase)),
            size,
            class,
        }
    }
}

impl From<Object<DataSourceSpec>> for DataSource {
    fn from(Object { spec, status, .. }: Object<DataSourceSpec>) -> Self {
        // CDI resolves a reference to another DataSource into the status.
        let source = match spec.source.data_source {
            Some(_) => status.source,
            None => spec.source,
        };
        Self {
            image: source.pvc.as_ref().map(Reference::key),
            not_ready: Condition::find(&status.conditions, "Ready", "False")
                .map(|ready| text::line(&ready.message)),
        }
    }
}

impl From<Object<VolumeSpec>> for Volume {
    fn from(object: Object<VolumeSpec>) -> Self {
        Self {
            hosts: object.spec.node_affinity.required,
        }
    }
}
