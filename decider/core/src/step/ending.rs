//! The ways an evacuation ends without a restart, and the mark that it may leave behind.

use super::{Next, Step};
use crate::{
    record::{LeftMark, OrderKind, Phase, Reason},
    view::{Vm, Vmi},
};

impl Step<'_> {
    pub(super) fn gone(&mut self) -> Next {
        self.enter(
            Phase::Gone,
            None,
            Reason::VmRemoved,
            "the VM was stopped or removed, and Decant has nothing to bring back",
        )
    }

    /// A late success wins (invariant 3).
    pub(super) fn migrated(&mut self, vmi: &Vmi) -> Next {
        let host = vmi.host.clone().unwrap_or_default();
        if self.record.status.fallback.is_some() {
            self.enter(
                Phase::Migrated,
                None,
                Reason::LateSuccess,
                format!("the VMI migrated to {host} after all, and needs no restart"),
            )
        } else {
            self.enter(
                Phase::Migrated,
                None,
                Reason::Migrated,
                format!("the VMI migrated to {host}"),
            )
        }
    }

    pub(super) fn called_off(&self, vm: &Vm, vmi: &Vmi) -> Option<(Reason, String)> {
        let status = &self.record.status;
        if let Some(order) = status.ordered(OrderKind::Cancel) {
            Some((
                Reason::Operator,
                format!("{} cancelled it: {}", order.by, order.reason),
            ))
        } else if status.host_cordoned && self.host_cordoned() == Some(false) {
            Some((Reason::HostUncordoned, "the host was uncordoned".to_owned()))
        } else if vmi.mark.is_none() {
            Some((Reason::MarkCleared, "someone cleared the mark".to_owned()))
        } else if vmi.descheduled && !status.needs_cordon && !status.host_cordoned {
            // The descheduler's mark gets a record of its own, which restarts nothing uncordoned.
            Some((
                Reason::MarkCleared,
                "someone cleared the mark, and the descheduler has set it again".to_owned(),
            ))
        } else if vm.guest.as_ref() != Some(&self.record.spec.guest) {
            Some((
                Reason::NotOurs,
                "the VMI's labels no longer name this guest".to_owned(),
            ))
        } else {
            None
        }
    }

    pub(super) fn cancel(&mut self, (reason, message): (Reason, String), vmi: &Vmi) -> Next {
        let mark = vmi
            .mark
            .clone()
            .filter(|_| !matches!(reason, Reason::NotOurs | Reason::MarkCleared));
        self.record.status.left_mark = mark.map(|mark| LeftMark {
            mark,
            host_was_schedulable: false,
        });
        self.enter(Phase::Cancelled, None, reason, message)
    }

    /// Forgets a left mark once it has gone, or once it stands for a new drain.
    pub(super) fn note_left_mark(&mut self) {
        let vmi = self.own_vmi().filter(|vmi| !self.has_left(vmi));
        let cordoned = self.host_cordoned();
        self.record.status.left_mark.take_if(|left| {
            left.host_was_schedulable |= cordoned == Some(false);
            vmi.is_none_or(|vmi| vmi.mark.as_ref() != Some(&left.mark))
                || (left.host_was_schedulable && cordoned == Some(true))
        });
    }
}
