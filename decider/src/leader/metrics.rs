//! The decider's metrics. Labels are infra clusters, which the operator names, and closed sets of words.

use std::{
    collections::BTreeMap,
    fmt,
    sync::{Arc, Mutex, PoisonError},
};

use decant_core::{
    Core, Written,
    record::{Phase, Record},
};
use decant_proto::v1::{AgentKind, AgentState};
use jiff::{SignedDuration, Timestamp};
use prometheus_client::{
    collector::Collector,
    encoding::DescriptorEncoder,
    metrics::{MetricType, counter::Counter, family::Family, histogram::Histogram},
};

use super::agents::Agents;

type Labels = Vec<(&'static str, String)>;

const GAUGES: [(&str, &str); 9] = [
    ("leader", "1 on the replica that leads"),
    ("evacuations", "Evacuations that have not ended"),
    (
        "evacuations_open_ended",
        "Evacuations that have no deadline or are past it",
    ),
    ("evacuations_alerting", "Evacuations that need a person"),
    (
        "agents",
        "Replicas of agents, and agents that are needed and away",
    ),
    (
        "infra_paused",
        "1 while an operator has paused the infra cluster",
    ),
    (
        "infra_breaker_open",
        "1 while a run of failed migrations stops fallbacks there",
    ),
    ("policies_invalid", "Policies that cannot be read"),
    (
        "stray_cordons",
        "Cordons of Decant's that no evacuation explains",
    ),
];
const SECONDS: [f64; 12] = [
    0.1, 1.0, 5.0, 15.0, 30.0, 60.0, 120.0, 300.0, 600.0, 900.0, 1800.0, 7200.0,
];

#[derive(Clone)]
pub struct Metrics {
    finished: Family<Labels, Counter>,
    fallbacks: Family<Labels, Counter>,
    writes: Family<Labels, Counter>,
    phases: Family<Labels, Histogram, fn() -> Histogram>,
    gauges: Gauges,
}

/// Replaced as a whole, so that a scrape never sees half of an update.
#[derive(Clone, Debug, Default)]
struct Gauges(Arc<Mutex<Samples>>);

type Samples = BTreeMap<(&'static str, Labels), usize>;

fn labels<const N: usize>(pairs: [(&'static str, &dyn fmt::Display); N]) -> Labels {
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
        metrics.clear_gauges();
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

    /// A follower exports only `leader 0`: gauges left from its last term would keep alerts firing.
    pub fn clear_gauges(&self) {
        self.gauges
            .set(Samples::from([(("leader", Labels::new()), 0)]));
    }

    pub fn set_gauges(&self, core: &Core, agents: &Agents, now: Timestamp) {
        let mut samples = Samples::new();
        let mut add = |name, labels, value| *samples.entry((name, labels)).or_default() += value;
        add("leader", Labels::new(), 1);
        for Record { spec, status, .. } in core.active_records() {
            let by_reason = labels([("infra", &spec.infra), ("reason", &status.reason)]);
            add(
                "evacuations",
                labels([
                    ("infra", &spec.infra),
                    ("phase", &status.phase),
                    ("reason", &status.reason),
                ]),
                1,
            );
            if status.deadline().is_none_or(|deadline| deadline <= now) {
                add("evacuations_open_ended", by_reason.clone(), 1);
            }
            if status.alert {
                add("evacuations_alerting", by_reason, 1);
            }
        }
        let states = agents.states(core);
        for kind in [AgentKind::Infra, AgentKind::Guest] {
            for state in [
                AgentState::Synced,
                AgentState::Partial,
                AgentState::Standby,
                AgentState::Away,
            ] {
                let count = states
                    .iter()
                    .filter(|(subject, is, _)| subject.kind() == kind && *is == state)
                    .count();
                let (kind, state) = (
                    format!("{kind:?}").to_lowercase(),
                    format!("{state:?}").to_lowercase(),
                );
                add(
                    "agents",
                    labels([("kind", &kind), ("state", &state)]),
                    count,
                );
            }
        }
        for infra in core.infras() {
            add(
                "infra_paused",
                labels([("infra", infra)]),
                core.pause(infra).is_some().into(),
            );
            add(
                "infra_breaker_open",
                labels([("infra", infra)]),
                core.breaker_is_open(infra).into(),
            );
        }
        add(
            "policies_invalid",
            Labels::new(),
            core.policies()
                .iter()
                .filter(|policy| !policy.problems.is_empty())
                .count(),
        );
        add("stray_cordons", Labels::new(), core.stray_cordons().count());
        self.gauges.set(samples);
    }
}

impl Gauges {
    fn set(&self, samples: Samples) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = samples;
    }
}

impl Collector for Gauges {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let samples = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        for (name, help) in GAUGES {
            let mut gauge = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            for ((_, labels), value) in samples.iter().filter(|((of, _), _)| *of == name) {
                let value = i64::try_from(*value).unwrap_or(i64::MAX);
                if labels.is_empty() {
                    gauge.encode_gauge(&value)?
                } else {
                    gauge.encode_family(labels)?.encode_gauge(&value)?
                }
            }
        }
        Ok(())
    }
}
