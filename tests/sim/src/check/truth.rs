//! What really happens to the store, to VMs and to Nodes, and what is left when all is quiet.

use std::rc::Rc;

use decant_core::{
    EvacuationId, NodeName,
    machine::Remediation,
    record::{OrderKind, Phase, Reason, Record},
};

use super::{Checker, Excuse, Verdict, precedes_delete, require};
use crate::{
    store::{Object, Store},
    world::{Node, Stage, Vm, World},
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
        let Some(old) = old.filter(|old| !is_namesake(&old.record, new)) else {
            return;
        };
        let (old, new) = (&old.record.status, &new.status);
        let check = || {
            require!(
                OneWay,
                old.fallback.is_none() || old.fallback == new.fallback,
                "{id} forgets its fallback"
            );
            require!(
                Ends,
                !old.phase.is_final() || old.phase == new.phase,
                "{id} ends twice"
            );
            let same = (old.phase, &old.followed) == (new.phase, &new.followed);
            let governs = old.phase.is_migration() || old.phase == Phase::Draining;
            require!(
                Deadlines,
                !(same && governs) || old.deadline == new.deadline,
                "the stored deadline of {id} moves"
            );
            Ok(())
        };
        let verdict = check();
        if verdict.is_err() && !self.excuse_tampering(id) {
            self.note(verdict);
        }
    }

    pub fn deleting_vmi(&mut self, world: &World, vm: usize, evacuation: Option<&EvacuationId>) {
        let id = evacuation.cloned().unwrap_or_default();
        self.taken_down.insert(vm, id.clone());
        self.restarted.insert(vm);
        self.note(self.check_deletion(world, &world.vms[vm], &id));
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

        let guest = &world.guests[vm.guest];
        let down = self.taken_down.iter().filter(|(other, id)| {
            let other = &world.vms[**other];
            other.guest == vm.guest
                && !self.exempt.contains(id)
                && !self.excuse_lost_record(id)
                && !self.excuses.allow(
                    Excuse::OutOfReach,
                    !guest.terms.admits(&guest.id, &other.id),
                )
        });
        let (down, allowed) = (down.count(), self.allowances.get(&vm.guest));
        require!(
            Budget,
            self.exempt.contains(id) || Some(&down) <= allowed || self.excuse_lease(),
            "{id} makes {down} VMs that Decant has taken down at once"
        );
        Ok(())
    }

    pub fn vm_changed(&mut self, world: &World, vm: usize) {
        if world.vms[vm].is_up() || !world.vms[vm].is_wanted() {
            self.taken_down.remove(&vm);
        }
    }

    pub fn taken_down_by_hand(&mut self, vm: usize) {
        self.taken_down.remove(&vm);
    }

    /// Decant is about to set its mark on the Node, or lift its cordon.
    pub fn writing_cordon(&mut self, name: &NodeName, node: &Node) {
        let check = || {
            require!(
                Undo,
                !node.tenants_cordon,
                "the tenant's cordon of {name} is taken for ours"
            );
            Ok(())
        };
        self.note(check());
    }

    /// Faults have stopped and nothing is due. `served` tells which guests have an honest agent.
    pub fn at_rest(&mut self, world: &World, store: &Store, served: &[bool]) {
        let mut vms = world.vms.iter().enumerate();
        let verdict =
            vms.try_for_each(|(index, vm)| self.check_vm_at_rest(world, store, index, vm));
        self.note(verdict);
        for (index, guest) in world.guests.iter().enumerate().filter(|it| served[it.0]) {
            let verdict = guest.nodes.iter().try_for_each(|(name, node)| {
                let mut active = store.records().filter(|it| it.is_active());
                let claimed = active.any(|it| {
                    it.spec.guest == guest.id && it.status.node.iter().any(|it| it.name == *name)
                });
                // A node that went down stays cordoned until it is Ready from a new boot.
                let mut vms = world.vms.iter().enumerate();
                let down = vms.any(|(index, vm)| {
                    vm.node.as_ref() == Some(name) && vm.is_wanted() && !world.has_true_node(index)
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
                    Undo,
                    node.shown.cordon.is_none()
                        || claimed
                        || down
                        || self.excuses.allow(Excuse::FalseNodes, forged),
                    "node {name} is left cordoned"
                );
                require!(
                    Undo,
                    claimed || node.notice.is_none(),
                    "node {name} is left with a notice"
                );
                Ok(())
            });
            self.note(verdict);
        }
    }

    fn check_vm_at_rest(&self, world: &World, store: &Store, index: usize, vm: &Vm) -> Verdict {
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
            let wanted = active.clone().any(|it| it.status.fallback.is_none());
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
        let shielded = vm
            .machine
            .iter()
            .any(|it| it.remediation == Remediation::SkippedByUs);
        let down = active
            .clone()
            .any(|it| it.status.phase.holds_slot() && it.status.reason != Reason::Overdue);
        require!(
            Undo,
            !shielded || down,
            "the Machine of {id} is left without remediation"
        );
        if let Some(evacuation) = self.taken_down.get(&index) {
            require!(
                Ends,
                vm.vmi.is_some() || self.excuse_lost_record(evacuation) || self.excuse_lease(),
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
        if precedes_delete(record.status.phase) {
            let stuck = self
                .excuses
                .allow(Excuse::HostNeverSeenCordoned, !record.status.host_cordoned);
            return stuck.then_some(OrderKind::Cancel);
        }
        let mut guests_vms = world.vms.iter().filter(|other| other.guest == vm.guest);
        let booted_before =
            (vm.live().zip(record.status.node.as_ref())).is_some_and(|(vmi, node)| {
                vmi.uid != record.spec.vmi.uid && node.boot_id == vmi.uid.as_str()
            });
        let down_for_good = match record.status.restart.as_ref()?.replacement {
            Some(_) => guests_vms.any(|it| it.id != vm.id && (!it.is_up() || !it.labelled)),
            None => !vm.is_up(),
        };
        let hopeless = self.excuses.allow(Excuse::NodeNeverReturns, down_for_good)
            || self
                .excuses
                .allow(Excuse::FalseNodes, world.has_false_nodes(vm.guest))
            || self.excuses.allow(Excuse::BootedBefore, booted_before);
        hopeless.then_some(OrderKind::Release)
    }

    /// Everything has been mended, and the time for which finished records are kept has passed.
    pub fn all_over(&mut self, world: &World, store: &Store) {
        let verdict = store.records().try_for_each(|Record { id, spec, status }| {
            let vm = world.find_vm(&spec.vm()).map(|vm| &world.vms[vm]);
            let marked = vm.and_then(|vm| vm.vmi.as_ref()?.mark).is_some();
            let kept = status.phase == Phase::Cancelled && marked;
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
