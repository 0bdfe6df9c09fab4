//! An agent that has just gone is waited for a little, since it is probably being restarted.

use super::Candidate;
use crate::{
    clock::after,
    evacuation::{context::Visibility, wait::Wait},
};

pub(super) fn guest(it: &mut Candidate) -> Option<Wait> {
    match it.cx.visibility() {
        Visibility::Awaited(until) => Some(Wait::AwaitingGuest(until)),
        Visibility::Full | Visibility::Away => None,
    }
}

pub(super) fn infras(Candidate { cx, .. }: &mut Candidate) -> Option<Wait> {
    let until = after(cx.peers.unseen_infra_since(cx.rules)?, cx.agent_grace);
    (!cx.clock.passed(until)).then_some(Wait::AwaitingInfras(until))
}
