//! `/metrics`, `/healthz` and `/readyz`.

use std::{
    collections::BTreeMap,
    fmt::Display,
    sync::{Arc, Mutex},
};

use axum::{
    Router,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::get,
};
use prometheus_client::{
    collector::Collector,
    registry::{Metric, Registry},
};
use tokio::net::TcpListener;

use crate::{lock, text};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// The metrics of this process.
#[derive(Clone)]
pub struct Metrics(Arc<Mutex<Registry>>);

impl Default for Metrics {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(Registry::with_prefix("decant"))))
    }
}

impl Metrics {
    /// Exports `metric` as `decant_NAME` (a counter as `decant_NAME_total`) and hands it back.
    pub fn register<M: Metric + Clone>(&self, name: &str, help: &str, metric: M) -> M {
        lock(&self.0).register(name, help, metric.clone());
        metric
    }

    /// Exports figures that are worked out at each scrape, under the same prefix.
    pub fn collect(&self, collector: impl Collector) {
        lock(&self.0).register_collector(Box::new(collector));
    }

    pub fn encode(&self) -> Result<String, std::fmt::Error> {
        let mut out = String::new();
        prometheus_client::encoding::text::encode(&mut out, &lock(&self.0))?;
        Ok(out)
    }
}

/// The named conditions behind `/readyz`. The process is ready when all of them are.
#[derive(Clone, Default)]
pub struct Readiness(Arc<Mutex<BTreeMap<Arc<str>, Option<String>>>>);

impl Readiness {
    /// Adds a condition, which is not ready until it is told so.
    pub fn condition(&self, name: &str) -> Condition {
        let condition = Condition {
            all: self.clone(),
            name: name.into(),
        };
        condition.not_ready("starting");
        condition
    }

    /// Whether all is ready, and a line for each condition.
    pub fn report(&self) -> (bool, String) {
        let conditions = lock(&self.0);
        let lines = conditions.iter().map(|(name, trouble)| match trouble {
            None => format!("{name}: ok\n"),
            Some(trouble) => format!("{name}: not ready: {trouble}\n"),
        });
        (conditions.values().all(Option::is_none), lines.collect())
    }
}

#[derive(Clone)]
pub struct Condition {
    all: Readiness,
    name: Arc<str>,
}

impl Condition {
    pub fn ready(&self) {
        lock(&self.all.0).insert(self.name.clone(), None);
    }

    pub fn not_ready(&self, why: impl Display) {
        lock(&self.all.0).insert(self.name.clone(), Some(text::line(&why.to_string())));
    }
}

pub(crate) async fn serve(listener: TcpListener, metrics: Metrics, readiness: Readiness) {
    let metrics = async move || match metrics.encode() {
        Ok(body) => Ok(([(CONTENT_TYPE, OPEN_METRICS)], body)),
        Err(_) => Err(StatusCode::INTERNAL_SERVER_ERROR),
    };
    let readyz = async move || match readiness.report() {
        (true, lines) => (StatusCode::OK, lines),
        (false, lines) => (StatusCode::SERVICE_UNAVAILABLE, lines),
    };
    let routes = Router::new()
        .route("/metrics", get(metrics))
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(readyz));
    if let Err(error) = axum::serve(listener, routes).await {
        tracing::error!(%error, "the HTTP endpoints have stopped");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn readiness_names_what_is_not_ready() {
        let readiness = Readiness::default();
        let (decider, nodes) = (readiness.condition("decider"), readiness.condition("nodes"));
        nodes.ready();
        decider.not_ready("connection\nrefused");
        let lines = "decider: not ready: connection refused\nnodes: ok\n";
        assert_eq!(readiness.report(), (false, lines.to_owned()));
        decider.ready();
        assert!(readiness.report().0);
    }
}
