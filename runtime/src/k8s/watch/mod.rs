//! A list and watch that never ends, and says when its view can be trusted.
//!
//! Keep a map by [`Key`], apply each event to it, and decide only between [`Event::Complete`] and
//! the next [`Event::Partial`]. After a passing failure the watch resumes from its version; after
//! any other, everything is listed again. Either way, objects that vanished meanwhile are reported as
//! deleted and unchanged ones may not be reported again, so never clear the map.
//!
//! kube's watcher is not used because it fails a whole page for one malformed object, puts no
//! timeout on a list, and does not say when it has recovered.

mod watcher;

use std::fmt;

use futures::{StreamExt, stream::BoxStream};
use kube::{Client, Resource};
use serde::de::DeserializeOwned;

use self::watcher::Watcher;
use crate::http::Condition;

/// More pods than Kubernetes supports in one cluster.
const MAX_OBJECTS: usize = 200_000;

#[derive(Clone, Debug, PartialEq)]
pub enum Event<T> {
    /// The view is partial from here on. This is the first event, and comes again with each new cause.
    Partial(Gap),
    /// An object is new, changed or listed again. Its UID may differ from the last one of that name.
    Applied(Key, T),
    /// An object exists but does not decode, for the reason given. This has been logged.
    Malformed(Key, String),
    Deleted(Key),
    /// Every object has been reported, and changes are flowing.
    Complete,
}

/// Why a view is partial.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Gap {
    #[error("being listed")]
    Listing,
    #[error("{0}")]
    Unreachable(String),
    #[error("the kind is not installed")]
    NotInstalled,
    #[error("{0}")]
    Forbidden(String),
}

impl Gap {
    /// Whether to carry on without an optional kind. The watch keeps trying either way.
    pub fn is_absent(&self) -> bool {
        matches!(self, Self::NotInstalled | Self::Forbidden(_))
    }
}

/// Names an object. The namespace of a cluster-scoped one is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key {
    pub namespace: String,
    pub name: String,
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.namespace.as_str() {
            "" => f.write_str(&self.name),
            namespace => write!(f, "{namespace}/{}", self.name),
        }
    }
}

/// What to watch.
#[derive(Clone)]
pub struct Watch {
    client: Client,
    path: String,
    labels: Option<String>,
    fields: Option<String>,
    max_objects: usize,
    optional: bool,
    metadata_only: bool,
    condition: Option<Condition>,
}

impl Watch {
    /// Objects such as (`kubevirt.io/v1`, `virtualmachines`) or (`v1`, `pods`), in one namespace or all.
    pub fn new(client: Client, api_version: &str, plural: &str, namespace: Option<&str>) -> Self {
        Self {
            client,
            path: crate::k8s::path(api_version, plural, namespace),
            labels: None,
            fields: None,
            max_objects: MAX_OBJECTS,
            optional: false,
            metadata_only: false,
            condition: None,
        }
    }

    /// Objects of kind `K`. They may still be decoded into a smaller type.
    pub fn of<K: Resource<DynamicType = ()>>(client: Client, namespace: Option<&str>) -> Self {
        Self::new(client, &K::api_version(&()), &K::plural(&()), namespace)
    }

    pub fn labels(self, selector: &str) -> Self {
        Self {
            labels: Some(selector.to_owned()),
            ..self
        }
    }

    pub fn fields(self, selector: &str) -> Self {
        Self {
            fields: Some(selector.to_owned()),
            ..self
        }
    }

    pub fn named(self, name: &str) -> Self {
        self.fields(&format!("metadata.name={name}"))
    }

    /// An [absent](Gap::is_absent) kind is then no fault: it is mentioned once, and counts as ready.
    pub fn optional(self) -> Self {
        Self {
            optional: true,
            ..self
        }
    }

    /// With more objects than this the view stays partial, instead of growing.
    pub fn at_most(self, max_objects: usize) -> Self {
        Self {
            max_objects,
            ..self
        }
    }

    /// Has the server send each object's `metadata` and nothing else.
    pub fn metadata_only(self) -> Self {
        Self {
            metadata_only: true,
            ..self
        }
    }

    /// Keeps a readiness condition true while the view is complete.
    pub fn reporting(self, condition: Condition) -> Self {
        Self {
            condition: Some(condition),
            ..self
        }
    }

    /// Starts the watch, which runs only while the stream is polled. `T` is decoded from the whole
    /// object, so it should name just the fields that are used.
    pub fn stream<T: DeserializeOwned + Send + 'static>(self) -> BoxStream<'static, Event<T>> {
        futures::stream::unfold(Watcher::new(self), |mut watcher| async {
            Some((watcher.next().await, watcher))
        })
        .boxed()
    }
}
