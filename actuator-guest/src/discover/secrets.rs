//! Follows the Secrets that may hold a kubeconfig. Only the metadata of Secrets is watched, and
//! only those named like a kubeconfig are read.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use decant_runtime::{
    backoff::Backoff,
    http::{Condition, Readiness},
    k8s::{self, Event, Key, Watch},
};
use futures::{
    FutureExt, StreamExt,
    future::BoxFuture,
    stream::{BoxStream, FuturesOrdered, SelectAll},
};
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client};
use serde::de::IgnoredAny;
use tokio::time::{Instant, sleep_until};

use super::layout;

const PARALLEL_READS: usize = 8;

/// A namespace that cannot be listed holds back [`Update::Listed`] no longer than this.
const LONGEST_START: Duration = Duration::from_secs(10);

pub enum Update {
    /// A Secret that may have changed, as it is now; or `None` in its place once it is gone.
    Secret(Key, Option<Box<Secret>>),
    /// Comes once, when the Secrets that were there at the start have been read.
    Listed,
}

type Read = (Key, kube::Result<Option<Secret>>);

pub struct Secrets {
    client: Client,
    events: SelectAll<BoxStream<'static, Event<IgnoredAny>>>,
    /// How many watches have yet to list, and when to stop waiting for them. `None` once said.
    starting: Option<(usize, Instant)>,
    due: BTreeSet<Key>,
    /// In order, so that an older read of a Secret never follows a newer one.
    reads: FuturesOrdered<BoxFuture<'static, Read>>,
    /// Why each could not be read. They are tried again, since no event may tell when they can be.
    failed: BTreeMap<Key, String>,
    retry_at: Option<Instant>,
    backoff: Backoff,
    readable: Condition,
}

impl Secrets {
    /// Watches `namespaces`, or the whole cluster if there are none.
    pub fn watch(client: Client, namespaces: &[String], readiness: &Readiness) -> Self {
        let watch = |namespace: Option<&str>| {
            let name = namespace.map_or("secrets".into(), |it| format!("secrets in {it}"));
            Watch::of::<Secret>(client.clone(), namespace)
                .metadata_only()
                .reporting(readiness.condition(&name))
                .stream()
        };
        let events = match namespaces {
            [] => SelectAll::from_iter([watch(None)]),
            some => some.iter().map(|it| watch(Some(it))).collect(),
        };
        let readable = readiness.condition("kubeconfigs");
        readable.ready();
        Self {
            client,
            starting: Some((events.len(), Instant::now() + LONGEST_START)),
            events,
            due: BTreeSet::new(),
            reads: FuturesOrdered::new(),
            failed: BTreeMap::new(),
            retry_at: None,
            backoff: Backoff::default(),
            readable,
        }
    }

    pub async fn next(&mut self) -> Update {
        loop {
            self.start_reads();
            let idle = self.reads.is_empty();
            let listed = |(listing, limit): &mut (usize, Instant)| {
                (*listing == 0 && idle) || *limit <= Instant::now()
            };
            if self.starting.take_if(listed).is_some() {
                return Update::Listed;
            }
            let limit = self.starting.map(|(_, limit)| limit);
            tokio::select! {
                Some(event) = self.events.next() => self.on_event(event),
                () = sleep_until(limit.unwrap_or_else(Instant::now)), if limit.is_some() => {}
                Some((key, result)) = self.reads.next() => {
                    self.note(&key, result.as_ref().err());
                    if let Ok(secret) = result {
                        return Update::Secret(key, secret.map(Box::new));
                    }
                }
                // Only when nothing else is left, so that one round ends before the next begins.
                () = sleep_until(self.retry_at.unwrap_or_else(Instant::now)),
                    if self.retry_at.is_some() && self.reads.is_empty() =>
                {
                    self.retry_at = None;
                    self.due.extend(self.failed.keys().cloned());
                }
            }
        }
    }

    fn on_event(&mut self, event: Event<IgnoredAny>) {
        match event {
            Event::Applied(key, _) | Event::Malformed(key, _) | Event::Deleted(key) => {
                if layout::may_hold_kubeconfig(&key.name) {
                    self.due.insert(key);
                }
            }
            Event::Complete => {
                if let Some((listing, _)) = &mut self.starting {
                    *listing = listing.saturating_sub(1);
                }
            }
            Event::Partial(_) => {}
        }
    }

    fn start_reads(&mut self) {
        while self.reads.len() < PARALLEL_READS
            && let Some(key) = self.due.pop_first()
        {
            let secrets = Api::namespaced(self.client.clone(), &key.namespace);
            let read = async move {
                let result = k8s::call(secrets.get_opt(&key.name)).await;
                (key, result)
            };
            self.reads.push_back(read.boxed());
        }
    }

    fn note(&mut self, key: &Key, error: Option<&kube::Error>) {
        if let Some(error) = error {
            let trouble = format!("cannot read the Secret {key}: {}", k8s::describe(error));
            if self.failed.insert(key.clone(), trouble.clone()).as_ref() != Some(&trouble) {
                tracing::warn!("{trouble}");
            }
            self.retry_at
                .get_or_insert_with(|| Instant::now() + self.backoff.delay());
        } else {
            self.failed.remove(key);
        }
        match self.failed.values().next() {
            Some(trouble) => self.readable.not_ready(trouble),
            None => {
                self.backoff.reset();
                self.readable.ready();
            }
        }
    }
}
