//! Evacuation objects, read by a watch and written by compare-and-swap.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex, PoisonError, Weak},
};

use decant_core::{
    EvacuationId, GuestId, Written,
    record::{Record, Spec},
};
use decant_runtime::k8s::{self, Event, Watch};
use futures::stream::BoxStream;
use kube::{
    Api, Client, Resource,
    api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions},
    core::DynamicObject,
};
use serde_json::json;
use tokio::sync::Semaphore;

use super::{
    crd::Evacuation,
    object::{Object, Version},
};
use crate::clock::Clock;

/// Enough to keep an API server busy, and few enough for its fair queues not to refuse them.
const WRITES_AT_ONCE: usize = 16;
/// The hundreds of writes of one large guest leave turns free for the others (invariant 9).
const WRITES_PER_GUEST: usize = WRITES_AT_ONCE / 2;

#[derive(Clone)]
pub struct Evacuations {
    client: Client,
    namespace: Arc<str>,
    api: Api<DynamicObject>,
    turns: Arc<Semaphore>,
    /// Of the guests that have a write under way or waiting.
    guest_turns: Arc<Mutex<HashMap<GuestId, Weak<Semaphore>>>>,
}

impl Evacuations {
    pub fn new(client: Client, namespace: &str) -> Self {
        let resource = kube::core::ApiResource::erase::<Evacuation>(&());
        let api = Api::namespaced_with(client.clone(), namespace, &resource);
        Self {
            client,
            namespace: namespace.into(),
            api,
            turns: Arc::new(Semaphore::new(WRITES_AT_ONCE)),
            guest_turns: Arc::default(),
        }
    }

    fn turns_of(&self, guest: &GuestId) -> Arc<Semaphore> {
        let mut all = self
            .guest_turns
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        if all.len() == all.capacity() {
            all.retain(|_, turns| turns.strong_count() > 0);
        }
        let known = all.entry(guest.clone()).or_default();
        known.upgrade().unwrap_or_else(|| {
            let turns = Arc::new(Semaphore::new(WRITES_PER_GUEST));
            *known = Arc::downgrade(&turns);
            turns
        })
    }

    pub fn watch(
        &self,
        condition: decant_runtime::http::Condition,
    ) -> BoxStream<'static, Event<Object>> {
        Watch::of::<Evacuation>(self.client.clone(), Some(&self.namespace))
            .reporting(condition)
            .stream()
    }

    /// Stores `record` if the object still has `version`, or is missing. Returns how that went and
    /// the object's version now. `may_write` is asked right before each request.
    pub async fn write(
        &self,
        record: Record,
        mut version: Option<Version>,
        clock: Clock,
        may_write: impl Fn() -> bool,
    ) -> kube::Result<(Written, Version)> {
        // The limit includes the wait for a turn: the windows in a record must be fresh when stored.
        k8s::call(async {
            let _guest_turn = self.turns_of(&record.spec.guest).acquire_owned().await;
            let _turn = self.turns.acquire().await;
            while may_write() {
                let result = match &version {
                    Some(version) if version.newer => {
                        return Err(kube::Error::Service("a later release has stored it".into()));
                    }
                    Some(version) => self.replace_status(&record, version).await,
                    None => self.create(&record).await,
                };
                match result {
                    Ok(object) => {
                        return Ok((Written::Stored, convert::<Object>(&object)?.version));
                    }
                    Err(error) if k8s::code(&error) == Some(404) && version.is_some() => {
                        version = None
                    }
                    Err(error) if k8s::code(&error) == Some(409) => {
                        let current: Object = convert(&self.api.get(record.id.as_str()).await?)?;
                        let found = current.version.clone();
                        match current.record(clock.now()) {
                            Ok(current) => {
                                return Ok((Written::Conflict(Box::new(current)), found));
                            }
                            // The core cannot adopt a damaged status, so ours replaces it.
                            Err(_) => version = Some(found),
                        }
                    }
                    Err(error) => return Err(error),
                }
            }
            Err(kube::Error::Service("this replica no longer leads".into()))
        })
        .await
    }

    async fn create(&self, Record { id, spec, status }: &Record) -> kube::Result<DynamicObject> {
        let object = json!({
            "apiVersion": Evacuation::api_version(&()),
            "kind": Evacuation::kind(&()),
            "metadata": {"name": id, "labels": labels(spec)},
            "spec": spec,
            "status": Version::default().followed_by(status),
        });
        self.api
            .create(&PostParams::default(), &convert(&object)?)
            .await
    }

    /// Gives records that release 0.1 finished what kubectl selects and waits by. One that fails
    /// is left to the next term.
    pub async fn complete_old(self, records: Vec<(Record, Version)>) {
        for (Record { id, spec, status }, version) in records {
            let patch = Patch::Merge(json!({
                "metadata": {"resourceVersion": version.number.to_string(), "labels": labels(&spec)},
                "status": {"conditions": version.followed_by(&status)["conditions"]},
            }));
            let params = PatchParams::default();
            if let Err(error) = k8s::call(self.api.patch(id.as_str(), &params, &patch)).await {
                tracing::debug!(evacuation = %id, error = k8s::describe(&error), "cannot add its condition");
            }
        }
    }

    /// A patch, so that labels and annotations that others have put on the object stay.
    async fn replace_status(
        &self,
        record: &Record,
        version: &Version,
    ) -> kube::Result<DynamicObject> {
        let patch = json!([
            {"op": "replace", "path": "/metadata/resourceVersion", "value": version.number.to_string()},
            {"op": "add", "path": "/status", "value": version.followed_by(&record.status)},
        ]);
        self.api
            .patch(
                record.id.as_str(),
                &PatchParams::default(),
                &Patch::<()>::Json(convert(&patch)?),
            )
            .await
    }

    /// Deletes the object unless it has changed since `version`.
    pub async fn delete(&self, id: &EvacuationId, version: &Version) -> kube::Result<()> {
        let _turn = self.turns.acquire().await;
        let preconditions = Some(Preconditions {
            resource_version: Some(version.number.to_string()),
            uid: None,
        });
        match k8s::call(self.api.delete(
            id.as_str(),
            &DeleteParams {
                preconditions,
                ..DeleteParams::default()
            },
        ))
        .await
        {
            Err(error) if !matches!(k8s::code(&error), Some(404 | 409)) => Err(error),
            _ => Ok(()),
        }
    }
}

fn labels(spec: &Spec) -> BTreeMap<String, &str> {
    let labels = [
        ("infra", spec.infra.as_str()),
        ("host", spec.host.as_str()),
        ("guest", &spec.guest.name),
        ("vm-namespace", &spec.vmi.namespace),
        ("vm-name", &spec.vmi.name),
    ];
    labels
        .into_iter()
        .filter(|(_, value)| is_label_value(value))
        .map(|(key, value)| (format!("decant.dev/{key}"), value))
        .collect()
}

fn convert<T: serde::de::DeserializeOwned>(value: &impl serde::Serialize) -> kube::Result<T> {
    serde_json::to_string(value)
        .and_then(|json| serde_json::from_str(&json))
        .map_err(kube::Error::SerdeError)
}

fn is_label_value(text: &str) -> bool {
    let alphanumeric = |c: char| c.is_ascii_alphanumeric();
    text.len() <= 63
        && text.starts_with(alphanumeric)
        && text.ends_with(alphanumeric)
        && text.chars().all(|c| alphanumeric(c) || "-_.".contains(c))
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use futures::{FutureExt, future::join_all};
    use jiff::Timestamp;

    use super::*;

    #[tokio::test]
    async fn one_guests_writes_that_get_no_answer_leave_room_for_anothers() {
        let silent = tower::service_fn(|_| {
            std::future::pending::<Result<http::Response<kube::client::Body>, Infallible>>()
        });
        let store = Evacuations::new(Client::new(silent, "ns"), "ns");
        let write = |guest: &'static str| {
            let spec = json!({"infra": "i", "host": "h", "guest": guest, "vmi": {"namespace": "n", "name": "v", "uid": "1"}});
            let record =
                Record::damaged("e".into(), convert(&spec).unwrap(), Timestamp::UNIX_EPOCH);
            store.write(record, None, Clock::local(), move || guest == "a/large")
        };
        let mut large = join_all((0..WRITES_AT_ONCE).map(|_| write("a/large")));
        assert!((&mut large).now_or_never().is_none());
        // It may not write, and is told so as soon as it has its turn.
        assert!(write("a/small").now_or_never().is_some());
        assert!(write("a/large").now_or_never().is_none());
    }
}
