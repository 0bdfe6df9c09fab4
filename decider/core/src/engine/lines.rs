//! Each guest's counted budget, and who is woken when it changes. See [`Interest`].

use std::{
    collections::BTreeSet,
    sync::{Arc, OnceLock},
};

use imbl::OrdMap;
use jiff::Timestamp;

use super::Core;
use crate::{
    EvacuationId, GuestId, HostId, VmId,
    evacuation::{
        budget::DisruptionBudget,
        context::{Interest, Peers},
    },
    index::{Index, put},
};

/// How many at the head of a line are woken, and so can name the node that they wait for.
const HEAD: usize = 3;

/// Longest waiting first.
pub(super) type Place = (Timestamp, VmId, EvacuationId);

#[derive(Clone, Debug, Default)]
pub(super) struct Lines {
    /// Counted when first asked for after a change.
    budgets: OrdMap<GuestId, Arc<OnceLock<Arc<DisruptionBudget>>>>,
    interests: OrdMap<EvacuationId, ((GuestId, Interest), Place)>,
    places: Index<(GuestId, Interest), Place>,
    /// What all in a guest's lines must learn of, as they last learnt it: whether nodes that others
    /// took down fill the budget, and which hosts have a pinned holder.
    shared: OrdMap<GuestId, (bool, BTreeSet<HostId>)>,
    strain: OrdMap<GuestId, Strain>,
}

/// What the holders must learn of, while a gate before their deletes could be shut.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Strain {
    others_down: usize,
    taken_down: BTreeSet<VmId>,
    size: usize,
    limit: usize,
    pinned_holders: usize,
}

impl Lines {
    pub fn forget_budget(&mut self, guest: &GuestId) {
        self.budgets.insert(guest.clone(), Arc::default());
    }

    pub fn forget_guest(&mut self, guest: &GuestId) {
        self.budgets.remove(guest);
        self.shared.remove(guest);
        self.strain.remove(guest);
    }

    pub fn budget(
        &self,
        guest: &GuestId,
        count: impl Fn() -> Arc<DisruptionBudget>,
    ) -> Arc<DisruptionBudget> {
        self.budgets
            .get(guest)
            .map_or_else(&count, |cached| cached.get_or_init(&count).clone())
    }

    pub fn is_far_back(&self, line: &(GuestId, Interest), place: &Place) -> bool {
        self.places
            .get(line)
            .nth(HEAD - 1)
            .is_some_and(|last| last < place)
    }
}

impl Core {
    pub(super) fn set_interest(&mut self, id: &EvacuationId, interest: Option<Interest>) {
        let new = interest.zip(self.cache.get(id)).map(|(interest, entry)| {
            let (spec, since) = (entry.spec(), entry.base.record.status.started_at);
            (
                (spec.guest.clone(), interest),
                (since, spec.vm(), id.clone()),
            )
        });
        if self.lines.interests.get(id) == new.as_ref() {
            return;
        }
        let old = put(&mut self.lines.interests, id, new.clone());
        for (stand, present) in [(old, false), (new, true)] {
            let Some((line, place)) = stand else { continue };
            let at_head = !self.lines.is_far_back(&line, &place);
            self.lines.places.set(&line, &place, present);
            if Interest::LINES.contains(&line.1) && at_head {
                // One has moved up into the head, or has been pushed out of it.
                let moved = self
                    .lines
                    .places
                    .get(&line)
                    .nth(HEAD - usize::from(!present));
                self.dirty.vms.extend(moved.map(|(_, vm, _)| vm.clone()));
                self.dirty.guests.insert(line.0);
            } else if line.1 == Interest::Holder && present {
                // The strain is kept only while a holder listens.
                self.dirty.guests.insert(line.0);
            }
        }
    }

    /// The VMs whose evacuations a change of `guest` concerns.
    pub(super) fn wake_lines(&mut self, guest: &GuestId) {
        let lines = Interest::LINES.map(|line| (guest.clone(), line));
        let mut woken = HEAD;
        if lines.iter().any(|line| self.lines.places.has(line)) {
            let budget = self.budget(guest);
            let shared = (budget.others_down >= budget.limit, budget.pinned_to.clone());
            if self.lines.shared.insert(guest.clone(), shared.clone()) != Some(shared) {
                woken = usize::MAX;
            }
        } else {
            self.lines.shared.remove(guest);
        }
        let holders = (guest.clone(), Interest::Holder);
        let mut strain = None;
        if self.lines.places.has(&holders) {
            let it = self.budget(guest);
            let others_down = it.others_down + it.holders_down_anyway().count();
            let strained = others_down > 0 || it.held.vms.len() > it.limit;
            strain = strained.then(|| Strain {
                others_down,
                taken_down: it.taken_down.vms.clone(),
                size: it.size,
                limit: it.limit,
                pinned_holders: it
                    .holders
                    .iter()
                    .filter(|it| it.pinned_to.is_some())
                    .count(),
            });
        }
        if put(&mut self.lines.strain, guest, strain.clone()) != strain {
            self.dirty
                .vms
                .extend(self.lines.places.get(&holders).map(|(_, vm, _)| vm.clone()));
        }
        let places = &self.lines.places;
        let heads = lines.iter().flat_map(|line| places.get(line).take(woken));
        let listeners = places.get(&(guest.clone(), Interest::Any));
        self.dirty
            .vms
            .extend(heads.chain(listeners).map(|(_, vm, _)| vm.clone()));
    }
}
