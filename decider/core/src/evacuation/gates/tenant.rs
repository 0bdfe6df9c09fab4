//! The time that the tenant is given: the notice period, its holds and the calendar.

use jiff::{SignedDuration, Timestamp};

use super::Candidate;
use crate::{
    clock::after,
    evacuation::{
        wait::Wait,
        window::{self, Needs},
    },
    policy::OnDrainTimeout,
};

pub(super) fn time(it: &mut Candidate) -> Option<Wait> {
    let (rules, clock, now) = (it.cx.rules, it.cx.clock, it.cx.now());
    let notice_ends = notice_ends(it);
    let mut ready = notice_ends;
    if it.seen_node().is_some_and(|node| node.held) {
        // Counted from the first hold, so that lifting it and setting it again gains nothing.
        let hold = less(rules.max_hold, it.tenant.hold_given);
        ready = ready.max(after(*it.tenant.held_since.get_or_insert(now), hold));
    }
    let until = rules.earliest(ready.max(now));
    // A freeze that begins during another wait must be shown.
    for freeze in &rules.freezes {
        clock.wake_at(freeze.from);
    }
    if until == now {
        return None;
    }
    // The earliest start may come during a hold, and is then no longer shown.
    let earliest_start = rules.earliest(notice_ends.max(now));
    it.forecast.earliest_start = (!clock.passed(earliest_start)).then_some(earliest_start);
    let forces = rules.on_drain_timeout == OnDrainTimeout::Force;
    it.forecast.restart_by = forces.then(|| after(until, rules.drain));
    if !clock.passed(notice_ends) {
        return Some(Wait::Notice(notice_ends));
    }
    if !clock.passed(ready) {
        return Some(Wait::Held(ready));
    }
    clock.wake_at(until);
    Some(
        match rules.freezes.iter().find(|freeze| freeze.covers(now)) {
            Some(freeze) => Wait::Freeze {
                until,
                reason: freeze.reason.clone(),
            },
            None => Wait::Schedule(until),
        },
    )
}

fn notice_ends(it: &mut Candidate) -> Timestamp {
    let notice = less(it.cx.rules.notice, it.tenant.notice_given);
    let mut end = after(*it.tenant.announced_at.get_or_insert(it.cx.now()), notice);
    // An outage may have come between storing the notice and showing it on the Node.
    let unshown = it.seen_node().is_some_and(|node| !node.announced);
    if unshown
        && it.cx.clock.passed(end)
        && !window::has_ended(
            it.cx,
            &mut end,
            notice,
            Needs::InfraAndGuest,
            &mut it.window_extended,
        )
    {
        it.tenant.announced_at = Some(it.cx.now());
        return it.cx.deadline(notice);
    }
    end
}

fn less(span: SignedDuration, seconds: u32) -> SignedDuration {
    (span - SignedDuration::from_secs(seconds.into())).max(SignedDuration::ZERO)
}

/// The tenant holds a node that has just been restarted, to let its replicas catch up.
pub(super) fn catching_up(it: &mut Candidate) -> Option<Wait> {
    let holder = it
        .budget()
        .catching_up
        .iter()
        .find(|holder| holder.id != *it.cx.id)?;
    Some(Wait::CatchingUp(holder.vm.clone()))
}
