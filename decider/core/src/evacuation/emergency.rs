//! How an emergency divides its time among an evacuation's windows, those that run already included.
//!
//! A migration has to start in the first 40% and to end within 60%. Drains end by 90%, which leaves
//! the rest for the VM's shutdown. A window that opens late still gets a share, since a migration or
//! a drain with no time at all would only do harm.

use jiff::{SignedDuration, Timestamp};

use super::{
    context::{Context, Interest},
    record::{Overridden, Override},
    state::{Drained, Facts, Stage},
};
use crate::{clock::after, maintenance::Emergency};

impl Emergency {
    fn share(self, percent: i32) -> SignedDuration {
        self.deadline.duration_since(self.since) / 100 * percent
    }

    fn at(self, percent: i32) -> Timestamp {
        after(self.since, self.share(percent))
    }
}

impl Context<'_> {
    pub fn emergency(&self) -> Option<Emergency> {
        self.summons.as_ref()?.emergency
    }

    /// No further attempt at migrating could end in time.
    pub fn is_too_late_to_migrate(&self) -> bool {
        self.emergency()
            .is_some_and(|it| self.clock.passed(it.at(40)))
    }
}

impl Facts {
    /// Notes for the record that the emergency has gone past one of the tenant's protections.
    pub(super) fn note_override(&mut self, what: Override) {
        if let Some(it) = self
            .emergency
            .as_mut()
            .filter(|it| !it.overridden.contains(&what))
        {
            it.overridden.push(what);
        }
    }
}

/// Brings the stage's deadline forward. It never moves one back, so it can be called at every step.
pub(super) fn shorten(stage: &mut Stage, facts: &mut Facts, cx: &Context) {
    let Some(emergency) = cx
        .emergency()
        .filter(|_| stage.takedown().is_none() && !matches!(stage, Stage::Ended(_)))
    else {
        return;
    };
    let is_new = facts
        .emergency
        .as_ref()
        .is_none_or(|it| it.deadline != emergency.deadline);
    if is_new {
        let overridden = facts
            .emergency
            .take()
            .map(|it| it.overridden)
            .unwrap_or_default();
        facts.emergency = Some(Overridden {
            deadline: emergency.deadline,
            overridden,
        });
    }
    // What was lost to an outage of Decant's own is given back, even past the deadline.
    if facts.window_extended && !is_new {
        return;
    }
    let limit = |end, least| emergency.at(end).max(cx.deadline(emergency.share(least)));
    let (deadline, limit) = match stage {
        Stage::Queued(it) if it.retry_at.is_none() => (&mut it.deadline, limit(40, 10)),
        Stage::Submitted(it) | Stage::Drained(Drained::Submitted(it)) => {
            (&mut it.deadline, limit(40, 10))
        }
        Stage::Migrating(it) | Stage::Drained(Drained::Migrating(it)) => {
            (&mut it.deadline, limit(60, 20))
        }
        Stage::Draining(it) if is_new || it.since == cx.now() => {
            (&mut it.deadline, drain_limit(emergency, cx))
        }
        Stage::Draining(it) => (&mut it.deadline, limit(90, 20)),
        _ => return,
    };
    if let Some(deadline) = deadline.as_mut().filter(|it| **it > limit) {
        *deadline = limit;
        facts.note_override(Override::Windows);
    }
}

/// The guest's other restarts on this host wait for the slot. Each round gets as long for its drain
/// as for its return, but for the last, whose return the host need not wait for.
fn drain_limit(emergency: Emergency, cx: &Context) -> Timestamp {
    let budget = cx.budget(Interest::Holder).limit.max(1);
    let rounds = cx.peers.restarts_left(cx.spec).div_ceil(budget).max(1);
    let parts = i32::try_from(2 * rounds - 1).unwrap_or(i32::MAX);
    let left = emergency.at(90).duration_since(cx.now());
    let least = emergency.share(if rounds == 1 { 20 } else { 10 });
    let share = (left / parts)
        .as_millis()
        .try_into()
        .map_or(left, SignedDuration::from_millis);
    cx.deadline(share.max(least))
}
