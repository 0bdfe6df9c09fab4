//! `decant enrol` and `decant revoke`. They work on the management cluster, not through the decider.

use std::time::Duration;

use anyhow::anyhow;
use decant_runtime::{
    identity::Identity,
    k8s, lease,
    pki::{self, Bundle},
    revocation,
};
use jiff::Timestamp;
use k8s_openapi::api::{apps::v1::Deployment, coordination::v1::Lease, core::v1::Secret};
use kube::{Api, Client, api::ListParams};
use serde_json::json;

use crate::{
    args::{Enrol, Global},
    failure::{Failure, Result, note},
    pods,
    screen::Screen,
    words,
};

pub async fn enrol(global: &Global, screen: &Screen, args: Enrol) -> Result {
    let identity = &args.identity;
    let is_person = matches!(identity, Identity::Operator(_) | Identity::Viewer(_));
    if !is_person && args.dir.is_none() && args.secret.is_none() {
        return Err(Failure::Usage(format!(
            "say where the certificate of {identity} goes: --dir DIR or --secret NAME"
        )));
    }
    let namespace = global.decider_namespace()?;
    let cluster = global.current_cluster();
    let client = cluster.client().await?;
    let bundle = issue(&client, &namespace, &args).await?;
    if let Some(name) = &args.secret {
        let mut secret = bundle.to_secret(&namespace, name);
        // It is for another cluster, where `kubectl apply -n` says where it goes.
        secret.metadata.namespace = None;
        return screen.document(serde_json::to_value(secret).map_err(anyhow::Error::from)?);
    }
    let mut addresses = global.addresses()?;
    if global.lacks_address()? {
        addresses.clear();
    }
    let cluster = cluster.resolved()?;
    let place = match (&addresses[..], &cluster.context) {
        ([], Some(context)) => format!("in {namespace} of the context {context}"),
        ([], None) => format!("in {namespace}"),
        _ => format!("at {}", words::list(addresses.clone())),
    };
    let dir = match &args.dir {
        Some(dir) => bundle.write_dir(dir).map(|()| dir.clone())?,
        None => global.remember(&bundle, &addresses, &namespace, cluster)?,
    };
    let expiry = bundle.certificate()?.not_after;
    if !screen.is_for_people() {
        return screen.document(json!({"identity": identity.to_string(), "dir": dir.to_string_lossy(), "expiry": expiry}));
    }
    let until = screen.clock(expiry, Timestamp::now());
    let mut lines = screen.paragraph(format!(
        "Enrolled {identity} until {until}, in {}.",
        dir.display()
    ));
    if args.dir.is_none() {
        lines.extend(screen.paragraph(format!(
            "From now on decant uses it, with the decider {place}."
        )));
    }
    screen.print(&lines)
}

async fn issue(client: &Client, namespace: &str, args: &Enrol) -> anyhow::Result<Bundle> {
    let is_first = !has_ca(client, namespace).await?;
    let authority = pki::load_or_create(client, namespace).await?;
    if is_first && !expects_ca(client, namespace).await {
        note(&format!(
            "there was no CA in {namespace}, so one was made; a decider that runs with --tls-dir does not trust it"
        ));
    }
    let issue = || {
        authority.issue(
            &args.identity,
            &args.dns_name,
            args.lifetime,
            Timestamp::now(),
        )
    };
    let bundle = issue()?;
    let (certificate, is_revoked) = (bundle.certificate()?, std::cell::Cell::new(false));
    revocation::update(client, namespace, |list| {
        is_revoked.set(list.refuses(&certificate))
    })
    .await?;
    if !is_revoked.get() {
        return Ok(bundle);
    }
    // Certificates are told apart by the second in which they start, and a revoked one may have this one.
    tokio::time::sleep(Duration::from_secs(1)).await;
    let bundle = issue()?;
    let certificate = bundle.certificate()?;
    revocation::update(client, namespace, |list| list.admit(&certificate)).await?;
    note(&format!(
        "{} was revoked; this certificate is admitted, and its earlier ones stay refused",
        args.identity
    ));
    Ok(bundle)
}

/// Whether a decider is installed that will take up the built-in CA once it has started.
async fn expects_ca(client: &Client, namespace: &str) -> bool {
    let api = Api::<Deployment>::namespaced(client.clone(), namespace);
    let listed = k8s::call(api.list(&ListParams::default().labels(pods::DECIDERS))).await;
    let deployments = listed.map(|list| list.items).unwrap_or_default();
    deployments
        .into_iter()
        .filter_map(|it| it.spec?.template.spec?.containers.into_iter().next()?.args)
        .any(|args| !args.iter().any(|arg| arg.starts_with("--tls-dir")))
}

async fn has_ca(client: &Client, namespace: &str) -> anyhow::Result<bool> {
    let api = Api::<Secret>::namespaced(client.clone(), namespace);
    let secret = k8s::call(api.get_opt(pki::CA_SECRET)).await.map_err(|error| {
        anyhow!(
            "cannot read the Secret {namespace}/{}: {}; use an administrator's kubeconfig for the management cluster",
            pki::CA_SECRET,
            k8s::describe(&error)
        )
    })?;
    Ok(secret.is_some())
}

pub async fn revoke(global: &Global, screen: &Screen, identity: Identity) -> Result {
    if identity == Identity::Decider {
        return Err(Failure::Usage("agents do not read the list of revocations, so the decider cannot be revoked; replace the CA instead".into()));
    }
    let namespace = global.decider_namespace()?;
    let client = global.cluster()?.client().await?;
    // An agent's cluster has a namespace of the same name, where nobody would read the list.
    let leases = Api::<Lease>::namespaced(client.clone(), &namespace);
    if let Ok(None) = k8s::call(leases.get_opt(lease::DECIDERS)).await {
        return Err(Failure::Error(format!(
            "no decider has run in {namespace} of this cluster, so nothing was revoked; check --kubeconfig and --namespace"
        )));
    }
    let changed =
        revocation::update(&client, &namespace, |list| list.revoke(identity.clone())).await?;
    if !screen.is_for_people() {
        return screen.document(json!({"identity": identity.to_string(), "changed": changed}));
    }
    screen.print(&screen.paragraph(match changed {
        true => format!("Revoked {identity}. Enrolling it again admits the new certificate alone."),
        false => format!("{identity} was already revoked."),
    }))
}
