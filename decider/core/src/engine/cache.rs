//! The records, and how far each has come on its way into the store.
//!
//! A record has several versions: the stored one, the next one, and those whose writes failed and
//! may still land. Commands follow only what the first two agree on. A slot is held if any holds it.

use std::sync::Arc;

use decant_guards::fault;
use imbl::OrdMap;
use jiff::Timestamp;

use crate::{
    EvacuationId, GuestId, HostId, NodeName, VmId,
    evacuation::Evacuation,
    index::{Index, Timers, put},
    machine::MachineId,
    record::{Order, Record, Spec},
};

#[derive(Clone, Debug)]
pub(crate) struct Entry {
    /// The stored version; or, until the first write has succeeded, the record as it was opened.
    pub base: Arc<Evacuation>,
    pub next: Option<Arc<Evacuation>>,
    /// Of the versions whose writes failed, the latest for each kind of slot that they take.
    pub unconfirmed_writes: Vec<Arc<Evacuation>>,
    pub state: WriteState,
    /// The store holds something else than `base`, or may.
    pub must_write: bool,
    /// It has been stored at least once.
    stored: bool,
    pub written_at: Timestamp,
    /// Accepted, and not stored yet.
    pub orders: Vec<Order>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WriteState {
    /// `next`, if there is one, failed. It is decided anew, so that its windows are fresh.
    Idle,
    /// `next` was decided in the reconcile that is under way.
    Drafted,
    /// `next` is on its way. Nothing is decided until the answer is in.
    Writing,
}

impl Entry {
    pub fn new(base: Record, stored: bool) -> Self {
        Self {
            base: Arc::new(base.into()),
            next: None,
            unconfirmed_writes: Vec::new(),
            state: WriteState::Idle,
            must_write: !stored,
            stored,
            written_at: Timestamp::MIN,
            orders: Vec::new(),
        }
    }

    pub fn id(&self) -> &EvacuationId {
        &self.base.record.id
    }

    pub fn spec(&self) -> &Spec {
        &self.base.record.spec
    }

    pub fn stored(&self) -> Option<&Record> {
        self.stored.then_some(&self.base.record)
    }

    pub fn latest(&self) -> &Evacuation {
        self.next.as_ref().unwrap_or(&self.base)
    }

    pub fn versions(&self) -> impl Iterator<Item = &Evacuation> {
        self.next
            .iter()
            .chain(&self.unconfirmed_writes)
            .chain([&self.base])
            .map(Arc::as_ref)
    }

    /// Notes that the write of `next` has failed, and may still land.
    pub fn note_unconfirmed_write(&mut self) {
        let slots = |it: &Evacuation| (it.takes_node_down(), it.is_migration());
        if let Some(next) = self
            .next
            .as_ref()
            .filter(|next| slots(next) != (false, false))
            && !fault!("unconfirmed-write-holds-no-slot")
        {
            self.unconfirmed_writes
                .retain(|earlier| slots(earlier) != slots(next));
            self.unconfirmed_writes.push(next.clone());
        }
    }

    pub fn slot_holder(&self) -> Option<&Evacuation> {
        self.versions().find(|it| it.holds_slot())
    }

    pub fn is_newer(&self) -> bool {
        self.base.record.is_newer()
    }

    pub fn is_spent(&self) -> bool {
        self.versions().all(|it| it.record.is_spent())
    }

    fn replaces(&self) -> bool {
        self.versions().any(|it| it.record.replacement().is_some())
    }

    fn keys(&self) -> Keys {
        let Record { spec, status, .. } = &self.latest().record;
        let live = !self.is_spent() || self.next.is_some();
        let ended = status
            .finished_at
            .unwrap_or(status.phase_since)
            .max(self.written_at);
        let successors = self
            .versions()
            .filter_map(|it| it.record.replacement()?.by.as_deref());
        Keys {
            spec: spec.clone(),
            live,
            queued: self.latest().is_queued(),
            holds_slot: self.slot_holder().is_some(),
            replaces: self.replaces(),
            nodes: self
                .versions()
                .filter_map(|it| it.node().cloned())
                .collect(),
            successors: successors.map(Arc::from).collect(),
            spent_since: (!live && !self.is_newer()).then_some(ended),
        }
    }
}

/// All that an entry is indexed by.
#[derive(PartialEq)]
struct Keys {
    spec: Spec,
    live: bool,
    queued: bool,
    holds_slot: bool,
    replaces: bool,
    nodes: Vec<NodeName>,
    successors: Vec<Arc<str>>,
    spent_since: Option<Timestamp>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct RecordCache {
    entries: OrdMap<EvacuationId, Entry>,
    by_vm: Index<VmId, EvacuationId>,
    pub by_guest: Index<GuestId, EvacuationId>,
    pub by_successor: Index<MachineId, EvacuationId>,
    /// These leave out the records that are spent.
    live_by_guest: Index<GuestId, EvacuationId>,
    live_by_host: Index<HostId, EvacuationId>,
    live_by_node: Index<(GuestId, NodeName), EvacuationId>,
    live_by_machine: Index<MachineId, EvacuationId>,
    holders: Index<GuestId, EvacuationId>,
    replacing: Index<GuestId, EvacuationId>,
    pub queued: Index<HostId, EvacuationId>,
    /// The spent records, by when they ended, less those that are `kept`.
    pub spent: Timers<EvacuationId>,
    kept: Index<GuestId, EvacuationId>,
}

impl RecordCache {
    pub fn get(&self, id: &EvacuationId) -> Option<&Entry> {
        self.entries.get(id)
    }

    pub fn all(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values()
    }

    pub fn live(&self) -> impl Iterator<Item = &Entry> {
        self.lookup(self.live_by_guest.iter().map(|(_, id)| id))
    }

    pub fn of_vm(&self, vm: &VmId) -> impl Iterator<Item = &Entry> + use<'_> {
        self.lookup(self.by_vm.get(vm))
    }

    pub fn live_of_guest(&self, guest: &GuestId) -> impl Iterator<Item = &Entry> + use<'_> {
        self.lookup(self.live_by_guest.get(guest))
    }

    pub fn live_of_host(&self, host: &HostId) -> impl Iterator<Item = &Entry> + use<'_> {
        self.lookup(self.live_by_host.get(host))
    }

    pub fn live_of_node(
        &self,
        guest: &GuestId,
        node: &NodeName,
    ) -> impl Iterator<Item = &Entry> + use<'_> {
        self.lookup(self.live_by_node.get(&(guest.clone(), node.clone())))
    }

    pub fn live_of_machine(&self, machine: &MachineId) -> impl Iterator<Item = &Entry> + use<'_> {
        self.lookup(self.live_by_machine.get(machine))
    }

    pub fn holders(&self, guest: &GuestId) -> impl Iterator<Item = &Evacuation> + use<'_> {
        self.lookup(self.holders.get(guest))
            .filter_map(Entry::slot_holder)
    }

    fn lookup<'a>(
        &'a self,
        ids: impl Iterator<Item = &'a EvacuationId>,
    ) -> impl Iterator<Item = &'a Entry> {
        ids.filter_map(|id| self.entries.get(id))
    }

    /// A spent record says whose successor a new Machine is. It is kept while another of its guest
    /// awaits a successor, and could take the same Machine for its own.
    pub fn keep_for_its_claim(&mut self, id: &EvacuationId) -> bool {
        let Some(entry) = self.entries.get(id) else {
            return false;
        };
        let claims = entry
            .versions()
            .any(|it| it.record.replacement().is_some_and(|it| it.by.is_some()));
        let keep = claims && self.replacing.has(&entry.spec().guest);
        self.kept.set(&entry.spec().guest, id, keep);
        keep
    }

    pub fn set(&mut self, id: &EvacuationId, entry: Option<Entry>) {
        let new = entry.as_ref().map(Entry::keys);
        let old = put(&mut self.entries, id, entry).as_ref().map(Entry::keys);
        if old == new {
            return;
        }
        for (keys, present) in [(&old, false), (&new, true)] {
            keys.iter().for_each(|keys| self.index(id, keys, present));
        }
        if let Some(Keys { spec, .. }) = old.filter(|old| !self.replacing.has(&old.spec.guest)) {
            for kept in self.kept.get(&spec.guest).cloned().collect::<Vec<_>>() {
                self.kept.set(&spec.guest, &kept, false);
                self.spent
                    .set(&kept, self.get(&kept).and_then(|it| it.keys().spent_since));
            }
        }
    }

    fn index(&mut self, id: &EvacuationId, keys: &Keys, present: bool) {
        let (spec, live) = (&keys.spec, present && keys.live);
        self.by_vm.set(&spec.vm(), id, present);
        self.by_guest.set(&spec.guest, id, present);
        for name in keys.successors.iter().cloned() {
            let namespace = spec.guest.namespace.clone();
            self.by_successor
                .set(&MachineId { namespace, name }, id, present);
        }
        self.live_by_guest.set(&spec.guest, id, live);
        self.live_by_host.set(&spec.host(), id, live);
        for node in &keys.nodes {
            self.live_by_node
                .set(&(spec.guest.clone(), node.clone()), id, live);
        }
        if let Some(machine) = spec.machine() {
            self.live_by_machine.set(&machine, id, live);
        }
        self.holders.set(&spec.guest, id, live && keys.holds_slot);
        self.replacing.set(&spec.guest, id, live && keys.replaces);
        self.queued.set(&spec.host(), id, live && keys.queued);
        self.spent
            .set(id, if present { keys.spent_since } else { None });
    }
}
