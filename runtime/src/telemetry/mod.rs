//! Logs and traces.
//!
//! Traces go out by OTLP when an `OTEL_EXPORTER_OTLP_*ENDPOINT` is set. They pass through
//! a bounded queue on a thread of its own, so a dead collector costs spans and no time. Every log
//! line is made [safe](crate::text) on its way out, whoever wrote its fields.

mod filter;
mod otlp;

use std::{
    cell::Cell,
    io::Write,
    sync::OnceLock,
    time::{Duration, SystemTime},
};

use opentelemetry::{
    Context, KeyValue,
    trace::{
        Link, Span as _, SpanBuilder, SpanContext, SpanId, TraceContextExt, TraceFlags, TraceId,
        TraceState, TracerProvider,
    },
};
use opentelemetry_sdk::{
    Resource,
    trace::{IdGenerator, RandomIdGenerator, SdkTracerProvider},
};
use tracing::{Level, Span, field::Empty};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::{Layer, filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

use crate::{
    flags::{LogFormat, variable},
    text,
};

/// How long a dead collector can delay the exit.
const FLUSH_LIMIT: Duration = Duration::from_secs(1);

static PROVIDER: OnceLock<SdkTracerProvider> = OnceLock::new();

pub(crate) fn init(service: &str, format: LogFormat) -> anyhow::Result<()> {
    let filter = filter::parse(&variable("RUST_LOG").unwrap_or_default())?;
    let logs = tracing_subscriber::fmt::layer()
        .with_ansi(false)
        .with_writer(|| SafeLines);
    let logs = match format {
        LogFormat::Text => logs.with_target(false).boxed(),
        LogFormat::Json => logs.json().flatten_event(true).boxed(),
    };
    let traces = provider(service)?.map(|provider| {
        tracing_opentelemetry::layer()
            .with_tracer(PROVIDER.get_or_init(|| provider).tracer("decant"))
            .with_location(false)
            .with_threads(false)
            .with_tracked_inactivity(false)
            .with_filter(Targets::new().with_target("decant", Level::INFO))
    });
    Ok(tracing_subscriber::registry()
        .with(logs.with_filter(filter))
        .with(traces)
        .try_init()?)
}

pub(crate) fn flush() {
    if let Some(provider) = PROVIDER.get() {
        let _ = provider.shutdown_with_timeout(FLUSH_LIMIT);
    }
}

fn provider(service: &str) -> anyhow::Result<Option<SdkTracerProvider>> {
    let Some(exporter) = otlp::exporter()? else {
        return Ok(None);
    };
    let mut resource = Resource::builder();
    let named = variable("OTEL_RESOURCE_ATTRIBUTES").is_some_and(|a| a.contains("service.name="));
    if !named && variable("OTEL_SERVICE_NAME").is_none() {
        resource = resource.with_service_name(service.to_owned());
    }
    let provider = SdkTracerProvider::builder()
        .with_batch_exporter(exporter)
        .with_id_generator(GivenIds)
        .with_resource(resource.build());
    Ok(Some(provider.build()))
}

/// Standard error. The subscriber hands over one whole event per write.
struct SafeLines;

impl Write for SafeLines {
    fn write(&mut self, event: &[u8]) -> std::io::Result<usize> {
        let line = text::clean(String::from_utf8_lossy(event).trim_end(), usize::MAX) + "\n";
        std::io::stderr().write_all(line.as_bytes())?;
        Ok(event.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// A span called `name` beneath a W3C `traceparent`. Log lines inside it carry `trace_id`, whether
/// or not traces are exported. An unreadable `traceparent` gives a span without a parent.
pub fn span(name: &str, traceparent: &str) -> Span {
    let span = tracing::info_span!(parent: None, "trace", otel.name = name, trace_id = Empty);
    set_parent(&span, traceparent);
    span
}

/// Like [`span`], for a span of the caller's own that declares `trace_id = tracing::field::Empty`
/// and has not been entered yet.
pub fn set_parent(span: &Span, traceparent: &str) {
    if let Some(parent) = SpanIds::from_traceparent(traceparent) {
        span.record(
            "trace_id",
            tracing::field::display(TraceId::from(parent.trace)),
        );
        // Fails only while traces are off.
        let _ = span.set_parent(parent.context());
    }
}

/// Names one span of one trace. Neither ID may be zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SpanIds {
    pub trace: u128,
    pub span: u64,
}

impl SpanIds {
    pub fn traceparent(self) -> String {
        format!("00-{:032x}-{:016x}-01", self.trace, self.span)
    }

    pub fn from_traceparent(text: &str) -> Option<Self> {
        let ["00", trace, span, _flags] = *text.split('-').collect::<Vec<_>>() else {
            return None;
        };
        let ids = Self {
            trace: u128::from_str_radix(trace, 16).ok()?,
            span: u64::from_str_radix(span, 16).ok()?,
        };
        (trace.len() == 32 && span.len() == 16 && ids.trace != 0 && ids.span != 0).then_some(ids)
    }

    fn link(self) -> Link {
        Link::with_context(self.context().span().span_context().clone())
    }

    fn context(self) -> Context {
        Context::new().with_remote_span_context(SpanContext::new(
            self.trace.into(),
            self.span.into(),
            TraceFlags::SAMPLED,
            true,
            TraceState::NONE,
        ))
    }
}

/// A span that is over, with IDs of the caller's choosing: it may have begun in another process.
#[derive(Clone, Debug)]
pub struct FinishedSpan {
    pub name: String,
    pub ids: SpanIds,
    /// The parent's span ID; none for the root.
    pub parent: Option<u64>,
    pub start: SystemTime,
    pub end: SystemTime,
    pub attributes: Vec<(&'static str, String)>,
    /// Spans of other traces that belong with it.
    pub links: Vec<SpanIds>,
    /// Why it failed, if it did.
    pub error: Option<String>,
}

impl FinishedSpan {
    /// Queues the span for the collector, if there is one. Never blocks.
    pub fn export(self) {
        let Some(provider) = PROVIDER.get() else {
            return;
        };
        let parent = self
            .parent
            .map(|span| SpanIds { span, ..self.ids }.context());
        GIVEN.set(Some(self.ids));
        let mut span = SpanBuilder::from_name(self.name)
            .with_start_time(self.start)
            .with_links(self.links.into_iter().map(SpanIds::link).collect())
            .with_attributes(
                self.attributes
                    .into_iter()
                    .map(|(k, v)| KeyValue::new(k, v)),
            )
            .start_with_context(&provider.tracer("decant"), &parent.unwrap_or_default());
        GIVEN.set(None);
        if let Some(error) = self.error {
            span.set_status(opentelemetry::trace::Status::error(error));
        }
        span.end_with_timestamp(self.end);
    }
}

thread_local! {
    /// The SDK takes IDs from its generator only, so [`FinishedSpan::export`] leaves them here.
    static GIVEN: Cell<Option<SpanIds>> = const { Cell::new(None) };
}

#[derive(Debug)]
struct GivenIds;

impl IdGenerator for GivenIds {
    fn new_trace_id(&self) -> TraceId {
        let random = || RandomIdGenerator::default().new_trace_id();
        GIVEN.get().map_or_else(random, |ids| ids.trace.into())
    }

    fn new_span_id(&self) -> SpanId {
        let random = || RandomIdGenerator::default().new_span_id();
        GIVEN.get().map_or_else(random, |ids| ids.span.into())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_traceparent_reads_back_and_a_cut_one_is_refused(
            trace in 1u128..,
            span in 1u64..,
            cut in 0..52usize,
        ) {
            let ids = SpanIds { trace, span };
            prop_assert_eq!(SpanIds::from_traceparent(&ids.traceparent()), Some(ids));
            prop_assert_eq!(SpanIds::from_traceparent(&ids.traceparent()[..cut]), None);
        }
    }
}
