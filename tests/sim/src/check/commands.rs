//! Does a stored record stand behind this command, and may it be sent on what the leader knows?

use decant_core::{
    Core, GuestId, NodeName,
    command::{Action, Dispatch, NodeIntent, Target, VmCommand, VmIntent},
    machine::MachineCommand,
    record::{Phase, Record},
    view::{Outcome, Owner},
};
use jiff::Timestamp;

use super::{Case, Checker, Excuse, Verdict, require};
use crate::world::World;

impl Checker {
    pub(super) fn check_command(
        &self,
        term: usize,
        now: Timestamp,
        core: &Core,
        world: &World,
        dispatch: &Dispatch,
    ) -> Verdict {
        let (known, target) = (&self.terms[term], &dispatch.target);
        let Some(command) = &dispatch.command else {
            return Ok(());
        };
        let in_view = match target {
            Target::Vm(vm) => known.infra(&vm.infra).synced,
            Target::Node(guest, _) => known.guest(guest).synced,
            Target::Host(host) => known.infra(&host.infra).synced,
            Target::Machine(_) => true,
        };
        require!(
            PartialView,
            in_view,
            "{target:?} is commanded before its snapshot"
        );
        let record = command.evacuation.as_ref().and_then(|id| core.record(id));
        let case = record.map(|record| self.case(term, record, now));
        match (&command.action, target, case) {
            (Action::Node(it), Target::Node(guest, node), case)
                if it.intent == NodeIntent::Release =>
            {
                self.check_release(term, world, (guest, node), case)
            }
            (Action::Node(it), Target::Node(guest, node), Some(case)) => {
                case.check_node_command(guest, node, &it.intent)
            }
            (Action::Vm(it), _, Some(case)) => case.check_vm_command(it),
            (Action::Machine(it), _, Some(case)) => case.check_machine_command(it),
            (action, ..) => {
                let harmless = match action {
                    Action::Vm(it) => {
                        matches!(it.intent, VmIntent::ClearMark { .. } | VmIntent::Withdraw)
                    }
                    Action::Node(it) => {
                        it.intent == NodeIntent::Announce
                            && (it.notice.is_none() || core.maintenances().next().is_some())
                    }
                    Action::Machine(it) => matches!(
                        it,
                        MachineCommand::AllowRemediation | MachineCommand::Reattach { .. }
                    ),
                    // `outcome::roll` judges these by what they do.
                    Action::Host(_) => true,
                };
                require!(Deadlines, harmless, "no stored record asks for {action:?}");
                Ok(())
            }
        }
    }

    /// A cordon is lifted once the node is back, or when no restart is coming.
    fn check_release(
        &self,
        term: usize,
        world: &World,
        at: (&GuestId, &NodeName),
        case: Option<Case>,
    ) -> Verdict {
        let (known, (guest, name)) = (&self.terms[term], at);
        let node = known.nodes(guest).and_then(|nodes| nodes.get(name));
        let Some((node, cordon)) = node.and_then(|node| Some((node, node.cordon.as_ref()?))) else {
            require!(Undo, false, "node {name} has no cordon of ours to lift");
            return Ok(());
        };
        let Some(case) = case else { return Ok(()) };
        let (id, spec, status) = (&case.record.id, &case.record.spec, &case.record.status);
        require!(
            Tenants,
            spec.guest == *guest,
            "{id} is acted on for {guest}"
        );
        let own = status.node.as_ref().is_some_and(|it| it.name == *name);
        if !own || self.excuses.allow(Excuse::OutOfReach, !case.is_granted()) {
            return Ok(());
        }
        let was_back = status
            .restart
            .as_ref()
            .is_some_and(|it| it.back_at.is_some());
        let rebooted = node.ready && node.boot_id != cordon.boot_id;
        let may = match status.phase {
            Phase::Draining => status.awaiting_successor,
            Phase::Restarting => was_back,
            Phase::Restarted => rebooted || case.owner() != Some(Owner::Active) || was_back,
            _ => true,
        };
        // Once a Node no longer names its VM, nothing tells Decant to wait for that VM.
        let orphaned = !case.record.is_active() && case.vm().is_none_or(|vm| vm.guest.is_none());
        let forged = world
            .find_guest(guest)
            .is_some_and(|it| world.has_false_nodes(it));
        require!(
            Undo,
            may || self.excuses.allow(Excuse::OutOfReach, orphaned)
                || self
                    .excuses
                    .allow(Excuse::FalseNodes, forged && !case.record.is_active()),
            "{id} lifts its cordon too early"
        );
        Ok(())
    }
}

impl Case<'_> {
    /// Whether the store has really held a version of the record that `is` picks.
    fn was_stored(&self, is: impl FnMut(&Record) -> bool) -> bool {
        self.checker.versions(&self.record.id).rev().any(is)
    }

    fn check_vm_command(&self, command: &VmCommand) -> Verdict {
        let (id, spec, status) = (&self.record.id, &self.record.spec, &self.record.status);
        require!(
            OneWay,
            (&command.vmi, &command.host) == (&spec.vmi.uid, &spec.host),
            "{id} commands another VMI or host than its own"
        );
        match command.intent {
            VmIntent::Migrate => {
                require!(
                    OneWay,
                    status.fallback.is_none() || status.last_migration.is_some(),
                    "{id} migrates after its fallback"
                );
                let submitted = self.was_stored(|it| {
                    (it.status.phase == Phase::Submitted || it.status.last_migration.is_some())
                        && it.status.deadline().is_some()
                        && it.status.migration == command.migration
                });
                require!(
                    Deadlines,
                    submitted,
                    "{id} migrates before its deadline is stored"
                );
                require!(
                    Restraint,
                    !self.is_observed(),
                    "{id} migrates, and is only observed"
                );
            }
            VmIntent::Restart { forced } => {
                let decided = self.was_stored(|it| it.status.phase == Phase::Restarting);
                require!(Deadlines, decided, "{id} deletes before that is stored");
                require!(
                    Delete,
                    !forced || self.is_forced(),
                    "nobody has forced {id}"
                );
            }
            VmIntent::ClearMark { .. } => {
                require!(
                    Restraint,
                    !self.is_observed(),
                    "{id} clears a mark, and is only observed"
                );
                require!(
                    Undo,
                    status.phase == Phase::Cancelled,
                    "{id} clears a mark too early"
                );
            }
            VmIntent::Withdraw | VmIntent::Confirm => {}
        }
        require!(
            OneWay,
            !self.in_post_copy() || command.intent == VmIntent::Migrate,
            "{id} disturbs a migration in post-copy"
        );
        Ok(())
    }

    fn check_node_command(&self, guest: &GuestId, name: &NodeName, intent: &NodeIntent) -> Verdict {
        let (id, status) = (&self.record.id, &self.record.status);
        let granted = self.record.spec.guest == *guest && self.is_granted();
        require!(Tenants, granted, "{id} reaches into {guest}");
        let own = status.node.as_ref().is_some_and(|node| node.name == *name);
        require!(Identity, own, "{id} commands {name}, which is not its node");
        match intent {
            NodeIntent::Announce | NodeIntent::Release => return Ok(()),
            NodeIntent::Adopt(_) => {
                require!(
                    Undo,
                    status.taken_over,
                    "{id} adopts a cordon that is not CAPK's"
                );
                return Ok(());
            }
            NodeIntent::Drain(..) | NodeIntent::Cordon(_) => {}
        }
        require!(
            PartialView,
            !self.is_blind(),
            "{id} cordons without a view of its VM"
        );
        require!(
            MigrateFirst,
            status.fallback.is_some(),
            "{id} cordons before its fallback"
        );
        let has_slot =
            status.phase.holds_slot() && self.was_stored(|it| it.status.phase.holds_slot());
        require!(Budget, has_slot, "{id} cordons without a slot");
        if let NodeIntent::Drain(_, window) = intent {
            let stored = self.was_stored(|it| {
                (it.status.phase, it.status.deadline()) == (Phase::Draining, Some(window.deadline))
            });
            require!(
                Deadlines,
                stored,
                "{id} drains to a deadline that is not stored"
            );
            let may_force = !self.terms.holds
                || self.is_forced()
                || self.checker.rolls.had_emergency(&self.record.spec.host());
            require!(
                Delete,
                may_force || !window.force,
                "{id} overrides PDBs under Hold"
            );
        }
        Ok(())
    }

    /// A Machine's delete has no precondition on the VMI, so the fresh read comes just before it.
    fn check_machine_command(&self, command: &MachineCommand) -> Verdict {
        let id = &self.record.id;
        require!(
            Tenants,
            self.is_granted(),
            "{id} reaches a Machine of another tenant"
        );
        if self.machine().is_some_and(|it| it.deleting) {
            // A delete then only keeps Cluster API from draining the node.
            let ours = self
                .record
                .status
                .restart
                .iter()
                .any(|it| it.replacement.is_some());
            let skips = matches!(command, MachineCommand::Delete { .. });
            require!(
                Delete,
                !skips || ours || self.is_forced(),
                "{id} cuts Cluster API's drain short"
            );
        } else if let MachineCommand::Delete { .. } = command {
            let decided = self.was_stored(|it| it.status.phase == Phase::Restarting);
            require!(
                Deadlines,
                decided,
                "{id} deletes a Machine before that is stored"
            );
            let confirmed = self.vm_outcome() == Some(Outcome::Done);
            require!(
                Delete,
                confirmed,
                "{id} deletes a Machine without a fresh read of its VMI"
            );
            require!(
                OneWay,
                !self.has_left(),
                "{id} deletes a Machine whose VMI has left"
            );
        }
        Ok(())
    }
}
