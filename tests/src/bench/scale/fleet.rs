//! The fleet's objects on a real API server, and the least of KubeVirt that moves them.
//!
//! The sandbox's stand-in runs a real pod for each VMI, which two cores cannot do for 10,000. Here
//! the CRDs are bare, a mark is a patch, and the pods only hold room.

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use crate::{
    Cluster, Object,
    cluster::{kubelet, object::merge},
    kind,
};

pub const GUESTS: usize = 1000;
pub const NODES: usize = 10;
pub const VMS: usize = GUESTS * NODES;
pub const HOSTS: usize = 500;
const NAMESPACES: usize = 100;
const CALLS_AT_ONCE: usize = 16;
pub const ELSEWHERE: &str = "elsewhere";

/// A VM's place in the fleet.
#[derive(Clone)]
pub struct Member {
    pub namespace: String,
    /// Empty for a VM that is not Decant's.
    pub guest: String,
    pub name: String,
    pub host: String,
    pub migratable: bool,
}

impl Member {
    /// The first VM of every tenth guest cannot migrate. The first VMs of all guests are two to a host.
    pub fn number(index: usize) -> Self {
        let (guest, node) = (index / NODES, index % NODES);
        Self {
            namespace: format!("tenant-{}", guest % NAMESPACES),
            guest: format!("guest-{guest}"),
            name: format!("vm-{index}"),
            host: format!("host-{}", (guest + node * 50) % HOSTS),
            migratable: node != 0 || guest % 10 != 0,
        }
    }

    pub async fn add(&self, cluster: &Cluster) -> Result<()> {
        let template = json!({"metadata": {"labels": self.labels()}, "spec": self.spec()});
        let vm = json!({"metadata": {"name": self.name}, "spec": {"runStrategy": "Always", "template": template}});
        let vm = cluster.create(kind::VM, &self.namespace, vm).await?;
        self.start(cluster, vm.text("/metadata/uid"), &self.host)
            .await
    }

    /// Creates a running VMI that is larger than those of a real KubeVirt, which take 3 to 4.3 kB.
    pub async fn start(&self, cluster: &Cluster, vm_uid: &str, host: &str) -> Result<()> {
        let time = "2026-01-01T00:00:00Z";
        let condition = |kind, holds| json!({"type": kind, "status": if holds { "True" } else { "False" }, "reason": "Stated", "lastProbeTime": null, "lastTransitionTime": time});
        let phases = ["Pending", "Scheduling", "Scheduled", "Running"]
            .map(|phase| json!({"phase": phase, "phaseTransitionTimestamp": time}));
        let annotations: serde_json::Map<_, _> = (0..20)
            .map(|n| {
                (
                    format!("platform.example.com/setting-{n}"),
                    json!(format!("{}-{n:080}", self.name)),
                )
            })
            .collect();
        let vmi = json!({
            "metadata": {
                "name": self.name, "labels": self.labels(), "annotations": annotations,
                "ownerReferences": [{"apiVersion": "kubevirt.io/v1", "kind": "VirtualMachine", "name": self.name, "uid": vm_uid, "controller": true}],
            },
            "spec": self.spec(),
            "status": {
                "phase": "Running", "nodeName": host, "phaseTransitionTimestamps": phases, "qosClass": "Burstable",
                "conditions": [condition("Ready", true), condition("LiveMigratable", self.migratable), condition("AgentConnected", true)],
                "interfaces": [{"name": "default", "ipAddress": "192.0.2.1", "ipAddresses": ["192.0.2.1"], "mac": "02:00:00:00:00:01"}],
                "memory": {"guestAtBoot": "8Gi", "guestCurrent": "8Gi", "guestRequested": "8Gi"},
            },
        });
        cluster
            .create(kind::VMI, &self.namespace, vmi)
            .await
            .map(drop)
    }

    /// With all that the scheduler reads of a real one, and its guest's VMs kept apart.
    fn launcher(&self, vmi_uid: &str) -> Value {
        let host = self.host.as_str();
        let mut labels = self.labels();
        for key in [
            "kubevirt.io/vm",
            "vm.kubevirt.io/name",
            "vmi.kubevirt.io/id",
            "name",
        ] {
            labels[key] = self.name.as_str().into();
        }
        labels["kubevirt.io"] = "virt-launcher".into();
        labels["kubevirt.io/created-by"] = vmi_uid.into();
        labels["kubevirt.io/nodeName"] = host.into();
        let devices = json!({"devices.kubevirt.io/kvm": "1", "devices.kubevirt.io/tun": "1"});
        let mut requests = json!({"cpu": "400m", "memory": "8480Mi", "ephemeral-storage": "50M"});
        merge(&mut requests, &devices);
        let apart = json!({
            "topologyKey": "kubernetes.io/hostname",
            "labelSelector": {"matchLabels": {"decant.dev/guest": self.guest}},
        });
        json!({
            "metadata": {
                "generateName": format!("virt-launcher-{}-", self.name),
                "labels": labels,
                "annotations": {"kubevirt.io/domain": self.name, kubelet::PHASE: "Pending"},
            },
            "spec": {
                "nodeName": host, "nodeSelector": {"kubevirt.io/schedulable": "true"},
                "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}},
                "containers": [{"name": "compute", "image": "none", "resources": {"requests": requests, "limits": devices}}],
            },
        })
    }

    fn labels(&self) -> Value {
        if self.guest.is_empty() {
            json!({})
        } else {
            json!({"decant.dev/guest": self.guest})
        }
    }

    fn spec(&self) -> Value {
        json!({
            "evictionStrategy": "External", "architecture": "amd64", "terminationGracePeriodSeconds": 30,
            "domain": {
                "cpu": {"cores": 4, "model": "host-model"}, "memory": {"guest": "8Gi"}, "machine": {"type": "q35"},
                "devices": {"interfaces": [{"name": "default", "masquerade": {}}], "disks": [{"name": "scratch", "disk": {"bus": "virtio"}}]},
            },
            "networks": [{"name": "default", "pod": {}}],
            "volumes": [{"name": "scratch", "emptyDisk": {"capacity": "20Gi"}}],
        })
    }

    pub async fn set_status(&self, cluster: &Cluster, status: Value) -> Result<()> {
        cluster
            .patch(
                kind::VMI,
                &self.namespace,
                &self.name,
                json!({"status": status}),
            )
            .await
            .map(drop)
    }

    pub async fn mark(&self, cluster: &Cluster) -> Result<()> {
        self.set_status(cluster, json!({"evacuationNodeName": self.host}))
            .await
    }

    /// Ends a migration. Its VMIM is removed, as KubeVirt does with old ones.
    pub async fn arrive(&self, cluster: &Cluster, migration: &Value, host: &str) -> Result<()> {
        self.set_status(
            cluster,
            json!({"nodeName": host, "evacuationNodeName": null, "migrationState": null}),
        )
        .await?;
        cluster
            .delete(kind::VMIM, &self.namespace, migration.name())
            .await
    }
}

/// Runs `call` for each item, a few at a time.
pub async fn for_all<T>(
    items: impl IntoIterator<Item = T>,
    call: impl AsyncFn(T) -> Result<()>,
) -> Result<()> {
    stream::iter(items)
        .map(|item| call(item))
        .buffer_unordered(CALLS_AT_ONCE)
        .try_collect()
        .await
}

pub async fn populate(cluster: &Cluster) -> Result<()> {
    for_all(0..NAMESPACES, async |n| {
        cluster.add_namespace(&format!("tenant-{n}")).await
    })
    .await?;
    for_all(0..HOSTS, async |n| {
        let name = format!("host-{n}");
        let labels = json!({"kubernetes.io/hostname": name, "kubevirt.io/schedulable": "true"});
        let room = json!({
            "cpu": "64", "memory": "512Gi", "ephemeral-storage": "100G", "pods": "110",
            "devices.kubevirt.io/kvm": "1k", "devices.kubevirt.io/tun": "1k",
        });
        let status = json!({
            "allocatable": room, "nodeInfo": {"bootID": name},
            "conditions": [{"type": "Ready", "status": "True"}],
        });
        let host = json!({"metadata": {"name": name, "labels": labels}, "status": status});
        cluster.ensure(kind::NODE, "", host).await
    })
    .await?;
    for_all(0..VMS, async |index| {
        let vm = Member::number(index);
        vm.add(cluster).await?;
        let vmi = cluster.get(kind::VMI, &vm.namespace, &vm.name).await?;
        cluster
            .create(kind::POD, &vm.namespace, vm.launcher(vmi.uid()))
            .await
            .map(drop)
    })
    .await
}
