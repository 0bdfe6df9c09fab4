//! KubeVirt's admission webhooks, with its codes and its words.

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::ByteString;
use serde_json::{Value, json};

use super::{POOL, evacuation, handler, migration, state::Space, vmi};
use crate::{
    Object,
    cluster::{ADMIN, ca_bundle},
    kind::{self, Kind},
};

pub(super) const EVICTION_SOURCE: &str = "kubevirt.io/eviction-source";

const EVICTION: &str = "virt-launcher-eviction-interceptor.kubevirt.io";
const CREATE_MIGRATION: &str = "migration-create-validator.kubevirt.io";
const LABEL_MIGRATION: &str = "migrations-mutator.kubevirt.io";
const KEEP_STATUS: &str = "virtualmachineinstances-mutator.kubevirt.io";
/// Not KubeVirt's: it tells the journal who deleted a VMI.
const WITNESS: &str = "witness.sandbox.decant.dev";
/// Beside the real virt-api, which tells the journal nothing, and virt-controller, which has no knobs.
const WITNESS_MIGRATION: &str = "migration-witness.sandbox.decant.dev";
const LAUNCHER: &str = "launcher.sandbox.decant.dev";

/// The webhook configurations for a server at `url`.
pub(super) fn configurations(url: &str, is_upstream: bool) -> [(Kind, Value); 2] {
    let hook = |name, operation, group, resource| {
        json!({
            "name": name,
            "clientConfig": {"url": format!("{url}/admit/{name}"), "caBundle": ca_bundle()},
            "rules": [{"operations": [operation], "apiGroups": [group], "apiVersions": ["*"], "resources": [resource]}],
            "namespaceSelector": {"matchExpressions": [{"key": POOL, "operator": "Exists"}]},
            "admissionReviewVersions": ["v1"], "sideEffects": "NoneOnDryRun", "timeoutSeconds": 30,
        })
    };
    let mut keep_status = hook(KEEP_STATUS, "UPDATE", "kubevirt.io", kind::VMI.plural);
    let outsider = format!("request.userInfo.username != '{ADMIN}'");
    keep_status["matchConditions"] = json!([{"name": "outsider", "expression": outsider}]);
    let witness = hook(WITNESS, "DELETE", "kubevirt.io", kind::VMI.plural);
    let on_migration = |name| hook(name, "CREATE", "kubevirt.io", kind::VMIM.plural);
    let (validating, mutating) = match is_upstream {
        true => (
            json!([witness, on_migration(WITNESS_MIGRATION)]),
            json!([hook(LAUNCHER, "CREATE", "", "pods")]),
        ),
        false => (
            json!([
                witness,
                hook(EVICTION, "CREATE", "", "pods/eviction"),
                on_migration(CREATE_MIGRATION)
            ]),
            json!([on_migration(LABEL_MIGRATION), keep_status]),
        ),
    };
    [
        (kind::VALIDATING_WEBHOOK, validating),
        (kind::MUTATING_WEBHOOK, mutating),
    ]
    .map(|(kind, hooks)| {
        (
            kind,
            json!({"metadata": {"name": "sandbox"}, "webhooks": hooks}),
        )
    })
}

pub(crate) fn allow() -> Value {
    json!({"allowed": true})
}

pub(crate) fn deny(code: u16, message: impl Into<String>) -> Value {
    let mut status = json!({"code": code, "message": message.into()});
    if code == 422 {
        status["reason"] = "Invalid".into();
    }
    json!({"allowed": false, "status": status})
}

/// Admits an object with these parts of it replaced, each given by its JSON pointer.
pub(crate) fn rewrite(parts: &[(&str, &Value)]) -> Value {
    let add = |(path, value): &(&str, &Value)| json!({"op": "add", "path": path, "value": value});
    let patch = Value::from_iter(parts.iter().map(add)).to_string();
    json!({"allowed": true, "patchType": "JSONPatch", "patch": ByteString(patch.into_bytes())})
}

/// The `response` of an AdmissionReview.
pub(super) async fn admit(space: &Space, hook: &str, request: &Value) -> Result<Value> {
    let (object, old) = (&request["object"], &request["oldObject"]);
    let witness = |object: &Value| {
        if request["dryRun"] != true && !object.terminating() {
            let caller = (request.text("/userInfo/username").into(), Timestamp::now());
            space
                .pool
                .memory()
                .callers
                .insert(object.uid().into(), caller);
        }
    };
    Ok(match hook {
        EVICTION => evict(space, request).await?,
        CREATE_MIGRATION => {
            witness(object);
            create_migration(space, object).await?
        }
        LABEL_MIGRATION => {
            let mut metadata = object["metadata"].clone();
            metadata["labels"][migration::VMI_NAME] = object.text("/spec/vmiName").into();
            crate::cluster::object::push(&mut metadata["finalizers"], migration::FINALIZER.into());
            rewrite(&[("/metadata", &metadata)])
        }
        KEEP_STATUS if object["spec"] != old["spec"] => {
            deny(422, "update of VMI object is restricted")
        }
        KEEP_STATUS if object["status"] != old["status"] => rewrite(&[("/status", &old["status"])]),
        LAUNCHER => handler::admit_pod(space, object),
        WITNESS_MIGRATION => {
            witness(object);
            allow()
        }
        WITNESS => {
            witness(old);
            allow()
        }
        _ => allow(),
    })
}

async fn evict(space: &Space, request: &Value) -> Result<Value> {
    let (cluster, namespace) = (&space.pool.cluster, &space.namespace);
    let pod = cluster
        .find(kind::POD, namespace, request.text("/name"))
        .await?
        .unwrap_or_default();
    let Some(name) = pod["metadata"]["annotations"][vmi::DOMAIN]
        .as_str()
        .filter(|_| !pod.finished())
    else {
        return Ok(allow());
    };
    let vmi = match cluster.get(kind::VMI, namespace, name).await {
        Ok(vmi) => vmi,
        Err(error) => {
            return Ok(deny(
                429,
                format!("kubevirt failed getting the vmi: {error}"),
            ));
        }
    };
    match (vmi.text("/spec/evictionStrategy"), vmi.is("LiveMigratable")) {
        ("External", _) | ("LiveMigrate" | "LiveMigrateIfPossible", true) => {}
        ("LiveMigrate", false) => {
            let why = "is configured with an eviction strategy but is not live-migratable";
            return Ok(deny(429, format!("VMI {name} {why}")));
        }
        _ => return Ok(allow()),
    }
    let triggered = format!("Eviction triggered evacuation of VMI \"{namespace}/{name}\"");
    let host = pod.text("/spec/nodeName");
    if !vmi.text(vmi::MARK).is_empty() {
        return Ok(deny(429, format!("Evacuation in progress: {triggered}")));
    }
    if vmi.text("/status/nodeName") != host {
        return Ok(deny(429, "Eviction request for target Pod"));
    }
    let eviction = &request["object"];
    if request["dryRun"] != true && eviction.items("/deleteOptions/dryRun").is_empty() {
        let mut mark = json!({"status": {"evacuationNodeName": host}});
        if eviction["metadata"]["annotations"]["requested-by"] == "sigs.k8s.io/descheduler" {
            mark["metadata"]["annotations"][EVICTION_SOURCE] = "descheduler".into();
        }
        if let Err(error) = cluster.patch(kind::VMI, namespace, name, mark).await {
            return Ok(deny(
                429,
                format!("kubevirt failed marking the vmi for eviction: {error}"),
            ));
        }
        space.pool.note(&vmi, format!("marked on {host}"));
    }
    Ok(deny(429, triggered))
}

async fn create_migration(space: &Space, vmim: &Value) -> Result<Value> {
    let (cluster, namespace) = (&space.pool.cluster, &space.namespace);
    let name = vmim.text("/spec/vmiName");
    if name.is_empty() {
        return Ok(deny(422, "vmiName is missing"));
    }
    let own = vmim["metadata"]["annotations"][evacuation::ANNOTATION].is_string();
    if !vmim["spec"]["priority"].is_null() && !own {
        return Ok(deny(
            422,
            "Migration priority queue, only virt-controller is allowed to set priority field",
        ));
    }
    let Some(vmi) = cluster.find(kind::VMI, namespace, name).await? else {
        return Ok(deny(
            400,
            format!("the VMI \"{namespace}/{name}\" does not exist"),
        ));
    };
    if vmi.finished() {
        return Ok(deny(400, "Cannot migrate VMI in finalized state."));
    }
    if let Some(unable) = vmi
        .condition("LiveMigratable")
        .filter(|c| c["status"] == "False")
    {
        let (reason, message) = (unable.text("/reason"), unable.text("/message"));
        return Ok(deny(
            400,
            format!("Cannot migrate VMI, Reason: {reason}, Message: {message}"),
        ));
    }
    let same_vmi = format!("labelSelector={}={name}", migration::VMI_NAME);
    let others = cluster.select(kind::VMIM, namespace, &same_vmi).await?;
    Ok(match others.iter().find(|other| !other.finished()) {
        Some(other) => deny(
            400,
            format!(
                "in-flight migration detected. Active migration job ({}) is currently already in progress for VMI {name}.",
                other.uid()
            ),
        ),
        None => allow(),
    })
}
