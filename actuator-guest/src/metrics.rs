//! The guest actuator's metrics. No label names a guest, a node or a pod.

use prometheus_client::metrics::{counter::Counter, family::Family, gauge::Gauge};

type Labels<const N: usize> = [(&'static str, &'static str); N];

#[derive(Clone)]
pub struct Metrics {
    guests: Family<Labels<1>, Gauge>,
    drains: Gauge,
    pod_calls: Family<Labels<2>, Counter>,
    node_writes: Family<Labels<2>, Counter>,
}

#[derive(Clone, Copy)]
pub enum GuestState {
    Complete,
    Partial,
    Refused,
}

/// Counts one in a gauge for as long as it is held.
pub struct Counted(Gauge);

impl Counted {
    fn new(gauge: Gauge) -> Self {
        gauge.inc();
        Self(gauge)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.dec();
    }
}

impl Metrics {
    pub fn new(registry: &decant_runtime::http::Metrics) -> Self {
        let metrics = Self {
            guests: registry.register(
                "guest_views",
                "Guests by the state of our view",
                <_>::default(),
            ),
            drains: registry.register(
                "guest_drains",
                "Nodes that are being drained",
                <_>::default(),
            ),
            pod_calls: registry.register(
                "guest_pod_calls",
                "Evictions and deletes",
                <_>::default(),
            ),
            node_writes: registry.register("guest_node_writes", "Writes to Nodes", <_>::default()),
        };
        for state in [
            GuestState::Complete,
            GuestState::Partial,
            GuestState::Refused,
        ] {
            metrics.guest(state);
        }
        // Prometheus's increase() misses the first event of a series that did not exist before.
        for change in crate::node::Change::NAMES {
            for result in ["ok", "conflict", "error"] {
                drop(
                    metrics
                        .node_writes
                        .get_or_create(&[("change", change), ("result", result)]),
                );
            }
        }
        metrics
    }

    pub fn guest(&self, state: GuestState) -> Counted {
        let state = match state {
            GuestState::Complete => "complete",
            GuestState::Partial => "partial",
            GuestState::Refused => "refused",
        };
        Counted::new(self.guests.get_or_create(&[("state", state)]).clone())
    }

    pub fn drain(&self) -> Counted {
        Counted::new(self.drains.clone())
    }

    pub fn pod_call(&self, call: &'static str, result: &'static str) {
        self.pod_calls
            .get_or_create(&[("call", call), ("result", result)])
            .inc();
    }

    pub fn node_write(&self, change: &'static str, result: &'static str) {
        self.node_writes
            .get_or_create(&[("change", change), ("result", result)])
            .inc();
    }
}
