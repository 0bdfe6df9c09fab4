//! A watched copy of the objects of one kind, for the stand-ins.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use futures::StreamExt;
use kube::runtime::watcher::Event;
use serde_json::Value;

use super::{Cluster, Object, kind::Kind};

type Objects = BTreeMap<(String, String), Arc<Value>>;

#[derive(Default)]
pub(crate) struct Mirror(Mutex<Objects>);

fn key(object: &Value) -> (String, String) {
    (object.namespace().into(), object.name().into())
}

impl Mirror {
    /// Follows the cluster for ever. `changed` gets the old and the new object, once stored.
    pub async fn follow(
        &self,
        cluster: &Cluster,
        kind: Kind,
        namespace: &str,
        changed: impl Fn(Option<&Value>, Option<&Arc<Value>>),
    ) {
        let store = |key, new: Option<Arc<Value>>| {
            let old = match &new {
                Some(new) => self.0.lock().unwrap().insert(key, new.clone()),
                None => self.0.lock().unwrap().remove(&key),
            };
            changed(old.as_deref(), new.as_ref());
        };
        let mut unlisted = Objects::new();
        let mut events = cluster.watch(kind, namespace);
        while let Some(event) = events.next().await {
            match event {
                Event::Init => unlisted = self.0.lock().unwrap().clone(),
                Event::InitApply(object) | Event::Apply(object) => {
                    unlisted.remove(&key(&object));
                    store(key(&object), Some(object.into()));
                }
                Event::InitDone => std::mem::take(&mut unlisted)
                    .into_keys()
                    .for_each(|k| store(k, None)),
                Event::Delete(object) => store(key(&object), None),
            }
        }
    }

    pub fn get(&self, namespace: &str, name: &str) -> Option<Arc<Value>> {
        self.0
            .lock()
            .unwrap()
            .get(&(namespace.into(), name.into()))
            .cloned()
    }

    /// The latest state of this very object, unless it has gone or been replaced.
    pub fn latest(&self, object: &Value) -> Option<Arc<Value>> {
        self.get(object.namespace(), object.name())
            .filter(|o| o.uid() == object.uid())
    }

    pub fn all(&self) -> Vec<Arc<Value>> {
        self.0.lock().unwrap().values().cloned().collect()
    }

    /// The objects whose names start with `prefix`.
    pub fn starting(&self, namespace: &str, prefix: &str) -> Vec<Arc<Value>> {
        let objects = self.0.lock().unwrap();
        objects
            .range((namespace.to_owned(), prefix.to_owned())..)
            .take_while(|((ns, name), _)| ns == namespace && name.starts_with(prefix))
            .map(|(_, object)| object.clone())
            .collect()
    }
}
