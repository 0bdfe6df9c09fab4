//! The time that the tenant is given: the notice period, its holds and the calendar.

use jiff::{SignedDuration, Timestamp};

use super::Candidate;
use crate::{
    clock::after,
    evacuation::{
        record::Override,
        state::Forecast,
        wait::{NoticeShown, Wait},
        window::{self, Needs},
    },
    policy::OnDrainTimeout,
};

pub(super) fn time(it: &mut Candidate) -> Option<Wait> {
    let mut waits = delays(it);
    if it.cx.emergency().is_some() {
        it.overridden.extend(waits.drain(..).map(|(_, what)| what));
    }
    if waits.is_empty() || it.seen_node().is_some_and(|node| node.restart_allowed) {
        it.forecast = Forecast::default();
        return None;
    }
    it.later = waits.into_iter().map(|(wait, _)| wait).collect();
    Some(it.later.remove(0))
}

/// The waits that lie ahead, in their order.
fn delays(it: &mut Candidate) -> Vec<(Wait, Override)> {
    let (rules, clock, now) = (it.cx.rules, it.cx.clock, it.cx.now());
    let notice_ends = notice_ends(it);
    let mut waits = Vec::new();
    if !clock.passed(notice_ends) {
        waits.push((
            Wait::Notice {
                until: notice_ends,
                shown: shown(it),
            },
            Override::Notice,
        ));
    }
    let mut ready = notice_ends.max(now);
    if it.seen_node().is_some_and(|node| node.held) {
        // Counted from the first hold, so that lifting it and setting it again gains nothing.
        let hold = less(rules.max_hold, it.tenant.hold_given);
        let hold_ends = after(*it.tenant.held_since.get_or_insert(now), hold);
        if hold_ends > ready && !clock.passed(hold_ends) {
            waits.push((Wait::Held(hold_ends), Override::Hold));
            ready = hold_ends;
        }
    }
    // A freeze that begins during another wait must be shown.
    for freeze in &rules.freezes {
        clock.wake_at(freeze.from);
    }
    let until = rules.earliest(ready);
    if until > ready && !clock.passed(until) {
        let mut freezes = rules.freezes.iter();
        waits.push(
            match freezes.find(|it| it.covers(ready) || (ready..until).contains(&it.from)) {
                Some(freeze) => (
                    Wait::Freeze {
                        until,
                        reason: freeze.reason.clone(),
                    },
                    Override::Freeze,
                ),
                None => (Wait::Schedule(until), Override::Schedule),
            },
        );
    }
    // The earliest start may come during a hold, and is then no longer shown.
    let earliest_start = rules.earliest(notice_ends.max(now));
    it.forecast.earliest_start = (!clock.passed(earliest_start)).then_some(earliest_start);
    let forces = rules.on_drain_timeout == OnDrainTimeout::Force;
    it.forecast.restart_by = forces.then(|| after(until, rules.drain));
    waits
}

fn shown(it: &Candidate) -> NoticeShown {
    match it.seen_node() {
        Some(node) if node.announced => NoticeShown::Yes,
        Some(_) => it
            .cx
            .node_trouble(&it.node)
            .map_or(NoticeShown::NotYet, NoticeShown::No),
        None if it.cx.sees_guest() => {
            NoticeShown::No("no single node of the guest fits the VM".to_owned())
        }
        None => NoticeShown::No("the guest's agent is away".to_owned()),
    }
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
    let wait = Wait::CatchingUp(holder.vm.clone());
    if it.cx.emergency().is_some() {
        it.overridden.push(Override::Hold);
        return None;
    }
    Some(wait)
}
