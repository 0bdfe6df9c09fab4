//! Single calls to the API server. Each has a timeout, a span and a metric, and none is retried here.

use std::time::{Duration, Instant};

use decant_runtime::{
    http::Metrics,
    k8s::{self, Key},
};
use http::{Method, header::CONTENT_TYPE};
use kube::Client;
use prometheus_client::metrics::{
    counter::Counter,
    family::Family,
    histogram::{Histogram, exponential_buckets},
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, field::Empty};

use crate::{
    feed::Kind,
    objects::{Claim, Vm, Vmi},
    preflight::{Lookup, Reads, Storage},
};

const SUBRESOURCES: &str = "subresources.kubevirt.io/v1";
/// The API server gives up on a delete before we do, which bounds how late one can take effect.
const DELETE_TIMEOUT: Duration = k8s::CALL_TIMEOUT.saturating_sub(Duration::from_secs(3));

#[derive(Debug)]
pub enum Failure {
    /// The permit was revoked, so the call was not made.
    Revoked,
    Failed {
        /// The HTTP status, if the API server answered.
        code: Option<u16>,
        message: String,
    },
}

impl Failure {
    pub fn code(&self) -> Option<u16> {
        match self {
            Self::Revoked => None,
            Self::Failed { code, .. } => *code,
        }
    }

    pub fn message(&self) -> &str {
        match self {
            Self::Revoked => "the link to the decider was lost",
            Self::Failed { message, .. } => message,
        }
    }
}

#[derive(Clone)]
pub struct Api {
    client: Client,
    calls: Family<[(&'static str, String); 2], Counter>,
    durations: Family<[(&'static str, &'static str); 1], Histogram>,
    permit: CancellationToken,
}

impl Api {
    pub fn new(client: Client, metrics: &Metrics) -> Self {
        let histogram: fn() -> Histogram = || Histogram::new(exponential_buckets(0.002, 2.5, 11));
        let help = "Calls to the infra cluster's API server, by HTTP status";
        Self {
            client,
            calls: metrics.register("infra_api_calls", help, Family::default()),
            durations: metrics.register(
                "infra_api_call_duration_seconds",
                "How long those calls took",
                Family::new_with_constructor(histogram),
            ),
            permit: CancellationToken::new(),
        }
    }

    /// A handle that starts no call once `permit` is cancelled. A call under way runs to its end,
    /// since dropping it would not stop the server, and the next call could then overtake it.
    pub fn until(&self, permit: CancellationToken) -> Self {
        Self {
            permit,
            ..self.clone()
        }
    }

    /// Reads an object from etcd, past every cache.
    pub async fn get<T: DeserializeOwned>(
        &self,
        kind: Kind,
        key: &Key,
    ) -> Result<Option<T>, Failure> {
        let call = match kind {
            Kind::Vmi => "get VMI",
            Kind::Vm => "get VM",
            Kind::Migration => "get VMIM",
            _ => "get disk",
        };
        match self
            .send(call, Method::GET, path(kind.api_version(), kind, key), None)
            .await
        {
            Ok(body) => serde_json::from_str(&body)
                .map(Some)
                .map_err(|error| Failure::Failed {
                    code: None,
                    message: format!("{call}: {key} is malformed: {error}"),
                }),
            Err(failure) if failure.code() == Some(404) => Ok(None),
            Err(failure) => Err(failure),
        }
    }

    /// Reads all the storage that a VM's preflight depends on.
    pub async fn storage(&self, key: &Key, vm: &Vm) -> Result<Reads, Failure> {
        let mut reads = Reads::default();
        for disk in &vm.disks {
            let own = disk.key(key);
            if let Some(name) = disk.data_source(key) {
                let source = self.lookup(Kind::DataSource, &name).await?;
                reads.data_sources.insert(name, source);
            }
            for name in disk.image(key, &reads).into_iter().chain([own.clone()]) {
                reads
                    .data_volumes
                    .insert(name.clone(), self.lookup(Kind::DataVolume, &name).await?);
                reads
                    .claims
                    .insert(name.clone(), self.lookup(Kind::Claim, &name).await?);
            }
            if let Some(name) = reads.claim(&own).found().and_then(Claim::volume_key) {
                reads
                    .volumes
                    .insert(name.clone(), self.lookup(Kind::Volume, &name).await?);
            }
        }
        Ok(reads)
    }

    async fn lookup<T: DeserializeOwned>(
        &self,
        kind: Kind,
        key: &Key,
    ) -> Result<Lookup<T>, Failure> {
        // These names come from objects that a tenant writes, and must not steer the request to another path.
        let allowed = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '.';
        let plain = |name: &str| name.chars().all(allowed) && !name.starts_with('.');
        if key.name.is_empty() || !plain(&key.name) || !plain(&key.namespace) {
            return Ok(Lookup::Missing);
        }
        match self.get(kind, key).await {
            Ok(object) => Ok(object.map_or(Lookup::Missing, Lookup::Found)),
            Err(failure) if failure.code() == Some(403) => Ok(Lookup::Unknown),
            Err(failure) => Err(failure),
        }
    }

    /// Only `vmiName` is set: KubeVirt refuses a priority from anyone but itself.
    pub async fn create_migration(&self, vmi: &Key, name: &str) -> Result<(), Failure> {
        let kind = Kind::Migration;
        let body = json!({
            "apiVersion": kind.api_version(),
            "kind": "VirtualMachineInstanceMigration",
            "metadata": {"name": name, "labels": {"app.kubernetes.io/managed-by": "decant"}},
            "spec": {"vmiName": vmi.name},
        });
        let path = collection(kind.api_version(), kind, &vmi.namespace);
        self.write("create VMIM", Method::POST, path, body).await
    }

    pub async fn delete_migration(&self, key: &Key, uid: &str) -> Result<(), Failure> {
        self.delete("delete VMIM", Kind::Migration, key, json!({"uid": uid}))
            .await
    }

    /// Deletes a VMI unless it has changed in any way since it was read.
    pub async fn delete_vmi(&self, key: &Key, vmi: &Vmi) -> Result<(), Failure> {
        let unchanged = json!({"uid": vmi.state.uid, "resourceVersion": vmi.resource_version});
        self.delete("delete VMI", Kind::Vmi, key, unchanged).await
    }

    pub async fn start_vm(&self, key: &Key) -> Result<(), Failure> {
        let path = path(SUBRESOURCES, Kind::Vm, key) + "/start";
        self.write("start VM", Method::PUT, path, json!({})).await
    }

    /// KubeVirt refuses unless the mark has this value.
    pub async fn clear_mark(&self, key: &Key, mark: &str) -> Result<(), Failure> {
        let path = path(SUBRESOURCES, Kind::Vmi, key) + "/evacuate/cancel";
        self.write(
            "clear mark",
            Method::PUT,
            path,
            json!({"evacuationNodeName": mark}),
        )
        .await
    }

    /// `patch` is a JSON merge patch.
    pub async fn patch_host(&self, name: &str, patch: Value) -> Result<(), Failure> {
        let path = format!("/api/v1/nodes/{name}?fieldManager=decant");
        self.write("patch Node", Method::PATCH, path, patch).await
    }

    async fn delete(
        &self,
        call: &'static str,
        kind: Kind,
        key: &Key,
        preconditions: Value,
    ) -> Result<(), Failure> {
        let path = format!(
            "{}?timeout={}s",
            path(kind.api_version(), kind, key),
            DELETE_TIMEOUT.as_secs()
        );
        let options =
            json!({"apiVersion": "v1", "kind": "DeleteOptions", "preconditions": preconditions});
        match self.write(call, Method::DELETE, path, options).await {
            Err(failure) if failure.code() == Some(404) => Ok(()),
            result => result,
        }
    }

    async fn write(
        &self,
        call: &'static str,
        method: Method,
        path: String,
        body: Value,
    ) -> Result<(), Failure> {
        self.send(call, method, path.clone(), Some(body)).await?;
        tracing::info!(path, "{call}");
        Ok(())
    }

    async fn send(
        &self,
        call: &'static str,
        method: Method,
        path: String,
        body: Option<Value>,
    ) -> Result<String, Failure> {
        if self.permit.is_cancelled() {
            return Err(Failure::Revoked);
        }
        let span = tracing::info_span!(
            "call",
            otel.name = call,
            otel.kind = "client",
            otel.status_code = Empty,
            http.request.method = %method,
            url.path = path,
        );
        let content_type = match method {
            Method::PATCH => "application/merge-patch+json",
            _ => "application/json",
        };
        let request = http::Request::builder()
            .method(method)
            .uri(path)
            .header(CONTENT_TYPE, content_type)
            .body(
                body.map(|body| body.to_string().into_bytes())
                    .unwrap_or_default(),
            );
        let started = Instant::now();
        let exchange = async {
            self.client
                .request_text(request.map_err(kube::Error::HttpError)?)
                .await
        };
        let result = k8s::call(exchange).instrument(span.clone()).await;
        let code = match &result {
            Ok(_) => "2xx".to_owned(),
            Err(error) => k8s::code(error).map_or("none".to_owned(), |code| code.to_string()),
        };
        if result.is_err() && code != "404" {
            span.record("otel.status_code", "error");
        }
        self.calls
            .get_or_create(&[("call", call.to_owned()), ("code", code)])
            .inc();
        self.durations
            .get_or_create(&[("call", call)])
            .observe(started.elapsed().as_secs_f64());
        result.map_err(|error| Failure::Failed {
            code: k8s::code(&error),
            message: format!("{call}: {}", k8s::describe(&error)),
        })
    }
}

fn collection(api_version: &str, kind: Kind, namespace: &str) -> String {
    let namespace = (!namespace.is_empty()).then_some(namespace);
    k8s::path(api_version, kind.plural(), namespace)
}

fn path(api_version: &str, kind: Kind, key: &Key) -> String {
    format!(
        "{}/{}",
        collection(api_version, kind, &key.namespace),
        key.name
    )
}
