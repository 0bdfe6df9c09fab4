//! In a run without faults, does what happens match the plan that was made before?

use decant_core::{
    plan::{Planned, PlannedAction},
    view::Room,
};

use super::{Checker, Excuse, Verdict, require};
use crate::world::{Naming, World};

impl Checker {
    pub fn planned(&mut self, world: &World, plan: &[Planned]) {
        let fits = |it: &Planned| it.subject.preflight.iter().any(|it| it.room == Room::Fits);
        let lacked = self
            .facts
            .vms
            .iter()
            .zip(&world.vms)
            .any(|(it, vm)| vm.pinned.is_none() && it.has_lacked_room);
        let contested = lacked && plan.iter().any(fits);
        self.note(
            plan.iter()
                .try_for_each(|it| self.check_planned(world, it, contested)),
        );
    }

    fn check_planned(&self, world: &World, planned: &Planned, contested: bool) -> Verdict {
        let (id, action) = (&planned.subject.vm, planned.action);
        let Some(index) = world.find_vm(id) else {
            return Ok(());
        };
        let vm = &world.vms[index];
        let host = vm.vmi.as_ref().and_then(|vmi| vmi.host);
        let happened = if vm.removed {
            PlannedAction::Replace
        } else if self.facts.vms[index].stopped_by.is_some() {
            PlannedAction::Restart
        } else if host.is_some_and(|host| world.hosts[host].id != planned.subject.host) {
            PlannedAction::Migrate
        } else {
            PlannedAction::Blocked
        };
        let mut vms = world.vms.iter().zip(&self.facts.vms);
        let spared = happened != PlannedAction::Blocked
            && vms.any(|(it, facts)| {
                it.guest == vm.guest
                    && facts.had_hotplug
                    && !it.hotplug
                    && facts.stopped_by.is_none()
            });
        let mut replaced = world
            .vms
            .iter()
            .filter(|it| it.guest == vm.guest && it.removed);
        let unmatched = replaced.any(|it| matches!(it.naming, Naming::Nothing | Naming::Twice));
        let false_nodes = world.has_false_nodes(vm.guest) && action == PlannedAction::Blocked;
        let mut peers = (0..world.vms.len()).filter(|&it| world.vms[it].guest == vm.guest);
        let keeps_slot = |vm: usize| {
            let mut latest = self.pasts.values().filter_map(|it| it.versions.last());
            self.facts.vms[vm].stop.is_some()
                || latest.any(|it| it.spec.vm() == world.vms[vm].id && it.status.phase.holds_slot())
                || world.vms[vm].machine.iter().any(|it| it.detached.is_some())
                || world
                    .node_of(vm)
                    .is_some_and(|it| it.shown.cordon.is_some())
        };
        let races = peers
            .any(|it| keeps_slot(it) && (it != index || happened != PlannedAction::Blocked))
            && [happened, action].contains(&PlannedAction::Blocked)
            && ![happened, action].contains(&PlannedAction::Migrate);
        // A pinned VM's replacement has counted this one's successor, and its own finds no host.
        let successor_taken = (action, happened)
            == (PlannedAction::Replace, PlannedAction::Blocked)
            && world.guests[vm.guest].terms.replaces_first
            && world.vms.iter().zip(&self.facts.vms).any(|(it, facts)| {
                it.guest == vm.guest && it.removed && (it.pinned.is_some() || facts.has_lacked_room)
            });
        require!(
            Plan,
            happened == action
                || self.excuses.allow(Excuse::OrderOfMarks, races || contested)
                || self.excuses.allow(Excuse::SparedByDrain, spared)
                || self.excuses.allow(Excuse::SuccessorsAlike, successor_taken)
                || self.excuses.allow(Excuse::FalseNodes, false_nodes)
                || self.excuses.allow(
                    Excuse::SuccessorUnknown,
                    unmatched && action == PlannedAction::Blocked
                ),
            "{id} was planned as {action:?}, and came to {happened:?}"
        );
        Ok(())
    }
}
