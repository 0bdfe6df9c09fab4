//! A VirtualMachine: whether it is meant to run, and what its next VMI would need.

use decant_guards::vm as guards;
use decant_runtime::{k8s::Key, text};
use serde::{Deserialize, de::IgnoredAny};

use super::{
    Bytes, Condition, Identity, Meta, Named, Resources, Vmi, domain::Domain,
    storage::DataVolumeSpec, trouble,
};
use crate::preflight::Placement;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Object")]
pub struct Vm {
    pub uid: String,
    pub identity: Identity,
    strategy: RunStrategy,
    pub deleting: bool,
    /// A stop is queued, with no start behind it.
    pub stop_requested: bool,
    pub start_requested: bool,
    /// It has CAPK's label `vm-is-terminal`.
    pub terminal: bool,
    /// The name of the root disk, if a restart would wipe it.
    pub ephemeral_root: Option<String>,
    pub placement: Placement,
    pub disks: Box<[Disk]>,
    /// The name of a volume that is a file on its host.
    pub host_disk: Option<String>,
    /// Why KubeVirt would not start it, as far as the VM itself shows.
    pub cannot_start: Option<String>,
    /// What its status says of why it is not up.
    pub trouble: Option<Box<str>>,
    /// Its template has changed in a way that reaches only the next VMI.
    pub restart_required: bool,
    pub size: Resources,
    pub addressing: Addressing,
    pub firmware_uuid: String,
}

/// Where a VM's address comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Addressing {
    /// Its template asks the CNI for a fixed one.
    Fixed,
    /// It has its pod's, and no other.
    Pod,
    /// A secondary network or a binding plugin, of which nothing is known.
    Other,
}

/// A disk that lives in a PersistentVolumeClaim.
#[derive(Clone, Debug, PartialEq)]
pub struct Disk {
    pub claim: String,
    /// How KubeVirt would make the claim again.
    pub template: Option<DiskTemplate>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct DiskTemplate {
    /// The golden image that is cloned. Its namespace is empty when it is the VM's.
    pub image: Option<Key>,
    /// The DataSource that names the image instead, likewise.
    pub data_source: Option<Key>,
    pub size: Bytes,
    pub class: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
enum RunStrategy {
    Always,
    RerunOnFailure,
    Manual,
    Once,
    Halted,
    /// One that is not known to start a VM again.
    #[serde(other)]
    Other,
}

impl Vm {
    pub const CHANGING_VOLUMES: &str =
        "KubeVirt is changing its volumes, and would never start it again if its VMI went now";

    pub fn owns(&self, vmi: &Vmi) -> bool {
        vmi.owner.as_ref() == Some(&self.uid)
    }

    pub fn for_guards(&self) -> guards::Vm {
        guards::Vm {
            stopping: self.is_stopping(),
            needs_start: self.needs_start(),
            start_requested: self.start_requested,
        }
    }

    /// Someone wants it down.
    pub fn is_stopping(&self) -> bool {
        let halted = matches!(self.strategy, RunStrategy::Halted | RunStrategy::Other);
        self.deleting || self.stop_requested || halted
    }

    /// Whether KubeVirt waits for a `start` once the VMI has been deleted.
    pub fn needs_start(&self) -> bool {
        matches!(
            self.strategy,
            RunStrategy::Manual | RunStrategy::RerunOnFailure
        )
    }

    pub fn runs_once(&self) -> bool {
        self.strategy == RunStrategy::Once
    }

    /// Whether KubeVirt replaces a VMI that has ended by itself.
    pub fn reruns(&self, vmi: &Vmi) -> bool {
        self.strategy == RunStrategy::Always
            || (self.strategy == RunStrategy::RerunOnFailure && !vmi.succeeded)
    }
}

type Object = super::Object<Spec, Status>;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    running: Option<bool>,
    run_strategy: Option<RunStrategy>,
    template: Template,
    data_volume_templates: Vec<DataVolumeTemplate>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Template {
    metadata: Option<Meta>,
    spec: TemplateSpec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct TemplateSpec {
    eviction_strategy: Option<String>,
    hostname: String,
    domain: Domain,
    volumes: Vec<Volume>,
    networks: Vec<Network>,
    start_strategy: String,
    #[serde(flatten)]
    placement: Placement,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Network {
    pod: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Volume {
    pub name: String,
    container_disk: Option<IgnoredAny>,
    empty_disk: Option<IgnoredAny>,
    ephemeral: Option<Box<Volume>>,
    data_volume: Option<ClaimSource>,
    persistent_volume_claim: Option<ClaimSource>,
    host_disk: Option<HostDisk>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct ClaimSource {
    /// A DataVolume's claim has its name.
    #[serde(alias = "name")]
    pub claim_name: String,
    hotpluggable: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct HostDisk {
    shared: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct DataVolumeTemplate {
    metadata: Option<Named>,
    spec: DataVolumeSpec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    state_change_requests: Vec<Request>,
    conditions: Vec<Condition>,
    restore_in_progress: Option<String>,
    printable_status: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Request {
    action: String,
}

impl Volume {
    fn source(&self) -> Option<&ClaimSource> {
        (self.data_volume.as_ref())
            .or(self.persistent_volume_claim.as_ref())
            .or_else(|| self.ephemeral.as_ref()?.source())
    }

    pub fn claim(&self) -> Option<&String> {
        self.source().map(|source| &source.claim_name)
    }

    pub fn is_hotplugged(&self) -> bool {
        self.source().is_some_and(|source| source.hotpluggable)
    }

    pub fn is_on_its_host(&self) -> bool {
        self.host_disk.as_ref().is_some_and(|disk| !disk.shared)
    }

    fn is_ephemeral(&self) -> bool {
        self.container_disk.is_some() || self.empty_disk.is_some() || self.ephemeral.is_some()
    }
}

impl Status {
    /// What `sync` and `startVMI` in KubeVirt's pkg/virt-controller/watch/vm/vm.go stop at.
    fn cannot_start(&self) -> Option<String> {
        let holds = |name| Condition::find(&self.conditions, name, "True");
        // Other failures, such as those of a hotplug, come after the start.
        let early = [
            "FailedCreate",
            "FailedFindInstancetype",
            "FailedFindPreference",
        ];
        if holds("ManualRecoveryRequired").is_some() {
            Some("KubeVirt will not start it until someone repairs its volumes (ManualRecoveryRequired)".into())
        } else if holds("VolumesChange").is_some() {
            Some(Vm::CHANGING_VOLUMES.into())
        } else if let Some(restore) = &self.restore_in_progress {
            Some(text::line(&format!("it is being restored by {restore}")))
        } else {
            let failure = holds("Failure").filter(|failure| early.contains(&&*failure.reason))?;
            Some(text::line(&format!(
                "KubeVirt could not make its next VMI: {}",
                failure.message
            )))
        }
    }
}

impl TemplateSpec {
    fn addressing(&self, meta: &Meta) -> Addressing {
        let (annotations, devices) = (&meta.annotations, &self.domain.devices);
        let attached = !self.networks.is_empty() || devices.autoattach_pod_interface != Some(false);
        let plain = self.networks.iter().all(|network| network.pod.is_some())
            && devices
                .interfaces
                .iter()
                .all(|interface| interface.binding.is_none());
        if !attached || !plain {
            Addressing::Other
        } else if annotations.kube_ovn_address.is_empty() && annotations.calico_address.is_empty() {
            Addressing::Pod
        } else {
            Addressing::Fixed
        }
    }

    /// The first disk in boot order that could hold a system. A CD-ROM keeps no state, and
    /// KubeVirt appends a disk for each volume that has none.
    fn root(&self) -> Option<&Volume> {
        let devices = &self.domain.devices.disks;
        (self.volumes.iter())
            .filter(|volume| {
                volume.is_ephemeral() || volume.claim().is_some() || volume.host_disk.is_some()
            })
            .filter_map(|volume| {
                let found = devices
                    .iter()
                    .enumerate()
                    .find(|(_, d)| d.name == volume.name);
                let rank = match found {
                    Some((_, device)) if device.cdrom.is_some() => return None,
                    Some((index, device)) => (device.boot_order.unwrap_or(u32::MAX), index),
                    None => (u32::MAX, usize::MAX),
                };
                Some((rank, volume))
            })
            .min_by_key(|(rank, _)| *rank)
            .map(|(_, volume)| volume)
    }
}

impl From<Object> for Vm {
    fn from(
        Object {
            metadata,
            spec,
            status,
        }: Object,
    ) -> Self {
        let requested = |action| {
            status
                .state_change_requests
                .iter()
                .any(|r| r.action == action)
        };
        let meta = spec.template.metadata.unwrap_or_default();
        let mut template = spec.template.spec;
        for label in template.domain.feature_labels() {
            template.placement.select(label, "true".into());
        }
        let paused = (template.start_strategy == "Paused")
            .then(|| "its startStrategy is Paused, so its next VMI would not boot".to_owned());
        let disk = |claim: &String| Disk {
            claim: claim.clone(),
            template: (spec.data_volume_templates.iter())
                .find(|template| template.metadata.as_ref().is_some_and(|m| m.name == *claim))
                .map(|template| template.spec.template()),
        };
        let root = template.root().filter(|root| root.is_ephemeral());
        Self {
            strategy: spec.run_strategy.unwrap_or(match spec.running {
                Some(true) => RunStrategy::Always,
                _ => RunStrategy::Halted,
            }),
            deleting: metadata.deletion_timestamp.is_some(),
            stop_requested: requested("Stop") && !requested("Start"),
            start_requested: requested("Start"),
            terminal: metadata.labels.terminal.is_some(),
            ephemeral_root: root.map(|root| root.name.clone()),
            disks: template
                .volumes
                .iter()
                .filter_map(Volume::claim)
                .map(disk)
                .collect(),
            host_disk: template
                .volumes
                .iter()
                .find(|it| it.is_on_its_host())
                .map(|it| it.name.clone()),
            cannot_start: status.cannot_start().or(paused),
            trouble: trouble::of_conditions(&status.conditions)
                .or_else(|| trouble::of_printable_status(&status.printable_status)),
            restart_required: Condition::find(&status.conditions, "RestartRequired", "True")
                .is_some(),
            size: template.domain.size(),
            addressing: template.addressing(&meta),
            firmware_uuid: template.domain.firmware_uuid(),
            identity: Identity::new(
                &meta,
                template.eviction_strategy.as_deref(),
                template.hostname,
            ),
            placement: template.placement,
            uid: metadata.uid,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use crate::objects::fixtures::{vm, vm_with};

    #[test]
    fn a_vm_that_someone_wants_down_is_stopping_and_one_being_restarted_is_not() {
        let requests = |actions: &[&str]| {
            let requests: Vec<_> = actions.iter().map(|a| json!({"action": a})).collect();
            json!({"status": {"stateChangeRequests": requests}})
        };
        let cases = [
            (json!({}), false),
            (
                json!({"spec": {"runStrategy": null, "running": true}}),
                false,
            ),
            (requests(&["Stop", "Start"]), false),
            (requests(&["Stop"]), true),
            (json!({"spec": {"runStrategy": "Halted"}}), true),
            (json!({"spec": {"runStrategy": "WaitAsReceiver"}}), true),
            (json!({"spec": {"runStrategy": null}}), true),
            (
                json!({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}}),
                true,
            ),
        ];
        for (change, stopping) in cases {
            assert_eq!(vm(change.clone()).is_stopping(), stopping, "{change}");
        }
    }

    #[test]
    fn the_root_disk_is_the_first_to_boot() {
        let root = |disks: Value| {
            let volumes = json!([
                {"name": "init", "cloudInitNoCloud": {}},
                {"name": "image", "containerDisk": {"image": "os"}},
                {"name": "data", "dataVolume": {"name": "d"}},
            ]);
            vm_with(json!({"volumes": volumes, "domain": {"devices": {"disks": disks}}}))
                .ephemeral_root
        };
        assert_eq!(root(json!([])).unwrap(), "image");
        assert_eq!(root(json!([{"name": "data"}, {"name": "image"}])), None);
        assert_eq!(
            root(json!([{"name": "image"}, {"name": "data", "bootOrder": 1}])),
            None
        );
        assert_eq!(
            root(json!([{"name": "image", "cdrom": {}}, {"name": "data"}])),
            None
        );
    }
}
