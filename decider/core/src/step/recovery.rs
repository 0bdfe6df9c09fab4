//! Checking that a restarted or replaced node is really back.

use super::{
    Next, Step,
    scene::{Sight, shares_address},
    wait,
};
use crate::{
    clock::after,
    matching::find_node,
    record::{Reason, Replacement},
    view::{Node, Outcome, Vm},
};

/// How far the node has come back.
pub(super) enum Return<'a> {
    Not(Reason, String),
    /// Its VMI is Ready, and there is no node to look at.
    Unverified,
    Back(&'a Node),
}

impl<'a> Step<'a> {
    pub(super) fn restarted(&mut self, vm: &'a Vm) -> Return<'a> {
        let Some(vmi) = vm
            .vmi
            .as_ref()
            .filter(|vmi| vmi.uid != self.record.spec.vmi.uid)
        else {
            let message = match self.vm_report(|_| true) {
                Some(report) if matches!(report.outcome, Outcome::Retrying | Outcome::Refused) => {
                    format!("the VM could not be started yet: {}", report.message)
                }
                _ => "the VMI is deleted; waiting for a new one".to_owned(),
            };
            return Return::Not(Reason::AwaitingVm, message);
        };
        self.restart()
            .new_vmi
            .get_or_insert_with(|| vmi.uid.clone());
        if !vm.is_up() {
            return Return::Not(Reason::AwaitingVm, "the new VMI is not Ready".to_owned());
        }
        let not = |message: String| Return::Not(Reason::AwaitingNode, message);
        let (guest, before) = match (self.sight(), &self.record.status.node) {
            (Sight::Awaited(_), _) => {
                return not("waiting a little for the guest's agent".to_owned());
            }
            (Sight::Full(guest), Some(before)) => (guest, before),
            _ => return Return::Unverified,
        };
        let found = self
            .node()
            .or_else(|| find_node(&self.vm_id, vm, &guest.nodes).one());
        let name = &before.name;
        match found {
            None => not(format!("node {name} has not registered again")),
            // A Node keeps its Ready condition for a while after its VM has stopped.
            Some((_, node)) if node.boot_id == before.boot_id => {
                not(format!("node {name} has not reported a new boot"))
            }
            Some((_, node)) if !node.ready => not(format!("node {name} is not Ready")),
            Some((_, node)) if before.address_matched && !shares_address(node, vmi) => {
                not(format!("node {name} does not have the new VMI's address"))
            }
            Some((_, node)) => Return::Back(node),
        }
    }

    pub(super) fn replaced(&mut self, replacement: &Replacement) -> Return<'a> {
        if self.vm.is_some_and(|vm| vm.vmi.is_some()) {
            return Return::Not(
                Reason::AwaitingVm,
                "Cluster API is deleting the Machine".to_owned(),
            );
        }
        let (core, guest) = (self.core, &self.record.spec.guest);
        let claimed = |name: &str| {
            core.ledger
                .of_guest(guest)
                .flat_map(|entry| entry.versions())
                .any(|record| {
                    let replacement = record
                        .status
                        .restart
                        .as_ref()
                        .and_then(|restart| restart.replacement.as_ref());
                    record.id != self.record.id
                        && replacement.is_some_and(|it| it.by.as_deref() == Some(name))
                })
        };
        let sight = self.sight();
        let found = self
            .pool(&replacement.pool)
            .filter(|(id, machine)| {
                machine.created > replacement.newer_than && !machine.deleting && !claimed(&id.name)
            })
            .find_map(|(machine, _)| {
                let mut vms = core
                    .fleet
                    .vms_by_machine
                    .get(machine)
                    .filter(|id| core.admits(guest, id));
                let (id, vm) = vms.find_map(|id| {
                    core.fleet
                        .vms
                        .get_key_value(id)
                        .filter(|(_, vm)| vm.is_up())
                })?;
                match sight {
                    Sight::Full(guest) => {
                        let (_, node) = find_node(id, vm, &guest.nodes).one()?;
                        node.ready.then_some((machine, Return::Back(node)))
                    }
                    Sight::Awaited(_) => None,
                    Sight::Away => Some((machine, Return::Unverified)),
                }
            });
        let Some((machine, state)) = found else {
            return Return::Not(
                Reason::AwaitingNode,
                format!("no new Machine of {} has a Ready node", replacement.pool),
            );
        };
        self.restart().replacement = Some(Replacement {
            by: Some(machine.name.to_string()),
            ..replacement.clone()
        });
        state
    }

    /// What is still awaited of a node that is back.
    pub(super) fn back(&mut self, node: &Node) -> Option<Next> {
        let now = self.clock.now;
        let restart = self.restart();
        restart.back_at.get_or_insert(now);
        let steady_since = *restart.steady_since.get_or_insert(now);
        if node
            .cordon
            .as_ref()
            .is_some_and(|cordon| cordon.evacuation == self.record.id)
        {
            self.restart().catching_up = node.held;
            return Some(self.within_return_window(
                Reason::Uncordoning,
                "the node is back; lifting the cordon".to_owned(),
            ));
        }
        let settled = after(steady_since, self.rules.settle);
        let hold_ends = node.held.then(|| {
            after(
                *self.record.status.held_since.get_or_insert(now),
                self.rules.max_hold,
            )
        });
        let hold_ends = hold_ends.filter(|end| !self.clock.passed(*end));
        self.restart().catching_up = hold_ends.is_some();
        // The return window stays as it is: the node may yet fall away again.
        if let Some(end) = hold_ends {
            let message = format!(
                "the tenant holds the restarted node, which delays the guest's next restart until {} at most",
                crate::clock::show(end)
            );
            return Some(self.awaiting_until(end, Reason::Held, message));
        }
        (!self.clock.passed(settled)).then(|| {
            self.awaiting_until(
                settled,
                Reason::Settling,
                "the node is back, and must stay Ready for the settle time".to_owned(),
            )
        })
    }

    fn awaiting_until(&mut self, end: jiff::Timestamp, reason: Reason, message: String) -> Next {
        self.set_deadline(self.record.status.deadline().max(Some(end)));
        wait(reason, message)
    }
}
