//! The records, and how far each has come on its way into the store.
//!
//! A record has several versions: the stored one, the next one, and those whose writes failed and
//! may still land. Commands follow only what the first two agree on. A slot is held if any holds it.

use std::collections::BTreeMap;

use jiff::Timestamp;

use crate::{
    EvacuationId, GuestId, HostId, VmId,
    index::{Index, Timers},
    machine::MachineId,
    record::{Order, OrderKind, Phase, Record},
};

#[derive(Clone, Debug)]
pub(crate) struct Entry {
    /// The stored version; or, until the first write has succeeded, the record as it was opened.
    pub base: Record,
    pub next: Option<Box<Record>>,
    /// Of the versions whose writes failed, the latest with a slot of its guest's, and the latest
    /// with one of KubeVirt's.
    pub doubts: Vec<Record>,
    pub state: WriteState,
    /// The store holds something else than `base`, or may.
    pub must_write: bool,
    /// It has been stored at least once.
    pub stored: bool,
    pub written_at: Timestamp,
    /// Accepted, and not stored yet.
    pub orders: Vec<Order>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WriteState {
    /// `next`, if there is one, failed. It is decided anew, so that its windows are fresh.
    Idle,
    /// `next` was decided in the settling that is under way.
    Drafted,
    /// `next` is on its way. Nothing is decided until the answer is in.
    Writing,
}

impl Entry {
    pub fn new(base: Record, stored: bool) -> Self {
        Self {
            base,
            next: None,
            doubts: Vec::new(),
            state: WriteState::Idle,
            must_write: !stored,
            stored,
            written_at: Timestamp::MIN,
            orders: Vec::new(),
        }
    }

    pub fn latest(&self) -> &Record {
        self.next.as_deref().unwrap_or(&self.base)
    }

    pub fn versions(&self) -> impl Iterator<Item = &Record> {
        self.next
            .as_deref()
            .into_iter()
            .chain(self.doubts.iter())
            .chain([&self.base])
    }

    /// Notes that the write of `next` has failed, and may still land.
    pub fn doubt_next(&mut self) {
        let slots = |record: &Record| {
            (
                record.status.phase.holds_slot(),
                record.status.phase.is_migration(),
            )
        };
        if let Some(next) = self
            .next
            .as_deref()
            .filter(|next| slots(next) != (false, false))
        {
            self.doubts.retain(|doubt| slots(doubt) != slots(next));
            self.doubts.push(next.clone());
        }
    }

    pub fn slot_holder(&self) -> Option<&Record> {
        self.versions().find(|record| {
            record.status.phase.holds_slot() && record.status.ordered(OrderKind::Release).is_none()
        })
    }

    fn replaces(&self) -> bool {
        let mut restarts = self
            .versions()
            .filter_map(|record| record.status.restart.as_ref());
        restarts.any(|restart| restart.replacement.is_some())
    }

    pub fn is_spent(&self) -> bool {
        self.versions().all(Record::is_spent)
    }

    /// When it ended or was last written, if it is spent and nothing of it is left to write.
    fn spent_since(&self) -> Option<Timestamp> {
        let status = &self.base.status;
        (self.is_spent() && self.next.is_none()).then(|| {
            status
                .finished_at
                .unwrap_or(status.phase_since)
                .max(self.written_at)
        })
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Ledger {
    entries: BTreeMap<EvacuationId, Entry>,
    by_vm: Index<VmId, EvacuationId>,
    by_guest: Index<GuestId, EvacuationId>,
    /// The rest leave out the records that are spent.
    live_by_guest: Index<GuestId, EvacuationId>,
    live_by_host: Index<HostId, EvacuationId>,
    live_by_machine: Index<MachineId, EvacuationId>,
    pub queued: Index<HostId, EvacuationId>,
    /// The spent records, by when they ended.
    pub spent: Timers<EvacuationId>,
}

impl Ledger {
    pub fn get(&self, id: &EvacuationId) -> Option<&Entry> {
        self.entries.get(id)
    }

    pub fn all(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values()
    }

    pub fn live(&self) -> impl Iterator<Item = &Entry> {
        self.live_by_guest
            .keys()
            .flat_map(|guest| self.live_of_guest(guest))
    }

    pub fn of_vm(&self, vm: &VmId) -> impl Iterator<Item = &Entry> + use<'_> {
        self.lookup(self.by_vm.get(vm))
    }

    pub fn of_guest(&self, guest: &GuestId) -> impl Iterator<Item = &Entry> + use<'_> {
        self.lookup(self.by_guest.get(guest))
    }

    pub fn live_of_guest(&self, guest: &GuestId) -> impl Iterator<Item = &Entry> + use<'_> {
        self.lookup(self.live_by_guest.get(guest))
    }

    pub fn live_of_host(&self, host: &HostId) -> impl Iterator<Item = &Entry> + use<'_> {
        self.lookup(self.live_by_host.get(host))
    }

    pub fn live_of_machine(&self, machine: &MachineId) -> impl Iterator<Item = &Entry> + use<'_> {
        self.lookup(self.live_by_machine.get(machine))
    }

    fn lookup<'a>(
        &'a self,
        ids: impl Iterator<Item = &'a EvacuationId>,
    ) -> impl Iterator<Item = &'a Entry> {
        ids.filter_map(|id| self.entries.get(id))
    }

    /// The record says whose successor a new Machine is, while another of its guest awaits one and
    /// could take the same Machine for its own.
    pub fn guards_a_claim(&self, id: &EvacuationId) -> bool {
        self.get(id).is_some_and(|entry| {
            entry.replaces()
                && self
                    .live_of_guest(&entry.base.spec.guest)
                    .any(Entry::replaces)
        })
    }

    pub fn insert(&mut self, entry: Entry) {
        self.index(&entry, true);
        if entry.is_spent() && entry.replaces() {
            // The records that guarded a claim against this one go back in line to expire.
            for id in self.by_guest.get(&entry.base.spec.guest) {
                if let Some(kept) = self.entries.get(id).filter(|kept| kept.replaces()) {
                    self.spent.set(id, kept.spent_since());
                }
            }
        }
        self.entries.insert(entry.base.id.clone(), entry);
    }

    pub fn remove(&mut self, id: &EvacuationId) -> Option<Entry> {
        let entry = self.entries.remove(id)?;
        self.index(&entry, false);
        Some(entry)
    }

    pub fn edit<T>(
        &mut self,
        id: &EvacuationId,
        change: impl FnOnce(&mut Entry) -> T,
    ) -> Option<T> {
        let mut entry = self.remove(id)?;
        let result = change(&mut entry);
        self.insert(entry);
        Some(result)
    }

    fn index(&mut self, entry: &Entry, present: bool) {
        let Record { id, spec, status } = entry.latest();
        let spent_since = entry.spent_since();
        let live = present && spent_since.is_none();
        self.by_vm.set(&spec.vm(), id, present);
        self.by_guest.set(&spec.guest, id, present);
        self.live_by_guest.set(&spec.guest, id, live);
        self.live_by_host.set(&spec.host(), id, live);
        if let Some(machine) = spec.machine() {
            self.live_by_machine.set(&machine, id, live);
        }
        self.queued
            .set(&spec.host(), id, present && status.phase == Phase::Queued);
        self.spent.set(id, spent_since.filter(|_| present));
    }
}
