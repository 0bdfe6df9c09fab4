//! Draining: the node holds a slot, and its pods have until the deadline to leave.

use super::{
    Next, POST_COPY, Step, alert,
    scene::{Sight, node_ref},
    wait,
};
use crate::{
    command::{Action, NodeIntent, Target},
    machine::Remediation,
    matching::{Match, find_node},
    record::{DrainProgress, FallbackCause, Phase, Reason},
    view::{Outcome, Report, Vm, Vmi},
};

impl<'a> Step<'a> {
    pub(super) fn begin_drain(&mut self, vm: &Vm) -> Next {
        self.note_pinning(vm);
        let inherited = self
            .record
            .status
            .inherited_deadline
            .take()
            .filter(|deadline| *deadline > self.clock.now);
        let next = self.enter(
            Phase::Draining,
            Some(self.rules.drain),
            Reason::Evicting,
            "draining the node",
        );
        if inherited.is_some() {
            self.set_deadline(inherited);
        }
        next
    }

    pub(super) fn note_pinning(&mut self, vm: &Vm) {
        if let Some(preflight) = &vm.preflight {
            self.record.status.pinned = preflight.pinned.is_some();
        }
    }

    pub(super) fn draining(&mut self, vm: &Vm, vmi: &Vmi) -> Next {
        if self.only_observed().is_some() || self.bar_to_fallback().is_some() {
            // The tenant gets the node back. The drain has a whole window when it starts again.
            self.note_fallback(
                FallbackCause::DeadlineUnreadable,
                "its drain had begun".to_owned(),
            );
            self.record.status.drain = None;
            return self.enter(
                Phase::Waiting,
                None,
                Reason::Paused,
                "the drain is suspended",
            );
        }
        let deadline = self.deadline_or_fresh(self.rules.drain);
        let expired = self.clock.passed(deadline);
        // Once it is cordoned the node stays the same, whatever a tenant does to the other Nodes.
        if self.record.status.node.is_none() {
            self.find_node(vm, vmi);
        }
        let report = self.drain_report();
        if let Some(progress) = report.and_then(|report| report.drain.as_ref()) {
            self.record.status.drain = Some(progress.clone());
        }
        if vmi.post_copy {
            return alert(Reason::PostCopy, POST_COPY);
        }
        if let Some(bar) = self.bar_to_delete(vm) {
            return bar;
        }

        if report.is_some_and(|report| report.outcome == Outcome::Done) {
            let exposed = self
                .machine()
                .is_some_and(|machine| machine.remediation == Remediation::Allowed);
            if exposed && !expired {
                let trouble = self
                    .machine_trouble()
                    .map(|report| format!(": {}", report.message));
                return wait(
                    Reason::HoldingRemediation,
                    format!(
                        "the node is drained; its Machine is being marked to skip remediation{}",
                        trouble.unwrap_or_default()
                    ),
                );
            }
            return self.begin_restart(vm, vmi, "the node is drained");
        }
        let (reason, message) = self.not_drained(vm, report);
        if !expired || matches!(self.sight(), Sight::Awaited(_)) {
            wait(reason, message)
        } else if self.core.forces(&self.record) {
            self.begin_restart(vm, vmi, &format!("the drain window ran out ({message})"))
        } else {
            alert(
                Reason::DrainTimeout,
                format!("the drain window has run out, and the policy is Hold: {message}"),
            )
        }
    }

    /// The node may have rebooted or changed its address during the drain.
    pub(super) fn refresh_node(&mut self, vm: &Vm, vmi: &Vmi) {
        match self.node() {
            Some((name, node)) => self.record.status.node = Some(node_ref(name, node, vm, vmi)),
            None if self.record.status.node.is_none() => self.find_node(vm, vmi),
            None => {}
        }
    }

    fn drain_report(&self) -> Option<&'a Report> {
        let target = Target::Node(self.record.spec.guest.clone(), self.node()?.0.clone());
        self.report(&target, |action| {
            matches!(action, Action::Node(command) if matches!(command.intent, NodeIntent::Drain(..)))
        })
    }

    /// Why the node does not count as drained (invariant 5).
    fn not_drained(&self, vm: &Vm, report: Option<&Report>) -> (Reason, String) {
        let Sight::Full(guest) = self.sight() else {
            return (
                Reason::GuestAway,
                "the guest's agent is away, so its node cannot be drained".to_owned(),
            );
        };
        let Some((node, _)) = self.node() else {
            return match find_node(&self.vm_id, vm, &guest.nodes) {
                Match::Several(nodes) => (
                    Reason::NodeAmbiguous,
                    format!(
                        "{} nodes fit the VM, such as {} and {}",
                        nodes.len(),
                        nodes[0],
                        nodes[1]
                    ),
                ),
                _ => (
                    Reason::NodeNotFound,
                    "no node of the guest fits the VM".to_owned(),
                ),
            };
        };
        if let Some(report) =
            report.filter(|report| matches!(report.outcome, Outcome::Retrying | Outcome::Refused))
        {
            return (
                Reason::Evicting,
                format!("the drain of node {node} is failing: {}", report.message),
            );
        }
        let progress = report.and_then(|report| report.drain.as_ref());
        // A pod that is shutting down is listed, and is in nobody's way.
        let blocker = progress.and_then(|drain| {
            drain
                .blockers
                .iter()
                .find(|blocker| blocker.cause != "Terminating")
        });
        match (progress, blocker) {
            (Some(DrainProgress { pods_left, .. }), Some(blocker)) => {
                let by = if blocker.pdb.is_empty() {
                    blocker.cause.clone()
                } else {
                    format!("PodDisruptionBudget {}", blocker.pdb)
                };
                (
                    Reason::PodsBlocked,
                    format!(
                        "pod {} is blocked by {by}; {pods_left} left on node {node}",
                        blocker.pod
                    ),
                )
            }
            (
                Some(DrainProgress {
                    pods_left: 0,
                    volumes_left: volumes @ 1..,
                    ..
                }),
                _,
            ) => (
                Reason::VolumesAttached,
                format!("volumes still attached to node {node}: {volumes}"),
            ),
            _ => (
                Reason::Evicting,
                format!("evicting the pods of node {node}"),
            ),
        }
    }
}
