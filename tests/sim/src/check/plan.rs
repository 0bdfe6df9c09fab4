//! In a run without faults, does what happens match the plan that was made before?

use decant_core::plan::{Planned, PlannedAction};

use super::{Checker, Excuse, Verdict, require};
use crate::world::World;

impl Checker {
    pub fn planned(&mut self, world: &World, plan: &[Planned]) {
        self.note(plan.iter().try_for_each(|it| self.check_planned(world, it)));
    }

    fn check_planned(&self, world: &World, planned: &Planned) -> Verdict {
        let (id, action) = (&planned.subject.vm, planned.action);
        let Some(index) = world.find_vm(id) else {
            return Ok(());
        };
        let vm = &world.vms[index];
        let host = vm.vmi.as_ref().and_then(|vmi| vmi.host);
        let happened = if vm.removed {
            PlannedAction::Replace
        } else if self.restarted.contains(&index) {
            PlannedAction::Restart
        } else if host.is_some_and(|host| world.hosts[host].id != planned.subject.host) {
            PlannedAction::Migrate
        } else {
            PlannedAction::Blocked
        };
        let mut peers = world.vms.iter().filter(|it| it.guest == vm.guest);
        let races = peers.any(|it| it.pinned.is_some_and(|host| world.hosts[host].cordoned))
            && [happened, action].contains(&PlannedAction::Blocked)
            && ![happened, action].contains(&PlannedAction::Migrate);
        require!(
            Plan,
            happened == action || self.excuses.allow(Excuse::OrderOfMarks, races),
            "{id} was planned as {action:?}, and came to {happened:?}"
        );
        Ok(())
    }
}
