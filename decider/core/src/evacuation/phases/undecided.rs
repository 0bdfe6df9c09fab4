//! Undecided: a new mark, or one that is only observed. Acting begins where CAPK has left off.

use jiff::Timestamp;

use super::{Next, migrating, queued, submitted, waiting};
use crate::evacuation::{
    context::{Context, Running},
    record::{FallbackCause, InheritedCordon},
    state::{Facts, Stage, Waiting},
    wait::Wait,
};

pub(super) fn step(facts: &mut Facts, cx: &Context, it: Running) -> Next {
    if cx.observed().is_some() || facts.fallback.is_some() {
        return Waiting::default().step(facts, cx, it);
    }
    take_over(facts, cx, it)
        .or_else(|| queued::unless_migratable(facts, cx, it))
        .unwrap_or_else(|| queued::enter(cx))
}

/// No VMIM is created for a VM that is only observed, so its windows must not run.
pub(super) fn if_observed(cx: &Context) -> Option<Next> {
    Some(Next::Enter(
        Stage::Undecided,
        Wait::ObservedFromHere(cx.observed()?),
    ))
}

/// Reads CAPK's annotations. `None` if they do not decide the first stage.
fn take_over(facts: &mut Facts, cx: &Context, it: Running) -> Option<Next> {
    let eviction = cx.machine()?.eviction.as_ref()?;
    if facts.inherited.taken_over {
        return None;
    }
    let ahead = |text: &Option<String>| {
        text.as_ref()?
            .parse::<Timestamp>()
            .ok()
            .filter(|time| *time > cx.now())
    };
    let (deadline, submission) = (ahead(&eviction.deadline), ahead(&eviction.submitted));
    facts.inherited.taken_over = true;
    facts.inherited.cordon = eviction.cordoned.then_some(InheritedCordon::Adopting);
    note_adoption(facts, cx);

    let Some(marker) = eviction.submitted.as_deref() else {
        // A CAPK that never migrates has begun to drain. A VMI that can migrate still does so
        // first (invariant 1), and the drain's deadline says nothing about that.
        facts.inherited.deadline = it.vmi.not_migratable.as_ref().and(deadline);
        return None;
    };
    let in_time =
        submission.is_some() || (deadline.is_some() && marker.parse::<Timestamp>().is_ok());
    if in_time && let Some(migration) = it.vm.started_migration() {
        return Some(migrating::enter(facts, cx, it, migration, deadline));
    }
    if submission.is_some() {
        return Some(submitted::enter(facts, cx, it, submission));
    }
    if it.vmi.post_copy {
        // Whatever CAPK had come to, such a migration is never given up on.
        return None;
    }
    let message = if marker == "draining" {
        facts.inherited.deadline = deadline;
        "CAPK had begun to drain the node"
    } else {
        "the migration that CAPK submitted has no time left"
    };
    Some(waiting::fall_back(
        facts,
        cx,
        FallbackCause::TakenOver,
        message.to_owned(),
    ))
}

/// Notes when CAPK's cordon has become ours, or has turned out not to be there.
pub(in crate::evacuation) fn note_adoption(facts: &mut Facts, cx: &Context) {
    if facts.inherited.cordon != Some(InheritedCordon::Adopting) {
        return;
    }
    if let (None, Some(running)) = (&facts.node, cx.running()) {
        facts.node = cx.find_node(facts, running);
    }
    // With the VM gone there is no node left to wait for.
    if cx.vm.is_some() && !cx.sees_guest() {
        return;
    }
    facts.inherited.cordon = match cx.node(&facts.node) {
        Some((_, node)) if node.cordon.is_some() => Some(InheritedCordon::Adopted),
        Some((_, node)) if node.cordoned => Some(InheritedCordon::Adopting),
        _ => None,
    };
}
