//! The gauges. They are counted on a snapshot when a scrape asks, outside the leader's task, and
//! whatever the core has forgotten is gone from them too.

use std::{
    collections::BTreeMap,
    fmt,
    sync::{Arc, Mutex, OnceLock, PoisonError},
};

use decant_core::{Core, HostId, command::Target, maintenance::HostPhase, record::Record};
use decant_proto::v1::{AgentKind, AgentState};
use jiff::Timestamp;
use prometheus_client::{collector::Collector, encoding::DescriptorEncoder, metrics::MetricType};

use super::{
    Snapshot,
    metrics::{Labels, labels},
};

const GAUGES: &[(&str, &str)] = &[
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
    (
        "host_empty_since_timestamp_seconds",
        "Since when the longest-idle host has been cordoned and without VMs; 0 if none is",
    ),
    (
        "maintenance_hosts",
        "Hosts of the maintenances that are not complete",
    ),
    ("maintenances_blocked", "Maintenances that need a person"),
    (
        "commands_failing",
        "Commands whose calls are refused or keep failing",
    ),
    ("policies_invalid", "Policies that cannot be read"),
    (
        "stray_cordons",
        "Cordons of Decant's that no evacuation explains",
    ),
];

type Samples = BTreeMap<(&'static str, Labels), usize>;

#[derive(Clone, Default)]
pub struct Gauges {
    source: Arc<Mutex<Arc<Source>>>,
    empty_since: Arc<Mutex<EmptySince>>,
}

/// When a scrape first found each host cordoned and empty.
type EmptySince = BTreeMap<HostId, Timestamp>;

/// Counted once, however many scrapes come before the next change.
#[derive(Default)]
struct Source {
    snapshot: Option<Snapshot>,
    samples: OnceLock<Samples>,
}

impl Gauges {
    /// A follower has no snapshot, and exports only `leader 0`: gauges left from its last term would
    /// keep alerts firing.
    pub fn set(&self, snapshot: Option<Snapshot>) {
        let samples = OnceLock::new();
        *self.source.lock().unwrap_or_else(PoisonError::into_inner) =
            Arc::new(Source { snapshot, samples });
    }
}

fn count(
    Snapshot {
        core,
        roster,
        clock,
    }: &Snapshot,
    empty_since: &mut EmptySince,
) -> Samples {
    let now = clock.now();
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
    let states = roster.states(core);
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
    let since = |host: HostId| (host.clone(), *empty_since.get(&host).unwrap_or(&now));
    *empty_since = core.empty_cordoned_hosts().map(since).collect();
    for infra in core.infras() {
        let of_infra = empty_since.iter().filter(|(host, _)| host.infra == *infra);
        let earliest = of_infra.map(|(_, since)| since.as_second()).min();
        add(
            "host_empty_since_timestamp_seconds",
            labels([("infra", infra)]),
            earliest.and_then(|it| it.try_into().ok()).unwrap_or(0),
        );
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
    for target in ["vm", "node", "machine", "host"] {
        add("commands_failing", labels([("target", &target)]), 0);
    }
    for call in core.failing_calls() {
        let target = match call.target {
            Target::Vm(_) => "vm",
            Target::Node(..) => "node",
            Target::Machine(_) => "machine",
            Target::Host(_) => "host",
        };
        add("commands_failing", labels([("target", &target)]), 1);
    }
    count_maintenances(core, add);
    samples
}

fn count_maintenances(core: &Core, mut add: impl FnMut(&'static str, Labels, usize)) {
    use HostPhase::*;
    for infra in core.infras() {
        add("maintenances_blocked", labels([("infra", infra)]), 0);
        for phase in [Pending, Evacuating, Empty, Recovering, Done] {
            add(
                "maintenance_hosts",
                labels([("infra", infra), ("phase", &phase)]),
                0,
            );
        }
    }
    for it in core.maintenances().filter(|it| !it.status.is_complete()) {
        let named = it.status.infra.as_ref().or(it.spec.infra.as_ref());
        let infra = named.unwrap_or(&core.settings().home_infra);
        add(
            "maintenances_blocked",
            labels([("infra", infra)]),
            it.is_blocked().into(),
        );
        for host in &it.status.hosts {
            add(
                "maintenance_hosts",
                labels([("infra", infra), ("phase", &host.phase)]),
                1,
            );
        }
    }
}

impl fmt::Debug for Gauges {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Gauges")
    }
}

impl Collector for Gauges {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let source = self
            .source
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .clone();
        let samples = source.samples.get_or_init(|| {
            let mut empty_since = self
                .empty_since
                .lock()
                .unwrap_or_else(PoisonError::into_inner);
            let Some(snapshot) = &source.snapshot else {
                empty_since.clear();
                return Samples::from([(("leader", Labels::new()), 0)]);
            };
            count(snapshot, &mut empty_since)
        });
        for &(name, help) in GAUGES {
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

#[cfg(test)]
mod tests {
    use decant_core::{Input, Settings, view::InfraUpdate};
    use jiff::SignedDuration;

    use super::*;
    use crate::{clock::Clock, leader::roster::Roster};

    #[test]
    fn a_retired_infra_cluster_is_away_for_an_hour_and_then_leaves_the_gauges() {
        let start = Timestamp::UNIX_EPOCH;
        let mut core = Core::new(Settings::default(), 1, Vec::new(), start);
        core.apply(
            Input::InfraSnapshot("old".into(), InfraUpdate::default()),
            start,
        );
        core.apply(Input::InfraLost("old".into()), start);
        let mut after = |minutes| {
            core.reconcile(start + SignedDuration::from_mins(minutes));
            let (roster, clock) = (Roster::default(), Clock::local());
            let samples = count(
                &Snapshot {
                    core: core.clone(),
                    roster,
                    clock,
                },
                &mut EmptySince::new(),
            );
            let away = samples[&("agents", labels([("kind", &"infra"), ("state", &"away")]))];
            (
                away,
                samples.contains_key(&("infra_paused", labels([("infra", &"old")]))),
            )
        };
        assert_eq!(after(0), (1, true));
        assert_eq!(after(59), (1, true));
        assert_eq!(after(61), (0, false));
    }
}
