//! Every rule that can hold a VM back. The first gate of a list that is shut gives the wait.
//!
//! The real run, the dry run and the simulation all go through these two lists.

mod budget;
mod candidate;
mod comeback;
mod control;
mod observing;
mod quorum;
mod stall;
mod tenant;
mod views;
mod warning;

use decant_guards::fault;
use jiff::Timestamp;

use self::{Effect::*, Force::*};
pub(super) use self::{candidate::Candidate, warning::warning};
use super::{
    context::{Context, Running},
    state::Facts,
    wait::Wait,
};

#[rustfmt::skip]
pub(super) const BEFORE_DRAIN: &[Gate] = &[
    Gate(observing::observed,        Binds,  CallsOff, "skip-gate-observed"),
    Gate(comeback::post_copy,        Binds,  CallsOff, "skip-gate-post-copy"),
    Gate(control::paused,            Waived, CallsOff, "skip-gate-paused"),
    Gate(control::policy_invalid,    Waived, CallsOff, "skip-gate-policy-invalid"),
    Gate(control::not_granted,       Waived, CallsOff, "skip-gate-not-granted"),
    Gate(control::host_not_cordoned, Waived, CallsOff, "skip-gate-host-not-cordoned"),
    Gate(control::breaker_open,      Waived, CallsOff, "skip-gate-breaker"),
    Gate(comeback::vm_stopping,      Binds,  CallsOff, "skip-gate-vm-stopping"),
    Gate(comeback::no_vm,            Waived, CallsOff, "skip-gate-no-vm"),
    Gate(comeback::disks,            Waived, CallsOff, "skip-gate-disks"),
    Gate(comeback::cannot_start,     Waived, CallsOff, "skip-gate-cannot-start"),
    Gate(comeback::pool_paused,      Waived, CallsOff, "skip-gate-pool-paused"),
    Gate(comeback::room,             Waived, CallsOff, "skip-gate-room"),
    Gate(comeback::no_successor,     Waived, CallsOff, "skip-gate-no-successor"),
    Gate(views::guest,               Binds,  Delays,   "skip-gate-guest-view"),
    Gate(quorum::last_member,        Waived, CallsOff, "skip-gate-last-member"),
    Gate(tenant::time,               Waived, Delays,   "skip-gate-tenant"),
    Gate(views::infras,              Waived, Delays,   "skip-gate-infra-views"),
    Gate(stall::line,                Waived, Delays,   "skip-gate-budget"),
    Gate(budget::deadlock,           Waived, Delays,   "skip-gate-deadlock"),
    Gate(tenant::catching_up,        Waived, Delays,   "skip-gate-catching-up"),
    Gate(quorum::member_away,        Waived, Delays,   "skip-gate-member-away"),
    Gate(budget::slots,              Waived, Delays,   "skip-gate-budget"),
    Gate(quorum::majority,           Waived, Delays,   "skip-gate-quorum"),
    Gate(stall::tenants_doing,       Waived, Delays,   "skip-gate-stall"),
];

/// These are passed all through the drain, and again for as long as the VMI is seen to run.
#[rustfmt::skip]
const BEFORE_DELETE: &[Gate] = &[
    Gate(observing::observed,        Binds,  CallsOff, "skip-gate-observed-at-delete"),
    Gate(control::paused,            Waived, CallsOff, "skip-gate-paused-at-delete"),
    Gate(control::policy_invalid,    Waived, CallsOff, "skip-gate-policy-invalid-at-delete"),
    Gate(control::not_granted,       Waived, CallsOff, "skip-gate-not-granted-at-delete"),
    Gate(comeback::post_copy,        Binds,  Delays,   "skip-gate-post-copy-at-delete"),
    Gate(comeback::vm_stopping,      Binds,  Delays,   "skip-gate-vm-stopping-at-delete"),
    Gate(comeback::no_vm,            Waived, Delays,   "skip-gate-no-vm-at-delete"),
    Gate(comeback::disks,            Waived, Delays,   "skip-gate-disks-at-delete"),
    Gate(comeback::cannot_start,     Waived, Delays,   "skip-gate-cannot-start-at-delete"),
    Gate(comeback::pool_paused,      Waived, CallsOff, "skip-gate-pool-paused-at-delete"),
    Gate(comeback::room,             Waived, CallsOff, "skip-gate-room-at-delete"),
    Gate(views::guest,               Waived, Delays,   "skip-gate-guest-view"),
    Gate(quorum::last_member,        Waived, CallsOff, "skip-gate-last-member"),
    Gate(comeback::successor_due,    Waived, CallsOff, "skip-gate-successor-lost"),
    Gate(comeback::successor_lost,   Waived, Delays,   "skip-gate-successor-lost"),
    Gate(views::infras,              Waived, Delays,   "skip-gate-infra-views-at-delete"),
    Gate(budget::deadlock,           Waived, Delays,   "skip-gate-deadlock"),
    Gate(quorum::member_away,        Waived, Delays,   "skip-gate-member-away"),
    Gate(budget::slots,              Waived, Delays,   "skip-gate-budget-at-delete"),
    Gate(quorum::majority,           Waived, Delays,   "skip-gate-quorum-at-delete"),
    Gate(stall::tenants_doing,       Waived, Delays,   "skip-gate-stall-at-delete"),
];

/// What would keep even a migration from starting. Only an outlook asks these.
#[rustfmt::skip]
pub(super) const BEFORE_MIGRATION: &[Gate] = &[
    Gate(observing::observed,        Binds,  CallsOff, "skip-gate-observed"),
    Gate(control::paused,            Waived, CallsOff, "skip-gate-paused"),
    Gate(comeback::room,             Waived, CallsOff, "skip-gate-room"),
];

/// The rule, what `force` does to it, what it means for the tenant, and its fault point.
pub(super) struct Gate(
    fn(&mut Candidate) -> Option<Wait>,
    Force,
    Effect,
    &'static str,
);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Force {
    Waived,
    Binds,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Effect {
    /// No restart is coming for now, so the tenant has its node back and its notice withdrawn.
    CallsOff,
    Delays,
}

impl Gate {
    fn check(&self, candidate: &mut Candidate) -> Option<(Wait, Effect)> {
        let &Self(check, force, effect, fault_point) = self;
        // A gate's plain name skips it in both lists.
        let skipped = fault!(fault_point)
            || fault!(
                fault_point
                    .strip_suffix("-at-delete")
                    .unwrap_or(fault_point)
            );
        if (candidate.facts.orders.forced && force == Waived) || skipped {
            return None;
        }
        Some((check(candidate)?, effect))
    }
}

pub(super) fn first_shut(gates: &[Gate], candidate: &mut Candidate) -> Option<(Wait, Effect)> {
    gates.iter().find_map(|gate| gate.check(candidate))
}

pub(super) fn all_shut(gates: &[Gate], candidate: &mut Candidate) -> Vec<Wait> {
    let mut waits = Vec::new();
    for gate in gates {
        waits.extend(gate.check(candidate).map(|(wait, _)| wait));
        waits.append(&mut candidate.later);
    }
    waits
}

/// The first gate before the delete that is shut, and the `stall` clock as the gates leave it.
pub(super) fn at_delete(
    facts: &Facts,
    cx: &Context,
    it: Running,
) -> (Option<(Wait, Effect)>, Option<Timestamp>) {
    before_delete(Candidate::new(cx, facts, it))
}

/// The same, once it is decided whether the Machine is deleted.
pub(super) fn at_commanded_delete(
    facts: &Facts,
    cx: &Context,
    it: Running,
    replacing: bool,
) -> (Option<(Wait, Effect)>, Option<Timestamp>) {
    let mut candidate = Candidate::new(cx, facts, it);
    candidate.commanded = true;
    candidate.replacing = replacing;
    before_delete(candidate)
}

fn before_delete(mut candidate: Candidate) -> (Option<(Wait, Effect)>, Option<Timestamp>) {
    candidate.at_delete = true;
    (
        first_shut(BEFORE_DELETE, &mut candidate),
        candidate.tenant.stalled_since,
    )
}
