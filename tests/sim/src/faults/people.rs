//! What operators, the infra cluster's other users and tenants do.

use decant_core::{
    EvacuationId, Input,
    machine::{Fence, Remediation},
    record::{Order, OrderKind},
    view::{Cordon, Outcome},
};

use super::Fault;
use crate::{
    agenda::{NEVER, SECOND, emit, timestamp},
    agents::{self, Peer},
    decider::Event,
    sim::Sim,
    terms::PlainPolicy,
    world::{self, Run, Vmim},
};

impl Sim {
    pub(super) fn operate(&mut self, fault: Fault, vm: usize) -> Option<()> {
        let it = &self.world.vms[vm];
        let kind = match fault {
            Fault::Cancel => OrderKind::Cancel,
            Fault::Force => OrderKind::Force,
            Fault::ForceWithoutDrain => OrderKind::ForceWithoutDrain,
            Fault::Release => OrderKind::Release,
            Fault::Pause => return self.control(it.infra, OrderKind::Pause),
            Fault::Resume => return self.control(it.infra, OrderKind::Resume),
            _ => {
                let guest = &mut self.world.guests[it.guest];
                guest.terms = PlainPolicy::random(&mut self.agenda);
                emit!(self.agenda, "{} has {:?}", guest.id, guest.terms);
                let policies = self.policies();
                self.broadcast(1, || Event::Policies(policies.clone()));
                return Some(());
            }
        };
        let records = self.store.records();
        let records = records.filter(|record| record.is_active() && record.spec.vm() == it.id);
        let id = self.agenda.any(records)?.id.clone();
        self.order(&id, kind)
    }

    fn new_order(&self, action: OrderKind) -> Order {
        Order {
            action,
            by: "operator".to_owned(),
            reason: "a whim".to_owned(),
            at: timestamp(self.agenda.now),
        }
    }

    fn order(&mut self, id: &EvacuationId, kind: OrderKind) -> Option<()> {
        let (term, order) = (self.leader()?, self.new_order(kind));
        self.terms[term].core.as_mut()?.order(id, order).ok()?;
        self.checker.ordered(id, kind);
        self.reconcile_soon(term);
        Some(())
    }

    fn control(&mut self, infra: usize, kind: OrderKind) -> Option<()> {
        let (name, order) = (self.world.infras[infra].name.clone(), self.new_order(kind));
        let control = self.controls.entry(name.clone()).or_default();
        control.pause = Some(order.clone()).filter(|_| kind == OrderKind::Pause);
        if kind == OrderKind::Resume {
            control.resume = Some(order);
        }
        let input = Input::Control(name, control.clone());
        self.broadcast(1, || Event::Input(input.clone()));
        Some(())
    }

    pub(super) fn meddle_with_infra(&mut self, fault: Fault, vm: usize) -> Option<()> {
        let (world, agenda) = (&mut self.world, &mut self.agenda);
        let it = &world.vms[vm];
        let hosts = world.hosts.iter().enumerate();
        let cordoned = hosts.clone().filter(|(_, host)| host.cordoned);
        let unmarked = it.live().filter(|vmi| vmi.mark.is_none());
        let unfinished = it.vmims.iter().find(|vmim| !Vmim::is_finished(vmim));
        match fault {
            Fault::HostDrained => {
                // Now and then no host is left to go to.
                let (host, cordoned) = (it.live()?.host?, cordoned.count());
                (cordoned + 1 < world.hosts.len() || agenda.percent(15)).then_some(())?;
                world.drain(host, agenda);
            }
            Fault::HostUncordoned => world.uncordon(agenda.any(cordoned)?.0, agenda),
            Fault::DrainAbandoned => {
                let host = agenda.any(cordoned)?.0;
                world.hosts[host].draining = false;
            }
            Fault::Descheduled => {
                let host = unmarked?.host?;
                world.edit_vmi(vm, |vmi| (vmi.mark, vmi.descheduled) = (Some(host), true));
            }
            Fault::WrongMark => {
                let own = unmarked?.host?;
                let others = hosts.filter(|(host, other)| *host != own && other.infra == it.infra);
                let other = agenda.any(others)?.0;
                world.edit_vmi(vm, |vmi| vmi.mark = Some(other));
            }
            Fault::MarkCleared => {
                it.live()?.mark?;
                world.clear_mark(vm, agenda);
            }
            Fault::MigratedByHand => {
                // Of two creates at the same moment, both may pass admission.
                let admitted = unfinished.is_none() || agenda.percent(10);
                (admitted && it.migratable && it.is_up()).then_some(())?;
                world.create_vmim(vm, format!("by-hand-{}", agenda.serial()), agenda);
            }
            Fault::MigrationEnds => world.hurry(vm, false, agenda)?,
            Fault::PostCopyBegins => world.hurry(vm, true, agenda)?,
            Fault::VmOrphaned => {
                (it.is_wanted() && it.is_up() && it.machine_id.is_none()).then_some(())?;
                world.edit_vm(vm).run = Run::Bare;
            }
            Fault::VmimDeleted => world.delete_vmim(vm, &unfinished?.name.clone(), agenda),
            Fault::VmiDeleted => {
                it.live()?;
                self.checker.taken_down_by_hand(vm);
                world.delete_vmi(vm, agenda);
            }
            Fault::VmiFinished => {
                it.is_up().then_some(())?;
                world.finish_vmi(vm, agenda);
            }
            Fault::VmStopped | Fault::VmDeleted => {
                (it.run != Run::Bare && !it.removed).then_some(())?;
                let it = world.edit_vm(vm);
                (it.stopped, it.removed) = (true, fault == Fault::VmDeleted);
                self.checker.taken_down_by_hand(vm);
                agenda.after(1..500, world::Event::Stop(vm));
            }
            Fault::VmStarted => {
                let stopped = world.vms.iter().position(|vm| vm.stopped && !vm.removed)?;
                world.request_start(stopped, agenda);
            }
            Fault::Unlabelled => world.edit_vm(vm).labelled ^= true,
            Fault::DisksLost => world.edit_vm(vm).disks_missing = true,
            _ if it.machine.is_none() => return None,
            Fault::MachineDeleted => world.delete_machine(vm, agenda),
            Fault::RemediationSkipped => world.edit_machine(vm, |machine| {
                if machine.remediation == Remediation::Allowed {
                    machine.remediation = Remediation::SkippedByOthers;
                }
            }),
            _ => world.edit_machine(vm, |machine| {
                let flipped = machine.fence == Fence::Absent;
                machine.fence = if flipped {
                    Fence::InForce
                } else {
                    Fence::Absent
                };
            }),
        }
        Some(())
    }

    pub(super) fn meddle_with_guest(&mut self, fault: Fault, vm: usize) -> Option<()> {
        let (world, agenda) = (&mut self.world, &mut self.agenda);
        let it = &world.vms[vm];
        let (guest, name, capk_cordoned) = (it.guest, it.node.clone()?, it.capk_cordoned);
        match fault {
            Fault::NodeCordoned => world.edit_node(guest, &name, |node| {
                let shown = &mut node.shown;
                node.tenants_cordon |= !shown.cordoned && shown.cordon.is_none() && !capk_cordoned;
                shown.cordoned = true;
            }),
            Fault::NodeUncordoned => world.edit_node(guest, &name, |it| it.shown.cordoned = false),
            Fault::NodeHeld => world.edit_node(guest, &name, |node| node.shown.held ^= true),
            Fault::NodeFails => world.edit_node(guest, &name, |node| node.shown.ready = false),
            Fault::NodeDeleted => world.delete_node(guest, &name),
            Fault::NodeRegistered => world.register(vm, agenda),
            Fault::PodsBlocked => world.edit_node(guest, &name, |node| node.blocked ^= true),
            Fault::NodeForged => self.forge(guest, vm)?,
            Fault::AgentLies => {
                let lies = [Outcome::Done, Outcome::Working, Outcome::Refused];
                self.guests[guest].lie = Some(agenda.pick(&lies));
            }
            _ => {
                self.guests[guest].link.away_until = NEVER;
                self.cut(Peer::Guest(guest), SECOND);
            }
        }
        Some(())
    }

    /// The tenant writes something untrue into a Node, perhaps about another guest's VM.
    fn forge(&mut self, guest: usize, vm: usize) -> Option<()> {
        let (world, agenda) = (&mut self.world, &mut self.agenda);
        world.guests[guest].forged = true;
        let other = agenda.any(&world.vms)?.id.clone();
        let provider = format!("kubevirt://{other}");
        let mark = agenda.any(self.store.records()).map(|record| Cordon {
            evacuation: record.id.clone(),
            vmi: record.spec.vmi.uid.clone(),
            boot_id: "forged".to_owned(),
        });
        let name = world.vms[vm].node.clone()?;
        let (kind, serial) = (agenda.rng.u8(..6), agenda.serial());
        emit!(agenda, "* forgery {kind} with {other}");
        if kind == 0 {
            world.add_decoy(guest, format!("forged-{serial}").into(), &provider, agenda);
            return Some(());
        }
        world.edit_node(guest, &name, |node| match kind {
            1 => node.shown.provider_id = provider,
            2 => node.shown.control_plane ^= true,
            3 => (node.shown.boot_id, node.shown.ready) = (format!("forged-{serial}"), true),
            4 => node.shown.addresses.clear(),
            _ if mark.is_some() => (node.shown.cordon, node.tenants_cordon) = (mark, false),
            _ => {}
        });
        Some(())
    }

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
                self.cut(Peer::Guest(guest), 100);
                let dial = (Peer::Guest(guest), agents::Event::Dial);
                self.agenda.after(100..SECOND, dial);
            }
        }
        for vm in 0..self.world.vms.len() {
            self.world.vms[vm].rejoins = true;
            if self.world.vms[vm].disks_missing {
                self.world.edit_vm(vm).disks_missing = false;
            }
            if !self.world.has_true_node(vm) {
                self.world.register(vm, &mut self.agenda);
            }
        }
        self.world.reschedule(&mut self.agenda);
        let policies = self.policies();
        self.broadcast(1, || Event::Policies(policies.clone()));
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
