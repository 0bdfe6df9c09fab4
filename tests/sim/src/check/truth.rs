//! What really happens to the store, to VMs and to Nodes, and what is left when all is quiet.

use std::rc::Rc;

use decant_core::{
    EvacuationId, NodeName,
    machine::Remediation,
    record::{OrderKind, Phase, Reason, Record},
};

use super::{
    Checker, Excuse, Verdict, precedes_delete, require,
    writes::{awaits_start, is_same_window, keeps_its_fallback},
};
use crate::{
    store::{Object, Store},
    world::{Naming, Node, Run, Stage, Vm, World},
};

/// `old` has expired, and its name is used again before the store has deleted it.
fn is_namesake(old: &Record, new: &Record) -> bool {
    old.status
        .finished_at
        .is_some_and(|end| end < new.status.started_at)
}

impl Checker {
    /// A write replaces `old`. Whatever crashed or was retried, the stored versions form one line.
    pub fn storing(&mut self, old: Option<&Object>, new: &Rc<Record>, deposed: bool) {
        let (id, lease_failed) = (&new.id, self.lease_failed);
        let past = self.past(id);
        past.tampered |= deposed || lease_failed;
        past.versions.push(new.clone());
        if self
            .excuses
            .allow(Excuse::GuestUnseen, new.status.reason == Reason::Unverified)
        {
            self.facts.write_off(id);
        }
        self.note(self.check_successor(new));
        let Some(old) = old.filter(|old| !is_namesake(&old.record, new)) else {
            return;
        };
        let (record, old, new) = (new, &old.record.status, &new.status);
        let check = || {
            require!(
                OneWay,
                keeps_its_fallback(old, new),
                "{id} forgets its fallback"
            );
            require!(
                Ends,
                !old.phase.is_final() || old.phase == new.phase,
                "{id} ends twice"
            );
            let in_line = awaits_start(new);
            let extended = new.window_extended && !old.window_extended;
            let same = is_same_window(old, new) && !in_line && !extended;
            let governs = old.phase.is_migration() || old.phase == Phase::Draining;
            require!(
                Deadlines,
                !(same && governs) || old.deadline == new.deadline,
                "the stored deadline of {id} moves"
            );
            Ok(())
        };
        let verdict = check();
        if verdict.is_err()
            && !self.excuse_tampering(id)
            && !(new.deadline() < old.deadline() && self.excuse_emergency(record))
        {
            self.note(verdict);
        }
    }

    fn check_successor(&self, record: &Record) -> Verdict {
        let successor = |it: &Record| {
            Some((
                it.spec.guest.clone(),
                it.status
                    .restart
                    .as_ref()?
                    .replacement
                    .as_ref()?
                    .by
                    .clone()?,
            ))
        };
        let Some(own) = successor(record) else {
            return Ok(());
        };
        let others = self.pasts.iter().filter(|(id, _)| **id != record.id);
        let mut latest = others.filter_map(|(_, past)| past.versions.last());
        let rival = latest.find(|it| successor(it).as_ref() == Some(&own));
        let shares = rival.is_some_and(|it| !self.excuse_tampering(&it.id));
        require!(
            Budget,
            !shares || self.excuse_tampering(&record.id),
            "{} takes another's successor for its own",
            record.id
        );
        Ok(())
    }

    pub fn deleting_vmi(&mut self, world: &World, vm: usize, evacuation: &EvacuationId) {
        self.note(self.check_deletion(world, &world.vms[vm], evacuation));
    }

    fn check_deletion(&self, world: &World, vm: &Vm, id: &EvacuationId) -> Verdict {
        let mut versions = self.versions(id);
        let record = versions.rfind(|it| it.status.phase == Phase::Restarting);
        let (Some(record), Some(vmi)) = (record, &vm.vmi) else {
            require!(Delete, false, "no record asks for the delete of {}", vm.id);
            return Ok(());
        };
        let host = vmi.host.map(|host| &world.hosts[host].id.name);
        let in_place = vmi.uid == record.spec.vmi.uid && host == Some(&record.spec.host);
        require!(
            OneWay,
            in_place,
            "{id} deletes a VMI that is not on its host"
        );
        require!(Delete, !vmi.post_copy, "{id} deletes a VMI in post-copy");
        let undone = self
            .versions(id)
            .next_back()
            .is_some_and(|it| it.status.phase == Phase::Cancelled);
        require!(
            Delete,
            !undone || self.excuse_lease(),
            "{id} deletes a VMI after it was cancelled"
        );

        Ok(())
    }

    /// Decant is about to set its mark on the Node, or lift its cordon.
    pub fn writing_cordon(&mut self, name: &NodeName, node: &Node, forged: bool) {
        let check = || {
            require!(
                Undo,
                !node.tenants_cordon || self.excuses.allow(Excuse::FalseNodes, forged),
                "the tenant's cordon of {name} is taken for ours"
            );
            Ok(())
        };
        self.note(check());
    }

    /// Faults have stopped and nothing is due. `served` tells which guests have an honest agent.
    pub fn at_rest(&mut self, world: &World, store: &Store, served: &[bool]) {
        let verdict = (world.vms.iter()).try_for_each(|vm| self.check_vm_at_rest(world, store, vm));
        self.note(verdict);
        self.note(self.check_outcomes_at_rest(world, store));
        for (index, guest) in world.guests.iter().enumerate().filter(|it| served[it.0]) {
            let verdict = guest.nodes.iter().try_for_each(|(name, node)| {
                let mut active = store.records().filter(|it| it.is_active());
                let claimed = active.any(|it| {
                    it.spec.guest == guest.id && it.status.node.iter().any(|it| it.name == *name)
                });
                // A node that went down stays cordoned until it is Ready from a new boot.
                let mut vms = world.vms.iter().enumerate();
                let down = vms.any(|(index, vm)| {
                    let going = vm.machine.iter().any(|it| it.deleting);
                    vm.node.as_ref() == Some(name)
                        && (going || (vm.is_wanted() && !world.has_true_node(index)))
                });
                // So does one that passed for the node of a VM that went down.
                let rebooted = node.shown.ready
                    && node
                        .shown
                        .cordon
                        .iter()
                        .all(|it| it.boot_id != node.shown.boot_id);
                let forged = world.has_false_nodes(index) && !rebooted;
                require!(
                    Cordons,
                    node.shown.cordon.is_none()
                        || claimed
                        || down
                        || self.excuses.allow(Excuse::FalseNodes, forged),
                    "node {name} is left cordoned"
                );
                require!(
                    Undo,
                    claimed || node.notice.is_none() || self.rolls.lists(world, index, name),
                    "node {name} is left with a notice"
                );
                Ok(())
            });
            self.note(verdict);
        }
    }

    fn check_vm_at_rest(&self, world: &World, store: &Store, vm: &Vm) -> Verdict {
        let id = &vm.id;
        let records = store.records().filter(|it| it.spec.vm() == *id);
        let active = records.clone().filter(|it| it.is_active());
        let terms = &world.guests[vm.guest].terms;
        let observed = terms.observe || (vm.machine_id.is_some() && !terms.acts_unfenced);
        for vmim in vm
            .vmims
            .iter()
            .filter(|it| !it.is_finished() && !it.withdrawn)
        {
            let names = |it: &Record| it.status.migration.as_ref() == Some(&vmim.name);

            let moved_it = |it: &Record| {
                names(it) && it.status.phase == Phase::Migrated && vmim.stage == Stage::Running
            };
            let wanted = active
                .clone()
                .any(|it| it.status.fallback.is_none() || it.status.last_migration.is_some());
            let outlives_move = active.clone().count() == 0 && records.clone().any(moved_it);
            require!(
                Undo,
                wanted
                    || !vmim.name.starts_with("decant-")
                    || self.excuses.allow(Excuse::VmimOutlivesMove, outlives_move)
                    || self
                        .excuses
                        .allow(Excuse::Observed, observed && !records.clone().any(names)),
                "VMIM {} of {id} is left",
                vmim.name
            );
        }
        let forced = |it: &Record| {
            it.status.is_forced() && vm.vmi.iter().any(|vmi| vmi.uid == it.spec.vmi.uid)
        };
        let deleting = vm.machine.iter().any(|it| it.deleting) && vm.is_up();
        require!(
            Replacement,
            !deleting
                || !active.clone().any(forced)
                || self.excuses.allow(Excuse::Observed, observed)
                || self.excuses.allow(
                    Excuse::OutOfReach,
                    !terms.admits(&world.guests[vm.guest].id, id)
                ),
            "{id} is forced, and Cluster API keeps it on its host"
        );
        let shielded = vm
            .machine
            .iter()
            .any(|it| it.remediation == Remediation::SkippedByUs);
        let down = active.clone().any(|it| {
            it.status.phase.holds_slot()
                && (it.status.reason != Reason::Overdue
                    || !vm.is_up()
                    || vm.vmi.iter().any(|vmi| vmi.uid == it.spec.vmi.uid))
        });
        require!(
            Undo,
            !shielded || down,
            "the Machine of {id} is left without remediation"
        );
        if let Some(stop) = self.facts.vms[vm.seat]
            .stop
            .as_ref()
            .filter(|_| vm.restarting)
        {
            let evacuation = &stop.evacuation;
            let starts = vm.vmi.is_some() || !vm.can_start();
            require!(
                ComesBack,
                starts || self.excuse_lost_record(evacuation) || self.excuse_lease(),
                "{evacuation} has left {id} stopped"
            );
        }
        if vm.labelled
            && vm.is_up()
            && vm
                .live()
                .is_some_and(|vmi| vmi.mark.is_some() && vmi.mark == vmi.host)
        {
            let left = records.clone().any(|it| it.status.left_mark.is_some());
            let stuck = !world.infras[vm.infra].clears_marks;
            let covered = active.count() > 0
                || self
                    .excuses
                    .allow(Excuse::MarkCannotBeCleared, left && stuck)
                || self.excuses.allow(Excuse::Observed, left && observed);
            require!(Ends, covered, "nobody sees to the mark of {id}");
        }
        Ok(())
    }

    /// The order that an evacuation may still need once all is mended and every host is schedulable.
    pub fn remedy(&self, world: &World, record: &Record) -> Option<OrderKind> {
        let vm = &world.vms[world.find_vm(&record.spec.vm())?];
        if precedes_delete(record.status.phase) || record.status.delete_held {
            let stuck = self
                .excuses
                .allow(Excuse::HostNeverSeenCordoned, !record.status.host_cordoned);
            let uncounted =
                record.status.reason == Reason::Quorum && world.has_false_nodes(vm.guest);
            return stuck.then_some(OrderKind::Cancel).or_else(|| {
                let forced = self.excuses.allow(Excuse::FalseNodes, uncounted);
                forced.then_some(OrderKind::Force)
            });
        }
        let mut seat = world.in_seat(vm.seat).map(|vm| &world.vms[vm]);
        let intruder = vm.retired && vm.machine.is_none() && !vm.removed;
        let wanted = world.wants_seat(vm.seat)
            || intruder
            || ((vm.removed || vm.run == Run::Bare) && vm.machine_id.is_none());
        // Its Machine stays, so a new one in its seat is no successor.
        let stopped = !vm.is_up() && vm.machine.iter().any(|it| !it.deleting);
        let down_for_good = wanted && (stopped || !seat.any(|it| it.is_up() && it.labelled));
        // After a scale-down only a whole pool ends the wait.
        let mut pool = world
            .vms
            .iter()
            .enumerate()
            .filter(|(_, it)| it.guest == vm.guest && it.machine.is_some());
        let never_whole = vm.removed
            && pool.any(|(index, it)| {
                !world.works(index) || !it.labelled || it.naming == Naming::Nothing
            });
        let hopeless = self
            .excuses
            .allow(Excuse::NodeNeverReturns, down_for_good || never_whole)
            || self
                .excuses
                .allow(Excuse::FalseNodes, world.has_false_nodes(vm.guest));
        hopeless.then_some(OrderKind::Release)
    }

    /// Everything has been mended, and the time for which finished records are kept has passed.
    pub fn all_over(&mut self, world: &World, store: &Store) {
        let verdict = store.records().try_for_each(|Record { id, spec, status }| {
            let vm = world.find_vm(&spec.vm()).map(|vm| &world.vms[vm]);
            let marked = vm.and_then(|vm| vm.vmi.as_ref()?.mark).is_some();
            // A replacement that was called off, and is kept for its mark, could take the same successor.
            let is_claim = status.phase == Phase::Replaced
                && store
                    .records()
                    .any(|it| it.spec.guest == spec.guest && it.status.phase == Phase::Cancelled);
            let kept = (status.phase == Phase::Cancelled && marked) || is_claim;
            require!(
                Ends,
                kept,
                "{id} is left in {}/{}",
                status.phase,
                status.reason
            );
            Ok(())
        });
        self.note(verdict);
    }
}
