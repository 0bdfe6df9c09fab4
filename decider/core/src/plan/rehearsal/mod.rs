//! The make-believe world of a plan: it drains the hosts and obeys the core's commands.

mod agents;
mod world;

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};

use super::Subject;
use crate::{
    Core, EvacuationId, Input, VmId, Written,
    clock::after,
    command::{Commands, Target},
    machine::Machine,
    record::Record,
    view::{InfraUpdate, Report, Vm},
};

/// How long a thing takes that works at once. It only has to put events in order.
const MOMENT: SignedDuration = SignedDuration::from_millis(1);
/// Beyond the longest window that a policy can set, several times over.
const HORIZON: SignedDuration = SignedDuration::from_hours(5 * 366 * 24);
/// No evacuation needs a tenth of this, so the bound only guards against a fault of ours.
const ROUNDS_PER_EVACUATION: usize = 500;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pace {
    Likely,
    Slowest,
}

enum Event {
    Marked(VmId),
    MigrationStarts(VmId, String),
    Moves(VmId),
    Returns(VmId),
    Replaced(VmId, Box<(Vm, Machine)>),
    Reported(Target, u64, Report),
}

pub(super) struct Rehearsal {
    core: Core,
    pace: Pace,
    now: Timestamp,
    subjects: BTreeMap<VmId, Subject>,
    events: BTreeMap<(Timestamp, usize), Event>,
    scheduled: usize,
    left: BTreeMap<VmId, Timestamp>,
    evacuations: BTreeMap<VmId, EvacuationId>,
}

impl Rehearsal {
    pub fn run(core: Core, subjects: &[Subject], pace: Pace, now: Timestamp) -> Self {
        let subjects = subjects
            .iter()
            .map(|subject| (subject.vm.clone(), subject.clone()))
            .collect();
        let (events, left, evacuations) = Default::default();
        let mut rehearsal = Self {
            core,
            pace,
            now,
            subjects,
            events,
            scheduled: 0,
            left,
            evacuations,
        };
        rehearsal.set_the_stage();
        let evacuations = rehearsal.subjects.len() + rehearsal.core.ledger.live().count();
        for _ in 0..evacuations * ROUNDS_PER_EVACUATION {
            if !rehearsal.advance(after(now, HORIZON)) {
                break;
            }
        }
        rehearsal
    }

    pub fn left_at(&self, vm: &VmId) -> Option<Timestamp> {
        self.left.get(vm).copied()
    }

    pub fn record(&self, vm: &VmId) -> Option<&Record> {
        self.core.record(self.evacuations.get(vm)?)
    }

    fn set_the_stage(&mut self) {
        let settings = &mut self.core.settings;
        (settings.retention, settings.retention_count) = (HORIZON * 2, usize::MAX);
        // With every migration failing it would always open, and hide the figure that is asked for.
        if self.pace == Pace::Slowest
            && self
                .core
                .infras()
                .iter()
                .all(|infra| !self.core.breaker_is_open(infra))
        {
            self.core.settings.breaker_failures = usize::MAX;
        }
        // Evacuations that are under way are played too, since they hold slots.
        self.core.commands = Commands::default();
        let ids: Vec<_> = self
            .core
            .ledger
            .live()
            .map(|entry| entry.base.id.clone())
            .collect();
        for id in ids {
            self.apply(Input::Written(id, Written::Stored));
        }
        self.core.touch_everything();
        let migrating = self
            .core
            .fleet
            .vms
            .iter()
            .filter(|(_, vm)| vm.unfinished_migrations().next().is_some());
        for id in migrating.map(|(id, _)| id.clone()).collect::<Vec<_>>() {
            if self.pace == Pace::Likely || !self.subjects.contains_key(&id) {
                self.schedule(self.now, Event::Moves(id));
            }
        }
        let started = self.core.active_records().filter(|record| {
            record
                .status
                .restart
                .as_ref()
                .is_some_and(|restart| restart.new_vmi.is_some() && restart.back_at.is_none())
        });
        for record in started
            .filter(|record| !self.subjects.contains_key(&record.spec.vm()))
            .cloned()
            .collect::<Vec<_>>()
        {
            let (id, slowest) = (
                record.spec.vm(),
                record
                    .status
                    .deadline()
                    .filter(|_| self.pace == Pace::Slowest),
            );
            self.take_down(
                &id,
                Some(&record),
                slowest.unwrap_or(self.now),
                Event::Returns(id.clone()),
            );
        }
        for subject in self.subjects.clone().into_values() {
            let hosts = vec![(subject.host.name.clone(), Some(true))];
            self.apply(Input::InfraUpdate(
                subject.host.infra.clone(),
                InfraUpdate {
                    hosts,
                    ..InfraUpdate::default()
                },
            ));
            if self
                .core
                .fleet
                .vms
                .get(&subject.vm)
                .and_then(|vm| vm.vmi.as_ref())
                .is_some_and(|vmi| vmi.terminating)
            {
                self.left.insert(subject.vm.clone(), self.now);
            }
            self.mark(&subject.vm);
        }
    }

    /// Returns whether there is more to come.
    fn advance(&mut self, horizon: Timestamp) -> bool {
        let output = self.core.reconcile(self.now);
        let busy = !output.writes.is_empty() || !output.dispatches.is_empty();
        for id in self
            .subjects
            .keys()
            .filter(|id| !self.left.contains_key(id))
        {
            let active = self
                .core
                .ledger
                .of_vm(id)
                .filter(|entry| entry.latest().is_active());
            if let Some(entry) = active.max_by_key(|entry| entry.base.spec.attempt) {
                self.evacuations.insert(id.clone(), entry.base.id.clone());
            }
        }
        for record in output.writes {
            self.apply(Input::Written(record.id, Written::Stored));
        }
        for dispatch in output.dispatches {
            self.obey(dispatch);
        }
        if busy {
            return true;
        }
        let due = self.events.first_key_value().map(|((at, _), _)| *at);
        let Some(next) = due
            .into_iter()
            .chain(output.wake)
            .min()
            .filter(|next| *next < horizon)
        else {
            return false;
        };
        self.now = self.now.max(next);
        while let Some(event) = self
            .events
            .first_entry()
            .filter(|event| event.key().0 <= self.now)
            .map(|event| event.remove())
        {
            self.happen(event);
        }
        true
    }

    fn schedule(&mut self, at: Timestamp, event: Event) {
        self.scheduled += 1;
        self.events
            .insert((after(at.max(self.now), MOMENT), self.scheduled), event);
    }

    fn apply(&mut self, input: Input) {
        self.core.apply(input, self.now);
    }
}
