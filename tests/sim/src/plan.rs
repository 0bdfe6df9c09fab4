//! An operator who asks for a plan, and then drains the hosts that it was for.

use std::collections::BTreeSet;

use decant_core::{
    Core,
    plan::Planned,
    record::{Blocker, DrainProgress},
};

use crate::{agenda::emit, agents::infra::preflight, sim::Sim};

impl Sim {
    pub fn plan_and_drain(&mut self) -> Vec<Planned> {
        let hosts = 0..self.agenda.pick(&[1, 1, 2]);
        let (world, now) = (&self.world, self.time_of(0));
        let Some(core) = self.terms[0].core.as_deref() else {
            return Vec::new();
        };
        let ids: BTreeSet<_> = hosts.clone().map(|it| world.hosts[it].id.clone()).collect();
        let mut subjects = core.subjects(&ids);
        let vms: Vec<_> = subjects
            .iter()
            .filter_map(|it| world.find_vm(&it.vm))
            .collect();
        let rooms = world.room_for(&vms, &hosts.clone().collect::<Vec<_>>());
        for ((subject, vm), room) in subjects.iter_mut().zip(vms).zip(rooms) {
            subject.preflight = Ok(preflight(world, vm, room));
            let nodes = &world.guests[world.vms[vm].guest].nodes;
            if let Some(node) = subject.node.as_ref().and_then(|name| nodes.get(name)) {
                subject.drain = Ok(DrainProgress {
                    pods_left: 1,
                    blockers: Vec::from_iter(node.blocked.then(Blocker::default)),
                    ..DrainProgress::default()
                });
            }
        }
        let plan = Core::clone(core).plan(subjects, now);
        for it in &plan {
            let (vm, action) = (&it.subject.vm, it.action);
            emit!(
                self.agenda,
                "the plan for {vm} is {action:?}: {}",
                it.message
            );
        }
        self.agenda.count("plan compared");
        hosts.for_each(|host| self.world.drain(host, &mut self.agenda));
        plan
    }
}
