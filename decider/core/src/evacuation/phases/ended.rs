//! Ended: the ways there without a restart, and the mark that a cancelled evacuation leaves behind.

use super::Next;
use crate::{
    command::VmIntent,
    evacuation::{
        context::{Context, Running},
        desired::{self, Desired},
        record::{LeftMark, Phase, Reason},
        state::{Ended, Facts},
    },
    view::Vmi,
};

pub(super) fn end(phase: Phase, reason: Reason, message: impl Into<String>) -> Next {
    Next::End(
        Ended {
            phase,
            left_mark: None,
        },
        reason,
        message.into(),
    )
}

pub(super) fn gone() -> Next {
    end(
        Phase::Gone,
        Reason::VmRemoved,
        "the VM was stopped or removed, and Decant has nothing to bring back",
    )
}

/// A late success wins (invariant 3).
pub(super) fn migrated(facts: &Facts, vmi: &Vmi) -> Next {
    let moved = format!(
        "the VMI migrated to {}",
        vmi.host.clone().unwrap_or_default()
    );
    match facts.fallback {
        Some(_) if facts.attempts.after_drain => end(
            Phase::Migrated,
            Reason::Migrated,
            format!("{moved} after its node was drained, and needs no restart"),
        ),
        Some(_) => end(
            Phase::Migrated,
            Reason::LateSuccess,
            format!("{moved} after all, and needs no restart"),
        ),
        None => end(Phase::Migrated, Reason::Migrated, moved),
    }
}

/// An uncordon is someone's word that the drain is off, which a drain taint left behind does not undo.
fn is_cordoned(facts: &Facts, cx: &Context) -> Option<bool> {
    if facts.host_unschedulable && cx.host_by_taint {
        return Some(false);
    }
    cx.host_cordoned
}

pub(super) fn called_off(
    facts: &Facts,
    cx: &Context,
    Running { vm, vmi }: Running,
) -> Option<(Reason, String)> {
    if let Some(order) = &facts.orders.cancel {
        return Some((
            Reason::Operator,
            format!("{} cancelled it: {}", order.by, order.reason),
        ));
    }
    let (reason, message) = if facts.host_cordoned && is_cordoned(facts, cx) == Some(false) {
        (Reason::HostUncordoned, "the host was uncordoned")
    } else if facts
        .maintenance
        .iter()
        .any(|it| cx.peers.maintenance_has_let_go(it, &cx.spec.host()))
    {
        (
            Reason::MaintenanceEnded,
            "its maintenance was cancelled, or has left the host out",
        )
    } else if vmi.mark.is_none() {
        (Reason::MarkCleared, "someone cleared the mark")
    } else if vmi.descheduled && !facts.needs_cordon && !facts.host_cordoned {
        // The descheduler's mark gets a record of its own, which restarts nothing uncordoned.
        (
            Reason::MarkCleared,
            "someone cleared the mark, and the descheduler has set it again",
        )
    } else if vm.guest.as_ref() != Some(&cx.spec.guest) {
        (
            Reason::NotOurs,
            "the VMI's labels no longer name this guest",
        )
    } else {
        return None;
    };
    Some((reason, message.to_owned()))
}

pub(super) fn cancel((reason, message): (Reason, String), vmi: &Vmi) -> Next {
    let mut left_mark = None;
    if !matches!(reason, Reason::NotOurs | Reason::MarkCleared) {
        left_mark = vmi.mark.clone().map(|mark| LeftMark {
            mark,
            host_was_schedulable: false,
        });
    }
    Next::End(
        Ended {
            phase: Phase::Cancelled,
            left_mark,
        },
        reason,
        message,
    )
}

impl Ended {
    /// Forgets a left mark once it has gone, or once it stands for a new drain.
    pub(super) fn step(&mut self, facts: &mut Facts, cx: &Context) -> Next {
        let vmi = cx
            .running()
            .map(|it| it.vmi)
            .filter(|vmi| !cx.has_left(vmi));
        self.left_mark.take_if(|left| {
            // Once the old taint has gone too, a new one stands for a new drain.
            facts.host_unschedulable &= cx.host_cordoned != Some(false);
            let cordoned = is_cordoned(facts, cx);
            left.host_was_schedulable |= cordoned == Some(false);
            vmi.is_none_or(|vmi| vmi.mark.as_ref() != Some(&left.mark))
                || (left.host_was_schedulable && cordoned == Some(true))
        });
        Next::Rest
    }

    pub(super) fn desired(&self, facts: &Facts, cx: &Context) -> Desired {
        // The VMI moves before its VMIM succeeds, and deleting that VMIM would ask for an abort.
        let mut vm = desired::withdraw(facts, cx, self.phase != Phase::Migrated);
        if let (None, Some(left), None) = (&vm, &self.left_mark, cx.observed()) {
            vm = Some(VmIntent::ClearMark {
                mark: left.mark.clone(),
            });
        }
        Desired {
            vm,
            ..Desired::default()
        }
    }
}
