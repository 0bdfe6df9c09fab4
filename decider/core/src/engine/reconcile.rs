//! Deciding again whatever the inputs have touched.

use std::{collections::BTreeSet, mem, sync::Arc};

use decant_guards::fault;
use jiff::{SignedDuration, Timestamp};

use super::{
    Core, Output, Timer,
    cache::{Entry, WriteState},
    pacing::Slot,
};
use crate::{
    EvacuationId, InfraName, VmId,
    clock::{Clock, after},
    command::Target,
    evacuation,
    policy::Rules,
    record::{Record, Status},
    view::{MigrationState, Vm},
};

/// A change that is only shown to people, such as a drain's progress, waits this long after the
/// record's last write. That bounds what a busy or hostile guest can cost the store.
const SHOW_INTERVAL: SignedDuration = SignedDuration::from_secs(1);

impl Core {
    pub fn reconcile(&mut self, now: Timestamp) -> Output {
        if self.deposed_by().is_some() {
            return Output::default();
        }
        while let Some(timer) = self.timers.pop_due(now) {
            match timer {
                Timer::Vm(vm) => self.dirty.vms.extend([vm]),
                Timer::Node(guest, node) => self.touch_nodes(&guest, [node]),
                Timer::Machines => {
                    self.fleet.machines_overdue = true;
                    self.touch_everything();
                }
                Timer::Maintenances => self.maintenances.dirty = true,
                Timer::Prune => self.prune(now),
            }
        }
        let expired = self.expire(now);
        let mut decided = BTreeSet::new();
        loop {
            let vms = self.take_dirty_vms();
            if !vms.is_empty() {
                vms.iter().for_each(|vm| self.decide_vm(vm, None, now));
                decided.extend(vms);
            } else if let Some(infra) = self.dirty.queues.pop_first() {
                decided.extend(self.give_turns(&infra, now));
            } else {
                break;
            }
        }
        let drafts = mem::take(&mut self.dirty.drafts);
        let writes = drafts
            .iter()
            .filter_map(|id| self.start_write(id))
            .collect();
        // Starting a write changes no budget.
        self.dirty.guests.clear();
        let maintenance_writes = self.decide_maintenances(now);
        self.command(decided, now);
        let next_expiry = self
            .cache
            .spent
            .next()
            .map(|ended| after(ended, self.settings.retention));
        Output {
            writes,
            maintenance_writes,
            expired,
            dispatches: mem::take(&mut self.outbox.dispatches),
            stored: mem::take(&mut self.stored),
            wake: self.timers.next().into_iter().chain(next_expiry).min(),
        }
    }

    fn command(&mut self, vms: BTreeSet<VmId>, now: Timestamp) {
        for vm in vms {
            let command = self.vm_command(&vm, &Clock::new(now));
            self.outbox.set(Target::Vm(vm), command);
        }
        for (guest, node) in mem::take(&mut self.dirty.nodes) {
            let clock = Clock::new(now);
            let command = self.node_command(&guest, &node, &clock);
            self.timers
                .set(&Timer::Node(guest.clone(), node.clone()), clock.wake());
            self.outbox.set(Target::Node(guest, node), command);
        }
        for machine in mem::take(&mut self.dirty.machines) {
            let command = self.machine_command(&machine, &Clock::new(now));
            self.outbox.set(Target::Machine(machine), command);
        }
        for host in mem::take(&mut self.dirty.hosts) {
            self.command_host(host, now);
        }
    }

    /// Longest waiting first, since that is the order in which they get budget slots.
    fn take_dirty_vms(&mut self) -> Vec<VmId> {
        for guest in mem::take(&mut self.dirty.guests) {
            self.wake_lines(&guest);
        }
        let mut vms: Vec<_> = mem::take(&mut self.dirty.vms).into_iter().collect();
        vms.sort_by_cached_key(|vm| {
            let active = self
                .cache
                .of_vm(vm)
                .map(|it| &it.latest().record)
                .filter(|it| it.is_active());
            active
                .map(|it| it.status.started_at)
                .max()
                .unwrap_or(Timestamp::MAX)
        });
        vms
    }

    fn decide_vm(&mut self, vm: &VmId, turn: Option<&EvacuationId>, now: Timestamp) {
        let clock = Clock::new(now);
        self.open_if_marked(vm, now);
        for entry in self.cache.of_vm(vm).cloned().collect::<Vec<_>>() {
            if entry.is_newer() || (entry.is_spent() && !entry.must_write) {
                self.set_interest(entry.id(), None);
            } else if entry.state != WriteState::Writing {
                self.step(&entry, turn == Some(entry.id()), &clock);
            }
            self.dirty.touch_targets(&entry);
        }
        self.timers.set(&Timer::Vm(vm.clone()), clock.wake());

        let queued = self.cache.of_vm(vm).any(|it| it.latest().is_queued());
        let slot = self.migration_slot(vm, now);
        let moved = self.infra_state(&vm.infra).pacing.set(vm, slot, now);
        if moved {
            let pending = self.infras[&vm.infra].pacing.pending();
            self.dirty
                .vms
                .extend(pending.filter(|it| *it != vm).cloned());
        }
        if moved || (queued && turn.is_none()) {
            self.dirty.queues.insert(vm.infra.clone());
        }
    }

    /// A VM takes a slot if we have decided that it migrates, or anyone has. KubeVirt does not count
    /// a migration that a quota or a backup holds up, so neither do we.
    fn migration_slot(&self, id: &VmId, now: Timestamp) -> Option<Slot> {
        let vm = self.fleet.vm(id);
        let unfinished = || vm.into_iter().flat_map(Vm::unfinished_migrations);
        let running = unfinished().any(|it| it.has_target || it.state == MigrationState::Started);
        let held_up = unfinished().next().is_some() && unfinished().all(|it| it.held_up.is_some());
        if !running && held_up && !fault!("held-up-takes-slot") {
            return None;
        }
        let decided = self
            .cache
            .of_vm(id)
            .flat_map(Entry::versions)
            .filter(|it| it.is_migration());
        if let Some(Record { spec, status, .. }) = decided
            .map(|it| &it.record)
            .max_by_key(|it| it.spec.attempt)
        {
            let window_ends = status.deadline().unwrap_or(Timestamp::MIN);
            return Some(Slot {
                host: spec.host.clone(),
                running,
                window_ends,
                ours: true,
            });
        }
        let vmi = unfinished().next().and(vm?.vmi.as_ref())?;
        let window_ends = after(now, Rules::default().migration_window(vmi));
        Some(Slot {
            host: vmi.host.clone()?,
            running,
            window_ends,
            ours: false,
        })
    }

    fn step(&mut self, entry: &Entry, has_turn: bool, clock: &Clock) {
        let idle = entry.state == WriteState::Idle;
        let from = if idle {
            &entry.base.record
        } else {
            &entry.latest().record
        };
        let mut status = from.status.clone();
        let orders = entry
            .orders
            .iter()
            .filter(|it| from.status.ordered(it.action).is_none());
        status.orders.extend(orders.cloned());
        let cx = self.context(from, clock);
        if evacuation::step(&mut status, &cx, has_turn).is_err() {
            // Nothing is decided for this VM, and all the others go on.
            status = from.status.clone();
            status.message = Status::CIRCLING.to_owned();
            status.alert = true;
        }
        self.set_interest(&from.id, cx.interest.get());

        let can_wait = || {
            idle && status.decides_as(&from.status)
                && !clock.passed(after(entry.written_at, SHOW_INTERVAL))
        };
        if !(idle && entry.must_write) && (status == from.status || can_wait()) {
            return;
        }
        let next = Record {
            id: from.id.clone(),
            spec: from.spec.clone(),
            status,
        };
        self.change_breaker(&from.spec.infra, |breaker| breaker.note(&next));
        self.edit(&from.id, |entry| {
            entry.next = Some(Arc::new(next.into()));
            entry.state = WriteState::Drafted;
        });
        self.dirty.drafts.insert(from.id.clone());
        // The VM's other records may depend on this one.
        self.touch_record(&from.id);
    }

    /// Gives the free migration slots to the guests in turn, and returns the VMs that were offered one.
    fn give_turns(&mut self, infra: &InfraName, now: Timestamp) -> BTreeSet<VmId> {
        let mut offered = BTreeSet::new();
        while let Some(entry) = self.next_in_queue(infra, &offered).cloned() {
            let spec = entry.spec();
            self.decide_vm(&spec.vm(), Some(entry.id()), now);
            self.infra_state(infra).pacing.take_turn(&spec.guest);
            offered.insert(spec.vm());
        }
        offered
    }

    fn next_in_queue(&self, infra: &InfraName, offered: &BTreeSet<VmId>) -> Option<&Entry> {
        let limits = self
            .fleet
            .infras
            .get(infra)
            .filter(|it| it.presence.synced)?
            .limits;
        let pacing = &self.infras.get(infra)?.pacing;
        if pacing.cluster_is_full(limits) || self.pause(infra).is_some() {
            return None;
        }
        let queued = &self.cache.queued;
        let hosts = queued
            .keys()
            .filter(|it| it.infra == *infra && !pacing.host_is_full(&it.name, limits));
        let entries = hosts
            .flat_map(|host| queued.get(host))
            .filter_map(|id| self.cache.get(id));
        let entries: Vec<_> = entries
            .filter(|it| it.state != WriteState::Writing && !offered.contains(&it.spec().vm()))
            .collect();
        let place = |it: &Entry| {
            let since = it.base.record.status.started_at;
            (pacing.last_turn(&it.spec().guest), since)
        };
        let next = *entries.iter().min_by_key(|it| place(it))?;
        // Hosts that shared the slots evenly would all reboot at once, and leave them idle.
        let roll = |it: &Entry| self.maintenances.rolling_since(&it.spec().host());
        let Some((name, _)) = roll(next) else {
            return Some(next);
        };
        let rolled = entries.into_iter().filter_map(|it| {
            let (_, since) = roll(it).filter(|(other, _)| *other == name)?;
            Some((since, it))
        });
        let first = rolled.min_by_key(|(since, it)| (*since, place(it)));
        first.map(|(_, it)| it)
    }
}
