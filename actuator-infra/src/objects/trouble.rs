//! What KubeVirt and the kubelet say of a VM that does not come up.
//!
//! The steps of an ordinary start are left out, and states that alternate get the same words, since
//! each change of these words costs an update and a stored write.

use decant_runtime::text;
use serde::Deserialize;

use super::Condition;

/// The conditions of a VM or VMI that stand in the way of a start, the most telling first. A quota
/// that refuses the launcher pod shows as `Synchronized`, and a refused VMI as `Failure`.
const CONDITIONS: [(&str, &str); 5] = [
    ("Failure", "True"),
    ("Synchronized", "False"),
    ("ManualRecoveryRequired", "True"),
    ("DataVolumesReady", "False"),
    ("Paused", "True"),
];
const PULL_FAILURES: [&str; 2] = ["ErrImagePull", "ImagePullBackOff"];

/// A container's `state`.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct ContainerState {
    waiting: Waiting,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Waiting {
    reason: String,
    message: String,
}

fn words(reason: &str, message: &str) -> Box<str> {
    text::line(format!("{reason}: {message}").trim_matches([':', ' '])).into()
}

pub(super) fn of_conditions(all: &[Condition]) -> Option<Box<str>> {
    let found = CONDITIONS
        .iter()
        .find_map(|(name, status)| Condition::find(all, name, status))?;
    let reason = if found.reason.is_empty() {
        &found.r#type
    } else {
        &found.reason
    };
    Some(words(reason, &found.message))
}

/// From a VirtualMachine's `printableStatus`.
pub(super) fn of_printable_status(status: &str) -> Option<Box<str>> {
    let status = match status {
        "" | "Running" | "Starting" | "Stopping" | "Stopped" | "Terminating" | "Migrating" => {
            return None;
        }
        _ if PULL_FAILURES.contains(&status) => "ImagePullBackOff",
        _ => status,
    };
    Some(words("KubeVirt shows the VM as", status))
}

impl ContainerState {
    pub fn trouble(&self, image: &str) -> Option<Box<str>> {
        let Waiting { reason, message } = &self.waiting;
        match reason.as_str() {
            "" | "ContainerCreating" | "PodInitializing" => None,
            _ if PULL_FAILURES.contains(&reason.as_str()) => {
                Some(words("its image cannot be pulled", image))
            }
            _ => Some(words(reason, message)),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use crate::objects::{Pod, fixtures::vm};

    #[test]
    fn a_condition_says_more_than_the_printable_status_and_an_ordinary_start_says_nothing() {
        let trouble = |status: Value| vm(json!({"status": status})).trouble.unwrap_or_default();
        let disks =
            json!({"type": "DataVolumesReady", "status": "False", "reason": "NotAllDVsReady"});
        assert_eq!(&*trouble(json!({"printableStatus": "Starting"})), "");
        assert!(trouble(json!({"printableStatus": "Provisioning"})).ends_with("Provisioning"));
        assert_eq!(
            &*trouble(json!({"printableStatus": "Provisioning", "conditions": [disks]})),
            "NotAllDVsReady"
        );
    }

    #[test]
    fn a_pull_that_fails_again_and_again_is_one_trouble() {
        let trouble = |reason: &str, message: &str| {
            let waiting = json!({"reason": reason, "message": message});
            let pod = json!({
                "metadata": {"labels": {"kubevirt.io/created-by": "u"}, "annotations": {"kubevirt.io/domain": "a"}},
                "status": {"initContainerStatuses": [{"image": "os:1", "state": {"waiting": waiting}}]},
            });
            serde_json::from_value::<Pod>(pod)
                .unwrap()
                .trouble()
                .map(String::from)
        };
        assert_eq!(trouble("PodInitializing", ""), None);
        assert_eq!(
            trouble("ErrImagePull", "not found").unwrap(),
            "its image cannot be pulled: os:1"
        );
        assert_eq!(
            trouble("ImagePullBackOff", "Back-off"),
            trouble("ErrImagePull", "not found")
        );
    }
}
