//! The design's invariants, checked by code that shares nothing with the core but its types.
//!
//! - `outcome` judges what happens to tenants by the truth alone, and so can find a wrong rule;
//! - `plan` compares a plan with what then happens;
//! - `actuator` holds the infra actuator to its promises;
//! - `truth` judges the stored versions of a record, and what is left at the end.
//!
//! The rest holds a leader to what it had been told ([`Knowledge`]): `writes` judges each record
//! that it writes, `commands` each command, and `waits` the records whenever it has caught up.
//!
//! `excuse` lists all that these let pass.

mod actuator;
mod budget;
mod commands;
mod excuse;
mod knowledge;
mod outcome;
mod plan;
mod truth;
mod waits;
mod writes;

use std::{collections::BTreeMap, fmt, rc::Rc};

use decant_core::{
    Core, EvacuationId, InfraName, Input, Output, Settings,
    record::{OrderKind, Phase, Record},
};
use jiff::Timestamp;

pub use self::{
    actuator::{Deed, Promises},
    excuse::Excuse,
    outcome::{MACHINE_DELAY, Method},
};
use self::{
    excuse::Excuses,
    knowledge::Knowledge,
    outcome::{Facts, Rolls},
};
use crate::{store::Store, terms::PlainPolicy, world::World};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Rule {
    MigrateFirst = 1,
    Deadlines,
    OneWay,
    Delete,
    Identity,
    Undo,
    Budget,
    Tenants,
    Isolation,
    Reasons,
    PartialView,
    /// KubeVirt's slots, pauses, the breaker, `Observe`, notice, holds, freezes and calling off.
    Restraint,
    /// Once faults stop, every evacuation ends or waits for a person.
    Ends,
    /// Without faults, each VM leaves in the way that was planned.
    Plan,
    /// No VM is stopped that cannot come back.
    ComesBack,
    /// No guest has fewer serving nodes than its budget allows, through Decant's doing.
    Serving,
    /// No delete leaves etcd without a quorum, or without its last member.
    Quorum,
    /// No VM is stopped that could have migrated.
    CouldMigrate,
    /// No VM is stopped with its pods before their drain has had its window.
    Drained,
    /// No healthy node stays cordoned, and none is uncordoned that Cluster API is deleting.
    Cordons,
    /// A VM whose Machine Decant has deleted leaves its host.
    Replacement,
    /// A maintenance takes no more hosts than it may, reboots none that has a VM, and leaves nothing behind.
    Roll,
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            _ if *self <= Self::PartialView => write!(f, "{self:?} (invariant {})", *self as u8),
            _ => write!(f, "{self:?}"),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Violation {
    pub rule: Rule,
    pub message: String,
}

impl Violation {
    pub fn new(rule: Rule, message: String) -> Self {
        Self { rule, message }
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is broken: {}", self.rule, self.message)
    }
}

type Verdict = Result<(), Violation>;

/// Returns a violation of the rule unless the condition holds.
macro_rules! require {
    ($rule:ident, $holds:expr, $($message:tt)*) => {
        if !$holds {
            return Err($crate::check::Violation::new($crate::check::Rule::$rule, format!($($message)*)));
        }
    };
}
use require;

/// The phases in which no delete has been decided.
fn precedes_delete(phase: Phase) -> bool {
    phase != Phase::Restarting && !phase.is_final()
}

/// What has become of one evacuation.
#[derive(Default)]
struct Past {
    /// Every version that a leader has stored.
    versions: Vec<Rc<Record>>,
    orders: Vec<OrderKind>,
    /// A person or a deposed leader has written to it, so its versions are not one line of descent.
    tampered: bool,
    /// It was deleted or damaged by hand, and a leader began before it was written again.
    forgotten: bool,
}

/// A write that has not reached the API server yet.
struct Pending {
    term: usize,
    record: Rc<Record>,
    version: Option<u64>,
}

pub struct Checker {
    settings: Settings,
    terms: Vec<Knowledge>,
    pasts: BTreeMap<EvacuationId, Past>,
    pending: Vec<Pending>,
    /// Two leaders have acted side by side. Each is still held to what it knew.
    lease_failed: bool,
    pub facts: Facts,
    rolls: Rolls,
    /// The evacuations whose migration a leader has seen fail, whether or not that was stored.
    failed_migrations: BTreeMap<EvacuationId, InfraName>,
    /// How often all of Decant has been down for longer than any window.
    outages: usize,
    /// How often a part of it, or a way between its parts, has been disturbed otherwise.
    disturbances: usize,
    /// The rules that count. Empty for all.
    rules: Vec<Rule>,
    pub excuses: Excuses,
    violation: Option<Violation>,
}

/// One evacuation at one moment, as one leader can know it.
struct Case<'a> {
    checker: &'a Checker,
    known: &'a Knowledge,
    terms: &'a PlainPolicy,
    record: &'a Record,
    now: Timestamp,
}

impl Checker {
    pub fn new(settings: Settings, rules: &[Rule], world: &World) -> Self {
        Self {
            outages: 0,
            disturbances: 0,
            facts: Facts::new(world),
            rolls: Rolls::default(),
            rules: rules.to_vec(),
            settings,
            terms: Vec::new(),
            pasts: BTreeMap::new(),
            pending: Vec::new(),
            lease_failed: false,

            failed_migrations: BTreeMap::new(),
            excuses: Excuses::default(),
            violation: None,
        }
    }

    /// The first violation so far.
    pub fn verdict(&self) -> Verdict {
        self.violation.clone().map_or(Ok(()), Err)
    }

    pub fn note(&mut self, verdict: Verdict) {
        let counts = |it: &Violation| self.rules.is_empty() || self.rules.contains(&it.rule);
        self.violation = self.violation.take().or(verdict.err().filter(counts));
    }

    pub fn disturbed(&mut self) {
        self.disturbances += 1;
    }

    pub fn outage(&mut self) {
        self.outages += 1;
    }

    fn past(&mut self, id: &EvacuationId) -> &mut Past {
        self.pasts.entry(id.clone()).or_default()
    }

    fn versions(&self, id: &EvacuationId) -> impl DoubleEndedIterator<Item = &Record> + use<'_> {
        let past = self.pasts.get(id).into_iter();
        past.flat_map(|past| &past.versions).map(Rc::as_ref)
    }

    fn was_ordered(&self, id: &EvacuationId, kinds: &[OrderKind]) -> bool {
        let mut orders = self.pasts.get(id).into_iter().flat_map(|it| &it.orders);
        orders.any(|kind| kinds.contains(kind))
    }

    fn was_forced(&self, id: &EvacuationId) -> bool {
        self.was_ordered(id, &[OrderKind::Force, OrderKind::ForceWithoutDrain])
    }

    /// The record's history is not that of one leader at a time.
    fn excuse_tampering(&self, id: &EvacuationId) -> bool {
        let tampered = self.pasts.get(id).is_some_and(|past| past.tampered);
        self.excuse_lease() || self.excuses.allow(Excuse::RecordTampered, tampered)
    }

    fn excuse_lost_record(&self, id: &EvacuationId) -> bool {
        let lost = self.pasts.get(id).is_some_and(|past| past.forgotten);
        self.excuses.allow(Excuse::RecordLost, lost)
    }

    /// The record says that an emergency has set its times, and there has been one.
    fn excuse_emergency(&self, record: &Record) -> bool {
        let declared =
            record.status.emergency.is_some() && self.rolls.had_emergency(&record.spec.host());
        self.excuses.allow(Excuse::Emergency, declared)
    }

    fn excuse_lease(&self) -> bool {
        self.excuses.allow(Excuse::LeaseFailed, self.lease_failed)
    }

    fn case<'a>(&'a self, term: usize, record: &'a Record, now: Timestamp) -> Case<'a> {
        let known = &self.terms[term];
        Case {
            checker: self,
            terms: &known.policies[&record.spec.guest],
            known,
            record,
            now,
        }
    }

    pub fn term_began(&mut self, now: Timestamp, store: &Store) {
        let grace = self.settings.agent_grace;
        self.terms.push(Knowledge::new(now, grace));
        for (id, past) in &mut self.pasts {
            past.forgotten |= past.tampered && store.objects.get(id).is_none_or(|it| !it.readable);
        }
    }

    pub fn lease_failed(&mut self) {
        self.lease_failed = true;
    }

    pub fn edited_by_hand(&mut self, id: &EvacuationId) {
        self.past(id).tampered = true;
    }

    pub fn ordered(&mut self, id: &EvacuationId, kind: OrderKind) {
        self.past(id).orders.push(kind);
        if kind == OrderKind::Release {
            self.facts.write_off(id);
        }
    }

    /// `first` is what the same order became when it was stored before.
    pub fn ordered_again(&mut self, id: &EvacuationId, first: Option<OrderKind>, again: OrderKind) {
        let check = || {
            require!(
                Delete,
                first.is_none_or(|it| it == again),
                "a repeated order for {id} counts as {again}"
            );
            Ok(())
        };
        self.note(check());
        self.ordered(id, again);
    }

    pub fn on_input(&mut self, term: usize, input: &Input, now: Timestamp) {
        self.terms[term].on_input(input, now);
    }

    pub fn on_policies(&mut self, term: usize, world: &World, terms: Vec<PlainPolicy>) {
        let guests = world.guests.iter().map(|guest| guest.id.clone());
        self.terms[term].policies = guests.zip(terms).collect();
    }

    pub fn sending(&mut self, term: usize, record: &Rc<Record>, version: Option<u64>) {
        self.pending.push(Pending {
            term,
            record: record.clone(),
            version,
        });
    }

    pub fn arrived(&mut self, record: &Rc<Record>) {
        self.pending.retain(|it| !Rc::ptr_eq(&it.record, record));
    }

    /// Judges what one reconcile asks for. The core is asked only which version it had stored.
    pub fn decided(
        &mut self,
        term: usize,
        now: Timestamp,
        core: &Core,
        output: &Output,
        world: &World,
        store: &Store,
    ) {
        for Record { id, spec, status } in &output.writes {
            if status.phase == Phase::Migrated {
                self.terms[term].reassured = now;
            }
            if status
                .fallback
                .iter()
                .any(|it| it.cause.is_failed_migration())
            {
                self.failed_migrations
                    .insert(id.clone(), spec.infra.clone());
            }
        }
        // The order in which they were decided is not told, so any that explains them all will do.
        // Company only makes a write harder to allow: one that fits beside all others may be last.
        let mut writes: Vec<_> = output.writes.iter().collect();
        let mut failed = 0;
        while let Some(record) = writes.pop() {
            let beside = self.claims(term, core, store, &writes);
            let before = core.record(&record.id);
            match self
                .case(term, record, now)
                .check_write(before, &beside, world)
            {
                Ok(()) => failed = 0,
                Err(_) if failed < writes.len() => {
                    failed += 1;
                    writes.insert(0, record);
                }
                Err(violation) => return self.note(Err(violation)),
            }
        }
        for dispatch in &output.dispatches {
            self.note(self.check_command(term, now, core, world, dispatch));
            self.terms[term].commanded(dispatch);
        }
    }

    /// The records that are stored, or may yet be by a write of this leader.
    fn claims<'a>(
        &'a self,
        term: usize,
        core: &'a Core,
        store: &'a Store,
        writes: &[&'a Record],
    ) -> Vec<&'a Record> {
        // Of what others have written, the leader knows only what its watch has shown. Of its own
        // writes it knows once they are answered, and until then the earlier version counts too.
        let trusted = |id| !self.excuse_tampering(id);
        let stored = store.records().filter(|record| trusted(&record.id));

        let pending = self.pending.iter().filter(|it| {
            let id = &it.record.id;
            it.term == term && trusted(id) && it.version == store.version_of(id)
        });
        let pending = pending.map(|it| &*it.record);
        let all = stored
            .chain(core.active_records())
            .chain(pending)
            .chain(writes.iter().copied());
        all.filter(|record| record.is_active()).collect()
    }
}
