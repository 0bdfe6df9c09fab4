//! The decider's metrics. Labels are infra clusters, which the operator names, and closed sets of words.

use std::fmt;

use decant_core::{
    Written,
    record::{Phase, Record},
};
use jiff::SignedDuration;
use prometheus_client::metrics::{counter::Counter, family::Family, histogram::Histogram};

use super::gauges::Gauges;

pub type Labels = Vec<(&'static str, String)>;

const SECONDS: [f64; 12] = [
    0.1, 1.0, 5.0, 15.0, 30.0, 60.0, 120.0, 300.0, 600.0, 900.0, 1800.0, 7200.0,
];

#[derive(Clone)]
pub struct Metrics {
    finished: Family<Labels, Counter>,
    fallbacks: Family<Labels, Counter>,
    writes: Family<Labels, Counter>,
    phases: Family<Labels, Histogram, fn() -> Histogram>,
    pub gauges: Gauges,
}

pub fn labels<const N: usize>(pairs: [(&'static str, &dyn fmt::Display); N]) -> Labels {
    pairs.map(|(name, value)| (name, value.to_string())).into()
}

impl Metrics {
    pub fn register(registry: &decant_runtime::http::Metrics) -> Self {
        let histogram: fn() -> Histogram = || Histogram::new(SECONDS);
        let metrics = Self {
            finished: registry.register(
                "evacuations_finished",
                "Evacuations that have ended",
                Family::default(),
            ),
            fallbacks: registry.register(
                "fallbacks",
                "Evacuations that gave up on migrating",
                Family::default(),
            ),
            writes: registry.register(
                "store_writes",
                "Writes of Evacuation objects",
                Family::default(),
            ),
            phases: registry.register(
                "phase_duration_seconds",
                "How long phases took",
                Family::new_with_constructor(histogram),
            ),
            gauges: Gauges::default(),
        };
        for result in ["ok", "conflict", "error"] {
            // Prometheus's increase() misses the first error of a series that did not exist before.
            metrics
                .writes
                .get_or_create(&labels([("result", &result)]))
                .inc_by(0);
        }
        registry.collect(metrics.gauges.clone());
        metrics
    }

    pub fn count_write(&self, written: &Written) {
        let result = match written {
            Written::Stored => "ok",
            Written::Conflict(_) => "conflict",
            Written::Failed => "error",
        };
        self.writes
            .get_or_create(&labels([("result", &result)]))
            .inc();
    }

    pub fn count_change(&self, before: Option<&Record>, Record { spec, status, .. }: &Record) {
        if status.phase.is_final() && before.is_none_or(Record::is_active) {
            self.finished
                .get_or_create(&labels([("infra", &spec.infra), ("phase", &status.phase)]))
                .inc();
        }
        if let Some(fallback) = status
            .fallback
            .as_ref()
            .filter(|_| before.is_none_or(|before| before.status.fallback.is_none()))
        {
            self.fallbacks
                .get_or_create(&labels([
                    ("infra", &spec.infra),
                    ("cause", &fallback.cause),
                ]))
                .inc();
        }
    }

    pub fn observe_phase(&self, (phase, took): (Phase, SignedDuration)) {
        self.phases
            .get_or_create(&labels([("phase", &phase)]))
            .observe(took.as_secs_f64());
    }
}
