//! Deciding again whatever the inputs have touched.

use std::{collections::BTreeSet, mem};

use jiff::{SignedDuration, Timestamp};

use super::{Core, Output, Subject};
use crate::{
    EvacuationId, GuestId, InfraName, VmId,
    clock::{Clock, after},
    command::{Action, Target, VmIntent},
    ledger::{Entry, WriteState},
    record::{Phase, Record},
    step::Step,
    view::Outcome,
};

/// A change that is only shown to people, such as a drain's progress, waits this long after the
/// record's last write. That bounds what a busy or hostile guest can cost the store.
const SHOW_INTERVAL: SignedDuration = SignedDuration::from_secs(1);

impl Core {
    pub fn reconcile(&mut self, now: Timestamp) -> Output {
        if self.deposed_by().is_some() {
            return Output::default();
        }
        while let Some(subject) = self.timers.pop_due(now) {
            match subject {
                Subject::Vm(vm) => self.dirty.vms.extend([vm]),
                Subject::Guest(guest) => self.dirty.nodes.extend([guest]),
                Subject::Machines => {
                    self.fleet.machines_overdue = true;
                    self.touch_everything();
                }
            }
        }
        let expired = self.expire(now);
        let mut decided = BTreeSet::new();
        loop {
            let vms = self.take_dirty_vms();
            if !vms.is_empty() {
                for vm in vms {
                    self.decide_vm(&vm, None, now);
                    decided.insert(vm);
                }
            } else if let Some(infra) = self.dirty.lines.pop_first() {
                decided.extend(self.give_turns(&infra, now));
            } else {
                break;
            }
        }
        let writes = mem::take(&mut self.dirty.drafts)
            .iter()
            .filter_map(|id| self.start_write(id))
            .collect();

        for vm in decided {
            let command = self.vm_command(&vm);
            self.commands.set(Target::Vm(vm), command);
        }
        for guest in mem::take(&mut self.dirty.nodes) {
            self.command_nodes(guest, now);
        }
        for machine in mem::take(&mut self.dirty.machines) {
            let command = self.machine_command(&machine);
            self.commands.set(Target::Machine(machine), command);
        }
        let next_expiry = self
            .ledger
            .spent
            .next()
            .map(|ended| after(ended, self.settings.retention));
        Output {
            writes,
            expired,
            dispatches: self.commands.take_dispatches(),
            stored: mem::take(&mut self.stored),
            wake: self.timers.next().into_iter().chain(next_expiry).min(),
        }
    }

    /// Longest waiting first, since that is the order in which they get budget slots.
    fn take_dirty_vms(&mut self) -> Vec<VmId> {
        for guest in mem::take(&mut self.dirty.censuses) {
            let concerned = self
                .ledger
                .live_of_guest(&guest)
                .map(Entry::latest)
                .filter(|record| {
                    record.status.phase >= Phase::Waiting
                        || record.status.inherited_cordon.is_some()
                });
            self.dirty
                .vms
                .extend(concerned.map(|record| record.spec.vm()));
        }
        let mut vms: Vec<_> = mem::take(&mut self.dirty.vms).into_iter().collect();
        vms.sort_by_cached_key(|vm| {
            let active = self
                .ledger
                .of_vm(vm)
                .map(Entry::latest)
                .filter(|record| record.is_active());
            active
                .map(|record| record.status.started_at)
                .max()
                .unwrap_or(Timestamp::MAX)
        });
        vms
    }

    fn decide_vm(&mut self, vm: &VmId, turn: Option<&EvacuationId>, now: Timestamp) {
        let clock = Clock::new(now);
        self.open_if_marked(vm, now);
        let live = self
            .ledger
            .of_vm(vm)
            .filter(|entry| !entry.is_spent() || entry.must_write);
        for id in live.map(|entry| entry.base.id.clone()).collect::<Vec<_>>() {
            self.step(&id, turn == Some(&id), &clock);
        }
        self.timers.set(&Subject::Vm(vm.clone()), clock.wake());

        let seen = self
            .fleet
            .vms
            .get(vm)
            .filter(|vm| vm.unfinished_migrations().next().is_some());
        let decided = self
            .ledger
            .of_vm(vm)
            .flat_map(Entry::versions)
            .filter(|record| record.status.phase.is_migration())
            .max_by_key(|record| record.spec.attempt);
        let busy = decided
            .map(|record| record.spec.host.clone())
            .or_else(|| seen?.vmi.as_ref()?.host.clone());
        let mut queued = false;
        for entry in self.ledger.of_vm(vm) {
            queued |= entry.latest().status.phase == Phase::Queued;
            self.dirty.machines.extend(entry.base.spec.machine());
            self.dirty.nodes.insert(entry.base.spec.guest.clone());
        }
        if self.infra_state(&vm.infra).pacing.set(vm, busy, now) || (queued && turn.is_none()) {
            self.dirty.lines.insert(vm.infra.clone());
        }
    }

    fn open_if_marked(&mut self, id: &VmId, now: Timestamp) {
        let Some(vm) = self
            .fleet
            .vms
            .get(id)
            .filter(|_| self.fleet.infra_presence(&id.infra).synced)
        else {
            return;
        };
        let Some((spec, vmi)) = self.spec_for(id, vm).zip(vm.vmi.as_ref()) else {
            return;
        };
        if self.is_covered(&spec) || !self.machine_is_in_view(spec.machine().as_ref()) {
            return;
        }
        if vmi.mark.as_ref() != Some(&spec.host) {
            // The mark names another host. If it cannot be cleared, a drain of the real host can
            // never set its own, so the cordon has to stand for it.
            let stuck = self.commands.get(&Target::Vm(id.clone())).is_some_and(|issued| {
                matches!(&issued.command.action, Action::Vm(command) if matches!(command.intent, VmIntent::ClearMark { .. }))
                    && issued.report.as_ref().is_some_and(|report| matches!(report.outcome, Outcome::Refused | Outcome::Retrying))
            });
            if !stuck || self.fleet.is_cordoned(&spec.host()) != Some(true) {
                return;
            }
        }
        let mut record = Record::open(spec, now);
        record.status.needs_cordon = vmi.descheduled || self.fleet.found_marks.contains(id);
        self.ledger.insert(Entry::new(record, false));
    }

    fn step(&mut self, id: &EvacuationId, has_turn: bool, clock: &Clock) {
        let Some(entry) = self
            .ledger
            .get(id)
            .filter(|entry| entry.state != WriteState::Writing)
        else {
            return;
        };
        let from = if entry.state == WriteState::Drafted {
            entry.latest()
        } else {
            &entry.base
        };
        let mut record = from.clone();
        let orders = entry
            .orders
            .iter()
            .filter(|order| from.status.ordered(order.action).is_none());
        record.status.orders.extend(orders.cloned());
        let next = Step::run(self, clock, record, has_turn);

        let owed = entry.must_write && entry.state == WriteState::Idle;
        let can_wait = || {
            entry.state == WriteState::Idle
                && next.status.decides_as(&from.status)
                && !clock.passed(after(entry.written_at, SHOW_INTERVAL))
        };
        if !owed && (next == *from || can_wait()) {
            return;
        }
        self.change_breaker(&next.spec.infra.clone(), |breaker| breaker.note(&next));
        self.touch_guest(&next.spec.guest);
        self.dirty.drafts.insert(id.clone());
        self.ledger.edit(id, |entry| {
            (entry.next, entry.state) = (Some(Box::new(next)), WriteState::Drafted)
        });
    }

    /// Gives the free migration slots to the guests in turn, and returns the VMs that were offered one.
    fn give_turns(&mut self, infra: &InfraName, now: Timestamp) -> BTreeSet<VmId> {
        let mut offered = BTreeSet::new();
        while let Some((id, vm, guest)) = self.next_in_line(infra, &offered) {
            self.decide_vm(&vm, Some(&id), now);
            self.infra_state(infra).pacing.take_turn(&guest);
            offered.insert(vm);
        }
        offered
    }

    fn next_in_line(
        &self,
        infra: &InfraName,
        offered: &BTreeSet<VmId>,
    ) -> Option<(EvacuationId, VmId, GuestId)> {
        let limits = self
            .fleet
            .infras
            .get(infra)
            .filter(|infra| infra.presence.synced)?
            .limits;
        let pacing = &self.infras.get(infra)?.pacing;
        if pacing.cluster_is_full(limits) || self.pause(infra).is_some() {
            return None;
        }
        let hosts = self
            .ledger
            .queued
            .keys()
            .filter(|host| host.infra == *infra && !pacing.host_is_full(&host.name, limits));
        let record = hosts
            .flat_map(|host| self.ledger.queued.get(host))
            .filter_map(|id| {
                self.ledger
                    .get(id)
                    .filter(|entry| entry.state != WriteState::Writing)
            })
            .map(Entry::latest)
            .filter(|record| !offered.contains(&record.spec.vm()))
            .min_by_key(|record| {
                (
                    pacing.last_turn(&record.spec.guest),
                    record.status.started_at,
                )
            })?;
        Some((
            record.id.clone(),
            record.spec.vm(),
            record.spec.guest.clone(),
        ))
    }

    fn start_write(&mut self, id: &EvacuationId) -> Option<Record> {
        let epoch = self.epoch;
        self.ledger.edit(id, |entry| {
            let next = entry.next.as_mut()?;
            (next.status.epoch, next.status.revision) = (epoch, entry.base.status.revision + 1);
            (entry.state, entry.must_write) = (WriteState::Writing, false);
            Some(Record::clone(next))
        })?
    }

    fn command_nodes(&mut self, guest: GuestId, now: Timestamp) {
        let clock = Clock::new(now);
        let commands = self.node_commands(&guest, &clock);
        for node in self
            .commands
            .nodes(&guest)
            .into_iter()
            .filter(|node| !commands.contains_key(node))
        {
            self.commands.set(Target::Node(guest.clone(), node), None);
        }
        for (node, command) in commands {
            self.commands
                .set(Target::Node(guest.clone(), node), Some(command));
        }
        self.timers.set(&Subject::Guest(guest), clock.wake());
    }

    fn expire(&mut self, now: Timestamp) -> Vec<EvacuationId> {
        let mut expired = Vec::new();
        while let Some(ended) = self.ledger.spent.next()
            && (self.ledger.spent.len() > self.settings.retention_count
                || after(ended, self.settings.retention) <= now)
            && let Some(id) = self.ledger.spent.pop()
        {
            if !self.ledger.guards_a_claim(&id) {
                self.forget(&id);
                expired.push(id);
            }
        }
        expired
    }
}
