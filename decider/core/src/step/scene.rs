//! What a step may know of the world around its evacuation.

use jiff::Timestamp;

use super::{Next, Step, alert, wait};
use crate::{
    NodeName,
    clock::after,
    command::{Action, Target},
    fleet::Guest,
    machine::Machine,
    matching::find_node,
    policy::FallbackMode,
    record::{Method, NodeRef, Reason},
    view::{Node, Outcome, Owner, Report, Vm, Vmi},
};

/// How much of the guest can be seen. One that is away is never taken for an empty one.
pub(super) enum Sight<'a> {
    Full(&'a Guest),
    /// Its agent has until then to send a snapshot.
    Awaited(Timestamp),
    Away,
}

impl<'a> Step<'a> {
    pub(super) fn host_cordoned(&self) -> Option<bool> {
        self.core.fleet.is_cordoned(&self.record.spec.host())
    }

    pub(super) fn is_granted(&self) -> bool {
        self.core.admits(&self.record.spec.guest, &self.vm_id)
    }

    pub(super) fn sight(&self) -> Sight<'a> {
        let (fleet, guest) = (&self.core.fleet, &self.record.spec.guest);
        if !self.is_granted() {
            return Sight::Away;
        }
        if let Some(guest) = fleet.synced_guest(guest) {
            return Sight::Full(guest);
        }
        // After an outage of the decider's own network the infra actuator may be the first back.
        let since = fleet
            .guest_presence(guest)
            .since
            .max(fleet.infra_presence(&self.vm_id.infra).since);
        let until = after(since, self.core.settings.agent_grace);
        if self.clock.passed(until) {
            Sight::Away
        } else {
            Sight::Awaited(until)
        }
    }

    /// The node that the record names, if it is in view.
    pub(super) fn node(&self) -> Option<(&'a NodeName, &'a Node)> {
        let Sight::Full(guest) = self.sight() else {
            return None;
        };
        guest
            .nodes
            .get_key_value(&self.record.status.node.as_ref()?.name)
    }

    /// Looks for the VM's node anew, and notes how it is before the restart.
    pub(super) fn find_node(&mut self, vm: &Vm, vmi: &Vmi) {
        if let Sight::Full(guest) = self.sight() {
            let found = find_node(&self.vm_id, vm, &guest.nodes).one();
            self.record.status.node = found.map(|(name, node)| node_ref(name, node, vm, vmi));
        }
    }

    pub(super) fn machine(&self) -> Option<&'a Machine> {
        let machine = self.core.fleet.machine_of(&self.record.spec)?;
        (self.is_granted() && machine.guest == self.record.spec.guest).then_some(machine)
    }

    /// The report on this evacuation's command for `target`, if that command is one that `is` picks.
    pub(super) fn report(
        &self,
        target: &Target,
        is: impl FnOnce(&Action) -> bool,
    ) -> Option<&'a Report> {
        let issued = self.core.commands.get(target)?;
        let ours = issued.command.evacuation.as_ref() == Some(&self.record.id);
        issued
            .report
            .as_ref()
            .filter(|_| ours && is(&issued.command.action))
    }

    /// Why nothing may be done about this VM, if that is so.
    pub(super) fn only_observed(&self) -> Option<Reason> {
        self.core.only_observed(&self.record.spec)
    }

    /// How the node would be brought back.
    pub(super) fn method(&self, vm: &Vm) -> Method {
        let wanted = match self.rules.fallback {
            FallbackMode::Auto => vm.needs_new_machine(),
            FallbackMode::Restart => false,
            FallbackMode::Replace => true,
        };
        // A Machine that is being deleted has its successor already, which we could not tell apart.
        let possible = self
            .machine()
            .is_some_and(|machine| machine.pool.is_some() && !machine.deleting);
        if wanted && possible {
            Method::Replace
        } else {
            Method::Restart
        }
    }

    /// Whether a VMI that has finished by itself leaves a node that only a replacement brings back.
    pub(super) fn awaits_new_machine(&self, vm: &Vm, vmi: &Vmi) -> bool {
        !vmi.terminating
            && !vmi.post_copy
            && vm.owner == Owner::Active
            && vm.needs_new_machine()
            && self.method(vm) == Method::Replace
            && self.only_observed().is_none()
    }

    /// The report on this evacuation's command for its Machine, if that command is failing.
    pub(super) fn machine_trouble(&self) -> Option<&'a Report> {
        self.report(&Target::Machine(self.record.spec.machine()?), |_| true)
            .filter(|report| matches!(report.outcome, Outcome::Retrying | Outcome::Refused))
    }

    /// What keeps the VMI from being deleted however well its node is drained (invariant 4).
    pub(super) fn bar_to_delete(&self, vm: &Vm) -> Option<Next> {
        if vm.owner == Owner::Stopping || self.machine().is_some_and(|machine| machine.deleting) {
            return Some(wait(
                Reason::VmStopping,
                "someone else is stopping or deleting the VM",
            ));
        }
        if self.record.status.is_forced() {
            return None;
        }
        if vm.owner == Owner::None {
            return Some(alert(
                Reason::NoVm,
                "no VirtualMachine owns the VMI, so nothing would bring it back",
            ));
        }
        let Some(preflight) = &vm.preflight else {
            return Some(wait(
                Reason::CheckingWayBack,
                "the infra actuator is checking that the VM would come back",
            ));
        };
        let replacing = self.method(vm) == Method::Replace;
        let problem = preflight
            .disk_problems
            .iter()
            .find(|problem| !problem.plan_only && (problem.on_restart || replacing))?;
        Some(alert(
            Reason::DisksMissing,
            format!("the VM would not come back: {}", problem.message),
        ))
    }

    pub(super) fn paused(&self) -> Option<Next> {
        let order = self.core.pause(&self.vm_id.infra)?;
        let message = format!("{} paused this infra cluster: {}", order.by, order.reason);
        Some(wait(Reason::Paused, message))
    }

    /// What keeps a fallback from going on at all, whatever its guest looks like.
    pub(super) fn bar_to_fallback(&self) -> Option<Next> {
        if self.record.status.is_forced() {
            return None;
        }
        if let Some(paused) = self.paused() {
            return Some(paused);
        }
        if let Some(problem) = &self.rules.invalid {
            return Some(alert(Reason::PolicyInvalid, problem));
        }
        (!self.is_granted()).then(|| {
            let (guest, vm) = (&self.record.spec.guest, &self.vm_id);
            let message = format!(
                "no policy lets VMs in namespace {} of infra cluster {} be nodes of {guest}",
                vm.namespace, vm.infra
            );
            alert(Reason::NotGranted, message)
        })
    }
}

pub(super) fn node_ref(name: &NodeName, node: &Node, vm: &Vm, vmi: &Vmi) -> NodeRef {
    NodeRef {
        name: name.clone(),
        boot_id: node.boot_id.clone(),
        control_plane: vm.control_plane || node.control_plane,
        address_matched: shares_address(node, vmi),
    }
}

pub(super) fn shares_address(node: &Node, vmi: &Vmi) -> bool {
    node.addresses
        .iter()
        .any(|address| vmi.addresses.contains(address))
}
