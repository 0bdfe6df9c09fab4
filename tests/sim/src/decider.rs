//! What the service does around the core: a new core for each term, its writes and its watches.

use std::{collections::BTreeMap, rc::Rc};

use decant_core::{
    Core, EvacuationId, Input, Written, machine::MachineId, maintenance::Maintenance,
    record::Record,
};
use jiff::Timestamp;

use crate::{
    agenda::{DelayQueue, Ms, SECOND, emit, ms, timestamp},
    agents::{self, Peer, Stream},
    capi,
    coverage::CoveragePoint,
    sim::Sim,
    store,
    terms::PlainPolicy,
    trace,
};

/// Replicas take their time from the API server, to about this much.
pub const MOST_SKEW: Ms = 2 * SECOND;

/// One replica's time as the leader. Its epoch is its place in the list of terms, plus one.
#[derive(Default)]
pub struct Term {
    /// `None` once it has died or found out that it no longer leads.
    pub core: Option<Box<Core>>,
    pub streams: BTreeMap<Peer, Stream>,
    /// Its writes that are on their way arrive no earlier.
    pub frozen_until: Ms,
    /// Of the store, of all else in the management cluster, and of the maintenances.
    pub watches: [DelayQueue; 3],
    /// How far its clock is ahead.
    skew: Ms,
    versions: BTreeMap<EvacuationId, u64>,
    pub machine_tasks: BTreeMap<MachineId, capi::Task>,
    /// Its writes that have had no answer.
    writing: usize,
    reconcile_due: bool,
    wake: Option<Ms>,
    reconciled_at: Ms,
    /// When it stopped renewing its Lease.
    ended_at: Option<Ms>,
}

#[expect(clippy::large_enum_variant, reason = "most events are inputs")]
pub enum Event {
    Begin,
    End,
    Reconcile,
    Wake,
    Input(Input),
    Policies(Vec<PlainPolicy>),
    Watched(store::Change),
    /// A write reaches the API server.
    Write(Write),
    Answer(EvacuationId, Option<u64>, Written),
    WriteMaintenance(Box<Maintenance>),
    Expire(EvacuationId),
    PatchMachine(MachineId),
}

pub struct Write {
    record: Rc<Record>,
    version: Option<u64>,
    /// The decider is still waiting for the answer.
    awaited: bool,
}

impl Sim {
    pub fn time_of(&self, term: usize) -> Timestamp {
        timestamp(self.agenda.now + self.terms[term].skew)
    }

    /// The latest term, if it is running.
    pub fn leader(&self) -> Option<usize> {
        (self.terms.len().checked_sub(1)).filter(|&term| self.terms[term].core.is_some())
    }

    pub fn on_term(&mut self, term: usize, event: Event) {
        match event {
            Event::Begin => self.begin_term(),
            Event::Write(write) => self.write(term, write),
            Event::WriteMaintenance(it) => self.write_maintenance(*it),
            _ if self.terms[term].core.is_none() => {}
            Event::End => self.end_term(term, 100),
            Event::Reconcile => self.reconcile(term),
            Event::Wake if self.terms[term].wake == Some(self.agenda.now) => self.reconcile(term),
            Event::Wake => {}
            Event::Input(input) => {
                if let Input::Machine(id, Some(machine)) = &input {
                    self.saw_machine(term, id, machine);
                }
                self.input(term, input);
            }
            Event::Policies(terms) => {
                let guests = self.world.guests.iter().zip(&terms);
                let policies = guests.map(|(guest, terms)| terms.policy(&guest.id));
                self.input(term, Input::Policies(policies.collect()));
                self.checker.on_policies(term, &self.world, terms);
            }
            Event::Watched((id, version, object)) => {
                let versions = &mut self.terms[term].versions;
                if object.is_none() {
                    versions.remove(&id);
                } else if versions.get(&id) < Some(&version) {
                    versions.insert(id.clone(), version);
                } else if !self.repeats {
                    return;
                }
                let input = match object.filter(|object| object.readable) {
                    Some(object) => Input::Record(Record::clone(&object.record).into()),
                    None => Input::RecordLost(id),
                };
                self.input(term, input);
            }
            Event::Answer(id, version, written) => {
                if let Some(version) = version {
                    let known = self.terms[term].versions.entry(id.clone()).or_default();
                    *known = version.max(*known);
                }
                self.terms[term].writing -= 1;
                self.input(term, Input::Written(id, written));
            }
            Event::Expire(id)
                if self.store.version_of(&id) == self.terms[term].versions.get(&id).copied() =>
            {
                self.store.delete(&id)
            }
            Event::Expire(_) => {}
            Event::PatchMachine(id) => self.patch_machine(term, &id),
        }
    }

    fn begin_term(&mut self) {
        let term = self.terms.len();
        emit!(self.agenda, "leader {term} begins");
        let objects = self.store.objects.iter();
        self.terms.push(Term {
            skew: self.agenda.pick(&[0, 0, -MOST_SKEW, MOST_SKEW]),
            versions: objects.map(|(id, it)| (id.clone(), it.version)).collect(),
            ..Term::default()
        });
        let now = self.time_of(term);
        let records = self.store.objects.values().map(|object| {
            let record = Record::clone(&object.record);
            if object.readable {
                record
            } else {
                Record::damaged(record.id, record.spec, now)
            }
        });
        let epoch = term as u64 + 1;
        let core = Core::new(self.settings.clone(), epoch, records.collect(), now);
        self.terms[term].core = Some(Box::new(core));
        self.checker.term_began(now, &self.store);

        if let Some(last) = term.checked_sub(1) {
            let ended_at = self.terms[last].ended_at.unwrap_or(self.agenda.now);
            let renewed = ended_at - self.agenda.rng.i64(0..2 * SECOND) + self.terms[term].skew;
            self.input(term, Input::IdleSince(timestamp(renewed)));
        }
        self.on_term(term, Event::Policies(self.policies()));
        for (infra, control) in self.controls.clone() {
            self.input(term, Input::Control(infra, control));
        }
        self.input(term, Input::Maintenances(self.maintenances.clone()));
        self.list_machines(term);
        for peer in self.peers() {
            self.agenda
                .after(1..2 * SECOND, (peer, agents::Event::Dial));
        }
    }

    pub fn policies(&self) -> Vec<PlainPolicy> {
        let guests = self.world.guests.iter();
        guests.map(|guest| guest.terms.clone()).collect()
    }

    /// Its agents find out within `unnoticed`.
    pub fn end_term(&mut self, term: usize, unnoticed: Ms) {
        emit!(self.agenda, "leader {term} ends");
        self.terms[term].core = None;
        self.terms[term].ended_at.get_or_insert(self.agenda.now);
        for (peer, stream) in std::mem::take(&mut self.terms[term].streams) {
            let hang_up = (peer, agents::Event::HangUp(stream));
            self.agenda.after(0..unnoticed, hang_up);
        }
    }

    /// Sends an event down one of the watches of every running term.
    pub fn broadcast(&mut self, watch: usize, event: impl Fn() -> Event) {
        let terms = self.terms.iter_mut().enumerate();
        for (index, term) in terms.filter(|(_, term)| term.core.is_some()) {
            term.watches[watch].send(&mut self.agenda, (index, event()));
        }
    }

    pub fn input(&mut self, term: usize, input: Input) {
        let now = self.time_of(term);
        let Some(core) = &mut self.terms[term].core else {
            return;
        };
        if self.agenda.trace.is_some()
            && let Some(line) = trace::input(&input)
        {
            emit!(self.agenda, "  leader {term} receives: {line}");
        }
        self.checker.on_input(term, &input, now);

        core.apply(input, now);
        self.reconcile_soon(term);
    }

    /// Other inputs, or a crash, may come first.
    pub fn reconcile_soon(&mut self, term: usize) {
        if !std::mem::replace(&mut self.terms[term].reconcile_due, true) {
            self.agenda.after(0..10, (term, Event::Reconcile));
        }
    }

    fn reconcile(&mut self, term: usize) {
        let (now, it) = (self.time_of(term), &mut self.terms[term]);
        (it.reconcile_due, it.reconciled_at) = (false, self.agenda.now);
        let Some(core) = &mut it.core else { return };
        let output = core.reconcile(now);
        if core.deposed_by().is_some() {
            self.agenda.count("leader deposed by the store");
            return self.end_term(term, 100);
        }

        (self.checker).decided(term, now, core, &output, &self.world, &self.store);

        let wake = output.wake.map(|wake| ms(wake) - it.skew);
        if let Some(time) = wake.filter(|_| wake != it.wake) {
            self.agenda.at(time, (term, Event::Wake));
        }
        it.wake = wake;
        for record in output.writes {
            emit!(
                self.agenda,
                "leader {term} writes {}",
                trace::record(&record)
            );
            self.send_write(term, record);
        }
        for maintenance in output.maintenance_writes {
            self.send_maintenance_write(term, maintenance);
        }
        for id in output.expired {
            self.agenda.after(1..30, (term, Event::Expire(id)));
        }
        for dispatch in output.dispatches {
            emit!(
                self.agenda,
                "leader {term} commands {}",
                trace::dispatch(&dispatch)
            );
            let target = dispatch.command.is_some().then(|| dispatch.target.clone());
            self.send_down(term, dispatch);
            if let Some(target) = target {
                self.ambush(&target);
            }
        }
    }

    fn send_write(&mut self, term: usize, record: Record) {
        let id = record.id.clone();
        self.terms[term].writing += 1;
        let mut write = Write {
            version: self.terms[term].versions.get(&id).copied(),
            record: Rc::new(record),
            awaited: true,
        };
        let mut latest = self.agenda.pick(&[30, 30, 30, 300]);
        if self.store_fails_until > self.agenda.now && self.agenda.percent(50) {
            let answer = (term, Event::Answer(id, None, Written::Failed));
            self.agenda.after(SECOND..15 * SECOND, answer);
            if self.agenda.percent(50) {
                return self.agenda.count("write failed");
            }
            self.agenda.count("write unanswered");
            (write.awaited, latest) = (false, self.agenda.pick(&[30, 30 * SECOND]));
        }
        self.checker.sending(term, &write.record, write.version);
        self.agenda.after(1..latest, (term, Event::Write(write)));
    }

    fn write(&mut self, term: usize, write: Write) {
        if self.terms[term].frozen_until > self.agenda.now {
            let until = self.terms[term].frozen_until;
            return self.agenda.at(until, (term, Event::Write(write)));
        }
        let id = write.record.id.clone();
        let current = self.store.objects.get(&id);
        let deposed = term + 1 < self.terms.len();
        let awaited = write.awaited && self.terms[term].core.is_some();
        self.checker.arrived(&write.record);
        let (version, written) = match current {
            Some(it) if Some(it.version) != write.version && it.readable => {
                self.agenda.count("write conflict");
                (
                    it.version,
                    Written::Conflict(Box::new(Record::clone(&it.record))),
                )
            }
            // It takes a second call to write over an object that is missing or damaged.
            _ if self.store.version_of(&id) != write.version && !awaited => return,
            _ => {
                emit!(self.agenda, "  {id} is stored for leader {term}");
                if deposed {
                    self.agenda.count("write by a deposed leader");
                }
                let status = &write.record.status;
                let coverage = &mut self.agenda.coverage;
                coverage.count(CoveragePoint::State(status.phase, status.reason));
                if let Some(fallback) = &status.fallback {
                    coverage.count(CoveragePoint::Fallback(fallback.cause));
                }
                self.checker.storing(current, &write.record, deposed);
                (self.store.put(write.record, true), Written::Stored)
            }
        };
        if awaited {
            let answer = Event::Answer(id, Some(version), written);
            self.agenda.after(1..30, (term, answer));
        }
    }

    /// Has the checker look at the records if, by `time`, the leader has had a while to store all
    /// that follows from what it has heard.
    pub fn check_if_calm(&mut self, time: Ms) {
        let Some(term) = self.leader() else { return };
        let it = &self.terms[term];
        if it.writing == 0
            && !it.reconcile_due
            && it.watches[0].is_clear(self.agenda.now)
            && time - it.reconciled_at > 2 * SECOND
        {
            let now = timestamp(time + it.skew);
            self.checker.calm(term, now, &self.store);
            // This is costly, and whatever it finds stays there for a while.
            if let Some(core) = it.core.as_ref().filter(|_| time % 8 == 0) {
                self.checker.check_full_reconcile(term, core, now);
            }
        }
    }
}
