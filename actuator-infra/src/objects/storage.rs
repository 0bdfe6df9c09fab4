//! PersistentVolumeClaims, PersistentVolumes and CDI's DataVolumes.

use decant_runtime::k8s::Key;
use serde::Deserialize;

use super::{Bytes, DiskTemplate};
use crate::way_back::HostSelector;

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
    pub size: Bytes,
    pub class: Option<String>,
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
#[serde(default)]
pub(super) struct DataVolumeSpec {
    source: Source,
    storage: Option<ClaimSpec>,
    pvc: Option<ClaimSpec>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Source {
    pvc: Option<Image>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Image {
    namespace: String,
    name: String,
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
        let key = |image: &Image| Key {
            namespace: image.namespace.clone(),
            name: image.name.clone(),
        };
        DiskTemplate {
            image: self.source.pvc.as_ref().map(key),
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
        Self {
            terminating,
            failed: status.phase == "Failed",
            size,
            class,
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
