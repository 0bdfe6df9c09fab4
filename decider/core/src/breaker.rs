//! The run of failed migrations in one infra cluster.
//!
//! When every migration fails, the fault is KubeVirt's and not the VMs', and restarting them all is
//! the wrong answer. The run is derived from the records, so it survives a restart.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;

use crate::{EvacuationId, Settings, index::Index, record::Record};

#[derive(Clone, Debug, Default)]
pub(crate) struct Breaker {
    /// When a migration last succeeded, or an operator resumed.
    reset_at: Option<Timestamp>,
    failures: BTreeMap<EvacuationId, (Timestamp, Arc<str>)>,
    by_namespace: Index<Arc<str>, EvacuationId>,
}

impl Breaker {
    pub fn reset(&mut self, at: Timestamp) {
        if Some(at) <= self.reset_at {
            return;
        }
        self.reset_at = Some(at);
        self.failures.retain(|id, (failed_at, namespace)| {
            self.by_namespace.set(namespace, id, *failed_at > at);
            *failed_at > at
        });
    }

    pub fn note(&mut self, record: &Record) {
        if let Some(at) = self.new_failure(record) {
            let namespace = &record.spec.vmi.namespace;
            self.by_namespace.set(namespace, &record.id, true);
            self.failures
                .insert(record.id.clone(), (at, namespace.clone()));
        }
    }

    fn new_failure(&self, record: &Record) -> Option<Timestamp> {
        let fallback = record.status.fallback.as_ref()?;
        let counts = fallback.cause.is_failed_migration() && Some(fallback.at) > self.reset_at;
        (counts && !self.failures.contains_key(&record.id)).then_some(fallback.at)
    }

    /// Whether it is open, counting `asking`'s failure even if that has only just been decided.
    pub fn is_open(&self, settings: &Settings, asking: Option<&Record>) -> bool {
        let new = asking.filter(|record| self.new_failure(record).is_some());
        let new_namespace =
            new.is_some_and(|record| self.by_namespace.count(&record.spec.vmi.namespace) == 0);
        self.failures.len() + usize::from(new.is_some()) >= settings.breaker_failures
            && self.by_namespace.keys().len() + usize::from(new_namespace)
                >= settings.breaker_namespaces
    }
}
