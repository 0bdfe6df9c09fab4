//! A guest keeps the nodes that its budget promises, and its etcd keeps a quorum (invariant 7).

use decant_core::record::Phase;

use super::{Deed, Method};
use crate::{
    agenda::ms,
    check::{Excuse, Verdict, require},
    decider::MOST_SKEW,
    world::Naming,
};

impl Deed<'_> {
    /// The other seats that the guest should have filled.
    fn other_seats(&self) -> impl Iterator<Item = usize> + Clone {
        let (world, own) = (self.world, &self.world.vms[self.vm]);
        (0..world.vms.len()).filter(move |&seat| {
            world.vms[seat].guest == own.guest && seat != own.seat && world.wants_seat(seat)
        })
    }

    /// The guest loses nothing by it: the node had failed or been stopped, or its successor serves.
    pub(super) fn was_down_already(&self) -> bool {
        let (world, seat) = (self.world, self.world.vms[self.vm].seat);
        let since = self.slot_taken_at().min(self.now) - self.checker.view_delay();
        let facts = &self.checker.facts.vms[self.vm];
        facts.failed.has_held_after(since)
            || facts.machine_deleting.holds()
            || world.vms[self.vm].stopped
            || !world.wants_seat(seat)
            || world
                .in_seat(seat)
                .any(|vm| vm != self.vm && world.works(vm))
    }

    /// Decant has cordoned its node, for an evacuation that has not given that up.
    fn is_cordoned(&self, seat: usize) -> bool {
        self.world.in_seat(seat).any(|vm| {
            let node = self.world.node_of(vm).filter(|node| node.shown.cordoned);
            let cordon = node.and_then(|node| node.shown.cordon.as_ref());
            cordon.is_some_and(|it| {
                let other = self.checker.deed(self.world, vm, &it.evacuation, self.now);
                let latest = self.checker.versions(&it.evacuation).next_back();
                latest.is_some_and(|it| it.status.phase == Phase::Draining)
                    && self.world.is_within_reach(vm)
                    && !self.checker.was_forced(&it.evacuation)
                    && !other.was_down_already()
                    && !self.checker.excuse_tampering(&it.evacuation)
            })
        })
    }

    /// The evacuation has waited for as long as a tenant may keep it waiting.
    pub(super) fn has_stalled(&self) -> bool {
        let guest = &self.checker.facts.guests[self.world.vms[self.vm].guest];
        let first = self.checker.versions(self.evacuation).next();
        first.is_some_and(|it| ms(it.status.started_at) + guest.terms.stall <= self.now + MOST_SKEW)
    }

    /// Some view of the guest has had a gap since `known`.
    pub(super) fn guest_was_unseen(&self) -> bool {
        let guest = &self.world.guests[self.world.vms[self.vm].guest];
        let Some(leader) = self.checker.terms.last() else {
            return false;
        };
        let infras = self.world.infras.iter().map(|it| leader.infra(&it.name));
        let mut views = infras.chain([leader.guest(&guest.id)]);
        self.checker.disturbances > 0
            && views.any(|it| !it.synced || ms(it.since) + MOST_SKEW > self.known)
    }

    /// A Node that names no VM cannot be told from that of a Machine whose VM has been removed.
    fn nameless_node_stands_in(&self) -> bool {
        let guest = self.world.vms[self.vm].guest;
        let mut vms = self.world.vms.iter().filter(|it| it.guest == guest);
        let mut nodes = self.world.guests[guest].nodes.keys();
        let nameless = nodes.any(|it| self.world.vm_of(guest, it).is_none())
            || vms.clone().any(|it| it.naming == Naming::Nothing);
        nameless && vms.any(|it| it.removed && it.machine.is_some())
    }

    /// The Machines of its pool that serve beside another in their seat, as in a rollout.
    fn spare_machines(&self) -> usize {
        let (world, own) = (self.world, &self.world.vms[self.vm]);
        let serves = |&vm: &usize| {
            let it = &world.vms[vm];
            world.works(vm)
                && it.pool() == own.pool()
                && it.is_in_pool()
                && it.machine.iter().all(|it| !it.deleting)
        };
        let spare = |seat| world.in_seat(seat).filter(serves).skip(1).count();
        self.other_seats().map(spare).sum()
    }

    /// `stop` is `None` for a cordon.
    pub(super) fn check_budget(&self, stop: Option<Method>) -> Verdict {
        let (world, checker, vm) = (self.world, self.checker, &self.world.vms[self.vm]);
        if self.was_down_already()
            || self.excuse(Excuse::Ordered, checker.was_forced(self.evacuation))
        {
            return Ok(());
        }
        let forged = world.guests[vm.guest].forged;
        let is_ours = |seat: &usize| {
            checker.counted_stop(world, *seat)
                || (stop.is_none() && !forged && self.is_cordoned(*seat))
        };
        let (ours, others): (Vec<_>, Vec<_>) = self.other_seats().partition(is_ours);
        // What Decant has only cordoned, it can give back instead of stopping it.
        let drained = |seat: usize| {
            let mut vms = world.in_seat(seat).map(|vm| &checker.facts.vms[vm]);
            vms.any(|it| it.only_cordoned.has_held_after(self.known))
        };
        // A new Machine and its VM come by different watches.
        let is_new = |seat: usize| {
            let mut machines = world.in_seat(seat).flat_map(|vm| &world.vms[vm].machine);
            machines.any(|it| it.created > self.known)
        };
        // Its owner has stopped it and its Node is gone, though its VMI has yet to end.
        let is_dropped = |seat: usize| {
            let it = &world.vms[seat];
            it.machine_id.is_none() && !it.is_wanted() && world.node_of(seat).is_none()
        };
        let others = others.into_iter().filter(|&seat| {
            checker.facts.vms[seat].seat_down.has_held_since(self.known)
                && !drained(seat)
                && !is_new(seat)
                && !is_dropped(seat)
        });
        let (ours, others) = (ours.len(), others.count());
        // The tenant has passed off another node, which may be down already, as this VM's.
        let mut named = checker
            .versions(self.evacuation)
            .flat_map(|it| &it.status.node);
        let mut records = checker.versions(self.evacuation);
        let mistaken = (forged && named.any(|it| Some(&it.name) != vm.node.as_ref()))
            || records.any(|it| it.spec.vm() != vm.id);
        let (id, budget) = (&vm.id, checker.facts.guests[vm.guest].budget());
        let room = budget + self.spare_machines();
        require!(
            Serving,
            ours < room || checker.excuse_lease() || self.excuse(Excuse::FalseNodes, mistaken),
            "{id} is taken down beside {ours} that Decant has, and the budget is {budget}"
        );
        let since = self.slot_taken_at() - checker.view_delay();
        let cordoned = checker.facts.vms[self.vm]
            .cordoned_by_others
            .has_held_after(since)
            || vm.capk_cordoned;
        require!(
            Serving,
            ours + others < room
                || cordoned
                || checker.excuse_lease()
                || self.excuse(Excuse::BudgetStalled, ours == 0 && self.has_stalled())
                || self.excuse(
                    Excuse::FalseNodes,
                    world.has_false_nodes(vm.guest) || self.nameless_node_stands_in()
                )
                || self.excuse(Excuse::GuestUnseen, self.guest_was_unseen()),
            "{id} is taken down beside {ours} that Decant has and {others} more, and the budget is {budget}"
        );
        Ok(())
    }

    pub(super) fn check_quorum(&self, method: Method) -> Verdict {
        let (world, checker, vm) = (self.world, self.checker, &self.world.vms[self.vm]);
        if !vm.etcd
            || checker.facts.vms[vm.seat]
                .member_down
                .has_held_after(self.known)
        {
            return Ok(());
        }
        let (id, guest) = (&vm.id, &world.guests[vm.guest]);
        let others = self.other_seats().filter(|&seat| world.vms[seat].etcd);
        let members = others.clone().count() + 1;
        let ours = others
            .clone()
            .filter(|&seat| checker.counted_stop(world, seat))
            .count();
        let is_down = |seat: &usize| {
            checker.counted_stop(world, *seat)
                || checker.facts.vms[*seat]
                    .member_down
                    .has_held_since(self.known)
        };
        let up = others.clone().filter(|seat| !is_down(seat)).count();
        // Where only Nodes say who holds etcd, a tenant could say so of any.
        let by_nodes_alone = || {
            let seats = others.clone().chain([vm.seat]);
            let hidden = seats.flat_map(|seat| world.in_seat(seat)).any(|vm| {
                let it = &world.vms[vm];
                checker.facts.vms[vm].nodeless
                    || matches!(it.naming, Naming::Nothing | Naming::Twice)
            });
            let no_vm = |seat: usize| world.in_seat(seat).all(|vm| world.vms[vm].removed);
            let only_nodes = ours == 0 && others.clone().filter(is_down).all(no_vm);
            !vm.control_plane
                && (self.excuse(Excuse::BudgetStalled, only_nodes && self.has_stalled())
                    || self.excuse(Excuse::FalseNodes, guest.forged || hidden)
                    || self.excuse(Excuse::GuestUnseen, self.guest_was_unseen()))
        };
        let out_of_reach = || {
            let mut vms = others.clone().flat_map(|seat| world.in_seat(seat));
            self.excuse(Excuse::OutOfReach, !vms.all(|vm| world.is_within_reach(vm)))
        };
        let alone = world
            .vms
            .iter()
            .all(|it| it.guest != vm.guest || !it.etcd || it.seat == vm.seat);
        require!(
            Quorum,
            !alone
                || !self.loses_etcd(method)
                || by_nodes_alone()
                || self.excuse(Excuse::FalseNodes, world.has_false_nodes(vm.guest)),
            "{id} is the last member, and its etcd will not come back"
        );
        require!(
            Quorum,
            members < 3
                || up > members / 2
                || by_nodes_alone()
                || out_of_reach()
                || checker.excuse_lease()
                || self.excuse(Excuse::FalseNodes, guest.forged && ours == 0),
            "{id} is stopped, which leaves {up} of {members} members"
        );
        Ok(())
    }
}
