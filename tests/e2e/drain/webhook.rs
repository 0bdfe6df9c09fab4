//! A tenant's admission webhook, played by the test.

use axum::{Json, Router, routing::post};
use decant_tests::cluster::ca_bundle;
use tokio::sync::watch;

use super::*;

impl Rig {
    /// Puts a webhook on a resource, and waits until it is in force. `verdict` gets the admission
    /// request, and returns the status of a denial.
    pub(super) async fn webhook<F: Future<Output = Option<Value>> + Send>(
        &self,
        operation: &str,
        resource: &str,
        verdict: impl Fn(Value) -> F + Clone + Send + Sync + 'static,
    ) -> Result<()> {
        let review = move |Json(mut review): Json<Value>| async move {
            let request = review["request"].take();
            let uid = request["uid"].clone();
            let denial = match request["dryRun"] == true {
                true => Some(json!({"message": "in force"})),
                false => verdict(request).await,
            };
            review["response"] = json!({"uid": uid, "allowed": denial.is_none(), "status": denial});
            Json(review)
        };
        let addr = self
            .serve_https(Router::new().route("/", post(review)))
            .await?;
        let rule = |operation, resource| json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": [operation], "resources": [resource]});
        let webhook = json!({
            "name": "tenant.decant.dev", "sideEffects": "None", "admissionReviewVersions": ["v1"],
            "clientConfig": {"url": format!("https://{addr}/"), "caBundle": ca_bundle()},
            "rules": [rule(operation, resource), rule("CREATE", "services")], "timeoutSeconds": 30,
        });
        let configuration = json!({"metadata": {"name": "tenant"}, "webhooks": [webhook]});
        self.create(kind::VALIDATING_WEBHOOK, "", configuration)
            .await?;
        let probe = json!({"metadata": {"name": "probe"}, "spec": {"ports": [{"port": 1}]}});
        let path = kind::SERVICE.path(&self.namespace, "") + "?dryRun=All";
        eventually("the webhook is in force", async || {
            let answer = self.call("POST", &path, &probe).await;
            ensure!(answer.is_err_and(|error| format!("{error:#}").contains("in force")));
            Ok(())
        })
        .await
    }
}

/// A verdict that holds its request until the gate is open.
pub async fn allow_once_open(mut gate: watch::Receiver<bool>) -> Option<Value> {
    let _ = gate.wait_for(|open| *open).await;
    None
}
