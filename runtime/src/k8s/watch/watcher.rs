//! The state machine behind a [`Watch`]: list in pages, watch from there, and recover from failures.
//!
//! A resumed watch first replays what was missed, and the API server does not mark the end of that
//! replay. So the view stays partial until an event is as new as the server was when we came back,
//! or until a short watch has brought nothing.

use std::{
    collections::{HashSet, VecDeque},
    pin::Pin,
    time::Duration,
};

use futures::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};
use kube::{
    api::{ListParams, WatchParams},
    core::{Request, Status},
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::value::RawValue;
use tokio::time::Instant;

use super::{Event, Gap, Key, Watch};
use crate::{
    backoff::Backoff,
    k8s::{self, bounded},
    text,
};

/// A page of full-size VMIs is then about 4 MiB, and only one page is held at a time.
const PAGE_SIZE: u32 = 250;
/// A namespace has 63 bytes at most, and a name 253.
const KEY_BYTES: usize = 512;
const LIST_TIMEOUT: Duration = Duration::from_secs(30);
/// The server ends each watch after this long, which bounds how long a dead connection goes unseen.
const WATCH_SECONDS: std::ops::Range<u32> = 40..55;
const WATCH_MARGIN: Duration = Duration::from_secs(5);
/// The length of each watch while catching up.
const CATCH_UP_SECONDS: u32 = 1;
/// A watch that ends sooner than this is retried with backoff, even if it ended cleanly.
const HEALTHY_AFTER: Duration = Duration::from_millis(500);
/// How late an optional kind may be noticed. Watching CRDs instead would need cluster-wide rights.
const ABSENT_RETRY: Duration = Duration::from_secs(30);

type Lines = Pin<Box<dyn AsyncBufRead + Send>>;

enum Step {
    Pause(Duration),
    /// Fetch the page with this continue token.
    List(Option<String>),
    /// Ask for the server's present version.
    Resume,
    Open,
    Read {
        lines: Lines,
        opened: Instant,
        limit: Duration,
    },
}

/// A resumed watch that has yet to replay what it missed.
struct CatchUp {
    to: u64,
    /// No event has come since the watch was opened.
    quiet: bool,
}

pub(super) struct Watcher<T> {
    watch: Watch,
    step: Step,
    page_size: u32,
    version: String,
    /// Every change up to `version` has been reported, so a watch may start from it.
    resumable: bool,
    catch_up: Option<CatchUp>,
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

fn excess(what: &str) -> kube::Error {
    kube::Error::SerdeError(serde::de::Error::custom(format!(
        "the API server sent {what}"
    )))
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
    pub fn new(watch: Watch) -> Self {
        Self {
            watch,
            step: Step::List(None),
            page_size: PAGE_SIZE,
            version: String::new(),
            resumable: false,
            catch_up: None,
            known: HashSet::new(),
            unlisted: HashSet::new(),
            gap: Some(Gap::Listing),
            backoff: Backoff::default(),
            absent_backoff: Backoff::new(Duration::from_millis(500), ABSENT_RETRY),
            out: VecDeque::from([Event::Partial(Gap::Listing)]),
        }
    }

    pub async fn next(&mut self) -> Event<T> {
        loop {
            if let Some(event) = self.out.pop_front() {
                return event;
            }
            let next = match std::mem::replace(&mut self.step, Step::Open) {
                Step::Pause(delay) => {
                    tokio::time::sleep(delay).await;
                    Ok(if self.resumable {
                        Step::Resume
                    } else {
                        Step::List(None)
                    })
                }
                Step::Resume => self.resume().await,
                Step::List(token) => self.list(token).await,
                Step::Open => self.open().await,
                Step::Read {
                    lines,
                    opened,
                    limit,
                } => self.read(lines, opened, limit).await,
            };
            self.step = next.unwrap_or_else(|error| self.fail(Gap::of(&error), is_passing(&error)));
        }
    }

    async fn page(&mut self, limit: u32, continue_token: Option<String>) -> kube::Result<String> {
        let params = ListParams {
            label_selector: self.watch.labels.clone(),
            field_selector: self.watch.fields.clone(),
            limit: Some(limit),
            continue_token,
            ..ListParams::default()
        };
        let build = if self.watch.metadata_only {
            Request::list_metadata
        } else {
            Request::list
        };
        let request = build(&Request::new(&self.watch.path), &params);
        let request = request.map_err(kube::Error::BuildRequest)?;
        k8s::call_within(LIST_TIMEOUT, self.watch.client.request_text(request)).await
    }

    async fn resume(&mut self) -> kube::Result<Step> {
        let body = self.page(1, None).await?;
        let present = decode::<Head>(&body)?.metadata.resource_version;
        // A server that is behind us was restored from a backup. It would accept the watch, and
        // stay silent until its versions had passed ours.
        Ok(match (self.version.parse::<u64>(), present.parse()) {
            (Ok(ours), Ok(to)) if ours <= to => {
                self.catch_up = (ours < to).then_some(CatchUp { to, quiet: true });
                Step::Open
            }
            _ => Step::List(None),
        })
    }

    async fn list(&mut self, continue_token: Option<String>) -> kube::Result<Step> {
        if continue_token.is_none() {
            self.resumable = false;
            self.unlisted.extend(self.known.drain());
        }
        let body = match self.page(self.page_size, continue_token.clone()).await {
            Err(error) if bounded::was_cut_off(&error) && self.page_size > 1 => {
                self.page_size = self.page_size.div_ceil(16);
                return Ok(Step::List(continue_token));
            }
            body => body?,
        };
        let page: Page = decode(&body)?;
        for object in page.items.unwrap_or_default() {
            let (key, _) = identify(object)?;
            self.unlisted.remove(&key);
            self.apply(key, object)?;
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
        self.resumable = true;
        Ok(Step::Open)
    }

    async fn open(&mut self) -> kube::Result<Step> {
        let seconds = match self.catch_up {
            Some(_) => CATCH_UP_SECONDS,
            None => fastrand::u32(WATCH_SECONDS),
        };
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
        let lines = Box::pin(k8s::call(request).await?);
        if self.catch_up.is_none() {
            self.complete();
        }
        let limit = Duration::from_secs(seconds.into()) + WATCH_MARGIN;
        Ok(Step::Read {
            lines,
            opened: Instant::now(),
            limit,
        })
    }

    fn complete(&mut self) {
        self.catch_up = None;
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
    }

    async fn read(
        &mut self,
        mut lines: Lines,
        opened: Instant,
        limit: Duration,
    ) -> kube::Result<Step> {
        let mut line = String::new();
        let read = async {
            (&mut lines)
                .take(bounded::EVENT_BYTES)
                .read_line(&mut line)
                .await
                .map_err(kube::Error::ReadEvents)
        };
        let left = limit.saturating_sub(opened.elapsed()).max(WATCH_MARGIN);
        let result = k8s::call_within(left, read).await;
        let healthy = opened.elapsed() > HEALTHY_AFTER;
        if healthy {
            self.backoff.reset();
            self.absent_backoff.reset();
        }
        if result? == 0 {
            return Ok(self.ended(healthy));
        }
        if line.len() as u64 == bounded::EVENT_BYTES {
            return Err(excess("an event that is too large"));
        }
        if !line.ends_with('\n') {
            return Err(kube::Error::ReadEvents(
                std::io::ErrorKind::UnexpectedEof.into(),
            ));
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
            "ADDED" | "MODIFIED" => self.apply(key, change.object)?,
            "DELETED" if self.known.remove(&key) => self.out.push_back(Event::Deleted(key)),
            _ => {}
        }
        if let Some(catch_up) = &mut self.catch_up {
            catch_up.quiet = false;
            if self
                .version
                .parse()
                .is_ok_and(|ours: u64| ours >= catch_up.to)
            {
                self.complete();
            }
        }
        Ok(Step::Read {
            lines,
            opened,
            limit,
        })
    }

    /// The server has closed the watch in good order.
    fn ended(&mut self, healthy: bool) -> Step {
        match &mut self.catch_up {
            _ if !healthy => return self.fail(Gap::Listing, false),
            Some(CatchUp { quiet: true, .. }) => self.catch_up = None,
            Some(CatchUp { quiet, .. }) => *quiet = true,
            None => {}
        }
        Step::Open
    }

    fn apply(&mut self, key: Key, object: &RawValue) -> kube::Result<()> {
        if !self.known.contains(&key) {
            if key.namespace.len() + key.name.len() > KEY_BYTES {
                return Err(excess("a name that is too long"));
            }
            // Twice, since all that were known may have been replaced since the last list.
            let (known, limit) = (self.known.len(), self.watch.max_objects);
            if known >= limit || known + self.unlisted.len() >= 2 * limit {
                self.out.extend(self.unlisted.drain().map(Event::Deleted));
                return Err(excess(&format!("more than {limit} objects")));
            }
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
        Ok(())
    }

    fn fail(&mut self, gap: Gap, passing: bool) -> Step {
        // A failure while catching up may come from the version itself, so it is not tried twice.
        self.resumable &= self.catch_up.take().is_none() && passing;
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

/// Whether the fault lies with the connection or the server's load, and not with what was sent.
fn is_passing(error: &kube::Error) -> bool {
    match error {
        kube::Error::Api(status) => matches!(status.code, 429 | 500..),
        kube::Error::SerdeError(_) => false,
        _ => !bounded::was_cut_off(error),
    }
}

impl Gap {
    fn of(error: &kube::Error) -> Self {
        match k8s::code(error) {
            Some(410) => Self::Listing,
            Some(404) => Self::NotInstalled,
            Some(403) => Self::Forbidden(k8s::describe(error)),
            _ => Self::Unreachable(k8s::describe(error)),
        }
    }
}
