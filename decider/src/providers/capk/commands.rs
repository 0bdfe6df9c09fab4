//! Carries out Machine commands. Every write has a precondition from the watch, so one that is
//! repeated, late or overtaken does no harm.

use std::{collections::HashMap, sync::Arc, time::Duration};

use decant_core::{
    machine::{MachineCommand, MachineId, Remediation},
    view::{Outcome, Report},
};
use decant_runtime::{backoff::Backoff, k8s, lease::Term, telemetry};
use kube::{
    Client,
    api::{DeleteParams, Patch, PatchParams, Preconditions},
    core::Request,
};
use serde_json::{Value, json};
use tokio::{
    sync::Semaphore,
    task::{AbortHandle, JoinSet},
};
use tracing::Instrument;

use super::{
    Event,
    machines::{Machines, Pair},
    objects::{CAPK_EVICTION, SKIP_REMEDIATION},
    watches::{CAPK_VERSION, KUBEVIRT_MACHINES, MACHINES},
};

const AT_ONCE: usize = 16;

pub type HttpRequest = Result<http::Request<Vec<u8>>, kube::core::request::Error>;

pub struct Commands {
    client: Client,
    term: Term,
    tasks: HashMap<MachineId, Task>,
    attempts: JoinSet<(MachineId, Report)>,
    calls: Arc<Semaphore>,
}

struct Task {
    command: MachineCommand,
    generation: u64,
    traceparent: String,
    backoff: Backoff,
    attempt: Option<AbortHandle>,
    report: Option<Report>,
}

impl Drop for Task {
    fn drop(&mut self) {
        self.attempt.iter().for_each(AbortHandle::abort);
    }
}

impl Commands {
    pub fn new(client: Client, term: Term) -> Self {
        let calls = Arc::new(Semaphore::new(AT_ONCE));
        Self {
            client,
            term,
            tasks: HashMap::new(),
            attempts: JoinSet::new(),
            calls,
        }
    }

    pub fn set(
        &mut self,
        id: MachineId,
        generation: u64,
        command: Option<MachineCommand>,
        traceparent: String,
    ) {
        self.tasks.remove(&id);
        if let Some(command) = command {
            let backoff = Backoff::default();
            self.tasks.insert(
                id,
                Task {
                    command,
                    generation,
                    traceparent,
                    backoff,
                    attempt: None,
                    report: None,
                },
            );
        }
    }

    /// Tries a Machine's command, if it has one, against what the watches show now.
    pub fn attempt(&mut self, id: &MachineId, machines: &Machines) {
        self.attempt_after(Duration::ZERO, id, machines);
    }

    fn attempt_after(&mut self, delay: Duration, id: &MachineId, machines: &Machines) {
        let Some(task) = self.tasks.get_mut(id) else {
            return;
        };
        task.attempt.take().iter().for_each(AbortHandle::abort);
        let Some((name, request)) = write(&task.command, id, machines) else {
            return;
        };
        let (client, term, calls) = (self.client.clone(), self.term.clone(), self.calls.clone());
        let (id, traceparent) = (id.clone(), task.traceparent.clone());
        task.attempt = Some(self.attempts.spawn(async move {
            tokio::time::sleep(delay).await;
            let _turn = calls.acquire().await;
            if !term.still_leader() {
                return std::future::pending().await;
            }
            let call = async {
                let report = report(send(&client, request).await);
                let machine = format!("{}/{}", id.namespace, id.name);
                match report.outcome {
                    Outcome::Done => tracing::info!(machine, "{name}"),
                    Outcome::Working => {}
                    _ => tracing::warn!(machine, error = report.message, "cannot {name}"),
                }
                report
            };
            let report = call.instrument(telemetry::span(name, &traceparent)).await;
            (id, report)
        }));
    }

    /// Waits for a report that differs from the last one. Cancel safe.
    pub async fn next(&mut self, machines: &Machines) -> Event {
        while let Some(ended) = self.attempts.join_next_with_id().await {
            let Ok((attempt, (id, report))) = ended else {
                continue;
            };
            let current =
                |task: &&mut Task| task.attempt.as_ref().is_some_and(|a| a.id() == attempt);
            let Some(task) = self.tasks.get_mut(&id).filter(current) else {
                continue;
            };
            let changed = task.report.replace(report.clone()).as_ref() != Some(&report);
            let generation = task.generation;
            if report.outcome != Outcome::Done {
                let delay = task.backoff.delay();
                self.attempt_after(delay, &id, machines);
            }
            if changed {
                return Event::Report {
                    machine: id,
                    generation,
                    report,
                };
            }
        }
        std::future::pending().await
    }
}

/// The write that a command still needs, and its name.
fn write(
    command: &MachineCommand,
    id: &MachineId,
    machines: &Machines,
) -> Option<(&'static str, HttpRequest)> {
    let Pair {
        name,
        machine,
        kubevirt_machine,
    } = machines.pair(id)?;
    let collection = Request::new(k8s::path(
        &machine.api_version,
        MACHINES,
        Some(&id.namespace),
    ));
    let skip = |value: Value| {
        let metadata = json!({"resourceVersion": machine.resource_version, "annotations": {SKIP_REMEDIATION: value}});
        collection.patch(
            name,
            &PatchParams::default(),
            &Patch::Merge(json!({"metadata": metadata})),
        )
    };
    match (command, machines.remediation(machine)) {
        (MachineCommand::SkipRemediation, Remediation::Allowed) => {
            Some(("skip remediation", skip(machines.mark.clone().into())))
        }
        (MachineCommand::AllowRemediation, Remediation::SkippedByUs) => {
            Some(("allow remediation", skip(Value::Null)))
        }
        (MachineCommand::ClearEviction, _) if kubevirt_machine.eviction.is_some() => {
            let annotations = Value::from_iter(CAPK_EVICTION.map(|key| (key, Value::Null)));
            let metadata = json!({"resourceVersion": kubevirt_machine.resource_version, "annotations": annotations});
            Some((
                "clear CAPK's eviction",
                patch_kubevirt_machine(id, &PatchParams::default(), metadata),
            ))
        }
        (MachineCommand::Delete { uid }, _) if *uid == machine.uid && !machine.deleting => {
            let preconditions = Preconditions {
                uid: Some(uid.clone()),
                resource_version: None,
            };
            let params = DeleteParams::default().preconditions(preconditions);
            Some(("delete Machine", collection.delete(name, &params)))
        }
        _ => None,
    }
}

pub fn patch_kubevirt_machine(
    id: &MachineId,
    params: &PatchParams,
    metadata: Value,
) -> HttpRequest {
    let collection = Request::new(k8s::path(
        CAPK_VERSION,
        KUBEVIRT_MACHINES,
        Some(&id.namespace),
    ));
    collection.patch(
        &id.name,
        params,
        &Patch::Merge(json!({"metadata": metadata})),
    )
}

pub async fn send(client: &Client, request: HttpRequest) -> kube::Result<()> {
    k8s::call(client.request_text(request.map_err(kube::Error::BuildRequest)?))
        .await
        .map(drop)
}

/// Anything but `Done` is tried again.
fn report(result: kube::Result<()>) -> Report {
    let Err(error) = result else {
        return Report {
            outcome: Outcome::Done,
            ..Report::default()
        };
    };
    let outcome = match k8s::code(&error) {
        // The watch is about to show why.
        Some(404 | 409) => return Report::default(),
        Some(400 | 403 | 422) => Outcome::Refused,
        _ => Outcome::Retrying,
    };
    Report {
        outcome,
        message: k8s::describe(&error),
        drain: None,
    }
}
