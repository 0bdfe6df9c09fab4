//! The life of one evacuation: from its record and the present view to its next record.
//!
//! A step reads the core and changes only its own copy of the record. Each phase has a module. It
//! either moves on to another phase, which then runs at once, or stays and says what it waits for.

mod drain;
mod ending;
mod migrate;
mod recovery;
mod restart;
mod scene;
mod takeover;
mod wait;

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

use crate::{
    Core, VmId,
    clock::{Clock, after},
    policy::Rules,
    record::{Deadline, Fallback, FallbackCause, OrderKind, Phase, Reason, Record},
    view::{Vm, Vmi},
};

pub(crate) struct Step<'a> {
    core: &'a Core,
    clock: &'a Clock,
    rules: Arc<Rules>,
    vm_id: VmId,
    vm: Option<&'a Vm>,
    /// It has been given a migration slot.
    has_turn: bool,
    record: Record,
}

/// What a phase makes of the present view.
enum Next {
    /// It has entered another phase.
    Moved,
    Stay(Wait),
}

/// What an evacuation waits for (invariant 10).
struct Wait {
    reason: Reason,
    message: String,
    alert: bool,
}

fn wait(reason: Reason, message: impl Into<String>) -> Next {
    Next::Stay(Wait {
        reason,
        message: message.into(),
        alert: false,
    })
}

/// A wait that will not end without a person.
fn alert(reason: Reason, message: impl Into<String>) -> Next {
    Next::Stay(Wait {
        reason,
        message: message.into(),
        alert: true,
    })
}

const POST_COPY: &str = "a migration is in post-copy, where stopping it would destroy the VM";

impl<'a> Step<'a> {
    pub fn run(core: &'a Core, clock: &'a Clock, record: Record, has_turn: bool) -> Record {
        let vm_id = record.spec.vm();
        let (rules, vm) = (core.rules(&record.spec.guest), core.fleet.vms.get(&vm_id));
        let mut step = Self {
            core,
            clock,
            rules,
            vm_id,
            vm,
            has_turn,
            record,
        };
        if let Some(wait) = step.decide() {
            let status = &mut step.record.status;
            (status.reason, status.message, status.alert) = (wait.reason, wait.message, wait.alert);
            status.remember(clock.now);
        }
        step.record
    }

    fn decide(&mut self) -> Option<Wait> {
        // Invariant 11: nothing is decided on a partial view.
        let infra = self.core.fleet.infra_presence(&self.vm_id.infra);
        if !infra.synced {
            let overdue = self.record.is_active()
                && self
                    .clock
                    .passed(after(infra.since, self.core.settings.agent_grace));
            return overdue.then(|| Wait {
                reason: Reason::InfraAway,
                message: format!("the actuator of infra cluster {} is away", self.vm_id.infra),
                alert: true,
            });
        }
        if !self
            .core
            .machine_is_in_view(self.record.spec.machine().as_ref())
        {
            return None;
        }
        self.note_adoption();
        if self.record.is_active() && self.host_cordoned() == Some(true) {
            self.record.status.host_cordoned = true;
        }
        loop {
            let next = match self.record.status.phase {
                Phase::Restarting => self.restarting(),
                phase if phase.is_final() => {
                    self.note_left_mark();
                    return None;
                }
                _ => self.before_delete(),
            };
            if let Next::Stay(wait) = next {
                return Some(wait);
            }
        }
    }

    /// The phases in which the VMI is still there, and what they share.
    fn before_delete(&mut self) -> Next {
        let goes_on = |(vm, vmi): &(&Vm, &Vmi)| vmi.is_live() || self.awaits_new_machine(vm, vmi);
        let Some((vm, vmi)) = self.vm.zip(self.own_vmi()).filter(goes_on) else {
            return self.gone();
        };
        if self.has_left(vmi) {
            return self.migrated(vmi);
        }
        if !vmi.post_copy {
            if let Some(ending) = self.called_off(vm, vmi) {
                return self.cancel(ending, vmi);
            }
            if let Some(order) = self.record.status.ordered(OrderKind::ForceWithoutDrain)
                && self.only_observed().is_none()
            {
                let message = format!("{} forced it: {}", order.by, order.reason);
                self.note_fallback(FallbackCause::Forced, message);
                return self.begin_restart(vm, vmi, "an operator forced the restart");
            }
        }
        if vmi.finished && self.record.status.fallback.is_none() {
            let message = "the VMI has finished, and only a new Machine brings its node back";
            return self.fall_back(FallbackCause::NotMigratable, message.to_owned());
        }
        match self.record.status.phase {
            Phase::Queued => self.queued(vm, vmi),
            Phase::Submitted => self.submitted(vm, vmi),
            Phase::Migrating => self.migrating(vm, vmi),
            Phase::Draining => self.draining(vm, vmi),
            _ => self.waiting(vm, vmi),
        }
    }

    /// Enters a phase with a fresh window (invariant 2).
    fn enter(
        &mut self,
        phase: Phase,
        window: Option<SignedDuration>,
        reason: Reason,
        message: impl Into<String>,
    ) -> Next {
        let now = self.clock.now;
        self.set_deadline(window.map(|window| after(now, window)));
        let status = &mut self.record.status;
        (status.phase, status.phase_since) = (phase, now);
        (status.reason, status.message, status.alert) = (reason, message.into(), false);
        status.finished_at = phase.is_final().then_some(now);
        (
            status.earliest_start,
            status.restart_by,
            status.stalled_since,
        ) = (None, None, None);
        status.remember(now);
        Next::Moved
    }

    fn set_deadline(&mut self, deadline: Option<Timestamp>) {
        self.record.status.deadline = deadline.map(Deadline::At);
    }

    /// The stored deadline. One that is missing or unreadable is replaced by a fresh window.
    fn deadline_or_fresh(&mut self, window: SignedDuration) -> Timestamp {
        let deadline = self
            .record
            .status
            .deadline()
            .unwrap_or_else(|| after(self.clock.now, window));
        self.set_deadline(Some(deadline));
        deadline
    }

    fn note_fallback(&mut self, cause: FallbackCause, message: String) {
        self.record.status.fallback.get_or_insert(Fallback {
            cause,
            message,
            at: self.clock.now,
        });
    }

    /// Gives up on migrating, for good (invariant 3).
    fn fall_back(&mut self, cause: FallbackCause, message: String) -> Next {
        self.note_fallback(cause, message.clone());
        self.enter(Phase::Waiting, None, Reason::FallingBack, message)
    }

    /// The VMI that the record is about, unless it has gone or been followed by another.
    fn own_vmi(&self) -> Option<&'a Vmi> {
        self.vm?
            .vmi
            .as_ref()
            .filter(|vmi| vmi.uid == self.record.spec.vmi.uid)
    }

    fn has_left(&self, vmi: &Vmi) -> bool {
        vmi.host
            .as_ref()
            .is_some_and(|host| *host != self.record.spec.host)
    }
}
