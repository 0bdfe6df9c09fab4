//! May the delete be decided, and is the VM back when the record says so?

use decant_core::{
    command::{Action, NodeIntent, Target},
    machine::Machine,
    record::{OrderKind, Phase, Reason, Record, Status},
    view::{Outcome, Vm},
};

use crate::{
    check::{Case, Verdict, require},
    world::World,
};

impl Case<'_> {
    /// Whether the node is drained is the word of the guest's agent, which harms only its own guest.
    pub(super) fn check_delete(&self, before: Option<&Status>) -> Verdict {
        let (id, status) = (&self.record.id, &self.record.status);
        let draining = before.filter(|before| before.phase == Phase::Draining);
        let drained = status.node.as_ref().is_some_and(|node| {
            let target = Target::Node(self.record.spec.guest.clone(), node.name.clone());
            let drain = |action: &Action| {
                matches!(action, Action::Node(it) if matches!(it.intent, NodeIntent::Drain(..)))
            };
            self.outcome(&target, drain) == Some(Outcome::Done)
        });
        let ran_out = self.has_passed(draining.and_then(Status::deadline));
        require!(
            Delete,
            (draining.is_some() && drained)
                || (ran_out && (!self.terms.holds || self.in_emergency()))
                || self.is_forced(),
            "{id} deletes a VMI whose node is not drained"
        );
        Ok(())
    }

    /// A detached Machine goes only while a newer one runs, unless its pool is whole without it.
    pub(super) fn check_successor(&self, world: &World) -> Verdict {
        let Record { id, spec, status } = self.record;
        let Some(detached) = status.detached.as_ref().filter(|_| !self.is_forced()) else {
            return Ok(());
        };
        let is_newer = |vm: &Vm| {
            let machine = vm.machine().and_then(|id| self.known.machines.get(&id));
            machine.is_some_and(|it| {
                it.guest == spec.guest && it.created > detached.newer_than && !it.deleting
            })
        };
        let runs = self.known.vms.values().any(|vm| is_newer(vm) && vm.is_up());
        let own = world.find_vm(&spec.vm()).map(|vm| &world.vms[vm]);
        let is_whole = own.is_none_or(|own| {
            let in_pool = |it: &Machine| {
                it.guest == spec.guest
                    && it.pool.as_ref() == Some(&detached.pool)
                    && !it.deleting
                    && it.detachment.is_none()
            };
            let machines = self
                .known
                .vms
                .values()
                .filter(|vm| vm.is_up())
                .filter_map(|vm| self.known.machines.get(&vm.machine()?));
            let asked = world.replicas(own.guest).get(own.pool()).copied();
            machines.filter(|it| in_pool(it)).count() >= asked.unwrap_or(0)
        });
        let has_spare = world.vms.iter().any(|it| {
            it.id.namespace == spec.guest.namespace
                && (it.retired
                    || it
                        .machine
                        .iter()
                        .any(|it| it.succeeded && it.detached.is_none()))
        });
        require!(
            Delete,
            runs || is_whole || has_spare,
            "{id} is deleted, and its successor does not run"
        );
        Ok(())
    }

    pub(super) fn check_recovery(&self, beside: &[&Record]) -> Verdict {
        let (id, spec, status) = (&self.record.id, &self.record.spec, &self.record.status);
        let released = self.checker.was_ordered(id, &[OrderKind::Release]);
        let succeeded = self.checker.pasts.values().flat_map(|past| &past.versions);
        let mut others = succeeded.map(|it| &**it).chain(beside.iter().copied());
        let superseded = others.any(|other| {
            other.spec.vm() == spec.vm() && other.id != *id && other.status.phase.holds_slot()
        });
        let recovered = match status.reason {
            Reason::Released => released,
            Reason::Superseded => superseded,
            _ => self.is_back(),
        };
        require!(
            Budget,
            recovered,
            "{id} gives up its slot before its node is back"
        );
        Ok(())
    }

    /// The new VMI is Ready and, if its node can be seen, that is Ready from a new boot.
    pub fn is_back(&self) -> bool {
        let status = &self.record.status;
        let rebooted = match (&status.node, self.nodes(), self.node()) {
            (Some(before), _, Some(node)) => node.ready && node.boot_id != before.boot_id,
            // It may have registered under another name.
            (Some(before), Some(nodes), None) => {
                (nodes.values()).any(|node| node.ready && node.boot_id != before.boot_id)
            }
            _ => !self.guest_just_left(),
        };
        self.new_vmi()
            .is_some_and(|vmi| vmi.ready && !vmi.terminating)
            && rebooted
    }
}
