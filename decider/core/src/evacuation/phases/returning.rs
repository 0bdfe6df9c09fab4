//! Returning: the VMI is gone. Only a node that is known to be back frees the slot.

use decant_guards::fault;

use super::{Next, ended};
use crate::{
    clock::after,
    evacuation::{
        context::{Context, Interest, Visibility},
        desired::{self, Desired},
        record::{Phase, Reason, Replacement},
        state::{Facts, Returning},
        wait::Wait,
    },
    view::{Node, Owner, Report, Vm},
};

/// The node that is back, or `None` if its VMI is Ready and there is no node to look at.
type Back<'a> = Result<Option<&'a Node>, Wait>;

impl Returning {
    pub(super) fn step(&mut self, facts: &mut Facts, cx: &Context) -> Next {
        let replacing = self.takedown.replacement.is_some();
        let done = if replacing {
            Phase::Replaced
        } else {
            Phase::Restarted
        };
        // The order frees the slot at once. The record goes on until the VM has been started again.
        let started = replacing
            || self.new_vmi.is_some()
            || (cx.vm.is_some_and(|vm| vm.vmi.is_some()) && cx.running().is_none())
            || cx.vm_report(|_| true).is_some_and(Report::is_done);
        if started && let Some(order) = &facts.orders.release {
            return ended::end(
                done,
                Reason::Released,
                format!("{} released its slot: {}", order.by, order.reason),
            );
        }
        if cx.peers.is_superseded(cx.spec) {
            return ended::end(
                done,
                Reason::Superseded,
                "a later evacuation of the VM has taken over its slot",
            );
        }
        // Someone else took the VMI down first, so its Machine is never confirmed for deletion. Our
        // own delete also stops the VM, and may show there first.
        let active = cx.vm.filter(|vm| vm.owner == Owner::Active);
        if replacing
            && !self.takedown.machine_is_deleted(cx)
            && (active.is_some() || self.takedown.window_has_ended(cx))
        {
            return ended::gone();
        }
        let back = match (&mut self.takedown.replacement, active) {
            (Some(replacement), _) => replaced(replacement, cx),
            (None, Some(vm)) => self.restarted(facts, cx, vm),
            (None, None) => return ended::gone(),
        };
        match back {
            Ok(None) => ended::end(
                done,
                Reason::Unverified,
                "the new VMI is Ready; its node could not be checked",
            ),
            Ok(Some(node)) => self.settle(cx, node).unwrap_or_else(|| {
                ended::end(
                    done,
                    Reason::Recovered,
                    "the node is back, Ready and schedulable",
                )
            }),
            Err(wait) => {
                self.steady_since = None;
                self.catching_up = false;
                let pinned_down =
                    facts.pinned && cx.host_cordoned == Some(true) && cx.running().is_none();
                if pinned_down && matches!(wait, Wait::AwaitingVm(_)) {
                    // Its return window starts when it can return.
                    self.takedown.deadline = None;
                    return Next::Stay(Wait::AwaitingHost);
                }
                self.takedown.wait(cx, wait)
            }
        }
    }

    fn restarted<'a>(&mut self, facts: &Facts, cx: &Context<'a>, vm: &Vm) -> Back<'a> {
        let Some(vmi) = vm.vmi.as_ref().filter(|vmi| vmi.uid != cx.spec.vmi.uid) else {
            return Err(Wait::AwaitingVm(match cx.vm_report(|_| true) {
                Some(report) if report.is_failing() => {
                    format!("the VM could not be started yet: {}", report.message)
                }
                _ => "the VMI is deleted; waiting for a new one".to_owned(),
            }));
        };
        self.new_vmi.get_or_insert_with(|| vmi.uid.clone());
        if !vm.is_up() {
            return Err(Wait::AwaitingVm("the new VMI is not Ready".to_owned()));
        }
        let before = match (cx.visibility(), &facts.node) {
            (Visibility::Awaited(_), _) => {
                return Err(Wait::AwaitingNode(
                    "waiting a little for the guest's agent".to_owned(),
                ));
            }
            (Visibility::Full, Some(before)) => before,
            (Visibility::Full | Visibility::Away, _) => return Ok(None),
        };
        let matched = || Some(cx.guest.node_of(&cx.vm_id)?.1);
        let lack = match cx.guest.nodes.get(&before.name).or_else(matched) {
            None => "has not registered again",
            // A Node keeps its Ready condition for a while after its VM has stopped.
            Some(node) if node.boot_id == before.boot_id && !fault!("stale-ready-is-back") => {
                "has not reported a new boot"
            }
            Some(node) if !node.ready => "is not Ready",
            Some(node) if before.address_matched && !node.shares_address(vmi) => {
                "does not have the new VMI's address"
            }
            Some(node) => return Ok(Some(node)),
        };
        Err(Wait::AwaitingNode(format!("node {} {lack}", before.name)))
    }

    /// What is still awaited of a node that is back.
    fn settle(&mut self, cx: &Context, node: &Node) -> Option<Next> {
        let now = cx.now();
        self.back_at.get_or_insert(now);
        let settled = after(*self.steady_since.get_or_insert(now), cx.rules.settle);
        if node
            .cordon
            .as_ref()
            .is_some_and(|cordon| cordon.evacuation == *cx.id)
        {
            self.catching_up = node.held;
            return Some(self.takedown.wait(cx, Wait::Uncordoning));
        }
        let hold_ends = node
            .held
            .then(|| after(*self.held_since.get_or_insert(now), cx.rules.max_hold));
        let hold_ends = hold_ends.filter(|end| !cx.clock.passed(*end));
        self.catching_up = hold_ends.is_some();
        let (end, wait) = match hold_ends {
            Some(end) => (end, Wait::HeldAfterRestart(end)),
            None if cx.clock.passed(settled) => return None,
            None => (settled, Wait::Settling),
        };
        // The return window is not shortened: the node may yet fall away again.
        self.takedown.deadline = self.takedown.deadline.max(Some(end));
        Some(Next::Stay(wait))
    }

    pub(super) fn desired(&self, facts: &Facts, cx: &Context) -> Desired {
        let mut desired = Desired::default();
        if self.back_at.is_none() && !fault!("cordon-lifted-early") {
            desired = self.takedown.desired(facts, cx);
        }
        desired.vm = desired::withdraw(facts, cx, true);
        desired
    }
}

/// Looks for a newer Machine of the pool that serves, and claims it.
fn replaced<'a>(replacement: &mut Replacement, cx: &Context<'a>) -> Back<'a> {
    if cx.vm.is_some_and(|vm| vm.vmi.is_some()) {
        return Err(Wait::AwaitingVm(
            "Cluster API is deleting the Machine".to_owned(),
        ));
    }
    cx.interest.set(Some(Interest::Any));
    let (guest, visibility) = (cx.guest, cx.visibility());
    let newer = guest.pools.get(&replacement.pool).rev();
    let newer = newer
        .take_while(|(created, _)| *created > replacement.newer_than)
        .map(|(_, id)| id);
    let serving = newer
        .filter(|id| !guest.machines[*id].deleting)
        .filter_map(|id| {
            let vm = guest
                .vms_by_machine
                .get(id)
                .find(|vm| guest.members[*vm].vm.is_up())?;
            let node = match visibility {
                Visibility::Full => Some(guest.node_of(vm).filter(|(_, node)| node.ready)?.1),
                Visibility::Awaited(_) => return None,
                Visibility::Away => None,
            };
            (!cx.peers.is_claimed(id, cx.id) || fault!("share-a-successor")).then_some((id, node))
        });
    let Some((machine, node)) = serving.min_by_key(|(id, _)| *id) else {
        return Err(Wait::AwaitingNode(format!(
            "no new Machine of {} has a Ready node",
            replacement.pool
        )));
    };
    replacement.by = Some(machine.name.to_string());
    Ok(node)
}
