//! Between the core and the stored Evacuations.

use decant_core::{EvacuationId, Input, Written, record::Record};
use decant_proto::v1::watch_evacuations_response::Event as Change;
use decant_runtime::{
    backoff::Backoff,
    k8s::{self, Event},
};

use super::Leader;
use crate::store::object::{Object, Version};

impl Leader {
    pub(super) fn write(&mut self, record: Record, mut backoff: Backoff) {
        let (id, store, term, mailbox) = (
            record.id.clone(),
            self.store.clone(),
            self.term.clone(),
            self.mailbox.clone(),
        );
        let (version, clock) = (self.versions.get(&id).cloned(), self.clock);
        self.tasks.spawn(async move {
            let result = store.write(record, version, clock, || term.still_leader()).await;
            if let Err(error) = &result {
                tracing::warn!(evacuation = %id, error = k8s::describe(error), "cannot store it; nothing new is commanded until that works");
                backoff.wait().await;
            }
            let result = result.map_err(|_| backoff);
            let _ = mailbox.send(|leader| leader.written(id, result)).await;
        });
    }

    fn written(&mut self, id: EvacuationId, result: Result<(Written, Version), Backoff>) {
        let written = match result {
            Ok((written, version)) => {
                self.note_version(&id, &version);
                written
            }
            Err(backoff) => {
                self.backoffs.insert(id.clone(), backoff);
                Written::Failed
            }
        };
        self.metrics.count_write(&written);
        self.apply(Input::Written(id, written));
    }

    /// Returns whether `version` is later than the one known.
    fn note_version(&mut self, id: &EvacuationId, version: &Version) -> bool {
        let known = self.versions.entry(id.clone()).or_default();
        let is_later = version.number > known.number;
        if is_later {
            known.clone_from(version);
        }
        is_later
    }

    pub(super) fn store_changed(&mut self, event: Event<Object>) {
        match event {
            Event::Applied(_, object) if self.note_version(&object.id, &object.version) => {
                let id = object.id.clone();
                let input = match object.record(self.clock.now()) {
                    Ok(record) => Input::Record(Box::new(record)),
                    Err(_) => Input::RecordLost(id),
                };
                self.apply(input);
            }
            Event::Deleted(key) => {
                let id = EvacuationId::from(key.name);
                let known = self.versions.remove(&id).is_some();
                self.apply(Input::RecordLost(id.clone()));
                if self.core.record(&id).is_some() {
                    tracing::warn!(evacuation = %id, "it was deleted while it still matters, and is written again; cancel or release it instead");
                } else if known {
                    self.publish(|_| Change::Removed(id.to_string()));
                }
            }
            _ => {}
        }
    }

    pub(super) fn remove(&mut self, id: EvacuationId) {
        let Some(version) = self.versions.get(&id).filter(|it| !it.newer).cloned() else {
            return;
        };
        let store = self.store.clone();
        self.tasks.spawn(async move {
            let mut backoff = Backoff::default();
            while let Err(error) = store.delete(&id, &version).await {
                tracing::warn!(evacuation = %id, error = k8s::describe(&error), "cannot remove the finished record");
                backoff.wait().await;
            }
        });
    }
}
