//! Disks for VMs that are cloned from golden images.

use anyhow::Result;
use decant_tests::{Scenario, kind, kubevirt::Vm};
use serde_json::{Value, json};

/// The `spec` of a claim.
pub fn claim(size: &str, class: &str) -> Value {
    json!({
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": size}},
        "storageClassName": class,
    })
}

pub async fn add_claim(s: &Scenario, name: &str, size: &str, class: &str) -> Result<()> {
    let claim = json!({"metadata": {"name": name}, "spec": claim(size, class)});
    s.infra
        .create(kind::PVC, &s.namespace, claim)
        .await
        .map(drop)
}

/// Gives a VM the disk `NAME-root` of 10Gi and class `fast`, cloned from an image. The disk's own
/// claim is missing unless the test adds it.
pub fn cloned_disk(vm: Vm, namespace: &str, image: &str) -> Vm {
    let image = json!({"namespace": namespace, "name": image});
    disk_from(vm, json!({"source": {"pvc": image}}))
}

/// The same, from the image that a DataSource in the VM's namespace names.
pub fn referenced_disk(vm: Vm, data_source: &str) -> Vm {
    let reference = json!({"kind": "DataSource", "name": data_source});
    disk_from(vm, json!({"sourceRef": reference}))
}

fn disk_from(vm: Vm, mut spec: Value) -> Vm {
    let disk = format!("{}-root", vm.name);
    spec["storage"] = claim("10Gi", "fast");
    vm.with_vm(
        json!({"spec": {"dataVolumeTemplates": [{"metadata": {"name": disk}, "spec": spec}]}}),
    )
    .with_vmi(json!({"spec": {"volumes": [{"name": "root", "dataVolume": {"name": disk}}]}}))
}
