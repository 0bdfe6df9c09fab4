//! The virtual hardware of a VMI, or of a VM's template.

use decant_runtime::text;
use serde::{Deserialize, de::IgnoredAny};

use super::{Bytes, Resources};

/// KubeVirt's default `cpuAllocationRatio` requests a tenth of a core for each vCPU.
const MILLIS_PER_VCPU: i64 = 100;
const UUID_LIMIT: usize = 64;

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Domain {
    pub devices: Devices,
    pub memory: Memory,
    cpu: Cpu,
    resources: Requirements,
    firmware: Firmware,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Devices {
    pub disks: Vec<Disk>,
    pub interfaces: Vec<Interface>,
    pub autoattach_pod_interface: Option<bool>,
    gpus: Vec<HostDevice>,
    host_devices: Vec<HostDevice>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Disk {
    pub name: String,
    pub boot_order: Option<u32>,
    pub cdrom: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Interface {
    /// A plugin, such as OVN-Kubernetes' for networks of its own.
    pub binding: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct HostDevice {
    device_name: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Memory {
    guest: Bytes,
    pub guest_current: Bytes,
    hugepages: Option<Hugepages>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Hugepages {
    page_size: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Cpu {
    sockets: u32,
    cores: u32,
    threads: u32,
    dedicated_cpu_placement: bool,
    features: Vec<Feature>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Feature {
    name: String,
    policy: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Requirements {
    requests: Resources,
    limits: Resources,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Firmware {
    uuid: String,
}

impl Domain {
    fn stated(&self, resource: &str) -> Option<i64> {
        let Requirements { requests, limits } = &self.resources;
        [requests.get(resource), limits.get(resource)]
            .into_iter()
            .find(|amount| *amount > 0)
    }

    /// The memory that the guest is given.
    pub fn guest_memory(&self) -> Bytes {
        let stated = self.stated("memory").unwrap_or_default();
        self.memory.guest.or(Bytes(stated.unsigned_abs()))
    }

    /// Roughly what its pod would request, without KubeVirt's overhead. It serves to tell how much
    /// a VM has grown since its VMI was made.
    pub fn size(&self) -> Resources {
        let mut size = Resources::default();
        let guest = i64::try_from(self.memory.guest.0).unwrap_or(i64::MAX);
        let memory = self.stated("memory").unwrap_or(guest);
        match &self.memory.hugepages {
            Some(pages) => size.set(&format!("hugepages-{}", pages.page_size), memory),
            None => size.set("memory", memory),
        }
        let topology = [self.cpu.sockets, self.cpu.cores, self.cpu.threads];
        let each = if self.cpu.dedicated_cpu_placement {
            1000
        } else {
            MILLIS_PER_VCPU
        };
        let cpu =
            (topology.iter()).fold(each, |all: i64, n| all.saturating_mul((*n).max(1).into()));
        size.set("cpu", self.stated("cpu").unwrap_or(cpu));
        let devices = self.devices.gpus.iter().chain(&self.devices.host_devices);
        for name in devices.flat_map(|device| &device.device_name) {
            size.set(name, size.get(name).saturating_add(1));
        }
        size
    }

    /// The host labels that KubeVirt asks for on account of the CPU features that it requires.
    pub fn feature_labels(&self) -> impl Iterator<Item = String> {
        (self.cpu.features.iter())
            .filter(|feature| matches!(&*feature.policy, "" | "require"))
            .map(|feature| format!("cpu-feature.node.kubevirt.io/{}", feature.name))
    }

    pub fn firmware_uuid(&self) -> String {
        text::clean(&self.firmware.uuid, UUID_LIMIT)
    }
}
