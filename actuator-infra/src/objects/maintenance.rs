//! What a maintenance writes on a host's Node, and how that reads back.

use decant_guards::host::{Mark, State};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Host, Taint};

const MARK: &str = "decant.dev/maintenance-mark";
const LABEL: &str = "decant.dev/maintenance";
const BOOT_ID: &str = "decant.dev/maintenance-boot-id";
const TAINT: &str = "decant.dev/awaiting-maintenance";
const EMPTY: &str = "empty";

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Annotations {
    #[serde(rename = "decant.dev/maintenance-mark")]
    pub mark: Option<String>,
    #[serde(rename = "decant.dev/maintenance-boot-id")]
    pub boot_id: Option<String>,
}

/// The value of the annotation that says whose the changes are.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct HostMark {
    pub installation: String,
    pub maintenance: String,
    pub cordoned: bool,
}

impl HostMark {
    /// A damaged mark is ours, so that it can be removed, and claims no cordon.
    pub(super) fn read(json: &str) -> Self {
        serde_json::from_str(json).unwrap_or_default()
    }

    pub fn is_of(&self, installation: &str) -> bool {
        self.installation.is_empty() || self.installation == installation
    }
}

impl Host {
    /// It has the taint of a host that awaits its turn.
    pub fn is_steered(&self) -> bool {
        self.taints.iter().any(|taint| taint.key == TAINT)
    }

    pub fn is_signalled(&self) -> bool {
        self.labels.contains_key(LABEL)
    }

    /// Half a signal reads as one for no boot, so that it is completed or removed.
    pub fn maintenance_state(&self) -> State<'_> {
        State {
            cordoned: self.cordoned,
            steered: self.is_steered(),
            signal: match (self.labels.get(LABEL), &self.signalled_boot) {
                (None, None) => None,
                (Some(label), Some(boot)) if label == EMPTY => Some(boot),
                _ => Some(""),
            },
            mark: self.mark.as_ref().map(|mark| Mark {
                maintenance: &mark.maintenance,
                cordoned: mark.cordoned,
            }),
        }
    }

    /// A JSON merge patch. It holds only for this very `version` of the Node, or we could claim a
    /// cordon, or drop a taint, that someone else set a moment ago.
    pub fn patch(&self, desired: &State, installation: &str, version: &str) -> Value {
        let mark = desired.mark.map(|mark| HostMark {
            installation: installation.to_owned(),
            maintenance: mark.maintenance.to_owned(),
            cordoned: mark.cordoned,
        });
        let mut patch = json!({"metadata": {
            "resourceVersion": version,
            "annotations": {MARK: mark.map(|it| json!(it).to_string()), BOOT_ID: desired.signal},
            "labels": {LABEL: desired.signal.map(|_| EMPTY)},
        }});
        if desired.cordoned != self.cordoned {
            patch["spec"]["unschedulable"] = desired.cordoned.then_some(true).into();
        }
        if desired.steered != self.is_steered() {
            let ours = Taint {
                key: TAINT.into(),
                effect: "PreferNoSchedule".into(),
                ..Taint::default()
            };
            let others = self.taints.iter().filter(|taint| taint.key != TAINT);
            let taints: Vec<_> = others.chain(desired.steered.then_some(&ours)).collect();
            patch["spec"]["taints"] = json!(taints);
        }
        patch
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::objects::fixtures::{decode, patched};

    #[test]
    fn what_is_written_reads_back_and_its_removal_leaves_what_others_wrote() {
        let theirs = json!({"key": "k", "value": "v", "effect": "NoExecute", "timeAdded": "2026-01-01T00:00:00Z"});
        let found = json!({
            "metadata": {"resourceVersion": "7", "labels": {"a": "b"}, "annotations": {"c": "d"}},
            "spec": {"taints": [theirs]},
        });
        let write = |node: &Value, desired: &State| {
            let patch = decode::<Host>(node.clone()).patch(desired, "one", "7");
            assert_eq!(patch["metadata"]["resourceVersion"], "7");
            patched(node.clone(), patch)
        };
        let all = State {
            cordoned: true,
            steered: true,
            signal: Some("b1"),
            mark: Some(Mark {
                maintenance: "kernel",
                cordoned: true,
            }),
        };
        let written = write(&found, &all);
        let host: Host = decode(written.clone());
        assert_eq!(host.maintenance_state(), all);
        assert!(
            host.mark
                .is_some_and(|it| it.is_of("one") && !it.is_of("two"))
        );
        assert_eq!(write(&written, &State::default()), found);
    }
}
