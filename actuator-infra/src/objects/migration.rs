//! A VirtualMachineInstanceMigration (VMIM).

use decant_proto::v1::{self, MigrationState};
use decant_runtime::text;
use jiff::Timestamp;
use serde::Deserialize;

use super::{Vmi, vmi};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Object")]
pub struct Migration {
    pub uid: String,
    /// The name of the VMI. A VMIM acts on whichever VMI has that name.
    pub vmi: String,
    pub withdrawn: bool,
    /// Succeeded or failed, once it has.
    result: Option<MigrationState>,
    failure: String,
    end: Option<Timestamp>,
}

impl Migration {
    pub fn is_finished(&self) -> bool {
        self.result.is_some()
    }

    pub fn describe(&self, name: &str, vmi: Option<&Vmi>) -> v1::Migration {
        let reached = vmi.filter(|vmi| vmi.migration == self.uid);
        let state = self.result.unwrap_or(match reached {
            Some(_) => MigrationState::Started,
            None => MigrationState::Pending,
        });
        let message = match reached {
            // KubeVirt copies the reason to the VMIM one write after the phase.
            Some(vmi) if self.failure.is_empty() && state == MigrationState::Failed => {
                &vmi.migration_failure
            }
            _ => &self.failure,
        };
        v1::Migration {
            name: name.to_owned(),
            state: state.into(),
            withdrawn: self.withdrawn,
            message: message.clone(),
            end_time: self.end.map(decant_proto::timestamp),
            ..Default::default()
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
        let end = (status.phase_transition_timestamps.into_iter())
            .find(|transition| transition.phase == status.phase)
            .and_then(|transition| transition.phase_transition_timestamp)
            .or(status.migration_state.end_timestamp);
        Self {
            uid: metadata.uid,
            vmi: spec.vmi_name,
            withdrawn: metadata.deletion_timestamp.is_some(),
            result,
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
    fn a_state_left_by_an_earlier_migration_is_ignored() {
        let state = |uid| json!({"migrationUid": uid, "failed": true, "failureReason": "no room"});
        let seen = |phase, uid| {
            let vmi = vmi(json!({"status": {"migrationState": state(uid)}}));
            let seen = migration(json!({"status": {"phase": phase}})).describe("m", Some(&vmi));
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
