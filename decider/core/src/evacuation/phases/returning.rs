//! Returning: the VMI is gone. Only a node that is known to be back frees the slot.

use decant_guards::fault;
use jiff::SignedDuration;

use super::{Next, deleting, ended};
use crate::{
    clock::after,
    evacuation::{
        context::{Context, Interest, Visibility},
        desired::{self, Desired},
        record::{Override, Phase, Reason, Replacement},
        state::{Facts, Returning},
        successor::{self, Back},
        wait::{Wait, because, held_by},
    },
    view::{Node, Owner, Report, Vm},
};

/// KubeadmControlPlane spends 10 s on each try to reach a dead member, so a Machine's etcd conditions
/// can stay true all through a quick restart. After this long they speak of the new boot.
const ETCD_REPORT_LAG: SignedDuration = SignedDuration::from_secs(30);

impl Returning {
    pub(super) fn step(&mut self, facts: &mut Facts, cx: &Context) -> Next {
        let takedown = &mut self.takedown;
        // A record of 0.1 names no Machine for a restart.
        takedown.machine = takedown.machine.take().or_else(|| deleting::machine_of(cx));
        let replaced = takedown.machine_is_deleted(cx);
        let active = cx.vm.is_some_and(|vm| vm.owner == Owner::Active);
        if takedown.replacing
            && !replaced
            && (active || takedown.deadline.is_some_and(|it| cx.clock.passed(it)))
        {
            // Someone else took the VMI down first, so its Machine is never confirmed for deletion.
            // Our own delete also stops the VM, and may show there first.
            return ended::gone();
        }
        let done = if takedown.replacing || replaced {
            Phase::Replaced
        } else {
            Phase::Restarted
        };
        // The order frees the slot at once. The record goes on until the VM has been started again.
        let startable = !takedown.replacing && active;
        let started = self.new_vmi.is_some()
            || (cx.vm.is_some_and(|vm| vm.vmi.is_some()) && cx.running().is_none())
            || cx.vm_report(|_| true).is_some_and(Report::is_done);
        if (started || !startable)
            && let Some(order) = &facts.orders.release
        {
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
        let back = match (&mut takedown.machine, cx.vm) {
            (Some(machine), _) if replaced || takedown.replacing => replaced_by(machine, cx),
            (_, Some(vm)) if vm.owner == Owner::Active => self.restarted(facts, cx, vm),
            _ if fault!("removed-vm-frees-slot") => return ended::gone(),
            (Some(_), _) => Err(Wait::AwaitingVm(
                "someone else has stopped or removed the VM, and its Machine is still there"
                    .to_owned(),
            )),
            // Its owner wants it down, so the guest should have one node less.
            (None, Some(vm)) if !vm.deleted => return ended::gone(),
            (None, _) if is_made_up_for(takedown.nodes_before, cx) => return ended::gone(),
            (None, _) => Err(Wait::AwaitingNode(
                "someone else has removed the VM, and the guest has no new node in its place"
                    .to_owned(),
            )),
        };
        match back {
            Ok(Back::Unverified) => ended::end(
                done,
                Reason::Unverified,
                "the new VMI is Ready; its node could not be checked",
            ),
            Ok(Back::NotNeeded(why)) => ended::end(done, Reason::Recovered, why),
            Ok(Back::Node(node)) => self.settle(facts, cx, node).unwrap_or_else(|| {
                let message = if replaced && !self.takedown.replacing {
                    "someone else deleted the Machine, and its successor's node is Ready"
                } else {
                    "the node is back, Ready and schedulable"
                };
                ended::end(done, Reason::Recovered, message)
            }),
            Err(wait) => self.keep_waiting(facts, cx, wait),
        }
    }

    fn keep_waiting(&mut self, facts: &mut Facts, cx: &Context, wait: Wait) -> Next {
        self.steady_since = None;
        self.catching_up = false;
        let pinned_down = facts.pinned && cx.host_cordoned == Some(true) && cx.running().is_none();
        let wait = match wait {
            Wait::AwaitingVm(_) | Wait::Unschedulable(_) if pinned_down => Wait::AwaitingHost,
            Wait::Unschedulable(_) => wait,
            _ => return self.takedown.wait(facts, cx, wait),
        };
        self.takedown.stop_window();
        Next::Stay(wait)
    }

    fn restarted<'a>(
        &mut self,
        facts: &Facts,
        cx: &Context<'a>,
        vm: &Vm,
    ) -> Result<Back<'a>, Wait> {
        let Some(vmi) = vm.vmi.as_ref().filter(|vmi| vmi.uid != cx.spec.vmi.uid) else {
            return Err(Wait::AwaitingVm(match cx.vm_report(|_| true) {
                Some(report) if report.is_failing() => {
                    format!("the VM could not be started yet: {}", report.message)
                }
                _ if vm.vmi.is_some() => "the VMI is shutting down".to_owned(),
                _ => format!(
                    "the VMI is deleted; waiting for a new one{}",
                    because(&vm.trouble)
                ),
            }));
        };
        self.new_vmi.get_or_insert_with(|| vmi.uid.clone());
        if let Some(lack) = vmi
            .unschedulable
            .clone()
            .filter(|_| !fault!("unschedulable-is-overdue"))
        {
            return Err(Wait::Unschedulable(lack));
        }
        if !vm.is_up() {
            return Err(Wait::AwaitingVm(format!(
                "the new VMI is not Ready{}",
                because(&vm.trouble)
            )));
        }
        let before = match (cx.visibility(), &facts.node) {
            (Visibility::Awaited(_), _) => {
                return Err(Wait::AwaitingNode(
                    "waiting a little for the guest's agent".to_owned(),
                ));
            }
            (Visibility::Full, Some(before)) => before,
            (Visibility::Full | Visibility::Away, _) => return Ok(Back::Unverified),
        };
        let matched = || Some(cx.guest.node_of(&cx.vm_id)?.1);
        let lack = match cx.guest.nodes.get(&before.name).or_else(matched) {
            None => "has not registered again",
            // A Node keeps its Ready condition for a while after its VM has stopped.
            Some(node) if node.boot_id == before.boot_id && !fault!("stale-ready-is-back") => {
                "has not reported a new boot"
            }
            Some(node) if !node.ready => &format!("is not Ready{}", because(&node.trouble)),
            Some(node) if before.address_matched && !node.shares_address(vmi) => {
                "does not have the new VMI's address"
            }
            Some(_) if cx.machine().is_some_and(|it| !cx.guest.etcd_is_well(it)) => {
                "has no healthy etcd member"
            }
            Some(node) => return Ok(Back::Node(node)),
        };
        Err(Wait::AwaitingNode(format!("node {} {lack}", before.name)))
    }

    /// What is still awaited of a node that is back.
    fn settle(&mut self, facts: &mut Facts, cx: &Context, node: &Node) -> Option<Next> {
        let now = cx.now();
        self.back_at.get_or_insert(now);
        let mut settle = cx.rules.settle;
        if cx
            .machine()
            .is_some_and(|it| it.etcd_healthy.is_some() && !it.deleting)
        {
            settle = settle.max(ETCD_REPORT_LAG);
        }
        let settled = after(*self.steady_since.get_or_insert(now), settle);
        if node
            .cordon
            .as_ref()
            .is_some_and(|cordon| cordon.evacuation == *cx.id)
        {
            self.catching_up = node.held;
            let wait = Wait::Uncordoning(cx.node_trouble(&facts.node));
            return Some(self.takedown.wait(facts, cx, wait));
        }
        let hold_ends = node
            .held
            .then(|| after(*self.held_since.get_or_insert(now), cx.rules.max_hold));
        let mut hold_ends = hold_ends.filter(|end| !cx.clock.passed(*end));
        if hold_ends.take_if(|_| cx.emergency().is_some()).is_some() {
            facts.note_override(Override::Hold);
        }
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

fn replaced_by<'a>(replacement: &mut Replacement, cx: &Context<'a>) -> Result<Back<'a>, Wait> {
    if cx.vm.is_some_and(|vm| vm.vmi.is_some()) {
        let hooks = cx.named_machine.map_or(String::new(), |it| {
            held_by(&it.hooks) + &because(&it.trouble)
        });
        return Err(Wait::AwaitingVm(format!(
            "Cluster API is deleting the Machine{hooks}"
        )));
    }
    successor::find(replacement, cx).map_err(Wait::AwaitingNode)
}

/// The guest has as many nodes as before without this one, or has gone altogether.
fn is_made_up_for(nodes_before: u32, cx: &Context) -> bool {
    let budget = cx.budget(Interest::Any);
    let nodes = (budget.size - budget.others_down).saturating_sub(1);
    let was_no_node = nodes_before == 0 || !cx.granted;
    // Its Machine had gone before the delete was decided, so the record names no pool.
    let mut pools = cx.guest.replicas.iter();
    let pools_are_whole = cx.spec.machine.is_some()
        && pools.len() > 0
        && pools.all(|(pool, replicas)| budget.serving_in(cx.guest, pool) >= *replicas);
    was_no_node
        || pools_are_whole
        || cx.guest.members.is_empty()
        || (cx.sees_guest() && nodes >= nodes_before as usize)
}
