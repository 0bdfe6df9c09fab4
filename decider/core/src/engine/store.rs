//! Keeping the ledger true to the store, which others can write as well.
//!
//! An edit by hand is adopted. A record that is deleted or damaged while it matters is written
//! again, and so is one that a deposed leader's late write has changed.

use jiff::Timestamp;

use super::Core;
use crate::{
    EvacuationId,
    ledger::{Entry, WriteState},
    record::{Phase, Reason, Record},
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
    pub(super) fn written(&mut self, id: &EvacuationId, result: Written, now: Timestamp) {
        let answered = self.ledger.edit(id, |entry| {
            entry.state = WriteState::Idle;
            entry.written_at = now;
            if let Written::Failed = result {
                entry.doubt_next();
                return (None, true);
            }
            // Either way the version that earlier writes were conditional on is history.
            entry.doubts.clear();
            // The watch can overtake the answer, with the echo and with what came after it.
            let next = entry.next.take();
            let news = next.filter(|next| next.status.revision > entry.base.status.revision);
            (news, entry.must_write)
        });
        let (news, must_write) = answered.unwrap_or_default();
        match (result, news) {
            (Written::Stored, Some(next)) => self.adopt(*next),
            (Written::Conflict(record), _) => self.found(*record),
            _ => {}
        }
        self.ledger.edit(id, |entry| entry.must_write |= must_write);
        self.touch_record(id);
    }

    pub(super) fn found(&mut self, mut record: Record) {
        let status = &record.status;
        if status.epoch > self.epoch {
            self.latest_epoch = self.latest_epoch.max(status.epoch);
            return;
        }
        let from_deposed = status.epoch < self.epoch;
        let Some(entry) = self.ledger.get(&record.id) else {
            // Slots may have been given away since this was decided.
            let late = from_deposed && status.phase.holds_slot();
            if late {
                record.status.phase = Phase::Waiting;
                record.status.reason = Reason::FallingBack;
                (record.status.deadline, record.status.restart) = (None, None);
            }
            let id = record.id.clone();
            self.adopt(record);
            self.ledger.edit(&id, |entry| entry.must_write = late);
            return;
        };
        let known = &entry.base.status;
        // A name is used again once its record has been forgotten, and its echoes may outlast that.
        let namesake = status.started_at != known.started_at;
        if namesake
            || (from_deposed && (status.epoch, status.revision) != (known.epoch, known.revision))
        {
            self.rewrite(&record.id);
        } else if status.revision >= known.revision && record != entry.base {
            self.adopt(record);
        }
    }

    pub(super) fn lost(&mut self, id: &EvacuationId) {
        match self.ledger.get(id) {
            Some(entry) if entry.is_spent() && entry.state == WriteState::Idle => {
                self.forget(id);
            }
            _ => self.rewrite(id),
        }
    }

    /// Drops a spent record, and has what it may leave behind looked at.
    pub(super) fn forget(&mut self, id: &EvacuationId) {
        self.touch_record(id);
        // Settling reaches a Machine through its VM's records, and this one is then gone.
        let entry = self.ledger.remove(id);
        self.dirty
            .machines
            .extend(entry.and_then(|entry| entry.base.spec.machine()));
    }

    fn rewrite(&mut self, id: &EvacuationId) {
        self.ledger.edit(id, |entry| entry.must_write = true);
        self.touch_record(id);
    }

    /// Takes `record` as what the store holds.
    pub(super) fn adopt(&mut self, record: Record) {
        let (id, infra) = (record.id.clone(), record.spec.infra.clone());
        let mut entry = self
            .ledger
            .remove(&id)
            .unwrap_or_else(|| Entry::new(record.clone(), false));
        let before = entry.stored.then_some(entry.base);
        if before.as_ref() != Some(&record) {
            self.stored.push((before, record.clone()));
        }
        entry
            .orders
            .retain(|order| record.status.ordered(order.action).is_none());
        if entry.state == WriteState::Idle {
            (entry.next, entry.doubts, entry.must_write) = (None, Vec::new(), false);
        }

        let history = &record.status.history;
        let freed = history
            .windows(2)
            .rfind(|pair| pair[0].phase.is_migration() && !pair[1].phase.is_migration());
        if let Some(pair) = freed {
            self.infra_state(&infra)
                .pacing
                .note_freed(&record.spec.host, pair[1].at);
        }
        self.change_breaker(&infra, |breaker| {
            breaker.note(&record);
            if record.status.phase == Phase::Migrated {
                breaker.reset(record.status.phase_since);
            }
        });
        self.ledger.insert(Entry {
            base: record,
            stored: true,
            ..entry
        });
        self.touch_record(&id);
    }

    pub(super) fn touch_record(&mut self, id: &EvacuationId) {
        if let Some(spec) = self.ledger.get(id).map(|entry| entry.base.spec.clone()) {
            self.dirty.vms.insert(spec.vm());
            self.touch_guest(&spec.guest);
        }
    }
}
