//! The circuit breaker: the run of failed migrations in one infra cluster.
//!
//! When every migration fails, the fault is KubeVirt's and not the VMs', and restarting them all is
//! the wrong answer. The run is derived from the records, so it survives a restart.

use std::{collections::BTreeSet, sync::Arc};

use imbl::OrdMap;
use jiff::Timestamp;

use crate::{
    EvacuationId, Settings,
    index::retain,
    record::{Fallback, Record, Spec},
};

#[derive(Clone, Debug, Default)]
pub(super) struct Breaker {
    /// When a migration last succeeded, or an operator resumed.
    reset_at: Option<Timestamp>,
    /// When each evacuation failed, and in which namespace.
    failures: OrdMap<EvacuationId, (Timestamp, Arc<str>)>,
    namespaces: Arc<BTreeSet<Arc<str>>>,
}

impl Breaker {
    pub fn reset(&mut self, at: Timestamp) {
        if Some(at) > self.reset_at {
            self.reset_at = Some(at);
            retain(&mut self.failures, |_, (failed_at, _)| *failed_at > at);
            self.namespaces = Arc::new(self.failures.values().map(|(_, it)| it.clone()).collect());
        }
    }

    pub fn note(&mut self, Record { id, spec, status }: &Record) {
        if let Some(fallback) = status.fallback.as_ref().filter(|it| self.is_new(id, it)) {
            Arc::make_mut(&mut self.namespaces).insert(spec.vmi.namespace.clone());
            self.failures
                .insert(id.clone(), (fallback.at, spec.vmi.namespace.clone()));
        }
    }

    fn is_new(&self, id: &EvacuationId, fallback: &Fallback) -> bool {
        fallback.cause.is_failed_migration()
            && Some(fallback.at) > self.reset_at
            && !self.failures.contains_key(id)
    }

    /// Whether it is open, counting `asking`'s failure even if that has only just been decided.
    pub fn is_open(
        &self,
        settings: &Settings,
        asking: Option<(&EvacuationId, &Spec, &Fallback)>,
    ) -> bool {
        let new = asking.filter(|(id, _, fallback)| self.is_new(id, fallback));
        let new_namespace =
            new.is_some_and(|(_, spec, _)| !self.namespaces.contains(&spec.vmi.namespace));
        self.failures.len() + usize::from(new.is_some()) >= settings.breaker_failures
            && self.namespaces.len() + usize::from(new_namespace) >= settings.breaker_namespaces
    }
}
