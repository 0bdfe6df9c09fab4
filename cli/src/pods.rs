//! Decant's own pods, which the first commands after an install or a drain may find starting.

use decant_runtime::k8s;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::{apps::v1::Deployment, core::v1::Pod};
use kube::{Api, Client, ResourceExt, api::ListParams};

pub const ALL: &str = "app.kubernetes.io/part-of=decant";
pub const DECIDERS: &str = "app.kubernetes.io/name=decant,app.kubernetes.io/component=decider";

/// Time to pull the image, and for the kubelet to notice the Secret that the decider issues.
pub const TO_RUN: SignedDuration = SignedDuration::from_secs(120);
/// Time to elect a leader, connect to it, and be probed.
const TO_BE_READY: SignedDuration = SignedDuration::from_secs(30);

/// Those that are not on their way out.
pub async fn list(client: &Client, namespace: &str, labels: &str) -> kube::Result<Vec<Pod>> {
    let api = Api::<Pod>::namespaced(client.clone(), namespace);
    let mut pods = k8s::call(api.list(&ListParams::default().labels(labels)))
        .await?
        .items;
    pods.retain(|pod| pod.metadata.deletion_timestamp.is_none());
    Ok(pods)
}

/// Whether waiting may yet bring one of these pods up. False too if that cannot be found out.
pub async fn are_starting(client: &Client, namespace: &str, labels: &str) -> bool {
    let api = Api::<Deployment>::namespaced(client.clone(), namespace);
    let Ok(pods) = list(client, namespace, labels).await else {
        return false;
    };
    let deployments = k8s::call(api.list(&ListParams::default().labels(labels))).await;
    let now = Timestamp::now();
    let lacks_pods = |deployment: &Deployment| {
        let wanted = deployment.spec.as_ref().and_then(|spec| spec.replicas);
        let prefix = format!("{}-", deployment.name_any());
        let made = pods
            .iter()
            .filter(|pod| pod.name_any().starts_with(&prefix));
        let created = deployment.creation_timestamp();
        made.count() < wanted.unwrap_or(1).unsigned_abs() as usize
            && created.is_some_and(|at| now.duration_since(at.0) < TO_BE_READY)
    };
    deployments.is_ok_and(|list| list.iter().any(lacks_pods))
        || pods.iter().any(|pod| is_starting(pod, now))
}

pub fn is_running(pod: &Pod) -> bool {
    running_since(pod).is_some()
}

fn running_since(pod: &Pod) -> Option<Timestamp> {
    let container = pod.status.as_ref()?.container_statuses.as_ref()?.first()?;
    Some(
        container
            .state
            .as_ref()?
            .running
            .as_ref()?
            .started_at
            .as_ref()?
            .0,
    )
}

fn is_starting(pod: &Pod, now: Timestamp) -> bool {
    let is_young = |since: Timestamp, limit| now.duration_since(since) < limit;
    let mut conditions = pod
        .status
        .iter()
        .flat_map(|status| status.conditions.iter().flatten());
    let is_ready = conditions.any(|it| it.type_ == "Ready" && it.status == "True");
    !is_ready
        && trouble(pod).is_none()
        && pod
            .creation_timestamp()
            .is_some_and(|at| is_young(at.0, TO_RUN))
        && running_since(pod).is_none_or(|since| is_young(since, TO_BE_READY))
}

/// What the scheduler or the kubelet holds against a pod, such as `ImagePullBackOff`.
pub fn trouble(pod: &Pod) -> Option<String> {
    let status = pod.status.as_ref()?;
    let unscheduled = status
        .conditions
        .iter()
        .flatten()
        .filter(|it| it.type_ == "PodScheduled" && it.status == "False")
        .map(|it| (&it.reason, &it.message));
    let waiting = status
        .container_statuses
        .iter()
        .flatten()
        .filter_map(|it| it.state.as_ref()?.waiting.as_ref())
        .map(|it| (&it.reason, &it.message));
    unscheduled
        .chain(waiting)
        .find_map(|(reason, message)| match (reason.as_deref()?, message) {
            ("ContainerCreating" | "PodInitializing", _) => None,
            (reason, Some(message)) => Some(format!("{reason}: {message}")),
            (reason, None) => Some(reason.to_owned()),
        })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn only_a_young_pod_with_nothing_against_it_is_waited_for() {
        let now = Timestamp::now();
        let ago = |seconds| format!("{:.0}", now - SignedDuration::from_secs(seconds));
        let starts = |age, status: Value| {
            let pod = json!({"metadata": {"creationTimestamp": ago(age)}, "status": status});
            is_starting(&serde_json::from_value(pod).unwrap(), now)
        };
        let container = |state: Value| json!({"containerStatuses": [{"state": state}]});
        let waiting = |reason| container(json!({"waiting": {"reason": reason}}));
        let running = |age| container(json!({"running": {"startedAt": ago(age)}}));
        let condition = |kind, status| json!({"conditions": [{"type": kind, "status": status, "reason": "Why"}]});

        assert!(starts(1, json!({})));
        assert!(starts(60, waiting("ContainerCreating")));
        assert!(starts(60, running(5)));
        assert!(!starts(600, waiting("ContainerCreating")));
        assert!(!starts(60, running(50)));
        assert!(!starts(5, waiting("ErrImagePull")));
        assert!(!starts(5, condition("PodScheduled", "False")));
        assert!(!starts(5, condition("Ready", "True")));
    }
}
