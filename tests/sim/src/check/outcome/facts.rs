//! What is true of each VM and guest, and since when.

use std::collections::BTreeMap;

use decant_core::{EvacuationId, HostId};

use super::{Method, migration::Tries};
use crate::{
    agenda::Ms,
    terms::PlainPolicy,
    world::{Naming, Room, Vm, World},
};

#[derive(Clone, Copy, Default)]
pub struct Fact {
    since: Option<Ms>,
    /// When it last stopped holding.
    ended: Option<Ms>,
}

impl Fact {
    fn set(&mut self, holds: bool, now: Ms) {
        if holds {
            self.since.get_or_insert(now);
        } else if self.since.take().is_some() {
            self.ended = Some(now);
        }
    }

    pub fn holds(self) -> bool {
        self.since.is_some()
    }

    /// It has held without a break.
    pub fn has_held_since(self, time: Ms) -> bool {
        self.since.is_some_and(|since| since <= time)
    }

    /// It has held at some moment.
    pub fn has_held_after(self, time: Ms) -> bool {
        self.holds() || self.ended > Some(time)
    }
}

/// A delete of Decant's, after which its seat has not served again.
pub struct Stop {
    pub evacuation: EvacuationId,
    /// Decant answers for it. Otherwise the seat is one that is down like any other.
    pub counts: bool,
}

#[derive(Default)]
pub struct VmFacts {
    pub cannot_start: Fact,
    pub no_room: Fact,
    /// There is room that is not promised to another VM.
    pub room: Fact,
    pub migratable: Fact,
    pub unschedulable: Fact,
    pub machine_deleting: Fact,
    /// It is not up, or its Node is missing or not Ready.
    pub failed: Fact,
    pub cordoned_by_others: Fact,
    /// It works, under a cordon of Decant's.
    pub only_cordoned: Fact,
    /// Its node has no pods.
    pub emptied: Fact,
    /// It has at some time been without a Node.
    pub nodeless: bool,
    pub had_hotplug: bool,
    /// It has at some time been told that there is no room.
    pub has_lacked_room: bool,
    pub tries: Tries,
    pub stopped_by: Option<Method>,

    // Of the seat that it was the first to fill.
    pub stop: Option<Stop>,
    /// No VM in it serves, and that shows.
    pub seat_down: Fact,
    pub member_down: Fact,
}

/// The least that any policy of the guest has promised it. A change reaches a leader late, and
/// does not touch what is under way.
pub struct Promised {
    pub policies: Vec<PlainPolicy>,
    pub submission: Ms,
    pub drain: Ms,
    pub stall: Ms,
    pub attempts: usize,
    pub stops_in_place: bool,
}

pub struct GuestFacts {
    pub terms: Promised,
    /// The most nodes that it has had, or should have had.
    pub size: usize,
    pub paused: Fact,
}

#[derive(Default)]
pub struct Facts {
    pub vms: Vec<VmFacts>,
    pub guests: Vec<GuestFacts>,
    pub hosts: BTreeMap<HostId, HostFacts>,
}

#[derive(Default)]
pub struct HostFacts {
    pub boots: u32,
    pub down: Fact,
    pub unavailable: Fact,
    /// A VM on it could leave only by a restart, which a freeze forbids.
    pub frozen: Fact,
    pub frozen_until: Ms,
    pub has_had_vms: bool,
}

impl Promised {
    fn new(policies: Vec<PlainPolicy>) -> Self {
        let least = |of: fn(&PlainPolicy) -> Ms| policies.iter().map(of).min().unwrap_or(0);
        Self {
            submission: least(|it| it.submission),
            drain: least(|it| it.drain),
            stall: least(|it| it.stall),
            attempts: policies.iter().map(|it| it.attempts).min().unwrap_or(1),
            stops_in_place: policies.iter().any(|it| it.stops_in_place),
            policies,
        }
    }
}

impl GuestFacts {
    /// No Machine of its pool that is newer than the VM's has ever had a Ready node, and the pool still wants its seat.
    pub fn none_joined_since(&self, vm: &Vm, world: &World) -> bool {
        let mut newer = world
            .vms
            .iter()
            .enumerate()
            .filter(|(index, it)| it.guest == vm.guest && it.seat != *index && it.id != vm.id);
        let scaled_down = world
            .vms
            .iter()
            .any(|it| it.guest == vm.guest && it.retired && it.machine_id.is_some());
        !scaled_down && !newer.any(|(_, it)| it.machine.as_ref().is_none_or(|it| it.joined))
    }

    pub fn budget(&self) -> usize {
        let limits = self.terms.policies.iter().map(|it| it.limit(self.size));
        limits.max().unwrap_or(1)
    }
}

impl World {
    /// Decant may treat the VM as a node of its guest.
    pub fn is_within_reach(&self, vm: usize) -> bool {
        let (vm, guest) = (&self.vms[vm], &self.guests[self.vms[vm].guest]);
        vm.labelled && guest.terms.admits(&guest.id, &vm.id)
    }

    /// The guest should have a node in this seat.
    pub fn wants_seat(&self, seat: usize) -> bool {
        let vm = &self.vms[seat];
        vm.seat == seat && !vm.retired && (vm.machine_id.is_some() || vm.is_wanted() || vm.is_up())
    }

    /// It is up, and its kubelet has said so since it booted.
    pub fn works(&self, vm: usize) -> bool {
        let it = &self.vms[vm];
        it.is_up() && (self.has_true_node(vm) || self.guests[it.guest].forged)
    }

    fn shows_failure(&self, vm: usize) -> bool {
        let it = &self.vms[vm];
        let by_vm = self.is_within_reach(vm) && it.is_wanted() && it.naming != Naming::Nothing;
        match self.node_of(vm) {
            Some(node) => !node.shown.ready || node.shown.cordoned || (by_vm && !it.is_up()),
            None => by_vm,
        }
    }
}

impl Facts {
    pub fn new(world: &World) -> Self {
        let guests = world.guests.iter().map(|guest| GuestFacts {
            terms: Promised::new(vec![guest.terms.clone()]),
            size: 0,
            paused: Fact::default(),
        });
        let mut facts = Self {
            vms: Vec::new(),
            hosts: world
                .hosts
                .iter()
                .map(|it| (it.id.clone(), HostFacts::default()))
                .collect(),
            guests: guests.collect(),
        };
        facts.observe(world, 0);
        facts
    }

    pub fn policy_changed(&mut self, guest: usize, new: &PlainPolicy) {
        let terms = &mut self.guests[guest].terms;
        *terms = Promised::new([&terms.policies[..], std::slice::from_ref(new)].concat());
    }

    pub fn policies_changed(&self) -> bool {
        self.guests.iter().any(|it| it.terms.policies.len() > 1)
    }

    fn observe_hosts(&mut self, world: &World, now: Ms) {
        for (index, host) in world.hosts.iter().enumerate() {
            let Some(facts) = self.hosts.get_mut(&host.id) else {
                continue;
            };
            let frozen_until = |vm: usize| {
                let (it, allowed) = (
                    &world.vms[vm],
                    world.node_of(vm).is_some_and(|it| it.shown.restart_allowed),
                );
                let freeze = world.guests[it.guest].terms.freeze.as_ref();
                let restarts = it.labelled && !it.is_migratable() && !allowed;
                freeze
                    .filter(|it| restarts && it.contains(&now))
                    .map(|it| it.end)
            };
            facts.boots = host.boots;
            facts.down.set(host.down, now);
            facts.unavailable.set(host.down || host.cordoned, now);
            facts.frozen_until = world
                .vms_on(index)
                .filter_map(frozen_until)
                .max()
                .unwrap_or(0);
            facts.frozen.set(facts.frozen_until > now, now);
            facts.has_had_vms = world.vms_on(index).next().is_some();
        }
    }

    pub fn observe(&mut self, world: &World, now: Ms) {
        self.observe_hosts(world, now);
        self.vms.resize_with(world.vms.len(), VmFacts::default);
        let places = world.places(&[]);
        for (index, (vm, facts)) in world.vms.iter().zip(&mut self.vms).enumerate() {
            let (node, room) = (world.node_of(index), places.fit(world, vm));
            facts.cannot_start.set(!vm.can_start(), now);
            facts.no_room.set(!room, now);
            facts.room.set(room && vm.room != Room::None, now);
            facts.migratable.set(vm.is_migratable() && vm.is_up(), now);
            facts
                .unschedulable
                .set(vm.live().is_some_and(|vmi| vmi.unschedulable), now);
            facts
                .machine_deleting
                .set(vm.machine.iter().any(|it| it.deleting), now);
            facts.failed.set(
                !world.works(index) || node.is_none_or(|it| !it.shown.ready),
                now,
            );
            facts.cordoned_by_others.set(
                node.is_some_and(|it| it.shown.cordoned && it.shown.cordon.is_none()),
                now,
            );
            facts.only_cordoned.set(
                world.works(index) && node.is_some_and(|it| it.shown.cordon.is_some()),
                now,
            );
            facts.emptied.set(node.is_some_and(|it| !it.has_pods), now);
            facts.nodeless |= node.is_none();
            facts.had_hotplug |= vm.hotplug;
            facts.has_lacked_room |= vm.room == Room::None;
            facts.tries.observe(world, index, now);
            if vm.seat == index {
                facts.observe_seat(world, index, now);
            }
        }
        for (index, (guest, facts)) in world.guests.iter().zip(&mut self.guests).enumerate() {
            let unmatched = (0..world.vms.len()).filter(|&vm| {
                let it = &world.vms[vm];
                let matched = world.node_of(vm).is_some()
                    && !matches!(it.naming, Naming::Nothing | Naming::Twice);
                it.guest == index && !it.neighbour && !it.removed && (!matched || guest.forged)
            });
            facts.size = facts.size.max(guest.nodes.len() + unmatched.count());
            facts.paused.set(guest.paused, now);
        }
    }

    pub fn stopped(&mut self, world: &World, vm: usize, method: Method, stop: Stop) {
        self.vms[vm].stopped_by = Some(method);
        let seat = &mut self.vms[world.vms[vm].seat].stop;
        // A later evacuation takes over the slot of an earlier one.
        let counts = stop.counts || seat.as_ref().is_some_and(|it| it.counts);
        *seat = Some(Stop { counts, ..stop });
    }

    /// A scale-down has left the workers' pool with all that it asks for, until it removed a Machine.
    /// If that was one that served, the gap is the tenant's.
    pub fn pool_was_whole(&mut self, world: &World, guest: usize) {
        for (vm, facts) in world.vms.iter().zip(&mut self.vms) {
            let is_replaced = vm.machine.iter().all(|it| it.deleting);
            if vm.guest == guest && !vm.etcd && vm.machine_id.is_some() && is_replaced {
                facts.stop.iter_mut().for_each(|it| it.counts = false);
            }
        }
    }

    /// Decant no longer answers for what this evacuation has taken down.
    pub fn write_off(&mut self, evacuation: &EvacuationId) {
        let stops = self.vms.iter_mut().flat_map(|it| &mut it.stop);
        stops
            .filter(|it| it.evacuation == *evacuation)
            .for_each(|it| it.counts = false);
    }
}

impl VmFacts {
    fn observe_seat(&mut self, world: &World, seat: usize, now: Ms) {
        let (vms, wanted) = (world.in_seat(seat), world.wants_seat(seat));
        let stays = |vm: usize| world.vms[vm].machine.iter().all(|it| !it.deleting);
        let disowned = world.vms[seat].machine_id.is_none() && !world.vms[seat].is_wanted();
        if !wanted
            || disowned
            || vms
                .clone()
                .any(|vm| world.works(vm) && stays(vm) && !world.vms[vm].etcd_dead)
        {
            self.stop = None;
        }
        let present = vms
            .clone()
            .filter(|&vm| !world.vms[vm].removed || world.node_of(vm).is_some());
        let shows = present.clone().all(|vm| world.shows_failure(vm));
        self.seat_down.set(wanted && shows, now);
        let failed = |vm: usize| {
            let it = &world.vms[vm];
            let dead_node = world.node_of(vm).is_some_and(|node| !node.shown.ready);
            dead_node
                || (!it.is_up() && !it.removed && world.is_within_reach(vm))
                || it.machine.iter().any(|it| it.etcd_healthy == Some(false))
        };
        self.member_down.set(present.clone().all(failed), now);
    }
}
