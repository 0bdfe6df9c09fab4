//! What the operator has said, or has not: pauses, policies, grants, the host's cordon, the breaker.

use super::Candidate;
use crate::evacuation::wait::Wait;

pub(super) fn paused(it: &mut Candidate) -> Option<Wait> {
    it.cx.pause.cloned().map(Wait::Paused)
}

pub(super) fn policy_invalid(it: &mut Candidate) -> Option<Wait> {
    it.cx.rules.invalid.clone().map(Wait::PolicyInvalid)
}

pub(super) fn not_granted(Candidate { cx, .. }: &mut Candidate) -> Option<Wait> {
    (!cx.granted).then(|| Wait::NotGranted {
        vm: cx.vm_id.clone(),
        guest: cx.spec.guest.clone(),
    })
}

/// The descheduler only asks for a better host, and a mark of unknown age may have outlived its drain.
pub(super) fn host_not_cordoned(it: &mut Candidate) -> Option<Wait> {
    let host_is_seen = it.cx.host_cordoned.is_some();
    (it.facts.needs_cordon && !it.facts.host_cordoned)
        .then_some(Wait::HostNotCordoned { host_is_seen })
}

pub(super) fn breaker_open(it: &mut Candidate) -> Option<Wait> {
    let fallback = it.facts.fallback.as_ref()?;
    let stopped =
        fallback.cause.is_failed_migration() && it.cx.peers.breaker_stops(it.cx, fallback);
    stopped.then_some(Wait::BreakerOpen)
}
