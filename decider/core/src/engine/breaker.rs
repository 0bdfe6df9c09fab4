//! The circuit breaker: the run of failed migrations in one infra cluster.
//!
//! When every migration fails, the fault is KubeVirt's and not the VMs', and restarting them all is
//! the wrong answer. The run is derived from the records, so it survives a restart.

use std::{collections::BTreeSet, sync::Arc};

use imbl::OrdMap;
use jiff::Timestamp;

use crate::{
    Settings, VmId,
    index::retain,
    record::{Fallback, Record},
};

#[derive(Clone, Debug, Default)]
pub(super) struct Breaker {
    /// When a migration last succeeded, or an operator resumed.
    reset_at: Option<Timestamp>,
    /// When each VM last gave up. It counts once, however often it has tried.
    failures: OrdMap<VmId, Timestamp>,
    namespaces: Arc<BTreeSet<Arc<str>>>,
}

impl Breaker {
    pub fn reset(&mut self, at: Timestamp) {
        if Some(at) > self.reset_at {
            self.reset_at = Some(at);
            retain(&mut self.failures, |_, failed_at| *failed_at > at);
            self.namespaces = Arc::new(
                self.failures
                    .keys()
                    .map(|vm| vm.namespace.clone())
                    .collect(),
            );
        }
    }

    pub fn note(&mut self, Record { spec, status, .. }: &Record) {
        // An emergency cuts migrations short, which says nothing of KubeVirt.
        if let (Some(fallback), None) = (
            status.fallback.as_ref().filter(|it| self.counts(it)),
            &status.emergency,
        ) {
            Arc::make_mut(&mut self.namespaces).insert(spec.vmi.namespace.clone());
            let at = self.failures.entry(spec.vm()).or_insert(fallback.at);
            *at = fallback.at.max(*at);
        }
    }

    fn counts(&self, fallback: &Fallback) -> bool {
        fallback.cause.is_failed_migration() && Some(fallback.at) > self.reset_at
    }

    /// All that `is_open` can depend on, whoever asks. `None` while one more failure would not open it.
    pub fn standing(&self, settings: &Settings) -> Option<(usize, usize)> {
        let failures = self.failures.len().min(settings.breaker_failures);
        let namespaces = self.namespaces.len().min(settings.breaker_namespaces);
        (failures + 1 >= settings.breaker_failures && namespaces + 1 >= settings.breaker_namespaces)
            .then_some((failures, namespaces))
    }

    /// Whether it is open, counting `asking`'s failure even if that has only just been decided.
    pub fn is_open(&self, settings: &Settings, asking: Option<(&VmId, &Fallback)>) -> bool {
        let new = asking
            .filter(|(vm, fallback)| self.counts(fallback) && !self.failures.contains_key(*vm));
        let new_namespace = new.is_some_and(|(vm, _)| !self.namespaces.contains(&vm.namespace));
        self.failures.len() + usize::from(new.is_some()) >= settings.breaker_failures
            && self.namespaces.len() + usize::from(new_namespace) >= settings.breaker_namespaces
    }
}
