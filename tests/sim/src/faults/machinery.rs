//! Faults of processes, links and the store.

use std::rc::Rc;

use decant_core::{
    Input,
    record::{Deadline, Record},
};

use super::Fault;
use crate::{
    agenda::{MINUTE, Ms, SECOND, emit},
    agents::Peer,
    decider::Event,
    sim::Sim,
};

impl Sim {
    pub(super) fn upset_leader(&mut self, fault: Fault, _: usize) -> Option<()> {
        let term = self.leader()?;
        if fault == Fault::Outage {
            self.checker.outage();
        } else {
            self.checker.disturbed();
        }
        let until = self.a_while();
        let soon = self.agenda.within(1..30 * SECOND);
        match fault {
            Fault::LeaderKilled => {
                self.end_term(term, 200);
                self.agenda.at(until, (term, Event::Begin));
            }
            // All of Decant is down for longer than any window.
            Fault::Outage => {
                self.end_term(term, 100);
                self.agenda
                    .after(25 * MINUTE..40 * MINUTE, (term, Event::Begin));
            }
            // It checks its Lease before it writes or commands, so when it wakes it only finishes
            // what it had begun.
            Fault::LeaderFrozen => {
                self.end_term(term, 20 * SECOND);
                self.terms[term].frozen_until = soon + 10 * SECOND;
                self.agenda.after(SECOND..12 * SECOND, (term, Event::Begin));
            }
            // Even that check fails it: for a while it goes on beside its successor.
            Fault::TwoLeaders => {
                self.checker.lease_failed();
                self.agenda.at(soon, (term, Event::End));
                self.on_term(term, Event::Begin);
                for peer in self.peers() {
                    if self.agenda.percent(50) {
                        self.cut(peer, 100);
                    }
                }
            }
            Fault::StoreFails => self.store_fails_until = until.min(soon + 60 * SECOND),
            Fault::StoreWatchLags => {
                self.terms[term].watches[self.agenda.pick(&[0, 0, 2])].stall(soon)
            }
            Fault::StoreRelisted => {
                for (id, object) in self.store.objects.clone() {
                    self.store.changes.push((id, object.version, Some(object)));
                }
            }
            _ => {
                self.input(term, Input::MachinesSynced(false));
                self.terms[term].watches[1].stall(until.min(soon + 30 * SECOND));
                self.list_machines(term);
            }
        }
        Some(())
    }

    pub(super) fn upset_agent(&mut self, fault: Fault, vm: usize) -> Option<()> {
        self.checker.disturbed();
        let vm = &self.world.vms[vm];
        let peer = (self.agenda).pick(&[Peer::Infra(vm.infra), Peer::Guest(vm.guest)]);
        emit!(self.agenda, "* {peer:?} is hit");
        let (until, soon) = (self.a_while(), self.agenda.within(1..30 * SECOND));
        let away_until = match (fault, peer) {
            (Fault::StreamBroken, _) => {
                self.cut(peer, 100);
                0
            }
            (Fault::Partition, _) => {
                self.cut(peer, 20 * SECOND);
                until
            }
            (Fault::AgentKilled, _) => {
                self.cut(peer, SECOND);
                self.hang_up(peer);
                match peer {
                    Peer::Infra(infra) => self.infras[infra].forget().max(until),
                    Peer::Guest(_) => until,
                }
            }
            _ => {
                self.upset_view(fault, peer, until, soon);
                0
            }
        };
        let link = self.link(peer);
        link.away_until = link.away_until.max(away_until);
        Some(())
    }

    fn upset_view(&mut self, fault: Fault, peer: Peer, until: Ms, soon: Ms) {
        let which = self.agenda.rng.usize(..3);
        match (fault, peer) {
            (Fault::LinkStalls, _) if which == 0 => self.link(peer).down.stall(soon),
            (Fault::LinkStalls, _) => self.link(peer).up.stall(soon),
            (Fault::ViewGap, _) => self.open_gap(peer, until),
            (Fault::CallsFail, _) => self.link(peer).flaky_until = until.min(soon + 60 * SECOND),
            (_, Peer::Infra(infra)) => self.infras[infra].watches[which].stall(soon),
            (_, Peer::Guest(guest)) => self.guests[guest].watch.stall(soon),
        }
    }

    pub(super) fn edit_record(&mut self, fault: Fault, vm: usize) -> Option<()> {
        let id = &self.world.vms[vm].id;
        let records = self.store.records().filter(|it| it.spec.vm() == *id);
        let mut record = Record::clone(records.max_by_key(|it| it.spec.attempt)?);
        self.checker.edited_by_hand(&record.id);
        match fault {
            Fault::RecordDeleted => {
                self.store.delete(&record.id);
                return Some(());
            }
            Fault::DeadlineGarbled => {
                record.status.deadline = Some(Deadline::Unreadable("soon".to_owned()));
            }
            Fault::DeadlineRemoved => record.status.deadline = None,
            _ => {}
        }
        (self.store).put(Rc::new(record), fault != Fault::RecordDamaged);
        Some(())
    }
}
