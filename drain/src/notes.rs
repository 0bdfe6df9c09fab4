//! What a drain has done to pods: Events for the tenant, and the tally for the record.

use std::collections::HashMap;

use decant_proto::v1::{DrainProgress, LostPod};
use decant_runtime::k8s::{Key, Severity};

use super::{refusal::Refusal, rules::Action, view::Departure};

/// The length of each list in the progress, and the Events of one reason in one drain.
pub const LIST_LIMIT: usize = 10;

/// Becomes an Event on the Node.
#[derive(Clone, Debug, PartialEq)]
pub struct Note {
    pub severity: Severity,
    pub reason: &'static str,
    pub message: String,
}

#[derive(Debug, Default)]
pub struct Notes {
    pending: Vec<Note>,
    written: HashMap<&'static str, usize>,
    /// Only the pods that were lost or forced are filled in.
    pub harm: DrainProgress,
    pub drained: bool,
}

impl Notes {
    pub fn add(&mut self, severity: Severity, reason: &'static str, message: String) {
        let written = self.written.entry(reason).or_default();
        if *written < LIST_LIMIT {
            *written += 1;
            self.pending.push(Note {
                severity,
                reason,
                message,
            });
        }
    }

    pub fn blocked(&mut self, pod: &Key, refusal: &Refusal) {
        let message = format!(
            "Cannot evict {pod} ({}): {}",
            refusal.cause, refusal.message
        );
        self.add(Severity::Warning, "DrainBlocked", message);
    }

    pub fn take(&mut self) -> Vec<Note> {
        std::mem::take(&mut self.pending)
    }

    pub fn recall(&mut self, recorded: &DrainProgress) {
        if recorded.pods_lost > self.harm.pods_lost {
            self.harm.pods_lost = recorded.pods_lost;
            self.harm.lost.clone_from(&recorded.lost);
        }
        if recorded.pods_forced > self.harm.pods_forced {
            self.harm.pods_forced = recorded.pods_forced;
            self.harm.forced.clone_from(&recorded.forced);
        }
    }

    pub fn departed(
        &mut self,
        Departure {
            pod,
            action,
            loss,
            forced,
        }: Departure,
    ) {
        if let Action::Delete { grace_seconds } = action {
            let message = format!(
                "Deleted {pod} with {grace_seconds} s to shut down, because the drain's time is nearly up"
            );
            self.add(Severity::Warning, "PodDeleted", message);
            self.harm.pods_forced += 1;
            if let Some(blocker) = forced {
                push(&mut self.harm.forced, *blocker);
            }
        }
        if let Some(cause) = loss {
            self.harm.pods_lost += 1;
            push(
                &mut self.harm.lost,
                LostPod {
                    pod: pod.to_string(),
                    cause: cause.to_string(),
                },
            );
            let message = format!("Removed {pod}, which cannot be had again as it was ({cause})");
            self.add(Severity::Warning, "PodLost", message);
        }
    }
}

pub fn push<T>(list: &mut Vec<T>, item: T) {
    if list.len() < LIST_LIMIT {
        list.push(item);
    }
}
