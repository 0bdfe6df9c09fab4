//! The make-believe world of a plan: it drains the hosts and obeys the core's commands.

mod agents;
mod world;

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};

use super::plan::Subject;
use crate::{
    Core, EvacuationId, Input, VmId, Written,
    clock::after,
    command::Target,
    engine::outbox::Outbox,
    machine::Machine,
    record::Record,
    view::{Host, InfraUpdate, Report, Vm},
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
    MigrationFails(VmId, String),
    Moves(VmId),
    Returns(VmId),
    Replaced(VmId, Box<(Vm, Machine)>),
    Removed(VmId),
    Reported(Target, u64, Report),
}

pub(super) struct DryRun {
    core: Core,
    pace: Pace,
    now: Timestamp,
    subjects: BTreeMap<VmId, Subject>,
    events: BTreeMap<(Timestamp, usize), Event>,
    scheduled: usize,
    left: BTreeMap<VmId, Timestamp>,
    evacuations: BTreeMap<VmId, EvacuationId>,
}

impl DryRun {
    pub fn run(core: Core, subjects: &[Subject], pace: Pace, now: Timestamp) -> Self {
        let subjects = subjects
            .iter()
            .map(|subject| (subject.vm.clone(), subject.clone()))
            .collect();
        let (events, left, evacuations) = Default::default();
        let mut dry_run = Self {
            core,
            pace,
            now,
            subjects,
            events,
            scheduled: 0,
            left,
            evacuations,
        };
        dry_run.prepare();
        let evacuations = dry_run.subjects.len() + dry_run.core.cache.live().count();
        for _ in 0..evacuations * ROUNDS_PER_EVACUATION {
            if !dry_run.advance(after(now, HORIZON)) {
                break;
            }
        }
        dry_run
    }

    pub fn left_at(&self, vm: &VmId) -> Option<Timestamp> {
        self.left.get(vm).copied()
    }

    pub fn record(&self, vm: &VmId) -> Option<&Record> {
        self.core.record(self.evacuations.get(vm)?)
    }

    fn prepare(&mut self) {
        self.core.settings.retention = HORIZON * 2;
        self.core.settings.retention_count = usize::MAX;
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
        self.core.maintenances.stand_still = true;
        // Evacuations that are under way are played too, since they hold slots.
        self.core.outbox = Outbox::default();
        let ids: Vec<_> = self
            .core
            .cache
            .live()
            .map(|entry| entry.id().clone())
            .collect();
        for id in ids {
            self.apply(Input::Written(id, Written::Stored));
        }
        for record in self.core.active_records().cloned().collect::<Vec<_>>() {
            self.follow(&record);
        }
        self.core.touch_everything();
        let migrating = self
            .core
            .fleet
            .vms
            .iter()
            .filter(|(_, vm)| vm.has_unfinished_migration());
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
            let host = self
                .core
                .fleet
                .host(&subject.host)
                .cloned()
                .unwrap_or_default();
            let hosts = vec![(
                subject.host.name.clone(),
                Some(Host {
                    cordoned: true,
                    by_taint: false,
                    ..host
                }),
            )];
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
        for record in output
            .stored
            .iter()
            .map(|(_, record)| record)
            .chain(&output.writes)
        {
            self.follow(record);
        }
        for record in output.writes {
            self.apply(Input::Written(record.id, Written::Stored));
        }
        for dispatch in output.dispatches {
            self.on_command(dispatch);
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
            self.on_event(event);
        }
        true
    }

    /// A subject's evacuation is the latest that was under way before it left.
    fn follow(&mut self, record: &Record) {
        let vm = record.spec.vm();
        let is_latest = self
            .record(&vm)
            .is_none_or(|it| it.spec.attempt <= record.spec.attempt);
        if is_latest
            && record.is_active()
            && self.subjects.contains_key(&vm)
            && !self.left.contains_key(&vm)
        {
            self.evacuations.insert(vm, record.id.clone());
        }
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
