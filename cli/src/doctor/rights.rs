//! Asks the API server whether each program's ServiceAccount has the rights that the charts grant.

use std::collections::BTreeMap;

use anyhow::{Context, anyhow};
use decant_proto::v1::Finding;
use decant_runtime::k8s;
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::{
    apps::v1::Deployment,
    authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec},
    rbac::v1::PolicyRule,
};
use kube::{Api, Client, ResourceExt, api::PostParams};

use super::finding::{error, warning};
use crate::words;

/// The charts make their Roles from the same file.
const RIGHTS: &str = include_str!("../../../deploy/charts/common/rights.yaml");
const REVIEWS_AT_ONCE: usize = 8;

#[derive(serde::Deserialize)]
struct Set {
    /// What is lost without these rules. Absent if the program cannot work without them.
    without: Option<String>,
    rules: Vec<PolicyRule>,
}

/// Which of the programs a Deployment runs.
pub fn component(deployment: &Deployment) -> &str {
    deployment
        .labels()
        .get("app.kubernetes.io/component")
        .map_or("", String::as_str)
}

/// What a cluster has, on which it depends how much a missing right matters.
#[derive(Clone, Copy)]
pub struct InUse {
    pub cluster_api: bool,
    pub maintenances: bool,
}

pub async fn check(
    client: &Client,
    deployment: &Deployment,
    namespace: &str,
    in_use: InUse,
) -> Vec<Finding> {
    let name = deployment.name_any();
    let fix = "Run doctor with the right to create SubjectAccessReviews.";
    let unchecked = |cause: anyhow::Error| {
        vec![warning(
            "rights",
            &name,
            format!("not checked: {cause:#}"),
            fix,
        )]
    };
    review(client, deployment, namespace, in_use)
        .await
        .unwrap_or_else(unchecked)
}

async fn review(
    client: &Client,
    deployment: &Deployment,
    namespace: &str,
    in_use: InUse,
) -> anyhow::Result<Vec<Finding>> {
    let sets: BTreeMap<String, Set> = serde_saphyr::from_str(RIGHTS)?;
    let pod = deployment
        .spec
        .as_ref()
        .and_then(|spec| spec.template.spec.as_ref())
        .context("it has no pod")?;
    let account = pod.service_account_name.as_deref().unwrap_or("default");
    let args: Vec<_> = pod
        .containers
        .iter()
        .flat_map(|c| c.args.iter().flatten())
        .flat_map(|arg| arg.splitn(2, '='))
        .collect();
    let mut findings = Vec::new();
    let mut needed = needed(component(deployment), &args, namespace);
    needed.retain(|(name, _)| in_use.cluster_api || *name != "cluster-api");
    for (name, scope) in needed {
        let set = sets
            .get(name)
            .with_context(|| format!("no rights are listed for {name}"))?;
        let reviews = stream::iter(set.rules.iter().flat_map(|rule| requests(rule, scope))).map(
            async |request| {
                let words = describe(&request);
                anyhow::Ok(
                    (!is_allowed(client, namespace, account, request).await?).then_some(words),
                )
            },
        );
        let refused: Vec<_> = reviews
            .buffered(REVIEWS_AT_ONCE)
            .try_filter_map(async |r| Ok(r))
            .try_collect()
            .await?;
        if refused.is_empty() {
            continue;
        }
        let place = scope.map_or("cluster-wide".into(), |namespace| format!("in {namespace}"));
        let message = format!("may not {} {place}", words::list(refused));
        let fix = "Run `helm upgrade` to restore the chart's Roles and bindings.";
        findings.push(match &set.without {
            // The charts leave these out by default, so they have a check of their own.
            Some(loss) if name == "maintenance" => Finding {
                error: in_use.maintenances,
                ..warning(
                    name,
                    account,
                    format!("{message}, so {loss}"),
                    "To have Decant drain hosts itself, run `helm upgrade` with `--set maintenance.enabled=true`.",
                )
            },
            Some(loss) => warning("rights", account, format!("{message}, so {loss}"), fix),
            None => error("rights", account, message, fix),
        });
    }
    Ok(findings)
}

/// The sets of rights that a program needs with these arguments, each in a namespace or everywhere.
fn needed<'a>(
    component: &str,
    args: &[&'a str],
    namespace: &'a str,
) -> Vec<(&'static str, Option<&'a str>)> {
    let scopes = |flag| {
        let named: Vec<_> = args
            .windows(2)
            .filter(|pair| pair[0] == flag)
            .map(|pair| Some(pair[1]))
            .collect();
        if named.is_empty() { vec![None] } else { named }
    };
    let mut sets = match component {
        "decider" => vec![
            ("store", Some(namespace)),
            ("policies", None),
            ("cluster-api", None),
        ],
        "actuator-infra" => {
            let scopes = scopes("--watch-namespace");
            let hosts = (scopes == [None]).then_some([
                ("hosts", None),
                ("room", None),
                ("maintenance", None),
            ]);
            scopes
                .into_iter()
                .flat_map(|scope| [("vms", scope), ("disks", scope)])
                .chain(hosts.into_iter().flatten())
                .collect()
        }
        "actuator-guest" if args.contains(&"--discover") => scopes("--discover-namespace")
            .into_iter()
            .map(|scope| ("discover", scope))
            .collect(),
        "actuator-guest" => vec![("drain", None)],
        _ => Vec::new(),
    };
    if component == "decider" && !args.contains(&"--tls-dir") {
        sets.push(("authority", Some(namespace)));
    }
    if args.contains(&"--tls-secret") {
        sets.push(("renewal", Some(namespace)));
    }
    sets
}

fn requests(rule: &PolicyRule, namespace: Option<&str>) -> Vec<ResourceAttributes> {
    let names = rule.resource_names.as_ref().map_or(vec![None], |names| {
        names.iter().cloned().map(Some).collect()
    });
    let mut requests = Vec::new();
    for path in rule.resources.iter().flatten() {
        let (resource, subresource) = path
            .split_once('/')
            .map_or((path.as_str(), None), |(r, s)| (r, Some(s)));
        for verb in &rule.verbs {
            requests.extend(names.iter().map(|name| ResourceAttributes {
                group: rule.api_groups.iter().flatten().next().cloned(),
                resource: Some(resource.into()),
                subresource: subresource.map(Into::into),
                verb: Some(verb.clone()),
                name: name.clone(),
                namespace: namespace.map(Into::into),
                ..ResourceAttributes::default()
            }));
        }
    }
    requests
}

fn describe(request: &ResourceAttributes) -> String {
    let path: Vec<_> = [&request.resource, &request.subresource, &request.name]
        .into_iter()
        .flatten()
        .cloned()
        .collect();
    format!(
        "{} {}",
        request.verb.as_deref().unwrap_or_default(),
        path.join("/")
    )
}

async fn is_allowed(
    client: &Client,
    namespace: &str,
    account: &str,
    request: ResourceAttributes,
) -> anyhow::Result<bool> {
    let spec = SubjectAccessReviewSpec {
        user: Some(format!("system:serviceaccount:{namespace}:{account}")),
        groups: Some(vec![
            "system:authenticated".into(),
            "system:serviceaccounts".into(),
            format!("system:serviceaccounts:{namespace}"),
        ]),
        resource_attributes: Some(request),
        ..SubjectAccessReviewSpec::default()
    };
    let review = SubjectAccessReview {
        spec,
        ..SubjectAccessReview::default()
    };
    let answer = k8s::call(Api::all(client.clone()).create(&PostParams::default(), &review)).await;
    Ok(answer
        .map_err(|e| anyhow!(k8s::describe(&e)))?
        .status
        .is_some_and(|status| status.allowed))
}
