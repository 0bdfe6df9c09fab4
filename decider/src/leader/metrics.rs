//! The decider's metrics. Labels are infra clusters, which the operator names, and closed sets of words.

use std::fmt;

use decant_core::{
    InfraName, Written,
    record::{FallbackCause, Phase, Record},
};
use jiff::SignedDuration;
use prometheus_client::metrics::{counter::Counter, family::Family, histogram::Histogram};

use super::gauges::Gauges;

pub type Labels = Vec<(&'static str, String)>;

const SECONDS: [f64; 12] = [
    0.1, 1.0, 5.0, 15.0, 30.0, 60.0, 120.0, 300.0, 600.0, 900.0, 1800.0, 7200.0,
];

type PodCount = fn(&Record) -> u32;

const DISRUPTIONS: [(&str, PodCount); 2] = [
    ("forced", Record::pods_forced),
    ("stopped", |record| record.pods_stopped().unwrap_or(0)),
];

#[derive(Clone)]
pub struct Metrics {
    finished: Family<Labels, Counter>,
    fallbacks: Family<Labels, Counter>,
    pods_disrupted: Family<Labels, Counter>,
    writes: Family<Labels, Counter>,
    phases: Family<Labels, Histogram, fn() -> Histogram>,
    pub gauges: Gauges,
}

pub fn labels<const N: usize>(pairs: [(&'static str, &dyn fmt::Display); N]) -> Labels {
    pairs.map(|(name, value)| (name, value.to_string())).into()
}

fn add(counters: &Family<Labels, Counter>, labels: Labels, count: u32) {
    counters.get_or_create(&labels).inc_by(count.into());
}

impl Metrics {
    pub fn register(registry: &decant_runtime::http::Metrics, home: &InfraName) -> Self {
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
            pods_disrupted: registry.register(
                "pods_disrupted",
                "Pods that were deleted past what held them, or stopped with their VM",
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
        // Prometheus's increase() misses the first event of a series that did not exist before.
        for result in ["ok", "conflict", "error"] {
            add(&metrics.writes, labels([("result", &result)]), 0);
        }
        for phase in Phase::ALL.iter().filter(|phase| !phase.is_final()) {
            drop(metrics.phases.get_or_create(&labels([("phase", phase)])));
        }
        metrics.start_counting([home]);
        registry.collect(metrics.gauges.clone());
        metrics
    }

    /// Exports the counters of these infra clusters, at zero if they are new.
    pub fn start_counting<'a>(&self, infras: impl IntoIterator<Item = &'a InfraName>) {
        for infra in infras {
            for phase in Phase::ALL.iter().filter(|phase| phase.is_final()) {
                add(
                    &self.finished,
                    labels([("infra", infra), ("phase", phase)]),
                    0,
                );
            }
            for cause in FallbackCause::ALL {
                add(
                    &self.fallbacks,
                    labels([("infra", infra), ("cause", cause)]),
                    0,
                );
            }
            for (how, _) in DISRUPTIONS {
                add(
                    &self.pods_disrupted,
                    labels([("infra", infra), ("how", &how)]),
                    0,
                );
            }
        }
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

    pub fn count_change(&self, before: Option<&Record>, record: &Record) {
        let Record { spec, status, .. } = record;
        for (how, count) in DISRUPTIONS {
            let new = count(record).saturating_sub(before.map_or(0, count));
            let labels = labels([("infra", &spec.infra), ("how", &how)]);
            add(&self.pods_disrupted, labels, new);
        }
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
