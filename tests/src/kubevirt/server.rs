//! The stand-in's HTTPS server, and its registration with the API server.

use std::{net::SocketAddr, sync::Arc};

use anyhow::Result;
use axum::{
    Json, Router,
    body::Bytes,
    extract::{Path, State},
    http::HeaderMap,
    response::Response,
    routing::{get, post, put},
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
    service::TowerToHyperService,
};
use rustls::{ServerConfig, crypto::aws_lc_rs, pki_types::PrivateKeyDer};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use super::{
    Namespaces, admission,
    subresources::{self, Call, GROUP},
};
use crate::{Cluster, Object, cluster::CERTIFICATE, kind};

pub(super) async fn start(
    cluster: &Cluster,
    namespaces: &Namespaces,
    is_upstream: bool,
) -> Result<()> {
    let api = format!("/apis/{GROUP}/v1");
    let router = Router::new()
        .route("/admit/{hook}", post(admit))
        .route(&api, get(discover))
        .route(
            &format!("{api}/namespaces/{{namespace}}/{{resource}}/{{name}}/{{*action}}"),
            put(act),
        )
        .with_state(namespaces.clone());
    let addr = cluster.serve_https(router).await?;

    for (kind, configuration) in admission::configurations(&format!("https://{addr}"), is_upstream)
    {
        cluster.create(kind, "", configuration).await?;
    }
    match is_upstream {
        true => Ok(()),
        false => register_subresources(cluster, addr).await,
    }
}

/// Has the API server pass `subresources.kubevirt.io` on to `addr`.
pub(crate) async fn register_subresources(cluster: &Cluster, addr: SocketAddr) -> Result<()> {
    // Endpoints may not hold a loopback address, but an ExternalName may.
    cluster.add_namespace("kubevirt").await?;
    let service = json!({"metadata": {"name": "virt-api"}, "spec": {"type": "ExternalName", "externalName": "127.0.0.1"}});
    cluster.create(kind::SERVICE, "kubevirt", service).await?;
    let name = format!("v1.{GROUP}");
    let spec = json!({
        "group": GROUP, "version": "v1", "groupPriorityMinimum": 1000, "versionPriority": 15,
        "service": {"namespace": "kubevirt", "name": "virt-api", "port": addr.port()},
        "insecureSkipTLSVerify": true,
    });
    cluster
        .create(
            kind::API_SERVICE,
            "",
            json!({"metadata": {"name": name}, "spec": spec}),
        )
        .await?;
    cluster
        .wait(kind::API_SERVICE, "", &name, |service| {
            service.is("Available")
        })
        .await
        .map(drop)
}

impl Cluster {
    /// Serves a webhook on loopback until the cluster stops. [`crate::cluster::ca_bundle`] trusts it.
    pub async fn serve_https(&self, router: Router) -> Result<SocketAddr> {
        let key = PrivateKeyDer::Pkcs8(CERTIFICATE.signing_key.serialize_der().into());
        let tls = ServerConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()))
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![CERTIFICATE.cert.der().clone()], key)?;
        let tls = TlsAcceptor::from(Arc::new(tls));
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let addr = listener.local_addr()?;
        self.spawn(async move {
            loop {
                let (stream, _) = listener.accept().await?;
                let _ = stream.set_nodelay(true);
                let (handshake, service) =
                    (tls.accept(stream), TowerToHyperService::new(router.clone()));
                tokio::spawn(async move {
                    let stream = TokioIo::new(handshake.await.ok()?);
                    auto::Builder::new(TokioExecutor::new())
                        .serve_connection(stream, service)
                        .await
                        .ok()
                });
            }
        });
        Ok(addr)
    }
}

async fn admit(
    State(namespaces): State<Namespaces>,
    Path(hook): Path<String>,
    Json(review): Json<Value>,
) -> Json<Value> {
    let request = &review["request"];
    let mut response = match namespaces.get(request.text("/namespace")) {
        Some(space) => admission::admit(&space, &hook, request)
            .await
            .unwrap_or_else(|error| admission::deny(400, format!("{error:#}"))),
        None => admission::allow(),
    };
    response["uid"] = request["uid"].clone();
    Json(
        json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}),
    )
}

async fn discover() -> Json<Value> {
    let names = [
        "virtualmachines/start",
        "virtualmachines/stop",
        "virtualmachines/restart",
        "virtualmachineinstances/evacuate/cancel",
    ];
    let resources = names.map(|name| json!({"name": name, "singularName": "", "namespaced": true, "kind": "", "verbs": []}));
    Json(
        json!({"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": format!("{GROUP}/v1"), "resources": resources}),
    )
}

async fn act(
    State(namespaces): State<Namespaces>,
    Path((namespace, resource, name, action)): Path<(String, String, String, String)>,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let Some(space) = namespaces.get(&namespace) else {
        return subresources::no_route();
    };
    let body = serde_json::from_slice(&body).unwrap_or_default();
    let call = Call {
        resource,
        name,
        action,
        headers,
        body,
    };
    call.answer(&space)
        .await
        .unwrap_or_else(|error| subresources::internal(&format!("{error:#}")))
}
