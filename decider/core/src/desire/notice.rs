//! The words of the condition on a tenant's Node.

use crate::{
    clock::show,
    record::{FallbackCause, Phase, Record},
};

/// What the tenant is told. It names neither the host nor KubeVirt's words, which are not theirs.
pub(super) fn notice(record: &Record, forces: bool) -> Option<String> {
    let status = &record.status;
    let restart = status.restart.as_ref();
    let when = match status.phase {
        Phase::Waiting if status.announced_at.is_some() => {
            match (status.earliest_start, status.restart_by) {
                (_, Some(latest)) => format!(
                    "The restart is due by {} at the latest, unless other nodes are still down then.",
                    show(latest)
                ),
                (Some(earliest), None) => {
                    format!("The drain begins no earlier than {}.", show(earliest))
                }
                (None, None) => {
                    "The drain begins once the cluster's disruption budget and any hold allow."
                        .to_owned()
                }
            }
        }
        Phase::Draining => match status.deadline().filter(|_| forces) {
            Some(latest) => format!(
                "It is being drained, and is restarted by {} at the latest.",
                show(latest)
            ),
            None => "It is being drained, and is restarted once its pods have left.".to_owned(),
        },
        Phase::Restarting if restart.is_none_or(|restart| restart.back_at.is_none()) => {
            "It is being restarted now.".to_owned()
        }
        _ => return None,
    };
    let why = match status.fallback.as_ref().map(|fallback| fallback.cause) {
        Some(FallbackCause::NotMigratable) => "cannot be live-migrated",
        Some(FallbackCause::Forced) => "must leave it at once",
        _ => "could not be live-migrated",
    };
    Some(format!(
        "The machine that hosts this node is being emptied, and the node's VM {why}. {when}"
    ))
}
