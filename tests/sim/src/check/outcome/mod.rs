//! What Decant's deeds do to tenants, judged by the world's truth alone, whatever the core knew.
//!
//! A change that someone else made is held against Decant once it is older than the delay of a
//! view. What Decant did itself is held against it at once.

mod facts;
mod migration;
mod roll;
mod serving;

use decant_core::{EvacuationId, NodeName, machine::Remediation, record::Phase};

use self::facts::Stop;
pub use self::{facts::Facts, roll::Rolls};
use super::{Checker, Excuse, Verdict, require};
use crate::{
    agenda::{MINUTE, Ms, SECOND, ms},
    decider::MOST_SKEW,
    store::Store,
    world::{Address, World},
};

/// How far a view may be behind the truth, with the time that a command takes, while all is well.
const VIEW_DELAY: Ms = SECOND;
/// The same once Decant has been disturbed. Two queues may each stall for 30 s and a call for 15 s,
/// and a Node shows its VM's end after 50 s.
const DISTURBED_VIEW_DELAY: Ms = 2 * MINUTE;
/// A Machine is written to within this time of the command.
pub const MACHINE_DELAY: Ms = 20 * SECOND;

/// How a VM is stopped.
#[derive(Clone, Copy, PartialEq)]
pub enum Method {
    DeleteVmi,
    DeleteMachine,
}

/// One thing that Decant is about to do to a VM or its node.
struct Deed<'a> {
    checker: &'a Checker,
    world: &'a World,
    vm: usize,
    evacuation: &'a EvacuationId,
    now: Ms,
    /// What has been so since before then, Decant could have known.
    known: Ms,
}

impl Checker {
    pub(super) fn view_delay(&self) -> Ms {
        if self.outages + self.disturbances > 0 {
            DISTURBED_VIEW_DELAY
        } else {
            VIEW_DELAY
        }
    }

    fn deed<'a>(
        &'a self,
        world: &'a World,
        vm: usize,
        evacuation: &'a EvacuationId,
        now: Ms,
    ) -> Deed<'a> {
        Deed {
            checker: self,
            world,
            vm,
            evacuation,
            now,
            known: now - self.view_delay(),
        }
    }

    /// Decant cordons a node that was schedulable.
    pub fn cordoning(&mut self, world: &World, vm: usize, evacuation: &EvacuationId, now: Ms) {
        let mut deed = self.deed(world, vm, evacuation, now);
        // A cordon can be undone, and is checked again at the delete. It is judged as of its decision.
        deed.known = deed.slot_taken_at().min(now) - self.view_delay();
        let latest = self.versions(evacuation).next_back();
        let withdrawn = latest.is_some_and(|it| !it.status.phase.holds_slot());
        let verdict = deed.check_budget(None);
        if verdict.is_err()
            && !deed.excuse(Excuse::CordonInFlight, withdrawn && self.disturbances > 0)
        {
            self.note(verdict);
        }
    }

    /// `drained_for` is how long the guest's agent has worked on the node's drain, if it is honest.
    pub fn stopping(
        &mut self,
        world: &World,
        (vm, method): (usize, Method),
        evacuation: &EvacuationId,
        drained_for: Option<Ms>,
        now: Ms,
    ) {
        let mut deed = self.deed(world, vm, evacuation, now);
        if method == Method::DeleteMachine {
            deed.known -= MACHINE_DELAY;
        }
        let forced = self
            .excuses
            .allow(Excuse::Ordered, self.was_forced(evacuation));
        let counts = !forced && !deed.was_down_already();
        let verdicts = (!forced).then(|| {
            [
                deed.check_quorum(method),
                deed.check_comes_back(method),
                deed.check_budget(Some(method)),
                deed.check_successor(method),
                deed.check_remediation(method, drained_for),
                deed.check_migration(),
                deed.check_drain(drained_for),
            ]
        });
        verdicts.into_iter().flatten().for_each(|it| self.note(it));
        self.facts.stopped(
            world,
            vm,
            method,
            Stop {
                evacuation: evacuation.clone(),
                counts,
            },
        );
    }

    pub fn uncordoning(&mut self, world: &World, vm: usize, name: &NodeName, now: Ms) {
        let deleting = self.facts.vms[vm]
            .machine_deleting
            .has_held_since(now - self.view_delay());
        let reachable = world.is_within_reach(vm) && !world.has_false_nodes(world.vms[vm].guest);
        let check = || {
            require!(
                Cordons,
                !deleting
                    || world.vms[vm].removed
                    || self.excuses.allow(Excuse::OutOfReach, !reachable),
                "node {name} is uncordoned while Cluster API deletes its Machine"
            );
            Ok(())
        };
        self.note(check());
    }

    /// Decant takes `skip-remediation` off the VM's Machine.
    pub fn allowing_remediation(&mut self, world: &World, vm: usize, now: Ms) {
        let known = now - self.view_delay() - MACHINE_DELAY;
        let waits = self.facts.vms[vm].unschedulable.has_held_since(known);
        let exposed = waits && self.counted_stop(world, world.vms[vm].seat);
        let check = || {
            let id = &world.vms[vm].id;
            require!(
                ComesBack,
                !exposed,
                "{id} is left to the health check while it waits for a host"
            );
            Ok(())
        };
        self.note(check());
    }

    /// Whether the seat is empty because of a delete that Decant still answers for.
    fn counted_stop(&self, world: &World, seat: usize) -> bool {
        self.facts.vms[seat].stop.as_ref().is_some_and(|stop| {
            let mut vms = world.in_seat(seat);
            let latest = self.versions(&stop.evacuation).next_back();
            let successor = latest.and_then(|it| {
                let restart = it.status.restart.as_ref()?;
                restart
                    .replacement
                    .as_ref()
                    .or(restart.machine.as_ref())?
                    .by
                    .as_deref()
            });
            let in_another_seat = world
                .vms
                .iter()
                .any(|it| Some(&*it.id.name) == successor && it.seat != seat);
            stop.counts
                && !self.excuses.allow(Excuse::SuccessorsAlike, in_another_seat)
                && !self.excuse_lost_record(&stop.evacuation)
                && !self.excuse_lease()
                && !self
                    .excuses
                    .allow(Excuse::OutOfReach, !vms.all(|vm| world.is_within_reach(vm)))
        })
    }

    /// Faults have stopped and nothing is due.
    pub(super) fn check_outcomes_at_rest(&self, world: &World, store: &Store) -> Verdict {
        for (index, vm) in world.vms.iter().enumerate() {
            let id = &vm.id;
            let stuck =
                self.facts.vms[index].stopped_by == Some(Method::DeleteMachine) && vm.vmi.is_some();
            require!(
                Replacement,
                !stuck,
                "the Machine of {id} is deleted, and its VM never leaves"
            );
            let stray = vm
                .machine
                .iter()
                .any(|it| it.detached.is_some() && !it.deleting);
            let wanted = store
                .records()
                .any(|it| it.spec.vm() == *id && it.status.phase.holds_slot());
            require!(
                Undo,
                !stray || wanted,
                "the Machine of {id} is left out of its pool"
            );
        }
        Ok(())
    }
}

impl Deed<'_> {
    fn excuse(&self, excuse: Excuse, applies: bool) -> bool {
        self.checker.excuses.allow(excuse, applies)
    }

    /// When the evacuation first held a slot, at the earliest.
    fn slot_taken_at(&self) -> Ms {
        let mut versions = self.checker.versions(self.evacuation);
        let first = versions.find(|it| it.status.phase.holds_slot());
        first.map_or(self.now, |it| ms(it.status.phase_since) - MOST_SKEW)
    }

    fn delete_decided_at(&self) -> Ms {
        let mut versions = self.checker.versions(self.evacuation);
        let last = versions.rfind(|it| it.status.phase == Phase::Restarting);
        last.map_or(self.now, |it| ms(it.status.phase_since) + MOST_SKEW)
            .min(self.now)
    }

    /// A health check would take the restart for a fault, and replace the Machine.
    fn check_remediation(&self, method: Method, drained_for: Option<Ms>) -> Verdict {
        let vm = &self.world.vms[self.vm];
        let exposed = method == Method::DeleteVmi
            && vm
                .machine
                .iter()
                .any(|it| it.remediation == Remediation::Allowed && !it.deleting);
        let had_time = drained_for > Some(2 * MACHINE_DELAY) && self.checker.outages == 0;
        require!(
            ComesBack,
            !(exposed && had_time) || self.window_may_be_short(),
            "{} is restarted under a health check",
            vm.id
        );
        Ok(())
    }

    fn check_comes_back(&self, method: Method) -> Verdict {
        let (vm, facts) = (&self.world.vms[self.vm], &self.checker.facts.vms[self.vm]);
        let (id, guest) = (&vm.id, &self.checker.facts.guests[vm.guest]);
        require!(
            ComesBack,
            method == Method::DeleteMachine || !facts.cannot_start.has_held_since(self.known),
            "{id} is deleted, and cannot start"
        );
        require!(
            ComesBack,
            method == Method::DeleteVmi || !guest.paused.has_held_since(self.known),
            "the Machine of {id} is deleted, and its pool is paused"
        );
        require!(
            ComesBack,
            !facts.no_room.has_held_since(self.known)
                || self.has_successor()
                || self.excuse(
                    Excuse::StopsInPlace,
                    vm.pinned.is_some() || guest.terms.stops_in_place
                )
                || self.excuse(
                    Excuse::RoomUnchecked,
                    !self.world.infras[vm.infra].checks_room
                ),
            "{id} is stopped, and no host has room for it"
        );
        Ok(())
    }

    /// It is out of its pool, which has made another Machine in its place or needs none.
    fn has_successor(&self) -> bool {
        self.world.vms[self.vm]
            .machine
            .iter()
            .any(|it| it.detached.is_some())
    }

    /// Under `replaceFirst` the pool is whole without the VM, and has been for a moment at least.
    /// A VM is restarted only once its detachment has been called off, and then counts like any other.
    fn check_successor(&self, method: Method) -> Verdict {
        let vm = &self.world.vms[self.vm];
        // A successor's own seat is filled if the Machine that it was made for has been put back.
        let mut seat = self.world.in_seat(vm.seat);
        let short = self.checker.facts.guests[vm.guest].none_joined_since(vm, self.world)
            && !seat.any(|it| it != self.vm && self.world.works(it));
        require!(
            Serving,
            method == Method::DeleteVmi
                || !self.has_successor()
                || !short
                || self.excuse(Excuse::FalseNodes, self.world.has_false_nodes(vm.guest))
                || self.guest_was_unseen(),
            "{} is detached and deleted, and no successor has served",
            vm.id
        );
        Ok(())
    }

    /// The last member's etcd depends on its disk and, under kubeadm, on its address.
    fn loses_etcd(&self, method: Method) -> bool {
        let vm = &self.world.vms[self.vm];
        let moves = vm.address == Address::Changes && self.world.guests[vm.guest].kubeadm;
        method == Method::DeleteMachine || vm.ephemeral || moves
    }

    /// Pods die with their VM only once the drain has had its window.
    fn check_drain(&self, drained_for: Option<Ms>) -> Verdict {
        let (world, vm) = (self.world, &self.world.vms[self.vm]);
        let has_pods = world
            .node_of(self.vm)
            .is_some_and(|node| node.has_pods && node.shown.cordon.is_some());
        let window = self.checker.facts.guests[vm.guest].terms.drain;
        let Some(drained_for) =
            drained_for.filter(|_| has_pods && !world.has_false_nodes(vm.guest))
        else {
            return Ok(());
        };
        let drained = self.checker.facts.vms[self.vm]
            .emptied
            .has_held_after(self.slot_taken_at());
        let inherited = self
            .checker
            .versions(self.evacuation)
            .any(|it| it.status.taken_over && it.status.phase == Phase::Draining);
        require!(
            Drained,
            drained
                || drained_for >= window - migration::SLACK
                || self.excuse(Excuse::TakenOver, inherited)
                || self.window_may_be_short(),
            "{} is stopped with its pods, after {drained_for} ms of its drain",
            vm.id
        );
        Ok(())
    }

    /// Only a window that ends during an outage is extended, and only once.
    fn window_may_be_short(&self) -> bool {
        let checker = self.checker;
        self.excuse(
            Excuse::ShortOutage,
            checker.disturbances > 0 || checker.outages > 1,
        ) || checker.excuse_tampering(self.evacuation)
            || checker
                .versions(self.evacuation)
                .any(|it| checker.excuse_emergency(it))
    }
}
