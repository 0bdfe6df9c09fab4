//! A list and watch that never ends, and says when its view can be trusted.
//!
//! Keep a map by [`Key`], apply each event to it, and decide only between [`Event::Complete`] and
//! the next [`Event::Partial`]. After any failure everything is listed again, and objects that
//! vanished meanwhile are reported as deleted, so the map never needs clearing.
//!
//! kube's watcher is not used because it fails a whole page for one malformed object, puts no
//! timeout on a list, and does not say when it has recovered.

use std::{
    collections::{HashSet, VecDeque},
    fmt,
    pin::Pin,
    time::Duration,
};

use futures::{AsyncBufRead, AsyncBufReadExt, StreamExt, stream::BoxStream};
use kube::{
    Client, Resource,
    api::{ListParams, WatchParams},
    core::{Request, Status},
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::value::RawValue;
use tokio::time::Instant;

use crate::{backoff::Backoff, http::Condition, text};

/// A page of full-size VMIs is then about 4 MiB, and only one page is held at a time.
const PAGE_SIZE: u32 = 250;
const LIST_TIMEOUT: Duration = Duration::from_secs(30);
/// The server ends each watch after this long, which bounds how long a dead connection goes unseen.
const WATCH_SECONDS: std::ops::Range<u32> = 40..55;
const WATCH_MARGIN: Duration = Duration::from_secs(5);
/// A watch that ends sooner than this is retried with backoff, even if it ended cleanly.
const HEALTHY_AFTER: Duration = Duration::from_secs(1);
/// How late an optional kind may be noticed. Watching CRDs instead would need cluster-wide rights.
const ABSENT_RETRY: Duration = Duration::from_secs(30);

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

    fn of(error: &kube::Error) -> Self {
        match super::code(error) {
            Some(410) => Self::Listing,
            Some(404) => Self::NotInstalled,
            Some(403) => Self::Forbidden(super::describe(error)),
            _ => Self::Unreachable(super::describe(error)),
        }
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
    optional: bool,
    metadata_only: bool,
    condition: Option<Condition>,
}

impl Watch {
    /// Objects such as (`kubevirt.io/v1`, `virtualmachines`) or (`v1`, `pods`), in one namespace or all.
    pub fn new(client: Client, api_version: &str, plural: &str, namespace: Option<&str>) -> Self {
        Self {
            client,
            path: super::path(api_version, plural, namespace),
            labels: None,
            fields: None,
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
        let watcher = Watcher {
            watch: self,
            step: Step::List(None),
            version: String::new(),
            known: HashSet::new(),
            unlisted: HashSet::new(),
            gap: Some(Gap::Listing),
            backoff: Backoff::default(),
            absent_backoff: Backoff::new(Duration::from_millis(500), ABSENT_RETRY),
            out: VecDeque::from([Event::Partial(Gap::Listing)]),
        };
        futures::stream::unfold(watcher, |mut watcher| async {
            Some((watcher.next().await, watcher))
        })
        .boxed()
    }
}

type Lines = Pin<Box<dyn AsyncBufRead + Send>>;

enum Step {
    Pause(Duration),
    /// Fetch the page with this continue token.
    List(Option<String>),
    Open,
    Read {
        lines: Lines,
        opened: Instant,
        limit: Duration,
    },
}

struct Watcher<T> {
    watch: Watch,
    step: Step,
    version: String,
    known: HashSet<Key>,
    /// Objects from before the list under way that it has not shown yet.
    unlisted: HashSet<Key>,
    gap: Option<Gap>,
    backoff: Backoff,
    absent_backoff: Backoff,
    out: VecDeque<Event<T>>,
}

#[derive(Deserialize)]
struct Page<'a> {
    metadata: Meta,
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

#[derive(Deserialize)]
struct Change<'a> {
    r#type: &'a str,
    #[serde(borrow)]
    object: &'a RawValue,
}

#[derive(Deserialize)]
struct Head {
    metadata: Meta,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Meta {
    namespace: String,
    name: String,
    resource_version: String,
    r#continue: String,
}

fn decode<'a, T: Deserialize<'a>>(json: &'a str) -> kube::Result<T> {
    serde_json::from_str(json).map_err(kube::Error::SerdeError)
}

/// The key and resource version of an object.
fn identify(object: &RawValue) -> kube::Result<(Key, String)> {
    let Meta {
        namespace,
        name,
        resource_version,
        ..
    } = decode::<Head>(object.get())?.metadata;
    Ok((Key { namespace, name }, resource_version))
}

impl<T: DeserializeOwned> Watcher<T> {
    async fn next(&mut self) -> Event<T> {
        loop {
            if let Some(event) = self.out.pop_front() {
                return event;
            }
            let next = match std::mem::replace(&mut self.step, Step::Open) {
                Step::Pause(delay) => {
                    tokio::time::sleep(delay).await;
                    Ok(Step::List(None))
                }
                Step::List(token) => self.list(token).await,
                Step::Open => self.open().await,
                Step::Read {
                    lines,
                    opened,
                    limit,
                } => self.read(lines, opened, limit).await,
            };
            self.step = next.unwrap_or_else(|error| self.fail(Gap::of(&error)));
        }
    }

    async fn list(&mut self, continue_token: Option<String>) -> kube::Result<Step> {
        if continue_token.is_none() {
            self.unlisted.extend(self.known.drain());
        }
        let params = ListParams {
            label_selector: self.watch.labels.clone(),
            field_selector: self.watch.fields.clone(),
            limit: Some(PAGE_SIZE),
            continue_token,
            ..ListParams::default()
        };
        let build = if self.watch.metadata_only {
            Request::list_metadata
        } else {
            Request::list
        };
        let request = build(&Request::new(&self.watch.path), &params);
        let request = self
            .watch
            .client
            .request_text(request.map_err(kube::Error::BuildRequest)?);
        let body = super::call_within(LIST_TIMEOUT, request).await?;
        let page: Page = decode(&body)?;
        for object in page.items.unwrap_or_default() {
            let (key, _) = identify(object)?;
            self.unlisted.remove(&key);
            self.apply(key, object);
        }
        if !page.metadata.r#continue.is_empty() {
            return Ok(Step::List(Some(page.metadata.r#continue)));
        }
        self.out.extend(
            std::mem::take(&mut self.unlisted)
                .into_iter()
                .map(Event::Deleted),
        );
        self.version = page.metadata.resource_version;
        Ok(Step::Open)
    }

    async fn open(&mut self) -> kube::Result<Step> {
        let seconds = fastrand::u32(WATCH_SECONDS);
        let params = WatchParams {
            label_selector: self.watch.labels.clone(),
            field_selector: self.watch.fields.clone(),
            timeout: Some(seconds),
            ..WatchParams::default()
        };
        let build = if self.watch.metadata_only {
            Request::watch_metadata
        } else {
            Request::watch
        };
        let request = build(&Request::new(&self.watch.path), &params, &self.version);
        let request = self
            .watch
            .client
            .request_stream(request.map_err(kube::Error::BuildRequest)?);
        let lines = Box::pin(super::call(request).await?);
        if let Some(gap) = self.gap.take() {
            if gap != Gap::Listing {
                tracing::info!(path = self.watch.path, "the watch works now");
            }
            if let Some(condition) = &self.watch.condition {
                condition.ready();
            }
            self.out.shrink_to_fit();
            self.out.push_back(Event::Complete);
        }
        let limit = Duration::from_secs(seconds.into()) + WATCH_MARGIN;
        Ok(Step::Read {
            lines,
            opened: Instant::now(),
            limit,
        })
    }

    async fn read(
        &mut self,
        mut lines: Lines,
        opened: Instant,
        limit: Duration,
    ) -> kube::Result<Step> {
        let mut line = String::new();
        let read = async {
            lines
                .read_line(&mut line)
                .await
                .map_err(kube::Error::ReadEvents)
        };
        let left = limit.saturating_sub(opened.elapsed()).max(WATCH_MARGIN);
        let result = super::call_within(left, read).await;
        let healthy = opened.elapsed() > HEALTHY_AFTER;
        if healthy {
            self.backoff.reset();
            self.absent_backoff.reset();
        }
        if result? == 0 {
            return Ok(if healthy {
                Step::Open
            } else {
                self.fail(Gap::Listing)
            });
        }
        let change: Change = decode(&line)?;
        if change.r#type == "ERROR" {
            return Err(kube::Error::Api(
                decode::<Status>(change.object.get())?.boxed(),
            ));
        }
        let (key, version) = identify(change.object)?;
        self.version = version;
        match change.r#type {
            "ADDED" | "MODIFIED" => self.apply(key, change.object),
            "DELETED" if self.known.remove(&key) => self.out.push_back(Event::Deleted(key)),
            _ => {}
        }
        Ok(Step::Read {
            lines,
            opened,
            limit,
        })
    }

    fn apply(&mut self, key: Key, object: &RawValue) {
        if !self.known.contains(&key) {
            self.known.insert(key.clone());
        }
        self.out.push_back(match serde_json::from_str(object.get()) {
            Ok(object) => Event::Applied(key, object),
            Err(error) => {
                let error = text::line(&error.to_string());
                tracing::warn!(path = self.watch.path, object = %key, error, "skipping a malformed object");
                Event::Malformed(key, error)
            }
        });
    }

    fn fail(&mut self, gap: Gap) -> Step {
        let path = &self.watch.path;
        let excused = self.watch.optional && gap.is_absent();
        let delay = if excused {
            self.absent_backoff.delay()
        } else {
            self.backoff.delay()
        };
        if self.gap.as_ref() != Some(&gap) {
            match &gap {
                Gap::Listing => tracing::debug!(path, "the watch has expired; listing again"),
                _ if excused => tracing::info!(path, cause = %gap, "running without this kind"),
                _ => tracing::warn!(path, cause = %gap, "cannot watch; retrying"),
            }
            match &self.watch.condition {
                Some(condition) if excused => condition.ready(),
                Some(condition) => condition.not_ready(&gap),
                None => {}
            }
            self.out.push_back(Event::Partial(gap.clone()));
            self.gap = Some(gap);
        }
        Step::Pause(delay)
    }
}
