//! A VirtualMachineInstance.

use decant_guards::vm as guards;
use decant_proto::v1;
use decant_runtime::text;
use serde::Deserialize;

use super::{Bytes, Condition, Identity};

/// The guest agent reports every interface in the VM, so a tenant chooses how many there are.
const MAX_ADDRESSES: usize = 32;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Object")]
pub struct Vmi {
    /// What the decider is told.
    pub state: v1::Vmi,
    pub identity: Identity,
    pub resource_version: String,
    /// The UID of the VirtualMachine that owns it.
    pub owner: Option<String>,
    pub succeeded: bool,
    /// It has CAPK's label `vm-is-terminal`.
    pub terminal: bool,
    /// The UID of the VMIM that its `migrationState` is about, which may be long over.
    pub migration: String,
    /// Why that migration failed.
    pub migration_failure: String,
}

impl Vmi {
    pub fn for_guards(&self) -> guards::Vmi<'_> {
        guards::Vmi {
            uid: &self.state.uid,
            host: &self.state.host,
            mark: Some(&*self.state.mark).filter(|mark| !mark.is_empty()),
            terminating: self.state.terminating,
            post_copy: self.state.post_copy,
        }
    }
}

type Object = super::Object<Spec, Status>;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    eviction_strategy: Option<String>,
    hostname: String,
    domain: Domain,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Domain {
    memory: Memory,
    resources: Resources,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Memory {
    guest: Bytes,
    guest_current: Bytes,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Resources {
    requests: Amounts,
    limits: Amounts,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Amounts {
    memory: Bytes,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    phase: String,
    node_name: String,
    evacuation_node_name: String,
    conditions: Vec<Condition>,
    interfaces: Vec<Interface>,
    memory: Memory,
    migration_state: Option<MigrationState>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Interface {
    ip_address: Option<String>,
    ip_addresses: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct MigrationState {
    migration_uid: String,
    completed: bool,
    failed: bool,
    mode: String,
    pub failure_reason: String,
    pub end_timestamp: Option<String>,
}

impl Status {
    fn not_migratable(&self) -> String {
        let Some(Condition {
            reason, message, ..
        }) = Condition::find(&self.conditions, "LiveMigratable", "False")
        else {
            return String::new();
        };
        let reason = if reason.is_empty() {
            "NotMigratable"
        } else {
            reason
        };
        text::line(format!("{reason}: {message}").trim_end_matches([':', ' ']))
    }

    fn addresses(&self) -> Vec<String> {
        let all = self
            .interfaces
            .iter()
            .flat_map(|i| i.ip_address.iter().chain(&i.ip_addresses));
        let mut addresses = Vec::new();
        // Old versions of KubeVirt append the prefix length.
        for address in all.filter_map(|address| address.split('/').next()) {
            let new = !addresses.iter().any(|known| known == address);
            if new && address.parse::<std::net::IpAddr>().is_ok() && addresses.len() < MAX_ADDRESSES
            {
                addresses.push(address.to_owned());
            }
        }
        addresses
    }
}

impl From<Object> for Vmi {
    fn from(
        Object {
            metadata,
            spec,
            mut status,
        }: Object,
    ) -> Self {
        let migration = status.migration_state.take();
        // KubeVirt 1.6 to 1.8 set `failed` without `completed`.
        let running = migration
            .as_ref()
            .filter(|state| !state.completed && !state.failed);
        let Domain { memory, resources } = spec.domain;
        let memory = (status.memory.guest_current.or(memory.guest))
            .or(resources.requests.memory)
            .or(resources.limits.memory);
        let state = v1::Vmi {
            uid: metadata.uid.clone(),
            descheduled: metadata.annotations.eviction_source == "descheduler",
            ready: status.phase == "Running"
                && Condition::find(&status.conditions, "Ready", "True").is_some(),
            terminating: metadata.deletion_timestamp.is_some(),
            finished: matches!(status.phase.as_str(), "Succeeded" | "Failed"),
            not_migratable: status.not_migratable(),
            migrating: running.is_some_and(|state| !state.migration_uid.is_empty()),
            post_copy: running.is_some_and(|state| state.mode == "PostCopy"),
            memory_bytes: memory.0,
            addresses: status.addresses(),
            host: status.node_name,
            mark: status.evacuation_node_name,
            ..Default::default()
        };
        let migration = migration.unwrap_or_default();
        let owner = metadata
            .owner_references
            .iter()
            .find(|owner| owner.kind == "VirtualMachine");
        Self {
            state,
            identity: Identity::new(&metadata, spec.eviction_strategy.as_deref(), spec.hostname),
            owner: owner.map(|owner| owner.uid.clone()),
            succeeded: status.phase == "Succeeded",
            terminal: metadata.labels.terminal.is_some(),
            migration: migration.migration_uid,
            migration_failure: text::line(&migration.failure_reason),
            resource_version: metadata.resource_version,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::objects::fixtures::vmi;

    #[test]
    fn a_migration_that_has_ended_is_neither_running_nor_in_post_copy() {
        let flags = |end: &str| {
            let state = json!({"migrationUid": "m", "mode": "PostCopy", end: true});
            let vmi = vmi(json!({"status": {"migrationState": state}})).state;
            (vmi.migrating, vmi.post_copy)
        };
        assert_eq!(flags("abortRequested"), (true, true));
        assert_eq!(flags("completed"), (false, false));
        assert_eq!(flags("failed"), (false, false));
    }

    #[test]
    fn a_false_condition_without_a_reason_still_means_not_migratable() {
        let conditions = json!([{"type": "LiveMigratable", "status": "False"}]);
        let state = vmi(json!({"status": {"conditions": conditions}})).state;
        assert_eq!(state.not_migratable, "NotMigratable");
        assert_eq!(vmi(json!({})).state.not_migratable, "");
    }

    #[test]
    fn addresses_are_valid_distinct_and_bounded() {
        let mut many: Vec<_> = (1..99).map(|n| format!("10.0.0.{n}/24")).collect();
        many.insert(0, "junk".into());
        let interfaces = json!([{"ipAddress": "10.0.0.1", "ipAddresses": many}]);
        let addresses = vmi(json!({"status": {"interfaces": interfaces}}))
            .state
            .addresses;
        assert_eq!(addresses[..2], ["10.0.0.1", "10.0.0.2"]);
        assert_eq!(addresses.len(), 32);
    }

    #[test]
    fn hotplugged_memory_counts() {
        let spec = json!({"domain": {"resources": {"requests": {"memory": "1Gi"}}}});
        assert_eq!(vmi(json!({"spec": spec})).state.memory_bytes, 1 << 30);
        let grown = json!({"spec": spec, "status": {"memory": {"guestCurrent": "2Gi"}}});
        assert_eq!(vmi(grown).state.memory_bytes, 2 << 30);
    }
}
