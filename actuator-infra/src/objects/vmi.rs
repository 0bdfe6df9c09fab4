//! A VirtualMachineInstance.

use std::sync::Arc;

use decant_guards::vm as guards;
use decant_proto::v1;
use decant_runtime::text;
use jiff::Timestamp;
use serde::Deserialize;

use super::{
    Condition, Identity, Pod, Resources, Symbol,
    domain::{Domain, Memory},
    trouble,
    vm::Volume,
};

/// The guest agent reports every interface in the VM, so a tenant chooses how many there are.
const MAX_ADDRESSES: usize = 32;
/// KubeVirt's built-in `completionTimeoutPerGiB`, in seconds.
const COMPLETION_TIMEOUT: u64 = 150;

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
    /// That migration's `completionTimeoutPerGiB`, which shows the MigrationPolicy that applies.
    completion_timeout: Option<u64>,
    /// What KubeVirt multiplies that by: despite the name, its memory in GB, rounded up.
    gigabytes: u64,
    /// KubeVirt says so from 1.7 on.
    pub marked_at: Option<Timestamp>,
    pub changing_volumes: bool,
    /// What its conditions say of why it is not up.
    pub trouble: Option<Box<str>>,
    pub firmware_uuid: String,
    pub size: Resources,
}

impl Vmi {
    /// What the decider is told. `completion_timeout` is that of KubeVirt's CR.
    pub fn describe(&self, pods: &[Arc<Pod>], completion_timeout: Option<u64>) -> v1::Vmi {
        let mut state = self.state.clone();
        let each = self
            .completion_timeout
            .or(completion_timeout)
            .unwrap_or(COMPLETION_TIMEOUT);
        state.migration_timeout_seconds = each.saturating_mul(self.gigabytes);
        if state.host.is_empty()
            && let Some(pod) = self.pod(pods)
        {
            state.unschedulable.clone_from(&pod.unschedulable);
        }
        state
    }

    /// The pod in which it runs, or is to, among those of its VM.
    pub fn pod<'a>(&self, pods: &'a [Arc<Pod>]) -> Option<&'a Pod> {
        let (uid, host) = (Symbol::of(&self.state.uid), Symbol::of(&self.state.host));
        let own = pods
            .iter()
            .filter(|pod| pod.launcher.as_ref().is_some_and(|it| it.vmi_uid == uid));
        own.max_by_key(|pod| pod.host == Some(host))
            .map(Arc::as_ref)
    }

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
    volumes: Vec<Volume>,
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
    volume_status: Vec<VolumeStatus>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct VolumeStatus {
    name: String,
    persistent_volume_claim_info: ClaimInfo,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ClaimInfo {
    access_modes: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct MigrationConfiguration {
    #[serde(rename = "completionTimeoutPerGiB")]
    completion_timeout_per_gib: Option<u64>,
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
    migration_configuration: MigrationConfiguration,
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

    /// KubeVirt names only the first claim that is not shared, and looks at disks last of all
    /// (`calculateLiveMigrationCondition` in virt-handler). The claim may have been unplugged since.
    fn is_held_by_hotplug_alone(&self, volumes: &[Volume]) -> bool {
        let Some(refusal) = Condition::find(&self.conditions, "LiveMigratable", "False") else {
            return false;
        };
        let after = refusal.message.split_once("PVC ").map(|(_, rest)| rest);
        let Some(named) = after.and_then(|rest| rest.split(' ').next()) else {
            return false;
        };
        let unshared = |volume: &Volume| {
            let statuses = self
                .volume_status
                .iter()
                .filter(|status| status.name == volume.name);
            let mut modes =
                statuses.map(|status| &status.persistent_volume_claim_info.access_modes);
            modes
                .any(|modes| !modes.is_empty() && !modes.iter().any(|mode| mode == "ReadWriteMany"))
        };
        let stays_in_the_way = |volume: &Volume| {
            volume.is_on_its_host()
                || volume
                    .claim()
                    .is_some_and(|claim| claim == named || unshared(volume))
        };
        refusal.reason == "DisksNotLiveMigratable"
            && !volumes
                .iter()
                .any(|volume| !volume.is_hotplugged() && stays_in_the_way(volume))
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
        let memory = status.memory.guest_current.or(spec.domain.guest_memory());
        let holds = |condition| Condition::find(&status.conditions, condition, "True");
        let state = v1::Vmi {
            uid: metadata.uid.clone(),
            descheduled: metadata.annotations.eviction_source == "descheduler",
            ready: status.phase == "Running" && holds("Ready").is_some(),
            terminating: metadata.deletion_timestamp.is_some(),
            finished: matches!(status.phase.as_str(), "Succeeded" | "Failed"),
            not_migratable: status.not_migratable(),
            migrating: running.is_some_and(|state| !state.migration_uid.is_empty()),
            post_copy: running.is_some_and(|state| state.mode == "PostCopy"),
            memory_bytes: memory.0,
            addresses: status.addresses(),
            unschedulable: Condition::unschedulable(&status.conditions),
            migration_timeout_seconds: 0,
            hotplug_blocks_migration: status.is_held_by_hotplug_alone(&spec.volumes),
            host: status.node_name,
            mark: status.evacuation_node_name,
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
            completion_timeout: migration.migration_configuration.completion_timeout_per_gib,
            gigabytes: spec.domain.guest_memory().0.div_ceil(1_000_000_000),
            marked_at: holds("EvictionRequested")
                .and_then(|it| it.last_transition_time.as_ref()?.parse().ok()),
            changing_volumes: holds("VolumesChange").is_some(),
            trouble: trouble::of_conditions(&status.conditions),
            firmware_uuid: spec.domain.firmware_uuid(),
            size: spec.domain.size(),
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
    fn kubevirts_timeout_goes_by_the_migration_then_the_cr_and_counts_in_gigabytes() {
        let timeout = |of_migration: Option<u64>, of_cr| {
            let state =
                json!({"migrationConfiguration": {"completionTimeoutPerGiB": of_migration}});
            let domain = json!({"memory": {"guest": "8Gi"}});
            vmi(json!({"spec": {"domain": domain}, "status": {"migrationState": state}}))
                .describe(&[], of_cr)
                .migration_timeout_seconds
        };
        assert_eq!(timeout(None, None), 9 * 150);
        assert_eq!(timeout(None, Some(20)), 9 * 20);
        assert_eq!(timeout(Some(800), Some(20)), 9 * 800);
    }

    #[test]
    fn a_hotplugged_volume_is_blamed_only_if_nothing_else_is_in_the_way() {
        let blamed = |claim: &str, root_mode: &str| {
            let message =
                format!("cannot migrate VMI: PVC {claim} is not shared, live migration requires");
            let refusal = json!({
                "type": "LiveMigratable", "status": "False", "reason": "DisksNotLiveMigratable", "message": message,
            });
            let volumes = json!([
                {"name": "a", "dataVolume": {"name": "plugged", "hotpluggable": true}},
                {"name": "b", "dataVolume": {"name": "root"}},
            ]);
            let root =
                json!({"name": "b", "persistentVolumeClaimInfo": {"accessModes": [root_mode]}});
            let status = json!({"conditions": [refusal], "volumeStatus": [root]});
            vmi(json!({"spec": {"volumes": volumes}, "status": status}))
                .state
                .hotplug_blocks_migration
        };
        assert!(blamed("plugged", "ReadWriteMany") && blamed("unplugged-since", "ReadWriteMany"));
        assert!(!blamed("plugged", "ReadWriteOnce") && !blamed("root", "ReadWriteMany"));
    }

    #[test]
    fn hotplugged_memory_counts() {
        let spec = json!({"domain": {"resources": {"requests": {"memory": "1Gi"}}}});
        assert_eq!(vmi(json!({"spec": spec})).state.memory_bytes, 1 << 30);
        let grown = json!({"spec": spec, "status": {"memory": {"guestCurrent": "2Gi"}}});
        assert_eq!(vmi(grown).state.memory_bytes, 2 << 30);
    }
}
