//! Puts in words why a drain waits for a pod.

use decant_guards::BlockerCause as Cause;
use decant_proto::v1::Blocker;
use decant_runtime::{k8s::Key, text};
use jiff::Timestamp;

use super::{
    pod::{Behavior, DRAIN_LABEL},
    refusal::Refusal,
    rules::{Need, Tracked},
};

const PDB_NAMES_LIMIT: usize = 256;

pub fn of(key: &Key, tracked: &Tracked, need: Need) -> Option<Blocker> {
    match (tracked.terminating_since, &tracked.refused) {
        (Some(since), _) => Some(blocker(
            key,
            Cause::Terminating,
            "it is shutting down",
            since,
        )),
        (None, Some((refusal, since))) if need != Need::Completion => {
            Some(refused(key, tracked, refusal, *since))
        }
        (None, _) => waiting(key, tracked, need),
    }
}

fn blocker(key: &Key, cause: Cause, message: &str, since: Timestamp) -> Blocker {
    Blocker {
        pod: key.to_string(),
        pdb: String::new(),
        cause: cause.to_string(),
        message: message.into(),
        since: Some(decant_proto::timestamp(since)),
    }
}

pub fn refused(key: &Key, tracked: &Tracked, refusal: &Refusal, since: Timestamp) -> Blocker {
    let mut blocker = blocker(key, refusal.cause, &refusal.message, since);
    if refusal.cause.is_budget() {
        let names: Vec<_> = tracked.budgets.iter().map(|b| b.name.as_str()).collect();
        blocker.pdb = text::clean(&names.join(","), PDB_NAMES_LIMIT);
    }
    blocker
}

/// Why a pod is waited for although we ask nothing for it.
pub fn waiting(key: &Key, tracked: &Tracked, need: Need) -> Option<Blocker> {
    let (cause, message) = match need {
        Need::Completion => {
            let asker = match &tracked.handling.as_ref()?.rule {
                Some(rule) => format!("the MachineDrainRule {rule}"),
                None => format!("its label {DRAIN_LABEL}"),
            };
            (
                Cause::WaitCompleted,
                format!("{asker} asks to let it finish"),
            )
        }
        Need::Budget => {
            let message = "it keeps coming back, with more such pods than its PDB lets go down";
            let refusal = Refusal::new(Cause::DisruptionBudget, message);
            return Some(refused(key, tracked, &refusal, tracked.first_seen));
        }
        Need::Unknown if tracked.behavior() == Some(Behavior::Unreadable) => {
            (Cause::Unreadable, "the pod does not decode".into())
        }
        _ => return None,
    };
    Some(blocker(key, cause, &message, tracked.first_seen))
}
