//! A drain's requests to the guest's API server. Each makes one attempt.

use std::time::Duration;

use decant_guards::BlockerCause as Cause;
use decant_runtime::k8s::{self, Event, Gap, Key, Watch};
use futures::{Stream, StreamExt, stream::select_all};
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use kube::{Api, Client};
use serde::de::DeserializeOwned;
use serde_json::json;
use tracing::{Instrument, field::Empty, info_span};

use super::{Answer, Call, refusal::Refusal, rules::Action, view::Observation, volumes::Volume};
use crate::CSI_PREFIX;

/// Of one kind. A tenant's API server could list objects without end.
const MOST_OBJECTS: usize = 50_000;

pub struct Calls<'a> {
    pub client: &'a Client,
    pub node: &'a str,
}

impl Calls<'_> {
    fn all(&self, api_version: &str, plural: &str) -> Watch {
        Watch::new(self.client.clone(), api_version, plural, None).at_most(MOST_OBJECTS)
    }

    fn pods(&self) -> Watch {
        self.all("v1", "pods")
            .fields(&format!("spec.nodeName={}", self.node))
    }

    /// Never ends. The watches stop when it is dropped.
    pub fn observations(
        &self,
        namespaces: bool,
    ) -> impl Stream<Item = Observation> + Unpin + use<> {
        let budgets = self.all("policy/v1", "poddisruptionbudgets").optional();
        let daemon_sets = self.all("apps/v1", "daemonsets").metadata_only().optional();
        let attachments = self
            .all("storage.k8s.io/v1", "volumeattachments")
            .optional();
        let mut all = select_all([
            self.pods().stream().map(Observation::Pod).boxed(),
            budgets.stream().map(Observation::Budget).boxed(),
            daemon_sets.stream().map(Observation::DaemonSet).boxed(),
            attachments.stream().map(Observation::Attachment).boxed(),
        ]);
        if namespaces {
            let namespaces = self.all("v1", "namespaces").metadata_only().optional();
            all.push(namespaces.stream().map(Observation::Namespace).boxed());
        }
        all
    }

    pub async fn make(&self, call: Call) -> Answer {
        match call {
            Call::Remove {
                pod,
                uid,
                action,
                limit,
            } => {
                let name = action.name();
                let span = info_span!("pod", otel.name = format!("{name} pod"), %pod, result = Empty, otel.status_code = Empty);
                let result = self
                    .remove(&pod, &uid, action, limit)
                    .instrument(span.clone())
                    .await;
                span.record("result", result_word(&result));
                if result.is_err() {
                    span.record("otel.status_code", "error");
                }
                Answer::Removed { pod, uid, result }
            }
            Call::FindVolume { claim } => {
                let found = self
                    .volume(&claim)
                    .instrument(info_span!("find volume", %claim))
                    .await;
                let result = found.map_err(|error| {
                    format!(
                        "cannot find the volume of {claim}: {}",
                        k8s::describe(&error)
                    )
                });
                Answer::Volume { claim, result }
            }
            Call::ListPods => {
                let listed = list(self.pods()).instrument(info_span!("list pods")).await;
                Answer::Pods(listed.map_err(|gap| format!("cannot list pods: {gap}")))
            }
        }
    }

    /// By hand, because kube drops the Retry-After header.
    async fn remove(
        &self,
        pod: &Key,
        uid: &str,
        action: Action,
        limit: Duration,
    ) -> Result<(), Refusal> {
        let path = format!("/api/v1/namespaces/{}/pods/{}", pod.namespace, pod.name);
        let this_pod = json!({"uid": uid});
        let (request, body) = match action {
            Action::Evict => (
                http::Request::post(path + "/eviction"),
                json!({
                    "apiVersion": "policy/v1", "kind": "Eviction",
                    "metadata": {"namespace": pod.namespace, "name": pod.name},
                    "deleteOptions": {"preconditions": this_pod},
                }),
            ),
            Action::Delete { grace_seconds } => (
                http::Request::delete(path),
                json!({"gracePeriodSeconds": grace_seconds, "preconditions": this_pod}),
            ),
        };
        let exchange = async {
            let request = request.header(http::header::CONTENT_TYPE, "application/json");
            let request = request.body(body.to_string().into_bytes().into());
            let response = self
                .client
                .send(request.map_err(kube::Error::HttpError)?)
                .await?;
            let (head, body) = response.into_parts();
            Ok((head, body.collect_bytes().await?))
        };
        let (head, body) = k8s::call_within(limit, exchange)
            .await
            .map_err(|error| Refusal::new(Cause::Error, &k8s::describe(&error)))?;
        if head.status.is_success() {
            return Ok(());
        }
        let retry_after = head
            .headers
            .get(http::header::RETRY_AFTER)
            .and_then(|v| v.to_str().ok());
        Err(Refusal::read(head.status.as_u16(), retry_after, &body))
    }

    async fn volume(&self, claim: &Key) -> kube::Result<Volume> {
        let claims =
            Api::<PersistentVolumeClaim>::namespaced(self.client.clone(), &claim.namespace);
        let claim = k8s::call(claims.get_opt(&claim.name)).await?;
        let Some(name) = claim.and_then(|claim| claim.spec?.volume_name) else {
            return Ok(Volume::default());
        };
        let volume =
            k8s::call(Api::<PersistentVolume>::all(self.client.clone()).get_opt(&name)).await?;
        let csi = volume.and_then(|volume| volume.spec?.csi);
        let unique_name =
            csi.map(|csi| format!("{CSI_PREFIX}{}^{}", csi.driver, csi.volume_handle));
        Ok(Volume {
            name,
            unique_name: unique_name.unwrap_or_default(),
        })
    }
}

/// How a call for a pod ended, for spans and metrics.
pub fn result_word(result: &Result<(), Refusal>) -> &'static str {
    result
        .as_ref()
        .map_or_else(|refusal| refusal.cause.into(), |()| "Accepted")
}

/// One consistent list, in pages. An object that does not decode is listed as a default one.
async fn list<T>(watch: Watch) -> Result<Vec<(Key, T)>, Gap>
where
    T: Default + DeserializeOwned + Send + 'static,
{
    let (mut events, mut listed) = (watch.stream(), Vec::new());
    // The first event only says that the list has begun.
    events.next().await;
    loop {
        match events.next().await {
            Some(Event::Applied(key, object)) => listed.push((key, object)),
            Some(Event::Malformed(key, _)) => listed.push((key, T::default())),
            Some(Event::Deleted(_)) => {}
            Some(Event::Complete) => return Ok(listed),
            Some(Event::Partial(gap)) => return Err(gap),
            None => return Err(Gap::Listing),
        }
    }
}
