//! The span exporter that the `OTEL_*` variables ask for: OTLP over gRPC, or over HTTP.

use std::time::Duration;

use anyhow::{Context, bail};
use http_body_util::{BodyExt, Full, Limited};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use opentelemetry_http::{Bytes, HttpClient, HttpError, Request, Response};
use opentelemetry_otlp::{
    Protocol, SpanExporter, WithExportConfig, WithHttpConfig, WithTonicConfig,
};
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};
use tokio::runtime::Handle;
use tonic::transport::{Certificate, ClientTlsConfig};

use crate::flags::variable;

/// OpenTelemetry's default.
const HTTP_TIMEOUT: Duration = Duration::from_secs(10);
const ANSWER_BYTES: usize = 64 * 1024;

/// `None` if traces are off.
pub(super) fn exporter() -> anyhow::Result<Option<SpanExporter>> {
    let is = |name, value| variable(name).is_some_and(|set| set.eq_ignore_ascii_case(value));
    if is("OTEL_SDK_DISABLED", "true") || is("OTEL_TRACES_EXPORTER", "none") {
        return Ok(None);
    }
    let Some(endpoint) = setting("ENDPOINT") else {
        return Ok(None);
    };
    let is_tls = endpoint.starts_with("https://");
    let ca = match setting("CERTIFICATE") {
        Some(file) if is_tls => {
            Some(std::fs::read(file).context("cannot read OTEL_EXPORTER_OTLP_CERTIFICATE")?)
        }
        _ => None,
    };
    let protocol = setting("PROTOCOL").map(|name| name.to_ascii_lowercase());
    let built = match protocol.as_deref() {
        None | Some("grpc") => {
            let builder = SpanExporter::builder().with_tonic();
            let tls = ClientTlsConfig::new();
            match ca {
                Some(ca) => builder.with_tls_config(tls.ca_certificate(Certificate::from_pem(ca))),
                None if is_tls => builder.with_tls_config(tls.with_enabled_roots()),
                None => builder,
            }
            .build()
        }
        // A collector takes both encodings on the same port.
        Some("http/protobuf" | "http/json") => SpanExporter::builder()
            .with_http()
            .with_protocol(Protocol::HttpBinary)
            .with_http_client(Http::new(is_tls, ca)?)
            .build(),
        Some(other) => bail!(
            "traces cannot be sent as {other}; set OTEL_EXPORTER_OTLP_PROTOCOL to grpc or http/protobuf"
        ),
    };
    built
        .map(Some)
        .context("check the OTEL_EXPORTER_OTLP_* variables")
}

fn setting(name: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}"))
        .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

/// The SDK exports from a thread without a reactor, so each request runs on the service's runtime.
#[derive(Debug)]
struct Http {
    client: Client<HttpsConnector<HttpConnector>, Full<Bytes>>,
    runtime: Handle,
}

impl Http {
    fn new(is_tls: bool, ca: Option<Vec<u8>>) -> anyhow::Result<Self> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match ca {
            Some(pem) => CertificateDer::pem_slice_iter(&pem).flatten().collect(),
            None if is_tls => rustls_native_certs::load_native_certs().certs,
            None => Vec::new(),
        });
        if is_tls && roots.is_empty() {
            bail!(
                "no CA to check the collector with; name a PEM file in OTEL_EXPORTER_OTLP_CERTIFICATE"
            );
        }
        let tls = ClientConfig::builder_with_provider(crate::tls::provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        let connector = HttpsConnectorBuilder::new()
            .with_tls_config(tls)
            .https_or_http()
            .enable_http1()
            .build();
        Ok(Self {
            client: Client::builder(TokioExecutor::new()).build(connector),
            runtime: Handle::current(),
        })
    }
}

#[tonic::async_trait]
impl HttpClient for Http {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let client = self.client.clone();
        let exchange = async move {
            let (head, body) = client.request(request.map(Full::new)).await?.into_parts();
            let body = Limited::new(body, ANSWER_BYTES).collect().await?;
            Ok(Response::from_parts(head, body.to_bytes()))
        };
        let limited = async { tokio::time::timeout(HTTP_TIMEOUT, exchange).await };
        self.runtime.spawn(limited).await??
    }
}
