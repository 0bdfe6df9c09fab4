//! A VirtualMachineInstanceMigration (VMIM).

use std::sync::Arc;

use decant_proto::v1::{self, MigrationState};
use decant_runtime::text;
use jiff::Timestamp;
use serde::Deserialize;

use super::{Condition, Pod, Symbol, Vmi, vmi};

/// The conditions under which KubeVirt makes no target pod, and what they mean.
const HOLD_UPS: [(&str, &str); 4] = [
    (
        "migrationRejectedByResourceQuota",
        "a ResourceQuota leaves no room for its target pod",
    ),
    ("migrationBlockedByBackup", "a backup of the VM is running"),
    (
        "migrationBlockedByUtilityVolumes",
        "utility volumes are attached to the VM",
    ),
    (
        "decentralizedMigrationBlocked",
        "the other cluster is not ready for it",
    ),
];

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Object")]
pub struct Migration {
    pub uid: String,
    /// The name of the VMI. A VMIM acts on whichever VMI has that name.
    pub vmi: String,
    pub withdrawn: bool,
    /// Succeeded or failed, once it has.
    result: Option<MigrationState>,
    /// It has gone past Pending, which takes a target pod.
    scheduling: bool,
    pub held_up: Option<String>,
    failure: String,
    end: Option<Timestamp>,
}

impl Migration {
    pub fn is_finished(&self) -> bool {
        self.result.is_some()
    }

    /// Its target pod among those of its VM, while it is unfinished.
    pub fn target<'a>(&self, pods: &'a [Arc<Pod>]) -> Option<&'a Pod> {
        if self.is_finished() {
            return None;
        }
        let uid = Some(Symbol::of(&self.uid));
        pods.iter().map(Arc::as_ref).find(|pod| {
            pod.launcher
                .as_ref()
                .is_some_and(|it| it.migration_uid == uid)
        })
    }

    pub fn describe(&self, name: &str, vmi: Option<&Vmi>, pods: &[Arc<Pod>]) -> v1::Migration {
        let target = self.target(pods);
        let reached = vmi.filter(|vmi| vmi.migration == self.uid);
        let state = self.result.unwrap_or(match reached {
            Some(_) => MigrationState::Started,
            None => MigrationState::Pending,
        });
        let message = match (reached, target.and_then(Pod::trouble)) {
            (None, Some(trouble)) => format!("its target pod does not start: {trouble}"),
            // KubeVirt copies the reason to the VMIM one write after the phase.
            (Some(vmi), _) if self.failure.is_empty() && state == MigrationState::Failed => {
                vmi.migration_failure.clone()
            }
            _ => self.failure.clone(),
        };
        v1::Migration {
            name: name.to_owned(),
            state: state.into(),
            withdrawn: self.withdrawn,
            message,
            end_time: self.end.map(decant_proto::timestamp),
            held_up: self.held_up.clone().unwrap_or_default(),
            // With hotplugged volumes it is still Pending when it has one.
            has_target: self.scheduling || target.is_some(),
            unschedulable: target
                .map(|pod| pod.unschedulable.clone())
                .unwrap_or_default(),
        }
    }
}

type Object = super::Object<Spec, Status>;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    vmi_name: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    phase: String,
    conditions: Vec<Condition>,
    migration_state: vmi::MigrationState,
    phase_transition_timestamps: Vec<Transition>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Transition {
    phase: String,
    phase_transition_timestamp: Option<String>,
}

impl From<Object> for Migration {
    fn from(
        Object {
            metadata,
            spec,
            status,
        }: Object,
    ) -> Self {
        let result = match status.phase.as_str() {
            "Succeeded" => Some(MigrationState::Succeeded),
            "Failed" => Some(MigrationState::Failed),
            _ => None,
        };
        let pending = matches!(
            &*status.phase,
            "" | "Pending" | "WaitingForSync" | "Synchronizing"
        );
        let held_up = HOLD_UPS.iter().find(|(name, _)| {
            pending && Condition::find(&status.conditions, name, "True").is_some()
        });
        let end = (status.phase_transition_timestamps.into_iter())
            .find(|transition| transition.phase == status.phase)
            .and_then(|transition| transition.phase_transition_timestamp)
            .or(status.migration_state.end_timestamp);
        Self {
            uid: metadata.uid,
            vmi: spec.vmi_name,
            withdrawn: metadata.deletion_timestamp.is_some(),
            result,
            scheduling: !pending && result.is_none(),
            held_up: held_up.map(|(_, words)| (*words).to_owned()),
            failure: text::line(&status.migration_state.failure_reason),
            end: result.and(end).and_then(|time| time.parse().ok()),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::objects::fixtures::{migration, vmi};

    #[test]
    fn only_a_pending_vmim_is_held_up_and_only_a_later_one_has_a_target() {
        let seen = |phase| {
            let quota = json!({"type": "migrationRejectedByResourceQuota", "status": "True"});
            let status = json!({"phase": phase, "conditions": [quota]});
            let seen = migration(json!({"status": status})).describe("m", None, &[]);
            (seen.held_up.contains("ResourceQuota"), seen.has_target)
        };
        assert_eq!(seen("Pending"), (true, false));
        assert_eq!(seen("Scheduling"), (false, true));
        assert_eq!(seen("Failed"), (false, false));
    }

    #[test]
    fn a_state_left_by_an_earlier_migration_is_ignored() {
        let state = |uid| json!({"migrationUid": uid, "failed": true, "failureReason": "no room"});
        let seen = |phase, uid| {
            let vmi = vmi(json!({"status": {"migrationState": state(uid)}}));
            let seen =
                migration(json!({"status": {"phase": phase}})).describe("m", Some(&vmi), &[]);
            (seen.state(), seen.message)
        };
        assert_eq!(
            seen("Scheduled", "earlier"),
            (MigrationState::Pending, "".into())
        );
        assert_eq!(
            seen("Failed", "earlier"),
            (MigrationState::Failed, "".into())
        );
        assert_eq!(seen("Running", "m-1"), (MigrationState::Started, "".into()));
        assert_eq!(
            seen("Failed", "m-1"),
            (MigrationState::Failed, "no room".into())
        );
    }
}
