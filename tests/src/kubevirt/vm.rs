//! The VirtualMachine controller: run strategies and queued start and stop requests.

use std::sync::Arc;

use anyhow::Result;
use serde_json::{Value, json};

use super::state::{Space, owner};
use crate::{
    Object,
    cluster::object::{push, set_condition},
    kind,
};

pub(super) const FINALIZER: &str = "kubevirt.io/virtualMachineControllerFinalize";
pub(super) const VOLUMES_CHANGE: &str = "VolumesChange";
pub(super) const MANUAL_RECOVERY: &str = "ManualRecoveryRequired";
pub(super) const REQUESTS: &str = "/status/stateChangeRequests";

pub(super) fn strategy(vm: &Value) -> &str {
    match vm.text("/spec/runStrategy") {
        "" if vm["spec"]["running"] == true => "Always",
        "" => "Halted",
        strategy => strategy,
    }
}

/// A VMI from the VM's current template.
pub(super) fn instance(vm: &Value) -> Value {
    let mut vmi = vm["spec"]["template"].clone();
    vmi["metadata"]["name"] = vm.name().into();
    vmi["metadata"]["finalizers"] = json!([super::vmi::FINALIZER]);
    vmi
}

pub(super) async fn run(space: Arc<Space>, vm: Arc<Value>) -> Result<()> {
    let (cluster, namespace, name) = (&space.pool.cluster, vm.namespace(), vm.name());
    let view = || {
        let vm = space
            .vms
            .latest(&vm)
            .map(|vm| vm["metadata"]["resourceVersion"].clone());
        let vmi = space.vmis.get(namespace, name);
        (
            vm,
            vmi.map(|vmi| (vmi.uid().to_owned(), printable(Some(&vmi)), vmi.finished())),
        )
    };
    loop {
        let seen = view();
        let live = cluster.find(kind::VM, namespace, name).await?;
        let Some(live) = live.filter(|live| live.uid() == vm.uid()) else {
            return Ok(());
        };
        let vmi = cluster.find(kind::VMI, namespace, name).await?;
        if !step(&space, &live, vmi.as_ref()).await? {
            space.pool.until(|| (view() != seen).then_some(())).await;
        }
    }
}

/// Says whether it has started or stopped a VMI, or taken a request.
async fn step(space: &Space, vm: &Value, vmi: Option<&Value>) -> Result<bool> {
    let cluster = &space.pool.cluster;
    let request = vm.items(REQUESTS).first().unwrap_or(&Value::Null);
    let asked_to_stop = request["action"] == "Stop";
    let strategy = strategy(vm);
    let (mut take_request, mut queue_start, mut acted) = (false, false, false);
    match vmi {
        None if vm.terminating() => return space.release(kind::VM, vm).await.map(|()| false),
        // A VMI that went in the middle of a volume migration is never replaced.
        None if vm.is(MANUAL_RECOVERY) => return Ok(false),
        None if vm.is(VOLUMES_CHANGE) => {
            let broken = |vm: &mut Value| {
                set_condition(vm, MANUAL_RECOVERY, Some(json!({"status": "True"})))
            };
            return space
                .edit_part(kind::VM, vm, "/status", broken)
                .await
                .map(|()| false);
        }
        _ if asked_to_stop && vmi.is_none_or(|vmi| request["uid"] != vmi.uid()) => {
            take_request = true
        }
        None => {
            take_request = request["action"] == "Start";
            let newly_set = vm["status"]["runStrategy"] != strategy;
            acted = take_request
                || matches!(strategy, "Always" | "Once")
                || (strategy == "RerunOnFailure" && newly_set);
            if acted {
                let mut vmi = instance(vm);
                // virt-api copies the cluster's strategy, so a later change reaches no running VMI.
                if vmi["spec"]["evictionStrategy"].is_null()
                    && let Some(cr) = cluster.list(kind::KUBEVIRT, "").await?.pop()
                {
                    vmi["spec"]["evictionStrategy"] =
                        cr["spec"]["configuration"]["evictionStrategy"].clone();
                }
                vmi["metadata"]["ownerReferences"] = owner(kind::VM, vm);
                push(&mut vmi["metadata"]["finalizers"], FINALIZER.into());
                cluster.create(kind::VMI, vm.namespace(), vmi).await?;
            }
        }
        Some(vmi) if vmi.terminating() => {}
        Some(vmi) => {
            let replaced = matches!(strategy, "Always" | "RerunOnFailure") || !request.is_null();
            queue_start = strategy == "RerunOnFailure" && vmi.phase() == "Failed";
            acted = vm.terminating()
                || asked_to_stop
                || strategy == "Halted"
                || (vmi.finished() && replaced);
            if acted {
                cluster.remove(kind::VMI, vmi).await?;
            }
        }
    }
    let status = |vm: &mut Value| {
        if let Some(Value::Array(requests)) = vm.pointer_mut(REQUESTS).filter(|_| take_request) {
            requests.remove(0);
            if requests.is_empty() {
                vm["status"]
                    .as_object_mut()
                    .map(|status| status.remove("stateChangeRequests"));
            }
        }
        if queue_start {
            push(
                &mut vm["status"]["stateChangeRequests"],
                json!({"action": "Start"}),
            );
        }
        let ready = printable(vmi) == "Running" || printable(vmi) == "Migrating";
        let status = json!({
            "runStrategy": strategy, "printableStatus": printable(vmi),
            "created": vmi.map(|_| true), "ready": ready.then_some(true),
        });
        crate::cluster::object::merge(&mut vm["status"], &status);
        set_condition(
            vm,
            "Ready",
            Some(json!({"status": if ready { "True" } else { "False" }})),
        );
    };
    space.edit_part(kind::VM, vm, "/status", status).await?;
    Ok(acted || take_request)
}

fn printable(vmi: Option<&Value>) -> &'static str {
    let Some(vmi) = vmi.filter(|vmi| !vmi.finished()) else {
        return "Stopped";
    };
    let migration = &vmi["status"]["migrationState"];
    match vmi.phase() {
        _ if vmi.terminating() => "Stopping",
        "Running" if migration["startTimestamp"].is_string() && migration["completed"] != true => {
            "Migrating"
        }
        "Running" => "Running",
        _ => "Starting",
    }
}
