//! Carries out Machine commands. Every write has a precondition from the watch, so one that is
//! repeated, late or overtaken does no harm.

use std::{collections::HashMap, sync::Arc, time::Duration};

use decant_core::{
    machine::{MachineCommand, MachineId},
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
    objects::{CAPK_EVICTION, DELETE_FIRST, RESTARTING, SKIP_DRAIN, SKIP_REMEDIATION},
    watches::{CAPK_VERSION, KUBEVIRT_MACHINES, MACHINES},
};

const AT_ONCE: usize = 16;
/// A MachineSet applies its labels and owner, with no precondition, to each Machine that it listed
/// when its reconcile began (`syncMachines`). That write starts its next reconcile, which would undo
/// a prompt repeat of the detachment too, and so on. So a repeat waits until the Machine has not
/// changed for this long. A reconcile of a starved Cluster API 1.10 took up to 2 s.
const DETACH_AGAIN_AFTER: Duration = Duration::from_secs(5);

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
        let command = self.tasks.get(id).map(|task| &task.command);
        let was_taken_back = matches!(command, Some(MachineCommand::Detach { .. }))
            && machines
                .pair(id)
                .is_some_and(|it| it.machine.detached.is_some());
        let delay = if was_taken_back {
            DETACH_AGAIN_AFTER
        } else {
            Duration::ZERO
        };
        self.attempt_after(delay, id, machines);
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

/// The next write that a command needs, and its name. The watch shows it, and that leads to the one after.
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
    let patch_machine = |metadata: Value| {
        let patch = Patch::Merge(json!({"metadata": metadata}));
        collection.patch(name, &PatchParams::default(), &patch)
    };
    let skip = |value: Value| {
        patch_machine(
            json!({"resourceVersion": machine.resource_version, "annotations": {SKIP_REMEDIATION: value}}),
        )
    };
    let annotate_kubevirt_machine = |annotations: Value| {
        let metadata = json!({"resourceVersion": kubevirt_machine.resource_version, "annotations": annotations});
        patch_kubevirt_machine(id, &PatchParams::default(), metadata)
    };
    let ours = json!(machines.mark);
    match command {
        MachineCommand::SkipRemediation if machine.skip_remediation.is_none() => {
            Some(("skip remediation", skip(ours)))
        }
        MachineCommand::SkipRemediation if kubevirt_machine.restarting.is_none() => Some((
            "fence off failures",
            annotate_kubevirt_machine(json!({RESTARTING: ours})),
        )),
        MachineCommand::AllowRemediation if machines.is_ours(&kubevirt_machine.restarting) => {
            Some((
                "allow failures",
                annotate_kubevirt_machine(json!({RESTARTING: null})),
            ))
        }
        MachineCommand::AllowRemediation if machines.is_ours(&machine.skip_remediation) => {
            Some(("allow remediation", skip(Value::Null)))
        }
        MachineCommand::ClearEviction if kubevirt_machine.eviction.is_some() => {
            let annotations = Value::from_iter(CAPK_EVICTION.map(|key| (key, Value::Null)));
            Some((
                "clear CAPK's eviction",
                annotate_kubevirt_machine(annotations),
            ))
        }
        MachineCommand::Delete { uid } if *uid == machine.uid && !machine.deleting => {
            let preconditions = Preconditions {
                uid: Some(uid.clone()),
                resource_version: None,
            };
            let params = DeleteParams::default().preconditions(preconditions);
            Some(("delete Machine", collection.delete(name, &params)))
        }
        // Only after the delete. Before it, a cancel or a refusal would leave these on a Machine that
        // lives on, and whoever deleted that later would find its node not drained.
        MachineCommand::Delete { uid } if *uid == machine.uid && !machine.skips_drain => {
            let annotations = Value::from_iter(SKIP_DRAIN.map(|key| (key, ours.clone())));
            Some((
                "skip Cluster API's drain",
                patch_machine(json!({"uid": uid, "annotations": annotations})),
            ))
        }
        MachineCommand::Detach { uid, newer_than }
            if *uid == machine.uid && !machine.is_out_of_pool() =>
        {
            let mut metadata = machine.note(&machines.mark, *newer_than)?.detach();
            metadata["resourceVersion"] = json!(machine.resource_version);
            Some(("detach Machine", patch_machine(metadata)))
        }
        MachineCommand::Reattach { surplus } => {
            let note = machines.our_note(machine)?;
            // The surplus is marked first, or the set might remove the Machine that has the pods. The
            // value names that Machine, so that a repeat after a crash marks no second one.
            let value = Some(format!("{}/{}", machines.mark, machine.uid));
            let pairs = || {
                machines
                    .ids_in(&id.namespace)
                    .filter_map(|id| Some(machines.pair(&id)?.machine.delete_first == value))
            };
            let surplus = surplus.clone().map(|name| MachineId { name, ..id.clone() });
            let surplus = surplus.as_ref().and_then(|id| machines.pair(id));
            // In a rollout the successor is of another set, and the deployment sees to the numbers.
            let in_same_set = |it: &Pair| {
                it.machine
                    .controller
                    .iter()
                    .any(|set| set.uid == note.set.uid)
            };
            if let Some(surplus) = surplus.filter(in_same_set)
                && !pairs().any(|marked| marked)
            {
                let metadata = json!({"resourceVersion": surplus.machine.resource_version, "annotations": {DELETE_FIRST: value}});
                let patch = Patch::Merge(json!({"metadata": metadata}));
                let request = collection.patch(surplus.name, &PatchParams::default(), &patch);
                return surplus
                    .machine
                    .delete_first
                    .is_none()
                    .then_some(("mark surplus Machine", request));
            }
            let mut metadata = note.put_back();
            metadata["resourceVersion"] = json!(machine.resource_version);
            Some(("put Machine back", patch_machine(metadata)))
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
