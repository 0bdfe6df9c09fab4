//! HostMaintenances: the whole set whenever it changes, and the writes to one.
//!
//! Operators own the spec and the decider the status. There is no finalizer: what a deleted one has
//! done is known from the marks on its hosts.

use std::{collections::BTreeMap, sync::Arc};

use decant_core::{
    MaintenanceName,
    maintenance::{Maintenance, STATUS_VERSION, Spec, Status},
};
use decant_runtime::k8s::{self, Event, Gap, Watch};
use futures::{Stream, StreamExt, future::ready};
use kube::{
    Api, Client,
    api::{DeleteParams, ObjectMeta, Patch, PatchParams, PostParams, Preconditions},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::crd::{HostMaintenance, HostMaintenanceSpec};

#[derive(Deserialize)]
pub(super) struct Object {
    metadata: ObjectMeta,
    #[serde(default)]
    spec: Value,
    #[serde(default)]
    status: Value,
}

/// Names the installation that is to carry a maintenance out, where several share a cluster.
const INSTALLATION: &str = "decant.dev/installation";

impl Object {
    /// Without the annotation, it belongs to the installation that first writes its status.
    fn is_for(&self, installation: &str) -> bool {
        let asked = self
            .metadata
            .annotations
            .as_ref()
            .and_then(|it| it.get(INSTALLATION));
        let owner = self.status["installation"]
            .as_str()
            .or(asked.map(String::as_str));
        owner.is_none_or(|it| it == installation)
    }
}

/// Yields all of this installation, first when the list is complete and then with each change. Without the right to
/// list them it yields `None`, so that no host's mark is taken for a stray one.
pub fn watch(
    client: Client,
    installation: String,
) -> impl Stream<Item = Option<Vec<Arc<Maintenance>>>> {
    let (mut all, mut complete) = (BTreeMap::new(), false);
    let events = Watch::of::<HostMaintenance>(client, None)
        .optional()
        .stream::<Object>();
    events.filter_map(move |event| {
        match event {
            Event::Partial(Gap::NotInstalled) => return ready(Some(Some(Vec::new()))),
            Event::Partial(Gap::Forbidden(_)) => return ready(Some(None)),
            Event::Partial(_) => complete = false,
            Event::Complete => complete = true,
            Event::Applied(key, object) if !object.is_for(&installation) => {
                drop(all.remove(&key.name))
            }
            Event::Applied(key, object) => drop(all.insert(key.name, Arc::new(read(object)))),
            Event::Malformed(key, _) | Event::Deleted(key) => drop(all.remove(&key.name)),
        }
        ready(complete.then(|| Some(all.values().cloned().collect())))
    })
}

pub(super) fn read(
    Object {
        metadata,
        spec,
        status,
    }: Object,
) -> Maintenance {
    let is_newer = status["version"].as_u64() > Some(STATUS_VERSION.into());
    let spec = serde_json::from_value::<Spec>(spec)
        .map_err(|error| format!("its spec cannot be read: {error}"));
    let status = serde_json::from_value::<Option<_>>(status)
        .map_err(|error| format!("its status cannot be read: {error}"));
    let newer = is_newer.then(|| "a later release of Decant stored it".to_owned());
    Maintenance {
        name: metadata.name.unwrap_or_default().into(),
        uid: metadata.uid.unwrap_or_default(),
        version: metadata.resource_version.unwrap_or_default(),
        unreadable: newer.or(spec.clone().err()).or(status.clone().err()),
        spec: spec.unwrap_or_default(),
        status: status.ok().flatten().unwrap_or_default(),
    }
}

#[derive(Clone)]
pub struct Maintenances {
    api: Api<HostMaintenance>,
    installation: String,
}

impl Maintenances {
    pub fn new(client: Client, installation: String) -> Self {
        Self {
            api: Api::all(client),
            installation,
        }
    }

    /// A conflict is no failure: the watch is about to show what the object has become.
    pub async fn write_status(&self, it: &Maintenance) -> kube::Result<()> {
        let status = Status {
            installation: Some(self.installation.clone()),
            ..it.status.clone()
        };
        let operations = json!([
            {"op": "replace", "path": "/metadata/resourceVersion", "value": it.version},
            {"op": "add", "path": "/status", "value": status},
        ]);
        let patch =
            Patch::<()>::Json(serde_json::from_value(operations).map_err(kube::Error::SerdeError)?);
        match k8s::call(
            self.api
                .patch_status(it.name.as_str(), &PatchParams::default(), &patch),
        )
        .await
        {
            Err(error) if !matches!(k8s::code(&error), Some(404 | 409)) => Err(error),
            _ => Ok(()),
        }
    }

    pub async fn create(&self, name: &str, spec: Spec) -> kube::Result<()> {
        let mut object = HostMaintenance::new(name, HostMaintenanceSpec { spec });
        object.metadata.annotations =
            Some([(INSTALLATION.to_owned(), self.installation.clone())].into());
        k8s::call(self.api.create(&PostParams::default(), &object))
            .await
            .map(drop)
    }

    pub async fn set_paused(&self, name: &MaintenanceName, paused: bool) -> kube::Result<()> {
        let patch = Patch::Merge(json!({"spec": {"paused": paused}}));
        k8s::call(
            self.api
                .patch_metadata(name.as_str(), &PatchParams::default(), &patch),
        )
        .await
        .map(drop)
    }

    pub async fn delete(&self, it: &Maintenance) -> kube::Result<()> {
        let preconditions = Preconditions {
            uid: Some(it.uid.clone()),
            resource_version: None,
        };
        let params = DeleteParams::default().preconditions(preconditions);
        match k8s::call(self.api.delete(it.name.as_str(), &params)).await {
            Err(error)
                if !matches!(error, kube::Error::SerdeError(_))
                    && k8s::code(&error) != Some(404) =>
            {
                Err(error)
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unreadable(status: Value) -> Option<String> {
        let spec = json!({"reason": "kernel", "hosts": ["a"]});
        read(Object {
            metadata: ObjectMeta::default(),
            spec,
            status,
        })
        .unreadable
    }

    #[test]
    fn a_status_of_a_later_release_or_a_damaged_one_is_left_alone() {
        assert_eq!(unreadable(Value::Null), None);
        assert_eq!(unreadable(json!({"version": 1, "later": true})), None);
        assert!(
            unreadable(json!({"version": 2}))
                .unwrap()
                .contains("later release")
        );
        let damaged = json!({"hosts": [{"name": "a", "phase": "Sleeping"}]});
        assert!(unreadable(damaged).unwrap().contains("Sleeping"));
    }
}
