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
    agents::Peer,
    decider::Event,
    sim::Sim,
    terms::PlainPolicy,
    world::{self, Run, Vmim, World},
};

/// An order whose answer was lost, and that its sender sends again.
pub struct Retry(EvacuationId, Order);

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
                self.checker.facts.policy_changed(it.guest, &guest.terms);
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

    pub fn new_order(&self, action: OrderKind) -> Order {
        Order {
            action,
            by: "operator".to_owned(),
            reason: format!("a whim at {}", self.agenda.now),
            at: timestamp(self.agenda.now),
        }
    }

    pub(super) fn order(&mut self, id: &EvacuationId, kind: OrderKind) -> Option<()> {
        let order = self.new_order(kind);
        if self.agenda.percent(30) {
            self.agenda
                .after(100..10 * SECOND, Retry(id.clone(), order.clone()));
        }
        let taken_as = self.send_order(id, order)?;
        self.checker.ordered(id, taken_as);
        Some(())
    }

    fn send_order(&mut self, id: &EvacuationId, order: Order) -> Option<OrderKind> {
        let term = self.leader()?;
        let taken_as = self.terms[term].core.as_mut()?.order(id, order).ok()?;
        self.reconcile_soon(term);
        Some(taken_as)
    }

    pub fn retry_order(&mut self, Retry(id, mut order): Retry) {
        emit!(self.agenda, "* {} for {id} is sent again", order.action);
        order.at = timestamp(self.agenda.now);
        let stored = self
            .leader()
            .and_then(|term| self.terms[term].core.as_ref()?.record(&id));
        let mut orders = stored.into_iter().flat_map(|it| &it.status.orders);
        let first = orders.find(|it| it.reason == order.reason && it.action == order.action);
        let first = first.map(|it| it.action);
        if let Some(taken_as) = self.send_order(&id, order) {
            self.agenda.count("order repeated");
            self.checker.ordered_again(&id, first, taken_as);
        }
    }

    pub(super) fn control(&mut self, infra: usize, kind: OrderKind) -> Option<()> {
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
            Fault::HostDrained | Fault::DrainTimesOut => {
                // Now and then no host is left to go to.
                let (host, cordoned) = (it.live()?.host?, cordoned.count());
                (cordoned + 1 < world.hosts.len() || agenda.percent(15)).then_some(())?;
                let tries = if fault == Fault::HostDrained {
                    0
                } else {
                    agenda.rng.u8(1..8)
                };
                world.try_drain(host, tries, agenda);
            }
            Fault::RoomTaken => world.fill_hosts(it.infra),
            Fault::RoomFreed => {
                let host = agenda
                    .any(hosts.filter(|(_, host)| host.capacity < World::AMPLE))?
                    .0;
                world.set_capacity(host, world.hosts[host].capacity + 2);
                world.reschedule(agenda);
            }
            Fault::QuotaFlipped => {
                world.set_quota(it.guest, !world.guests[it.guest].quota_full, agenda)
            }
            Fault::VolumesChange => {
                it.is_up().then_some(())?;
                world.edit_vm(vm).changing_volumes ^= true;
            }
            Fault::HostUncordoned => world.uncordon(agenda.any(cordoned)?.0, agenda),
            Fault::DrainAbandoned => {
                let host = agenda.any(cordoned)?.0;
                world.hosts[host].draining = false;
            }
            Fault::Descheduled => {
                let host = unmarked?.host?;
                world.mark(vm, host, true, agenda.now);
            }
            Fault::WrongMark => {
                let own = unmarked?.host?;
                let others = hosts.filter(|(host, other)| *host != own && other.infra == it.infra);
                let other = agenda.any(others)?.0;
                world.mark(vm, other, false, agenda.now);
            }
            Fault::MarkCleared => {
                it.live()?.mark?;
                world.clear_mark(vm, agenda);
            }
            Fault::MigratedByHand => {
                // Of two creates at the same moment, both may pass admission.
                let admitted = unfinished.is_none() || agenda.percent(10);
                (admitted && it.is_migratable() && it.is_up()).then_some(())?;
                world.create_vmim(vm, format!("by-hand-{}", agenda.serial()), agenda);
            }
            Fault::MigrationEnds => world.hurry(vm, false, agenda)?,
            Fault::PostCopyBegins => world.hurry(vm, true, agenda)?,
            Fault::VmOrphaned => {
                (it.is_wanted() && it.is_up() && it.machine_id.is_none()).then_some(())?;
                world.edit_vm(vm).run = Run::Bare;
            }
            Fault::VmimDeleted => {
                world.delete_vmim(vm, &unfinished?.name.clone(), agenda);
                self.checker.facts.vms[vm].tries.given_up = true;
            }
            Fault::VmiDeleted => {
                it.live()?;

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

                agenda.after(1..500, world::Event::Stop(vm));
            }
            Fault::VmStarted => {
                let stopped = world.vms.iter().position(|vm| vm.stopped && !vm.removed)?;
                world.request_start(stopped, agenda);
            }
            Fault::Unlabelled => world.edit_vm(vm).labelled ^= true,
            _ => world.edit_vm(vm).disks_missing = true,
        }
        Some(())
    }

    pub(super) fn meddle_with_machine(&mut self, fault: Fault, vm: usize) -> Option<()> {
        let (world, agenda) = (&mut self.world, &mut self.agenda);
        let it = &world.vms[vm];
        let machine = it.machine.as_ref()?;
        match fault {
            Fault::ScaledDown => {
                let (guest, lacking) = (it.guest, world.lacking_in_pool_of(vm));
                world.scale_down(vm, agenda)?;
                if lacking <= 1 {
                    self.checker.facts.pool_was_whole(world, guest);
                }
            }
            Fault::RolledOut => world.roll_out(vm, agenda)?,
            Fault::PoolsPaused => {
                world.pause_pools(it.guest, !world.guests[it.guest].paused, agenda)
            }
            Fault::EtcdFails => {
                machine.etcd_healthy?;
                world.edit_vm(vm).etcd_dead = true;
            }
            Fault::TakenBack => world.take_back(vm)?,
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
            Fault::RestartAllowed => {
                world.edit_node(guest, &name, |node| node.shown.restart_allowed = true)
            }
            Fault::NodeFails => world.edit_node(guest, &name, |node| node.shown.ready = false),
            Fault::NodeDeleted => world.delete_node(guest, &name),
            Fault::NodeRegistered => world.register(vm, agenda),
            Fault::PodsBlocked => world.edit_node(guest, &name, |node| node.blocked ^= true),
            Fault::NodeForged => self.forge(guest, vm)?,
            Fault::AgentLies => {
                let lies = [Outcome::Done, Outcome::Working, Outcome::Refused];
                self.guests[guest].has_lied = true;
                self.guests[guest].lie = Some(agenda.pick(&lies));
            }
            _ => {
                self.checker.disturbed();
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
}
