//! Keeping the cache true to the store, which others can write as well.
//!
//! An edit by hand is adopted. A record that is deleted or damaged while it matters is written
//! again, and so is one that a deposed leader's late write has changed.

use std::sync::Arc;

use jiff::Timestamp;

use super::{
    Core,
    cache::{Entry, WriteState},
};
use crate::{
    EvacuationId,
    clock::after,
    record::{Record, STATUS_VERSION},
};

/// How a write went.
#[derive(Clone, Debug)]
pub enum Written {
    Stored,
    /// The compare-and-swap failed, and the store holds this instead.
    Conflict(Box<Record>),
    /// It may or may not have been stored, and may still be. The core writes again at once, so the
    /// caller paces these answers.
    Failed,
}

impl Core {
    pub(super) fn start_write(&mut self, id: &EvacuationId) -> Option<Record> {
        let epoch = self.epoch;
        self.edit(id, |entry| {
            let next = &mut Arc::make_mut(entry.next.as_mut()?).record;
            next.status.version = STATUS_VERSION;
            next.status.epoch = epoch;
            next.status.revision = entry.base.record.status.revision + 1;
            entry.state = WriteState::Writing;
            entry.must_write = false;
            Some(next.clone())
        })?
    }

    pub(super) fn written(&mut self, id: &EvacuationId, result: Written, now: Timestamp) {
        let answered = self.edit(id, |entry| {
            entry.state = WriteState::Idle;
            entry.written_at = now;
            if let Written::Failed = result {
                entry.note_unconfirmed_write();
                return (None, true);
            }
            // Either way the version that earlier writes were conditional on is history.
            entry.unconfirmed_writes.clear();
            // The watch can overtake the answer, with the echo and with what came after it.
            let known = entry.base.record.status.revision;
            let next = entry
                .next
                .take()
                .filter(|next| next.record.status.revision > known);
            (next, entry.must_write)
        });
        let (next, must_write) = answered.unwrap_or_default();
        match (result, next) {
            (Written::Stored, Some(next)) if !self.is_newer(id) => {
                self.adopt(Arc::unwrap_or_clone(next).record)
            }
            (Written::Conflict(record), _) => self.found(*record),
            _ => {}
        }
        self.edit(id, |entry| entry.must_write |= must_write);
        self.touch_record(id);
    }

    pub(super) fn found(&mut self, mut record: Record) {
        let (id, status) = (record.id.clone(), &record.status);
        if status.epoch > self.epoch {
            self.latest_epoch = self.latest_epoch.max(status.epoch);
            return;
        }
        if record.is_newer() || self.is_newer(&id) {
            return self.adopt(record);
        }
        let from_deposed = status.epoch < self.epoch;
        let Some(known) = self.cache.get(&id).map(|entry| &entry.base.record) else {
            // Slots may have been given away since this was decided.
            let late = from_deposed && record.give_up_slot();
            self.adopt(record);
            self.edit(&id, |entry| entry.must_write = late);
            return;
        };
        // A name is used again once its record has been forgotten, and its echoes may outlast that.
        let namesake = status.started_at != known.status.started_at;
        let another_write =
            (status.epoch, status.revision) != (known.status.epoch, known.status.revision);
        if namesake || (from_deposed && another_write) {
            self.rewrite(&id);
        } else if status.revision >= known.status.revision && record != *known {
            self.adopt(record);
        }
    }

    pub(super) fn lost(&mut self, id: &EvacuationId) {
        match self.cache.get(id) {
            Some(entry)
                if entry.is_newer() || (entry.is_spent() && entry.state == WriteState::Idle) =>
            {
                self.forget(id)
            }
            _ => self.rewrite(id),
        }
    }

    fn is_newer(&self, id: &EvacuationId) -> bool {
        self.cache.get(id).is_some_and(Entry::is_newer)
    }

    /// Drops a record, and has what it may leave behind looked at.
    fn forget(&mut self, id: &EvacuationId) {
        self.touch_record(id);
        self.set_interest(id, None);
        self.set_entry(id, None);
    }

    fn rewrite(&mut self, id: &EvacuationId) {
        self.edit(id, |entry| entry.must_write = true);
        self.touch_record(id);
    }

    /// Takes `record` as what the store holds.
    pub(super) fn adopt(&mut self, record: Record) {
        let (id, spec) = (record.id.clone(), &record.spec);
        let known = self.cache.get(&id).cloned();
        let before = known.as_ref().and_then(Entry::stored);
        if before != Some(&record) {
            self.stored.push((before.cloned(), record.clone()));
        }
        if let Some(at) = record.migration_ended_at() {
            self.infra_state(&spec.infra)
                .pacing
                .note_freed(&spec.host, at);
        }
        self.change_breaker(&spec.infra, |breaker| {
            breaker.note(&record);
            if let Some(at) = record.migrated_at() {
                breaker.reset(at);
            }
        });
        let mut entry = Entry::new(record, true);
        if let Some(mut known) = known {
            known
                .orders
                .retain(|order| entry.base.record.status.ordered(order.action).is_none());
            entry.orders = known.orders;
            entry.written_at = known.written_at;
            if known.state != WriteState::Idle {
                entry.state = known.state;
                entry.next = known.next;
                entry.unconfirmed_writes = known.unconfirmed_writes;
                entry.must_write = known.must_write;
            }
        }
        self.set_entry(&id, Some(entry));
        self.touch_record(&id);
    }

    /// Forgets the spent records that are too old or too many, and returns them.
    pub(super) fn expire(&mut self, now: Timestamp) -> Vec<EvacuationId> {
        let mut expired = Vec::new();
        while let Some(ended) = self.cache.spent.next()
            && (self.cache.spent.len() > self.settings.retention_count
                || after(ended, self.settings.retention) <= now)
            && let Some(id) = self.cache.spent.pop_due(ended)
        {
            if !self.cache.keep_for_its_claim(&id) {
                self.forget(&id);
                self.prune_later(now);
                expired.push(id);
            }
        }
        expired
    }
}
