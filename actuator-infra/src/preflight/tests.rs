use serde_json::{Value, json};

use super::*;
use crate::objects::fixtures::{decode, host, key, launcher, vm, vm_with, vmi};

fn preflight(vm: &Vm, hosts: Option<&Hosts>, storage: &Reads) -> WayBack {
    check(
        &Subject {
            key: &key("w"),
            vm,
            vmi: None,
            pods: &[],
            host: "h1",
            room: None,
        },
        hosts,
        storage,
    )
}

/// `h1` with a GPU, and `h2` as given.
fn hosts(h2: Value) -> Hosts {
    [
        host("h1", json!({"metadata": {"labels": {"gpu": "yes"}}})),
        host("h2", h2),
    ]
    .into()
}

fn only(name: &str) -> Value {
    let term = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": [name]});
    json!({"nodeSelectorTerms": [{"matchExpressions": [term]}]})
}

#[test]
fn a_selector_that_only_its_host_meets_pins_a_vm() {
    let vm = vm_with(json!({"nodeSelector": {"gpu": "yes"}}));
    let found = preflight(&vm, Some(&hosts(json!({}))), &Reads::default());
    assert_eq!(found.pinned, "only h1 is allowed by its node selector");
    let second = hosts(json!({"metadata": {"labels": {"gpu": "yes"}}}));
    assert_eq!(
        preflight(&vm, Some(&second), &Reads::default()),
        WayBack::default()
    );
}

#[test]
fn a_host_that_is_unavailable_for_now_gives_a_warning_and_no_pin() {
    let cases = [
        (json!({"spec": {"unschedulable": true}}), "1 cordoned"),
        (
            json!({"spec": {"taints": [{"key": "a", "effect": "NoSchedule"}]}}),
            "1 with a taint",
        ),
        (
            json!({"metadata": {"labels": {RUNS_VMS: "false"}}}),
            "1 not schedulable for KubeVirt",
        ),
    ];
    for (h2, cause) in cases {
        let found = preflight(&vm(json!({})), Some(&hosts(h2)), &Reads::default());
        assert!(found.no_other_host.contains(cause), "{found:?}");
        assert_eq!(found.pinned, "");
    }
}

#[test]
fn without_the_hosts_only_a_vm_that_names_its_host_is_pinned() {
    let pinned = |spec| preflight(&vm_with(spec), None, &Reads::default()).pinned;
    let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": only("h1")});
    assert_eq!(
        pinned(json!({"affinity": {"nodeAffinity": required}})),
        "only h1 is allowed by its node affinity"
    );
    assert_eq!(pinned(json!({"nodeSelector": {"gpu": "yes"}})), "");
}

#[test]
fn a_local_volume_pins_a_vm() {
    let vm = vm_with(
        json!({"volumes": [{"name": "a", "persistentVolumeClaim": {"claimName": "root"}}]}),
    );
    let mut storage = Reads::default();
    storage.claims.insert(
        key("root"),
        Lookup::Found(decode(json!({"spec": {"volumeName": "pv"}}))),
    );
    let volume = decode(json!({"spec": {"nodeAffinity": {"required": only("h1")}}}));
    storage.volumes.insert(
        Key {
            name: "pv".into(),
            ..Key::default()
        },
        Lookup::Found(volume),
    );
    let found = preflight(&vm, Some(&hosts(json!({}))), &storage);
    assert_eq!(
        found.pinned,
        "only h1 is allowed by the volume of its disk root"
    );
}

#[test]
fn a_vm_that_capk_counts_as_terminal_needs_a_new_machine_and_one_being_deleted_does_not() {
    let needs = |strategy: &str, change: Value| {
        needs_new_machine(
            &vm(json!({"spec": {"runStrategy": strategy}})),
            Some(&vmi(change)),
        )
        .is_some()
    };
    let ended = |phase: &str| json!({"status": {"phase": phase}});
    assert!(needs(
        "Always",
        json!({"metadata": {"labels": {"capk.cluster.x-k8s.io/vm-is-terminal": ""}}})
    ));
    assert!(needs("Once", ended("Failed")) && needs("RerunOnFailure", ended("Succeeded")));
    assert!(!needs("Always", ended("Failed")) && !needs("RerunOnFailure", ended("Failed")));
    let deleted =
        json!({"metadata": {"deletionTimestamp": "now"}, "status": {"phase": "Succeeded"}});
    assert!(!needs("Once", deleted) && !needs("Once", json!({})));
}

#[test]
fn a_host_disk_pins_a_vm_unless_it_is_shared() {
    let pinned = |shared: bool| {
        let vm = vm_with(json!({"volumes": [{"name": "a", "hostDisk": {"shared": shared}}]}));
        preflight(&vm, None, &Reads::default()).pinned
    };
    assert!(pinned(false).starts_with("its hostDisk a is a file on h1"));
    assert_eq!(pinned(true), "");
}

#[test]
fn capks_vm_that_runs_once_needs_a_new_machine() {
    let labels = json!({
        "cluster.x-k8s.io/cluster-name": "red",
        "capk.cluster.x-k8s.io/kubevirt-machine-name": "w",
        "capk.cluster.x-k8s.io/kubevirt-machine-namespace": "ns",
    });
    let needs = |strategy: &str| {
        let vm = vm(
            json!({"spec": {"runStrategy": strategy, "template": {"metadata": {"labels": labels}}}}),
        );
        needs_new_machine(&vm, None).is_some()
    };
    assert!(needs("Once") && !needs("Always"));
}

#[test]
fn whatever_stops_kubevirt_from_starting_a_vm_is_named() {
    let holds = |name: &str, reason: &str| json!({"status": {"conditions": [{"type": name, "status": "True", "reason": reason, "message": "m"}]}});
    let cases = [
        (holds("VolumesChange", ""), "changing its volumes"),
        (
            holds("ManualRecoveryRequired", ""),
            "ManualRecoveryRequired",
        ),
        (holds("Failure", "FailedFindInstancetype"), "next VMI: m"),
        (
            json!({"status": {"restoreInProgress": "r"}}),
            "restored by r",
        ),
        (
            json!({"spec": {"template": {"spec": {"startStrategy": "Paused"}}}}),
            "Paused",
        ),
    ];
    let why = |vm: &Vm, vmi, storage: &Reads| cannot_start(&key("w"), vm, vmi, storage);
    let mut storage = Reads::default();
    for (change, words) in cases {
        assert!(
            why(&vm(change), None, &storage).unwrap().contains(words),
            "{words}"
        );
    }
    assert_eq!(
        why(&vm(holds("Failure", "HotPlugVolumeError")), None, &storage),
        None
    );
    let changing = vmi(holds("VolumesChange", ""));
    assert!(why(&vm(json!({})), Some(&changing), &storage).is_some());
    for (phase, waits) in [
        ("Succeeded", false),
        ("Failed", true),
        ("CloneInProgress", true),
    ] {
        storage
            .data_volumes
            .insert(key("root"), lookup(json!({"status": {"phase": phase}})));
        assert_eq!(
            why(&cloned(json!({})), None, &storage).is_some(),
            waits,
            "{phase}"
        );
    }
}

#[test]
fn an_address_changes_only_on_a_plain_pod_network_whose_pod_is_seen() {
    use AddressOnRestart::*;
    let fixed = json!({"metadata": {"annotations": {"cni.projectcalico.org/ipAddrs": "[]"}}});
    let multus = json!({"spec": {"networks": [{"pod": {}}, {"multus": {}}]}});
    let kube_ovn = json!({"metadata": {"annotations": {"ovn.kubernetes.io/virtualmachine": "w"}}});
    let cases = [
        (json!({}), Some(json!({})), Changes),
        (json!({}), Some(kube_ovn), Kept),
        (json!({}), None, Unspecified),
        (fixed, None, Kept),
        (multus, Some(json!({})), Unspecified),
    ];
    for (template, pod, expected) in cases {
        let pods: Vec<_> = pod
            .into_iter()
            .map(|pod| launcher("vmi-1", "1Gi", pod).into())
            .collect();
        let subject = Subject {
            key: &key("w"),
            vm: &vm(json!({"spec": {"template": template}})),
            vmi: Some(&vmi(json!({}))),
            pods: &pods,
            host: "h1",
            room: None,
        };
        assert_eq!(address(&subject), expected, "{template}");
    }
}

fn claim(size: &str, class: &str) -> Value {
    json!({"resources": {"requests": {"storage": size}}, "storageClassName": class})
}

/// Null is a missing object, and a string one that may not be read.
fn lookup<T: serde::de::DeserializeOwned>(object: Value) -> Lookup<T> {
    match object {
        Value::Null => Lookup::Missing,
        Value::String(_) => Lookup::Unknown,
        object => Lookup::Found(decode(object)),
    }
}

/// A VM with the 10Gi disk `root` of class `fast`, whose DataVolume has these fields too.
fn cloned(mut spec: Value) -> Vm {
    spec["storage"] = claim("10Gi", "fast");
    vm(json!({"spec": {
        "dataVolumeTemplates": [{"metadata": {"name": "root"}, "spec": spec}],
        "template": {"spec": {"volumes": [{"name": "a", "dataVolume": {"name": "root"}}]}},
    }}))
}

/// The problems of a disk that is cloned from `ns/golden`.
fn problems(own: Value, golden_volume: Value, golden_claim: Value) -> Vec<(String, bool, bool)> {
    let vm = cloned(json!({"source": {"pvc": {"name": "golden"}}}));
    let storage = Reads {
        claims: [
            (key("root"), lookup(own)),
            (key("golden"), lookup(golden_claim)),
        ]
        .into(),
        data_volumes: [(key("golden"), lookup(golden_volume))].into(),
        ..Reads::default()
    };
    let found = disk_problems(&key("w"), &vm, &storage);
    found
        .into_iter()
        .map(|p| (p.message, p.on_restart, p.plan_only))
        .collect()
}

const NONE: Value = Value::Null;

#[test]
fn a_golden_image_is_there_if_either_its_data_volume_or_its_pvc_is() {
    assert_eq!(problems(NONE, json!({}), NONE), []);
    assert_eq!(problems(NONE, NONE, json!({})), []);
    assert_eq!(problems(NONE, "forbidden".into(), NONE), []);
    let missing = "disk root: its golden image ns/golden has neither a DataVolume nor a PVC";
    assert_eq!(problems(NONE, NONE, NONE), [(missing.into(), true, false)]);
    let failed = problems(NONE, json!({"status": {"phase": "Failed"}}), json!({}));
    assert!(failed[0].0.ends_with("has failed"), "{failed:?}");
}

#[test]
fn a_data_source_is_judged_by_cdis_verdict_and_then_by_the_image_that_it_names() {
    let vm =
        cloned(json!({"sourceRef": {"kind": "DataSource", "namespace": "images", "name": "os"}}));
    let image = |name: &str| Key {
        namespace: "images".into(),
        name: name.into(),
    };
    let (pvc, snapshot) = (
        json!({"pvc": {"name": "large"}}),
        json!({"snapshot": {"name": "s"}}),
    );
    let alias = json!({"dataSource": {"name": "other"}});
    let not_ready = json!([{"type": "Ready", "status": "False", "message": "Snapshot not found"}]);
    let smaller = Some("10Gi is less than the 20Gi of its golden image images/large");
    let cases = [
        (NONE, Some("its DataSource images/os is missing")),
        ("forbidden".into(), None),
        (json!({"spec": {"source": pvc}}), smaller),
        (
            json!({"spec": {"source": alias}, "status": {"source": pvc}}),
            smaller,
        ),
        (
            json!({"spec": {"source": snapshot}, "status": {"source": pvc}}),
            None,
        ),
        (
            json!({"spec": {"source": snapshot}, "status": {"conditions": not_ready}}),
            Some("its DataSource images/os is not ready: Snapshot not found"),
        ),
    ];
    for (source, expected) in cases {
        let storage = Reads {
            claims: [(
                image("large"),
                lookup(json!({"spec": claim("20Gi", "fast")})),
            )]
            .into(),
            data_sources: [(image("os"), lookup(source.clone()))].into(),
            ..Reads::default()
        };
        let found = disk_problems(&key("w"), &vm, &storage).pop();
        let expected = expected.map(|cause| format!("disk root: {cause}"));
        assert_eq!(found.map(|problem| problem.message), expected, "{source}");
    }
}

#[test]
fn a_cloned_disk_needs_its_source_for_a_replacement_only_unless_it_is_being_deleted() {
    let on_restart = |own| problems(own, NONE, NONE)[0].1;
    assert!(!on_restart(json!({})));
    assert!(on_restart(
        json!({"metadata": {"deletionTimestamp": "now"}})
    ));
}

#[test]
fn a_smaller_disk_is_an_error_and_another_class_is_one_in_a_plan_alone() {
    let smaller = "disk root: 10Gi is less than the 20Gi of its golden image ns/golden";
    let expected = [(smaller.into(), true, false)];
    assert_eq!(
        problems(NONE, NONE, json!({"spec": claim("20Gi", "fast")})),
        expected
    );
    assert_eq!(
        problems(NONE, json!({"spec": {"pvc": claim("20Gi", "fast")}}), NONE),
        expected
    );
    let slow = problems(NONE, NONE, json!({"spec": claim("10Gi", "slow")}));
    assert!(
        matches!(&slow[..], [(message, true, true)] if message.contains("slow copy")),
        "{slow:?}"
    );
}

#[test]
fn the_overhead_that_cdi_adds_to_a_pvc_is_no_error() {
    let volume = json!({"spec": {"storage": claim("10Gi", "fast")}});
    assert_eq!(
        problems(NONE, volume, json!({"spec": claim("10854Mi", "fast")})),
        []
    );
}

#[test]
fn a_claim_that_nothing_would_make_again_is_a_problem() {
    let vm = vm_with(
        json!({"volumes": [{"name": "a", "persistentVolumeClaim": {"claimName": "root"}}]}),
    );
    let mut storage = Reads::default();
    assert_eq!(disk_problems(&key("w"), &vm, &storage), []);
    storage.claims.insert(key("root"), Lookup::Missing);
    assert!(disk_problems(&key("w"), &vm, &storage)[0].on_restart);
}
