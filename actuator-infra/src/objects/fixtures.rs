//! Objects for tests: each is a sound one, changed by a JSON merge patch.

use std::sync::Arc;

use decant_runtime::k8s::Key;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{Host, Migration, Pod, Vm, Vmi};

pub fn key(name: &str) -> Key {
    Key {
        namespace: "ns".into(),
        name: name.into(),
    }
}

pub fn decode<T: DeserializeOwned>(object: Value) -> T {
    serde_json::from_value(object).unwrap()
}

pub fn patched(mut object: Value, patch: Value) -> Value {
    json_patch::merge(&mut object, &patch);
    object
}

/// The VMI `vmi-1` of the VM `vm-1`, running on `h1` and marked.
pub fn vmi_json(patch: Value) -> Value {
    let vmi = json!({
        "metadata": {
            "uid": "vmi-1",
            "resourceVersion": "7",
            "labels": {"decant.dev/guest": "blue"},
            "ownerReferences": [{"kind": "VirtualMachine", "uid": "vm-1"}],
        },
        "spec": {"evictionStrategy": "External"},
        "status": {"phase": "Running", "nodeName": "h1", "evacuationNodeName": "h1"},
    });
    patched(vmi, patch)
}

pub fn vmi(patch: Value) -> Vmi {
    decode(vmi_json(patch))
}

pub fn vm_json(patch: Value) -> Value {
    let template = json!({
        "metadata": {"labels": {"decant.dev/guest": "blue"}},
        "spec": {"evictionStrategy": "External"},
    });
    let spec = json!({"runStrategy": "Always", "template": template});
    patched(json!({"metadata": {"uid": "vm-1"}, "spec": spec}), patch)
}

pub fn vm(patch: Value) -> Vm {
    decode(vm_json(patch))
}

/// A VM with these fields in its template's spec.
pub fn vm_with(spec: Value) -> Vm {
    vm(json!({"spec": {"template": {"spec": spec}}}))
}

/// The VMIM `m-1` of the VMI `w`.
pub fn migration_json(patch: Value) -> Value {
    patched(
        json!({"metadata": {"uid": "m-1"}, "spec": {"vmiName": "w"}}),
        patch,
    )
}

pub fn migration(patch: Value) -> Migration {
    decode(migration_json(patch))
}

pub fn host(name: &str, patch: Value) -> (String, Arc<Host>) {
    let host = json!({
        "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name}},
        "status": {"allocatable": {"cpu": "8", "memory": "8Gi", "pods": "110"}},
    });
    (name.into(), Arc::new(decode(patched(host, patch))))
}

/// The launcher pod of a VM's first VMI, on `h1`. Its VMI's UID is the VM's name.
pub fn launcher(vm: &str, memory: &str, patch: Value) -> Pod {
    let pod = json!({
        "metadata": {
            "namespace": "ns", "name": vm,
            "labels": {"kubevirt.io/created-by": vm}, "annotations": {"kubevirt.io/domain": vm},
        },
        "spec": {"nodeName": "h1", "containers": [{"resources": {"requests": {"memory": memory}}}]},
    });
    decode(patched(pod, patch))
}
