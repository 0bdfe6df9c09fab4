//! Sees whether the fence is in force in a namespace.
//!
//! That its objects exist proves little: the API server loads them late, and a binding may only
//! warn. So the fence has a clause that refuses one annotation from anyone, and a dry run tries to
//! write it. That is repeated when the policy, its binding or the namespace changes.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use decant_core::machine::Fence;
use decant_runtime::{
    backoff::Backoff,
    k8s::{self, Event, Gap, Watch},
};
use futures::{
    StreamExt,
    stream::{BoxStream, SelectAll},
};
use kube::{Client, api::PatchParams};
use serde::Deserialize;
use serde_json::json;
use tokio::{
    sync::Semaphore,
    task::{AbortHandle, JoinSet},
    time::Instant,
};

use super::{
    commands::{patch_kubevirt_machine, send},
    machines::Machines,
};

const MANAGED: &str = "decant.dev/managed=true";
const FENCE: &str = "app.kubernetes.io/name=decant,app.kubernetes.io/component=fence";
const PROBE: &str = "decant.dev/fence-probe";
/// The probe clause's message in the chart's `fence.yaml`.
const PROOF: &str = "the Decant fence is in force";
/// An API server reloads its policies every second, so an earlier answer may be the old fence's.
const POLICY_RELOAD: Duration = Duration::from_secs(3);
const RETRY: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(60));
const AT_ONCE: usize = 8;

/// The kinds that make up the fence, as indexes into [`Fences::parts`].
const POLICY: usize = 0;
const BINDING: usize = 1;
const NAMESPACE: usize = 2;

pub struct Fences {
    client: Client,
    watches: SelectAll<BoxStream<'static, (usize, Event<Versioned>)>>,
    parts: [Part; 3],
    probes: HashMap<String, Probe>,
    attempts: JoinSet<(String, kube::Result<()>)>,
    calls: Arc<Semaphore>,
}

#[derive(Deserialize)]
struct Versioned {
    metadata: Version,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Version {
    resource_version: String,
}

/// The objects of one kind. A passing gap in its watch leaves them as they were.
struct Part {
    plural: &'static str,
    /// The resourceVersion of each.
    objects: BTreeMap<String, String>,
    /// `Listing` until the first answer, and afterwards only a gap that makes the kind absent.
    gap: Option<Gap>,
}

struct Probe {
    /// The last answer, or why it shows no fence.
    seen: Option<Result<(), String>>,
    since: Instant,
    backoff: Backoff,
    attempt: Option<AbortHandle>,
    confirmed: bool,
}

impl Drop for Probe {
    fn drop(&mut self) {
        self.attempt.iter().for_each(AbortHandle::abort);
    }
}

impl Fences {
    pub fn new(client: Client) -> Self {
        let admission = "admissionregistration.k8s.io/v1";
        let kinds = [
            (admission, "validatingadmissionpolicies", FENCE),
            (admission, "validatingadmissionpolicybindings", FENCE),
            ("v1", "namespaces", MANAGED),
        ];
        let watches = kinds
            .iter()
            .enumerate()
            .map(|(part, (version, plural, labels))| {
                let watch = Watch::new(client.clone(), version, plural, None).labels(labels);
                watch
                    .metadata_only()
                    .optional()
                    .stream()
                    .map(move |event| (part, event))
                    .boxed()
            });
        Self {
            watches: watches.collect(),
            parts: kinds.map(|(_, plural, _)| Part {
                plural,
                objects: BTreeMap::new(),
                gap: Some(Gap::Listing),
            }),
            probes: HashMap::new(),
            attempts: JoinSet::new(),
            calls: Arc::new(Semaphore::new(AT_ONCE)),
            client,
        }
    }

    pub fn of(&self, namespace: &str) -> Fence {
        match self.verdict(namespace) {
            None => Fence::Unknown,
            Some(Ok(())) => Fence::InForce,
            Some(Err(_)) => Fence::Absent,
        }
    }

    /// Why a namespace is not fenced, and the fix.
    pub fn explain(&self, namespace: &str) -> Result<(), String> {
        self.verdict(namespace)
            .unwrap_or_else(|| Err("the API server has not answered yet".into()))
    }

    fn verdict(&self, namespace: &str) -> Option<Result<(), String>> {
        match self.expected(namespace)? {
            Ok(()) => self.probes.get(namespace)?.seen.clone(),
            missing => Some(missing),
        }
    }

    /// Whether all that the fence is made of exists; `None` while that is not known.
    fn expected(&self, namespace: &str) -> Option<Result<(), String>> {
        for Part { plural, gap, .. } in &self.parts {
            return Some(Err(match gap {
                None => continue,
                Some(Gap::NotInstalled) => {
                    "it needs Kubernetes 1.30; upgrade, or set `unfenced: Act`".into()
                }
                Some(Gap::Forbidden(_)) => {
                    format!("it cannot be seen; let the decider list and watch {plural}")
                }
                Some(_) => return None,
            }));
        }
        Some(
            if self.parts[POLICY].objects.is_empty() || self.parts[BINDING].objects.is_empty() {
                Err("it is not installed; set the chart's fence.enabled=true".into())
            } else if !self.parts[NAMESPACE].objects.contains_key(namespace) {
                Err(format!(
                    "the namespace is not labelled; run `kubectl label namespace {namespace} {MANAGED}`"
                ))
            } else {
                Ok(())
            },
        )
    }

    /// Has a namespace probed, unless that is done, under way or pointless.
    pub fn cover(&mut self, namespace: &str, machines: &Machines) {
        if self
            .probes
            .get(namespace)
            .is_none_or(|probe| probe.attempt.is_none() && !probe.confirmed)
        {
            self.restart(namespace, machines);
        }
    }

    /// Waits for something that may have changed the fence of these namespaces. Cancel safe.
    pub async fn next(&mut self, machines: &Machines) -> Vec<String> {
        tokio::select! {
            Some((part, event)) = self.watches.next() => {
                let namespaces = self.on_event(part, event, machines);
                namespaces.iter().for_each(|namespace| self.restart(namespace, machines));
                namespaces
            }
            Some(ended) = self.attempts.join_next_with_id() => match ended {
                Ok((attempt, (namespace, answer))) => {
                    let before = self.of(&namespace);
                    self.conclude(attempt, &namespace, answer, machines);
                    Vec::from_iter((self.of(&namespace) != before).then_some(namespace))
                }
                Err(_) => Vec::new(),
            },
        }
    }

    /// Returns the namespaces that an event concerns.
    fn on_event(
        &mut self,
        index: usize,
        event: Event<Versioned>,
        machines: &Machines,
    ) -> Vec<String> {
        let part = &mut self.parts[index];
        let (changed, name) = match event {
            Event::Applied(
                key,
                Versioned {
                    metadata: Version { resource_version },
                },
            ) => {
                let earlier = part
                    .objects
                    .insert(key.name.clone(), resource_version.clone());
                (earlier != Some(resource_version), Some(key.name))
            }
            Event::Deleted(key) => (part.objects.remove(&key.name).is_some(), Some(key.name)),
            Event::Partial(gap) if gap.is_absent() => {
                (part.gap.replace(gap.clone()) != Some(gap), None)
            }
            Event::Complete => (part.gap.take().is_some(), None),
            Event::Partial(_) | Event::Malformed(..) => (false, None),
        };
        match name {
            _ if !changed => Vec::new(),
            Some(namespace) if index == NAMESPACE => vec![namespace],
            _ => {
                let known = machines.namespaces().map(str::to_owned);
                known
                    .chain(self.probes.keys().cloned())
                    .collect::<BTreeSet<_>>()
                    .into_iter()
                    .collect()
            }
        }
    }

    /// Probes afresh. The last answer stands meanwhile, unless a part of the fence is missing.
    fn restart(&mut self, namespace: &str, machines: &Machines) {
        let seen = self
            .probes
            .remove(namespace)
            .and_then(|mut probe| probe.seen.take());
        if self.expected(namespace) == Some(Ok(())) {
            let probe = Probe {
                seen,
                since: Instant::now(),
                backoff: RETRY,
                attempt: None,
                confirmed: false,
            };
            self.probes.insert(namespace.to_owned(), probe);
            self.probe(Duration::ZERO, namespace, machines);
        }
    }

    fn probe(&mut self, delay: Duration, namespace: &str, machines: &Machines) {
        let Some((probe, id)) = self
            .probes
            .get_mut(namespace)
            .zip(machines.ids_in(namespace).next())
        else {
            return;
        };
        let request = patch_kubevirt_machine(
            &id,
            &PatchParams::default().dry_run(),
            json!({"annotations": {PROBE: ""}}),
        );
        let (client, calls) = (self.client.clone(), self.calls.clone());
        probe.attempt = Some(self.attempts.spawn(async move {
            tokio::time::sleep(delay).await;
            let _turn = calls.acquire().await;
            (id.namespace.to_string(), send(&client, request).await)
        }));
    }

    fn conclude(
        &mut self,
        attempt: tokio::task::Id,
        namespace: &str,
        answer: kube::Result<()>,
        machines: &Machines,
    ) {
        let Some(probe) = self.probes.get_mut(namespace) else {
            return;
        };
        if probe
            .attempt
            .take_if(|current| current.id() == attempt)
            .is_none()
        {
            return;
        }
        let seen = read(answer);
        if let Some(seen) = seen
            .as_ref()
            .filter(|seen| probe.seen.as_ref() != Some(seen))
        {
            match seen {
                Ok(()) => tracing::info!(namespace, "the fence is in force"),
                Err(why) => tracing::info!(namespace, "the fence is not in force: {why}"),
            }
            probe.seen = Some(seen.clone());
        }
        let delay = match (seen, POLICY_RELOAD.checked_sub(probe.since.elapsed())) {
            (Some(Ok(())), None) => return probe.confirmed = true,
            (Some(Ok(())), Some(rest)) => rest,
            _ => probe.backoff.delay(),
        };
        self.probe(delay, namespace, machines);
    }
}

/// What the answer to a probe shows, if anything.
fn read(answer: kube::Result<()>) -> Option<Result<(), String>> {
    let Err(error) = answer else {
        return Some(Err(
            "it lets a probe through; check that its binding denies in this namespace".into(),
        ));
    };
    let message = k8s::describe(&error);
    match k8s::code(&error)? {
        _ if message.contains(PROOF) => Some(Ok(())),
        400 | 403 | 422 => Some(Err(format!(
            "a dry-run patch of a KubevirtMachine must reach it: {message}"
        ))),
        _ => None,
    }
}
