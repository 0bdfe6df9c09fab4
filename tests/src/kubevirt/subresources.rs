//! `start`, `restart` and `evacuate/cancel`, with KubeVirt's codes and its words.

use anyhow::Result;
use axum::{
    Json,
    http::{HeaderMap, StatusCode},
    response::{IntoResponse, Response},
};
use serde_json::{Value, json};

use super::{state::Space, vm, vmi::MARK};
use crate::{Object, cluster::object::merge, kind};

pub(super) const GROUP: &str = "subresources.kubevirt.io";
const DRAIN_TAINT: &str = "kubevirt.io/drain";

pub(super) struct Call {
    pub resource: String,
    pub name: String,
    pub action: String,
    pub headers: HeaderMap,
    pub body: Value,
}

pub(super) fn failure(code: StatusCode, reason: &str, message: String) -> Response {
    let status = json!({
        "kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Failure",
        "code": code.as_u16(), "reason": reason, "message": message,
    });
    (code, Json(status)).into_response()
}

pub(super) fn internal(why: &str) -> Response {
    failure(
        StatusCode::INTERNAL_SERVER_ERROR,
        "InternalError",
        format!("Internal error occurred: {why}"),
    )
}

pub(super) fn no_route() -> Response {
    (StatusCode::NOT_FOUND, "404: Page Not Found").into_response()
}

impl Call {
    pub async fn answer(&self, space: &Space) -> Result<Response> {
        let can_cancel = space.pool.memory().settings.evacuate_cancel;
        match (&*self.resource, &*self.action) {
            (_, "evacuate/cancel") if !can_cancel => Ok(no_route()),
            _ if !self.authorised(space).await? => Ok(StatusCode::UNAUTHORIZED.into_response()),
            (_, "evacuate/cancel") => self.cancel(space).await,
            ("virtualmachines", "start" | "stop" | "restart") => self.request(space).await,
            _ => Ok(no_route()),
        }
    }

    /// The API server has checked `evacuate`. KubeVirt checks `evacuate/cancel` as well.
    async fn authorised(&self, space: &Space) -> Result<bool> {
        let header = |name| {
            self.headers
                .get_all(name)
                .into_iter()
                .filter_map(|v| v.to_str().ok())
        };
        let review = json!({
            "user": header("x-remote-user").next(),
            "groups": header("x-remote-group").collect::<Vec<_>>(),
            "resourceAttributes": {
                "verb": "update", "group": GROUP, "namespace": space.namespace,
                "resource": self.resource, "subresource": self.action, "name": self.name,
            },
        });
        space.pool.cluster.allows(&review).await
    }

    fn not_found(&self, what: &str) -> Response {
        failure(
            StatusCode::NOT_FOUND,
            "NotFound",
            format!("{what}.kubevirt.io \"{}\" not found", self.name),
        )
    }

    async fn cancel(&self, space: &Space) -> Result<Response> {
        let Some(vmi) = space
            .pool
            .cluster
            .find(kind::VMI, &space.namespace, &self.name)
            .await?
        else {
            return Ok(self.not_found("virtualmachineinstance"));
        };
        let mark = vmi.text(MARK);
        let host = vmi.text("/status/nodeName");
        let node = space
            .pool
            .cluster
            .find(kind::NODE, "", host)
            .await?
            .unwrap_or_default();
        if node
            .items("/spec/taints")
            .iter()
            .any(|taint| taint["key"] == DRAIN_TAINT)
        {
            let why = format!("Node \"{host}\" has NodeDrainTaintKey \"{DRAIN_TAINT}:NoSchedule\"");
            return Ok(failure(StatusCode::BAD_REQUEST, "BadRequest", why));
        }
        if !mark.is_empty() && self.body["evacuationNodeName"] != mark {
            return Ok(internal(
                "the server rejected our request due to an error in our request",
            ));
        }
        let unmark = json!({"status": {"evacuationNodeName": null}});
        space
            .edit(kind::VMI, &vmi, |vmi| merge(vmi, &unmark))
            .await?;
        space.pool.note(&vmi, "evacuate/cancel");
        Ok(StatusCode::OK.into_response())
    }

    async fn request(&self, space: &Space) -> Result<Response> {
        let (cluster, namespace, name) = (&space.pool.cluster, &space.namespace, &self.name);
        let Some(vm) = cluster.find(kind::VM, namespace, name).await? else {
            return Ok(self.not_found("virtualmachine"));
        };
        let vmi = cluster.find(kind::VMI, namespace, name).await?;
        let conflict = |why: &str| {
            let message = format!(
                "Operation cannot be fulfilled on virtualmachine.kubevirt.io \"{name}\": {why}"
            );
            Ok(failure(StatusCode::CONFLICT, "Conflict", message))
        };
        let start = json!({"action": "Start"});
        let requests = match (&*self.action, vm::strategy(&vm), vmi) {
            ("stop", "Always" | "Once", _) => {
                let halted = json!({"spec": {"runStrategy": "Halted", "running": null}});
                cluster.patch(kind::VM, namespace, name, halted).await?;
                return Ok(StatusCode::ACCEPTED.into_response());
            }
            ("stop", "Manual" | "RerunOnFailure", Some(vmi)) if !vmi.finished() => {
                json!([{"action": "Stop", "uid": vmi.uid()}])
            }
            ("stop", ..) => return conflict("VM is not running"),
            ("restart", strategy @ ("Once" | "Halted"), _) => {
                return conflict(&format!(
                    "RunStategy {strategy} does not support manual restart requests"
                ));
            }
            ("restart", _, None) => return conflict("VM is not running: Halted"),
            ("restart", _, Some(vmi)) => json!([{"action": "Stop", "uid": vmi.uid()}, start]),
            (_, _, Some(vmi)) if !vmi.finished() => return conflict("VM is already running"),
            _ if vm.is(vm::MANUAL_RECOVERY) => return conflict("VM recovery required"),
            (_, strategy @ ("Always" | "Once"), _) => {
                return conflict(&format!(
                    "{strategy} does not support manual start requests"
                ));
            }
            (_, "Halted", _) => {
                let always = json!({"spec": {"runStrategy": "Always", "running": null}});
                cluster.patch(kind::VM, namespace, name, always).await?;
                return Ok(StatusCode::ACCEPTED.into_response());
            }
            (_, _, Some(vmi)) => json!([{"action": "Stop", "uid": vmi.uid()}, start]),
            (_, _, None) => json!([start]),
        };
        if !vm.items(vm::REQUESTS).is_empty() {
            return Ok(internal(
                "unable to complete request: stop/start already underway",
            ));
        }
        let queue = json!({"status": {"stateChangeRequests": requests}});
        cluster
            .patch(kind::VM, namespace, &format!("{name}/status"), queue)
            .await?;
        space.pool.note(&vm, &self.action);
        Ok(StatusCode::ACCEPTED.into_response())
    }
}
