//! What the decider asks for besides commands: answers for a plan, and Kubernetes Events.
//!
//! Both run in the background with a bound of their own, so that neither delays a command.

use std::sync::Arc;

use decant_proto::v1::{Answer, Question, Room, VmEvent, answer, question::Subject};
use decant_runtime::{
    k8s::{Events, Key, Severity},
    link::{Message, Session},
};
use k8s_openapi::api::core::v1::ObjectReference;
use tokio::sync::Semaphore;

use crate::{
    api::Api,
    feed::Kind,
    preflight::Reads,
    view::{self, Entry, View},
};

/// Room for several Events from each of a thousand evacuations.
const BACKLOG: usize = 4096;
const AT_ONCE: usize = 4;

/// Runs a few jobs at once, in their order of arrival.
struct WorkQueue {
    backlog: Arc<Semaphore>,
    running: Arc<Semaphore>,
}

impl WorkQueue {
    fn new() -> Self {
        Self {
            backlog: Arc::new(Semaphore::new(BACKLOG)),
            running: Arc::new(Semaphore::new(AT_ONCE)),
        }
    }

    fn push<F: Future<Output = ()> + Send>(
        &self,
        what: &str,
        job: impl FnOnce() -> F + Send + 'static,
    ) {
        let Ok(place) = self.backlog.clone().try_acquire_owned() else {
            return tracing::warn!("dropping {what}: {BACKLOG} are waiting for the API server");
        };
        let running = self.running.clone();
        tokio::spawn(async move {
            let _held = (place, running.acquire().await);
            // Boxed, so that a job takes little memory while it waits.
            Box::pin(job()).await;
        });
    }
}

pub struct Background {
    api: Api,
    events: Events,
    answers: WorkQueue,
    event_writes: WorkQueue,
}

impl Background {
    pub fn new(api: Api, client: kube::Client) -> Self {
        let events = Events::new(client, "decant");
        Self {
            api,
            events,
            answers: WorkQueue::new(),
            event_writes: WorkQueue::new(),
        }
    }

    /// Reads the disks afresh, which also reaches golden images outside the watched namespaces.
    pub fn answer(&self, question: Question, view: &mut View, session: Session) {
        let facts = match (question.subject, view.partial()) {
            (_, Some(why)) => Err(format!("the view is incomplete: {why}")),
            (Some(Subject::WayBack(name)), None) => {
                let key = view::key(name);
                plan_facts(&key, question.leaving, view)
                    .map(|(entry, room)| (key, entry, room, view.hosts().cloned()))
            }
            _ => Err("an infra actuator does not know this question".to_owned()),
        };
        let api = self.api.until(session.closed());
        self.answers.push("a question", move || async move {
            let check = async {
                let (key, entry, room, hosts) = facts?;
                let storage = match entry.vm.as_deref() {
                    Some(vm) => api
                        .storage(&key, vm)
                        .await
                        .map_err(|f| f.message().to_owned())?,
                    None => Reads::default(),
                };
                let host = entry.vmi.as_ref().map_or("", |vmi| &vmi.state.host);
                Ok(entry.check(&key, host, room, hosts.as_deref(), &storage))
            };
            let result = check
                .await
                .map_or_else(answer::Result::Error, answer::Result::WayBack);
            let answer = Answer {
                id: question.id,
                result: Some(result),
            };
            // A closed session has no one left to tell.
            let _ = session.send(Message::Answer(answer)).await;
        });
    }

    pub fn record(&self, event: VmEvent, view: &View) {
        let Some(about) = event.vm.and_then(|name| reference(view::key(name), view)) else {
            return;
        };
        let severity = if event.warning {
            Severity::Warning
        } else {
            Severity::Normal
        };
        let events = self.events.clone();
        self.event_writes.push("an Event", move || async move {
            events
                .write(about, severity, &event.reason, &event.message)
                .await;
        });
    }
}

/// A decider of 0.1 names no hosts, so the VM's own is always among them.
fn plan_facts(
    key: &Key,
    leaving: Vec<String>,
    view: &mut View,
) -> Result<(Entry, Option<Room>), String> {
    let entry = view
        .entry(key)
        .cloned()
        .ok_or_else(|| format!("there is no VM {key}"))?;
    let Some(host) = entry.vmi.as_ref().map(|vmi| vmi.state.host.clone()) else {
        return Ok((entry, None));
    };
    let room = view.room_in_plan(key, leaving.into_iter().chain([host]).collect());
    Ok((
        entry,
        room.map_err(|gap| format!("the view is incomplete: {gap}"))?,
    ))
}

/// The VM, or the VMI if it has none.
fn reference(key: Key, view: &View) -> Option<ObjectReference> {
    let entry = view.entry(&key)?;
    let (kind, uid) = match &entry.vm {
        Some(vm) => ("VirtualMachine", &vm.uid),
        None => ("VirtualMachineInstance", &entry.vmi.as_ref()?.state.uid),
    };
    Some(ObjectReference {
        api_version: Some(Kind::Vm.api_version().to_owned()),
        kind: Some(kind.to_owned()),
        namespace: Some(key.namespace),
        name: Some(key.name),
        uid: Some(uid.clone()),
        ..ObjectReference::default()
    })
}
