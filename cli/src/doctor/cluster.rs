//! The checks that need a kubeconfig. They read, and change nothing.

use std::time::Duration;

use decant_proto::v1::Finding;
use decant_runtime::{
    k8s,
    revocation::{self, Revoked},
};
use k8s_openapi::api::{apps::v1::Deployment, core::v1::Pod};
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams},
};

use super::{
    certificates,
    finding::{error, warning},
    machines,
    rights::{self, component},
};
use crate::{args::Global, failure::note, pods};

const API_VERSION: &str = "decant.dev/v1alpha1";
const RESOURCES: [&str; 2] = ["evacuations", "evacuationpolicies"];

const LOOK_AGAIN: Duration = Duration::from_secs(1);

/// An installation, as its API server shows it.
pub struct Cluster {
    client: Client,
    namespace: String,
    pub revoked: Revoked,
}

fn unseen(cause: String) -> Finding {
    let fix = "Pass --kubeconfig with an administrator's kubeconfig for the management cluster.";
    warning("cluster", "", cause, fix)
}

/// Waits for pods that are starting, since every check would fail for that alone.
pub async fn open(global: &Global) -> Result<Cluster, Finding> {
    let open = async {
        anyhow::Ok((
            global.cluster()?.client().await?,
            global.decider_namespace()?,
        ))
    };
    let (client, namespace) = open.await.map_err(|e| unseen(e.to_string()))?;
    // A pod that keeps being replaced is always young.
    let wait = async {
        let mut has_waited = false;
        while pods::are_starting(&client, &namespace, pods::ALL).await {
            if !std::mem::replace(&mut has_waited, true) {
                note("waiting for Decant's pods to start");
            }
            tokio::time::sleep(LOOK_AGAIN).await;
        }
    };
    let _ = tokio::time::timeout(pods::TO_RUN.unsigned_abs(), wait).await;
    let revoked = revocation::read(&client, &namespace).await;
    Ok(Cluster {
        client,
        namespace,
        revoked: revoked.unwrap_or_default(),
    })
}

/// Fails with one finding if the cluster cannot be looked at.
pub async fn check(cluster: &Cluster) -> Result<Vec<Finding>, Finding> {
    let Cluster {
        client,
        namespace,
        revoked,
    } = cluster;
    let ours = ListParams::default().labels(pods::ALL);
    let listed =
        k8s::call(Api::<Deployment>::namespaced(client.clone(), namespace).list(&ours)).await;
    let deployments = listed.map_err(|e| unseen(k8s::describe(&e)))?.items;
    let pods = pods::list(client, namespace, pods::ALL)
        .await
        .unwrap_or_default();

    let mut findings = Vec::new();
    // A cluster that has only agents needs no CRDs.
    if deployments.is_empty() || deployments.iter().any(|d| component(d) == "decider") {
        findings.extend(crds(client).await);
    }
    if deployments.is_empty() {
        let fix = "If Decant is installed in another namespace, pass --namespace.";
        findings.push(warning(
            "pods",
            namespace,
            "no Deployment of Decant's is in this namespace",
            fix,
        ));
        findings.push(warning(
            "rights",
            namespace,
            "not checked, since no ServiceAccount is known",
            fix,
        ));
    }
    findings.extend(certificates::in_cluster(client, namespace, &deployments, revoked).await);
    let is_ready = |it: &Deployment| it.status.as_ref().and_then(|it| it.ready_replicas) > Some(0);
    let leads = deployments
        .iter()
        .any(|it| component(it) == "decider" && is_ready(it));
    findings.extend(machines::check(client, namespace, leads).await);
    let in_use = rights::InUse {
        cluster_api: has_cluster_api(client).await,
        maintenances: has_maintenance(client, &deployments).await,
    };
    for deployment in &deployments {
        findings.extend(replicas(deployment, &pods, namespace));
        findings.extend(rights::check(client, deployment, namespace, in_use).await);
    }
    Ok(findings)
}

/// Whether a HostMaintenance of the home infra cluster has yet to complete.
async fn has_maintenance(client: &Client, deployments: &[Deployment]) -> bool {
    let kind = GroupVersionKind::gvk("decant.dev", "v1alpha1", "HostMaintenance");
    let api = Api::<DynamicObject>::all_with(client.clone(), &ApiResource::from_gvk(&kind));
    let listed = k8s::call(api.list(&ListParams::default())).await;
    let pods = deployments
        .iter()
        .filter_map(|it| it.spec.as_ref()?.template.spec.as_ref());
    let mut args = pods
        .flat_map(|pod| &pod.containers)
        .flat_map(|it| it.args.iter().flatten());
    let home = args.find_map(|arg| arg.strip_prefix("--infra="));
    listed.into_iter().flatten().any(|it| {
        let conditions = it.data["status"]["conditions"].as_array();
        let mut conditions = conditions.into_iter().flatten();
        let infra = it.data["spec"]["infra"].as_str();
        (infra.is_none() || infra == home)
            && !conditions.any(|it| it["type"] == "Complete" && it["status"] == "True")
    })
}

/// True too if that cannot be found out.
async fn has_cluster_api(client: &Client) -> bool {
    let served = k8s::call(client.list_api_groups()).await.ok();
    served.is_none_or(|list| {
        list.groups
            .iter()
            .any(|group| group.name == "cluster.x-k8s.io")
    })
}

async fn crds(client: &Client) -> Vec<Finding> {
    let served = match k8s::call(client.list_api_group_resources(API_VERSION)).await {
        Ok(list) => list.resources,
        Err(e) if k8s::code(&e) == Some(404) => Vec::new(),
        Err(e) => {
            return vec![warning(
                "crds",
                "",
                k8s::describe(&e),
                "Run doctor again once the API server answers.",
            )];
        }
    };
    let missing = RESOURCES
        .into_iter()
        .filter(|name| served.iter().all(|resource| resource.name != *name));
    let fix = "Install or upgrade the chart, or run `kubectl apply --server-side -f deploy/crds`.";
    missing
        .map(|name| error("crds", name, format!("not served in {API_VERSION}"), fix))
        .collect()
}

fn replicas(deployment: &Deployment, pods: &[Pod], namespace: &str) -> Option<Finding> {
    let name = deployment.name_any();
    let wanted = deployment.spec.as_ref()?.replicas.unwrap_or(1);
    let ready = deployment
        .status
        .as_ref()
        .and_then(|status| status.ready_replicas)
        .unwrap_or(0);
    let trouble = pods
        .iter()
        .filter(|pod| pod.name_any().starts_with(&format!("{name}-")))
        .find_map(pods::trouble)
        .map(|why| format!(" ({why})"));
    let message = format!(
        "{ready} of {wanted} replicas are ready{}",
        trouble.unwrap_or_default()
    );
    let fix = format!(
        "See why with `kubectl -n {namespace} describe pods -l app.kubernetes.io/component={}` and their logs.",
        component(deployment)
    );
    (ready < wanted.max(1)).then(|| Finding {
        error: ready == 0,
        ..warning("pods", &name, message, fix)
    })
}
