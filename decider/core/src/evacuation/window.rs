//! When a window has ended. It counts only if its work could be tried (invariant 2).

use decant_guards::fault;
use jiff::{SignedDuration, Timestamp};

use super::context::Context;
use crate::{clock::after, view::Presence};

/// Which agents the work of a window needs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Needs {
    Infra,
    InfraAndGuest,
}

/// Whether the deadline has passed. If it did so while Decant could not act it is moved instead,
/// once in a phase, so that a tenant gains one extension at most by dropping its own agent.
pub(super) fn has_ended(
    cx: &Context,
    deadline: &mut Timestamp,
    window: SignedDuration,
    needs: Needs,
    extended: &mut bool,
) -> bool {
    if cx.clock.passed(*deadline) && !*extended && !fault!("outage-counts") {
        let mut lost = time_lost(cx, cx.infra, *deadline, window);
        if needs == Needs::InfraAndGuest {
            lost = lost.max(time_lost(cx, cx.guest.presence, *deadline, window));
        }
        if lost.is_positive() {
            *extended = true;
            *deadline = cx.deadline(lost);
        }
    }
    cx.clock.passed(*deadline)
}

/// How much of the window fell into the agent's last absence, if the window ended in it.
fn time_lost(
    cx: &Context,
    agent: Presence,
    deadline: Timestamp,
    window: SignedDuration,
) -> SignedDuration {
    let back = if agent.synced { agent.since } else { cx.now() };
    // The moments after a long absence are too few to do a window's work in.
    let was_long = back.duration_since(agent.lost_at) > cx.agent_grace;
    let able = if was_long {
        after(back, cx.agent_grace)
    } else {
        back
    };
    if deadline > able {
        return SignedDuration::ZERO;
    }
    let lost = deadline
        .min(back)
        .duration_since(agent.lost_at.max(cx.started_at));
    let opened = deadline.checked_sub(window).unwrap_or(Timestamp::MIN);
    lost.min(deadline.min(back).duration_since(opened))
}
