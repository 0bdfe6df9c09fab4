//! Restarting: from the delete until the node is known to be back, which alone frees its slot.

use super::{Next, POST_COPY, Step, alert, recovery::Return, wait};
use crate::{
    command::{Action, Target, VmIntent},
    machine::MachineId,
    record::{Method, OrderKind, Phase, Reason, Replacement, Restart},
    view::{Outcome, Owner, Report, Vm, Vmi},
};

impl<'a> Step<'a> {
    pub(super) fn begin_restart(&mut self, vm: &Vm, vmi: &Vmi, why: &str) -> Next {
        self.refresh_node(vm, vmi);
        self.note_pinning(vm);
        let method = self.method(vm);
        let replacement = (method == Method::Replace)
            .then(|| self.replacement())
            .flatten();
        self.record.status.held_since = None;
        self.record.status.restart = Some(Restart {
            method,
            replacement,
            control_plane: vm.control_plane,
            ..Restart::default()
        });
        let what = if method == Method::Replace {
            "Machine"
        } else {
            "VMI"
        };
        self.enter(
            Phase::Restarting,
            Some(self.rules.r#return),
            Reason::Deleting,
            format!("{why}; deleting the {what}"),
        )
    }

    fn replacement(&self) -> Option<Replacement> {
        let machine = self.machine()?;
        let pool = machine.pool.clone()?;
        let newer_than = self.pool(&pool).map(|(_, machine)| machine.created).max()?;
        Some(Replacement {
            machine_uid: machine.uid.clone(),
            pool,
            newer_than,
            by: None,
        })
    }

    pub(super) fn pool(
        &self,
        pool: &str,
    ) -> impl Iterator<Item = (&'a MachineId, &'a crate::machine::Machine)> {
        let fleet = &self.core.fleet;
        let machines = fleet
            .machines_by_guest
            .get(&self.record.spec.guest)
            .filter_map(|id| fleet.machines.get_key_value(id));
        machines.filter(move |(_, machine)| machine.pool.as_deref() == Some(pool))
    }

    pub(super) fn restart(&mut self) -> &mut Restart {
        self.record.status.restart.get_or_insert_default()
    }

    pub(super) fn restarting(&mut self) -> Next {
        let replacement = self.restart().replacement.clone();
        let machine_deleted = replacement.as_ref().is_some_and(|replacement| {
            // Also without a grant, for lack of which nothing is deleted.
            let machine = self.core.fleet.machine_of(&self.record.spec);
            machine.is_none_or(|machine| machine.deleting || machine.uid != replacement.machine_uid)
        });
        if let Some((vm, vmi)) = self
            .vm
            .zip(self.own_vmi())
            .filter(|(_, vmi)| !vmi.terminating && !machine_deleted)
        {
            return self.deleting(vm, vmi, replacement.is_some());
        }
        self.restart().calling_off = false;
        let done = if replacement.is_some() {
            Phase::Replaced
        } else {
            Phase::Restarted
        };

        // The order frees the slot at once. The record goes on until the VM has been started again.
        let started = replacement.is_some()
            || self.restart().new_vmi.is_some()
            || self
                .vm
                .is_some_and(|vm| vm.vmi.is_some() && self.own_vmi().is_none())
            || self
                .vm_report(|_| true)
                .is_some_and(|report| report.outcome == Outcome::Done);
        if let Some(order) = self
            .record
            .status
            .ordered(OrderKind::Release)
            .filter(|_| started)
        {
            let message = format!("{} released its slot: {}", order.by, order.reason);
            return self.enter(done, None, Reason::Released, message);
        }
        if self.is_superseded() {
            return self.enter(
                done,
                None,
                Reason::Superseded,
                "a later evacuation of the VM has taken over its slot",
            );
        }
        // Someone else took the VMI down first, so its Machine is never confirmed for deletion. Our
        // own delete also stops the VM, and may show there first.
        let active = self.vm.is_some_and(|vm| vm.owner == Owner::Active);
        if replacement.is_some() && !machine_deleted && (active || self.is_overdue()) {
            return self.gone();
        }
        let state = match (&replacement, self.vm) {
            (Some(replacement), _) => self.replaced(replacement),
            (None, Some(vm)) if vm.owner == Owner::Active => self.restarted(vm),
            (None, _) => return self.gone(),
        };
        match state {
            Return::Not(reason, message) => {
                let restart = self.restart();
                (restart.steady_since, restart.catching_up) = (None, false);
                self.within_return_window(reason, message)
            }
            Return::Unverified => self.enter(
                done,
                None,
                Reason::Unverified,
                "the new VMI is Ready; its node could not be checked",
            ),
            Return::Back(node) => self.back(node).unwrap_or_else(|| {
                self.enter(
                    done,
                    None,
                    Reason::Recovered,
                    "the node is back, Ready and schedulable",
                )
            }),
        }
    }

    /// The delete is commanded and has not been seen to happen.
    fn deleting(&mut self, vm: &Vm, vmi: &Vmi, replacing: bool) -> Next {
        if self.has_left(vmi) {
            return self.migrated(vmi);
        }
        if vm.owner == Owner::Stopping {
            return self.gone();
        }
        if vmi.post_copy {
            return alert(Reason::PostCopy, POST_COPY);
        }
        // The delete may be in flight. Ending now could leave a VM down with nobody to start it, so
        // the actuator must first confirm that it has let go. No such promise can be had for a
        // Machine's delete, which is called off only where it cannot have been sent.
        let ending = self
            .called_off(vm, vmi)
            .filter(|_| !replacing || vmi.mark.is_none());
        self.restart().calling_off = ending.is_some();
        if let Some(ending) = ending {
            let confirmed = self
                .vm_report(|intent| *intent == VmIntent::Confirm)
                .is_some_and(|report| report.outcome == Outcome::Done);
            if confirmed {
                return self.cancel(ending, vmi);
            }
            return self.within_return_window(
                Reason::CallingOff,
                format!("withdrawing the delete: {}", ending.1),
            );
        }
        let what = if replacing { "Machine" } else { "VMI" };
        let trouble = self.machine_trouble().filter(|_| replacing);
        match trouble.or_else(|| self.vm_report(|_| true)) {
            Some(report) if report.outcome == Outcome::Refused => alert(
                Reason::DeleteRefused,
                format!("the {what} was not deleted: {}", report.message),
            ),
            Some(report) if report.outcome == Outcome::Retrying => self.within_return_window(
                Reason::Deleting,
                format!("the {what} could not be deleted yet: {}", report.message),
            ),
            _ if self.record.status.reason == Reason::Deleting => {
                self.within_return_window(Reason::Deleting, self.record.status.message.clone())
            }
            _ => self.within_return_window(
                Reason::Deleting,
                "the delete has not been seen yet".to_owned(),
            ),
        }
    }

    pub(super) fn vm_report(&self, is: impl FnOnce(&VmIntent) -> bool) -> Option<&'a Report> {
        self.report(
            &Target::Vm(self.vm_id.clone()),
            |action| matches!(action, Action::Vm(command) if is(&command.intent)),
        )
    }

    fn is_superseded(&self) -> bool {
        self.core.ledger.of_vm(&self.vm_id).any(|entry| {
            entry.base.spec.attempt > self.record.spec.attempt
                && entry.base.status.phase == Phase::Restarting
        })
    }

    fn is_overdue(&mut self) -> bool {
        let deadline = self.deadline_or_fresh(self.rules.r#return);
        self.clock.passed(deadline)
    }

    pub(super) fn within_return_window(&mut self, reason: Reason, message: String) -> Next {
        if reason == Reason::AwaitingVm
            && self.own_vmi().is_none()
            && self.record.status.pinned
            && self.host_cordoned() == Some(true)
        {
            // Its return window starts when it can return.
            self.set_deadline(None);
            return wait(
                Reason::AwaitingHost,
                "the VM is pinned to its host, and comes back once that is uncordoned",
            );
        }
        let overdue = self.is_overdue();
        self.restart().overdue = overdue;
        if overdue {
            alert(
                Reason::Overdue,
                format!("the return window has run out: {message}"),
            )
        } else {
            wait(reason, message)
        }
    }
}
