//! The operator who, once the faults have stopped, takes away whatever is still in the way.

use decant_core::record::OrderKind;

use crate::{
    agenda::{NEVER, SECOND, emit},
    agents::{self, Peer},
    decider::Event,
    sim::Sim,
    world::{self, Address, World},
};

impl Sim {
    /// Takes away every cause of a wait but cordoned hosts.
    pub fn mend(&mut self) {
        for infra in 0..self.infras.len() {
            self.world.infras[infra].broken = false;
            self.control(infra, OrderKind::Resume);
        }
        for guest in 0..self.guests.len() {
            let (it, agent) = (&mut self.world.guests[guest], &mut self.guests[guest]);
            it.terms = it.terms.mended();
            let forged = it
                .nodes
                .keys()
                .filter(|it| it.as_str().starts_with("forged"));
            let blocked = it.nodes.iter().filter(|(_, node)| node.blocked);
            let blocked: Vec<_> = blocked.map(|(name, _)| name.clone()).collect();
            for name in forged.cloned().collect::<Vec<_>>() {
                self.world.delete_node(guest, &name);
            }
            for name in blocked {
                (self.world).edit_node(guest, &name, |node| node.blocked = false);
            }
            if agent.lie.take().is_some() || std::mem::take(&mut agent.link.away_until) == NEVER {
                agent.link.away_until = 0;
                self.checker.disturbed();
                self.cut(Peer::Guest(guest), 100);
                let dial = (Peer::Guest(guest), agents::Event::Dial);
                self.agenda.after(100..SECOND, dial);
            }
        }
        for guest in 0..self.guests.len() {
            self.world.set_quota(guest, false, &mut self.agenda);
            self.world.pause_pools(guest, false, &mut self.agenda);
        }
        (0..self.world.hosts.len()).for_each(|host| self.world.set_capacity(host, World::AMPLE));
        (0..self.world.hosts.len()).for_each(|host| self.world.host_up(host, &mut self.agenda));
        (0..self.world.vms.len()).for_each(|vm| self.mend_vm(vm));
        self.world.reschedule(&mut self.agenda);
        let policies = self.policies();
        self.broadcast(1, || Event::Policies(policies.clone()));
    }

    fn mend_vm(&mut self, vm: usize) {
        let (world, agenda) = (&mut self.world, &mut self.agenda);
        let it = &world.vms[vm];
        let abandoned = it
            .machine
            .as_ref()
            .is_some_and(|machine| machine.deleting || !it.is_wanted());
        if abandoned {
            world.delete_machine(vm, agenda);
        }
        let it = &mut world.vms[vm];
        it.rejoins = true;
        if it.address == Address::Changes {
            world.edit_vm(vm).address = Address::Kept;
            world.register(vm, agenda);
        }
        let it = &world.vms[vm];
        if it.disks_missing || it.changing_volumes || it.etcd_dead {
            let it = world.edit_vm(vm);
            it.disks_missing = false;
            it.changing_volumes = false;
            it.etcd_dead = false;
            agenda.after(10..100, world::Event::Start(vm));
        }
        if !world.has_true_node(vm) {
            world.register(vm, agenda);
        }
    }

    /// Ends the evacuations that only an order can end.
    pub fn cancel_the_rest(&mut self) {
        let active = self.store.records().filter(|record| record.is_active());
        let stuck =
            active.filter_map(|it| Some((it.id.clone(), self.checker.remedy(&self.world, it)?)));
        for (id, kind) in stuck.collect::<Vec<_>>() {
            emit!(self.agenda, "an operator orders {kind} for {id}");
            self.order(&id, kind);
        }
    }
}
