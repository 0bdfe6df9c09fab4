//! A real OTLP receiver that keeps the spans it is sent.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use anyhow::Result;
use axum::{Router, body::Bytes, routing::post};
use opentelemetry_proto::tonic::{
    collector::trace::v1::{
        ExportTraceServiceRequest, ExportTraceServiceResponse,
        trace_service_server::{TraceService, TraceServiceServer},
    },
    common::v1::{KeyValue, any_value},
};
use prost::Message;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;
use tonic::{
    Request, Response, Status,
    transport::{Server, server::TcpIncoming},
};

/// IDs are in hex. A root's `parent` is empty.
#[derive(Clone, Debug)]
pub struct Span {
    pub service: String,
    pub name: String,
    pub trace: String,
    pub id: String,
    pub parent: String,
    /// Those that are strings.
    pub attributes: BTreeMap<String, String>,
    /// The IDs of the spans that it links.
    pub links: Vec<String>,
    /// The message of its error status.
    pub error: String,
    pub nanoseconds: u64,
}

pub struct Collector {
    pub addr: SocketAddr,
    spans: Spans,
    _server: AbortOnDropHandle<()>,
}

#[derive(Clone, Default)]
struct Spans(Arc<Mutex<Vec<Span>>>);

impl Collector {
    pub async fn start() -> Result<Self> {
        let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into())?;
        let (addr, spans) = (incoming.local_addr()?, Spans::default());
        let server = Server::builder().add_service(TraceServiceServer::new(spans.clone()));
        let server = tokio::spawn(async { drop(server.serve_with_incoming(incoming).await) });
        Ok(Self {
            addr,
            spans,
            _server: AbortOnDropHandle::new(server),
        })
    }

    /// One that takes `http/protobuf`, and no gRPC.
    pub async fn start_http() -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let (addr, spans) = (listener.local_addr()?, Spans::default());
        let kept = spans.clone();
        let export = async move |body: Bytes| {
            let request = ExportTraceServiceRequest::decode(body).unwrap_or_default();
            let _ = kept.export(Request::new(request)).await;
        };
        let routes = Router::new().route("/v1/traces", post(export));
        let server = tokio::spawn(async { drop(axum::serve(listener, routes).await) });
        Ok(Self {
            addr,
            spans,
            _server: AbortOnDropHandle::new(server),
        })
    }

    pub fn spans(&self) -> Vec<Span> {
        self.spans.0.lock().unwrap().clone()
    }
}

#[tonic::async_trait]
impl TraceService for Spans {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        for batch in request.into_inner().resource_spans {
            let mut resource = strings(batch.resource.unwrap_or_default().attributes);
            let service = resource.remove("service.name").unwrap_or_default();
            let spans = batch.scope_spans.into_iter().flat_map(|scope| scope.spans);
            self.0.lock().unwrap().extend(spans.map(|span| {
                Span {
                    service: service.clone(),
                    name: span.name,
                    trace: crate::hex(&span.trace_id),
                    id: crate::hex(&span.span_id),
                    parent: crate::hex(&span.parent_span_id),
                    attributes: strings(span.attributes),
                    links: span
                        .links
                        .iter()
                        .map(|it| crate::hex(&it.span_id))
                        .collect(),
                    error: span.status.unwrap_or_default().message,
                    nanoseconds: span
                        .end_time_unix_nano
                        .saturating_sub(span.start_time_unix_nano),
                }
            }));
        }
        Ok(Response::new(ExportTraceServiceResponse::default()))
    }
}

fn strings(attributes: Vec<KeyValue>) -> BTreeMap<String, String> {
    let string = |attribute: KeyValue| match attribute.value?.value? {
        any_value::Value::StringValue(text) => Some((attribute.key, text)),
        _ => None,
    };
    attributes.into_iter().filter_map(string).collect()
}
