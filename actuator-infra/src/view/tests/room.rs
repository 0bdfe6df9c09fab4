//! Who is given room, and who may go.

use std::time::Duration;

use decant_proto::v1::RoomState::{self, Fits, None as NoRoom, Unspecified};

use super::*;
use crate::objects::fixtures::{launcher, patched};

const GRANTED: Admission = Admission::Granted { reserved: true };

impl View {
    /// The cordoned `h1`, and others with 8Gi each.
    pub fn with_hosts(others: &[&str]) -> Self {
        let mut view = Self::complete();
        view.delta_after(set_host("h1", json!({"spec": {"unschedulable": true}})));
        for name in others {
            view.delta_after(set_host(name, json!({})));
        }
        view
    }

    /// A marked VM on `h1`, with this spec in its pod.
    fn add_vm(&mut self, name: &str, memory: &str, spec: Value) {
        self.delta_after(Change::Vm(key(name), Some(vm(json!({})).into())));
        self.see_pod(launcher(name, memory, json!({"spec": spec})));
        self.see_vmi(name, json!({}));
    }

    pub(super) fn see_vmi(&mut self, name: &str, change: Value) {
        let change = patched(json!({"metadata": {"uid": name}}), change);
        self.delta_after(Change::Vmi(key(name), Some(vmi(change).into())));
    }

    pub fn see_pod(&mut self, pod: crate::objects::Pod) {
        self.delta_after(Change::Pod(pod.key.clone(), Some(pod)));
    }

    fn verdicts<const N: usize>(&mut self, names: [&str; N]) -> [RoomState; N] {
        self.rooms.skip_rest();
        self.take_delta();
        let room = |name| self.entry(&key(name))?.preflight.as_ref()?.room.clone();
        names.map(|name| room(name).unwrap().state())
    }
}

fn pending(name: &str, memory: &str, complaint: &str) -> crate::objects::Pod {
    let condition = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": complaint});
    launcher(
        name,
        memory,
        json!({"spec": {"nodeName": null}, "status": {"conditions": [condition]}}),
    )
}

#[test]
fn the_last_place_goes_to_the_first_mark_and_stays_with_it() {
    let mut view = View::with_hosts(&["h2"]);
    view.add_vm("z", "5Gi", json!({}));
    view.add_vm("a", "5Gi", json!({}));
    assert_eq!(view.verdicts(["z", "a"]), [Fits, NoRoom]);
    let older = json!([{"type": "EvictionRequested", "status": "True", "lastTransitionTime": "2020-01-01T00:00:00Z"}]);
    view.see_vmi("a", json!({"status": {"conditions": older}}));
    assert_eq!(view.verdicts(["z", "a"]), [Fits, NoRoom]);
    view.delta_after(set_host("h3", json!({})));
    assert_eq!(view.verdicts(["z", "a"]), [Fits, Fits]);
}

#[test]
fn a_mark_that_outlived_its_drain_yields_to_one_on_a_cordoned_host() {
    let mut view = View::with_hosts(&["h2"]);
    view.add_vm("old", "5Gi", json!({"nodeName": "gone"}));
    view.see_vmi(
        "old",
        json!({"status": {"nodeName": "gone", "evacuationNodeName": "gone"}}),
    );
    view.add_vm("new", "5Gi", json!({}));
    assert_eq!(view.verdicts(["old", "new"]), [NoRoom, Fits]);
}

#[test]
fn what_is_on_its_way_comes_first() {
    let arrivals: [fn(&mut View); 4] = [
        |view| view.see_pod(pending("other", "5Gi", "Insufficient memory")),
        |view| {
            view.add_vm("other", "5Gi", json!({}));
            view.see_vmi("other", json!({"metadata": {"deletionTimestamp": "now"}}));
            view.delta_after(Change::Pod(key("other"), None));
            view.delta_after(Change::Vmi(key("other"), None));
        },
        |view| {
            view.add_vm("other", "5Gi", json!({}));
            let vmim = migration(json!({"spec": {"vmiName": "other"}}));
            view.delta_after(Change::Migration(key("m"), Some(vmim)));
        },
        |view| {
            view.add_vm("other", "5Gi", json!({}));
            view.see_vmi(
                "other",
                json!({"spec": {"evictionStrategy": "LiveMigrate"}}),
            );
        },
    ];
    for (case, arrival) in arrivals.into_iter().enumerate() {
        let mut view = View::with_hosts(&["h2"]);
        view.add_vm("a", "5Gi", json!({}));
        arrival(&mut view);
        assert_eq!(view.verdicts(["a"]), [NoRoom], "case {case}");
        let admission = view.admit(&key("a"), Departure::Restart);
        assert!(
            matches!(admission, Admission::Wait(_)),
            "case {case}: {admission:?}"
        );
    }
}

#[test]
fn a_pod_that_waits_for_its_volume_holds_no_place() {
    let mut view = View::with_hosts(&["h2"]);
    view.see_pod(pending(
        "other",
        "5Gi",
        "pod has unbound immediate PersistentVolumeClaims",
    ));
    view.add_vm("a", "5Gi", json!({}));
    assert_eq!(view.verdicts(["a"]), [Fits]);
}

#[test]
fn a_target_pod_counts_once_and_one_without_a_host_means_no_room() {
    let mut view = View::with_hosts(&["h2"]);
    view.add_vm("w", "5Gi", json!({}));
    view.add_vm("small", "3Gi", json!({}));
    view.delta_after(Change::Migration(key("m"), Some(migration(json!({})))));
    let mut target = pending("w", "5Gi", "no such CPU");
    target.key.name = "target".into();
    target.launcher.as_mut().unwrap().migration_uid = Some(Symbol::of("m-1"));
    view.see_pod(target.clone());
    assert_eq!(view.verdicts(["w", "small"]), [NoRoom, Fits]);
    let seen = view.describe(&key("w")).unwrap().migrations.remove(0);
    assert_eq!(
        (seen.has_target, &*seen.unschedulable),
        (true, "no such CPU")
    );

    target.host = Some(Symbol::of("h2"));
    target.unschedulable.clear();
    view.see_pod(target);
    assert_eq!(view.verdicts(["w", "small"]), [Fits, Fits]);
}

#[test]
fn a_vm_waits_while_it_could_take_the_only_place_of_one_that_is_down() {
    let mut view = View::with_hosts(&["h2", "h3"]);
    view.add_vm(
        "picky",
        "5Gi",
        json!({"nodeSelector": {"kubernetes.io/hostname": "h2"}}),
    );
    view.add_vm("easy", "5Gi", json!({}));
    assert_eq!(view.verdicts(["picky", "easy"]), [Fits, Fits]);
    assert_eq!(view.admit(&key("picky"), Departure::Restart), GRANTED);
    for departure in [
        Departure::Restart,
        Departure::Replacement,
        Departure::Migration,
    ] {
        let admission = view.admit(&key("easy"), departure);
        assert!(
            matches!(&admission, Admission::Wait(why) if why.contains("ns/picky")),
            "{admission:?}"
        );
    }
    view.delta_after(Change::Pod(key("picky"), None));
    view.delta_after(Change::Vmi(key("picky"), None));
    let next = json!({"metadata": {"labels": {"kubevirt.io/created-by": "next"}}, "spec": {"nodeName": "h2"}});
    view.see_pod(launcher("picky", "5Gi", next));
    assert_eq!(view.admit(&key("easy"), Departure::Restart), GRANTED);
}

#[test]
fn a_replaced_vms_place_is_kept_until_its_successor_has_one_or_none_comes() {
    for successor_comes in [true, false] {
        let mut view = View::with_hosts(&["h2"]);
        view.add_vm("old", "3Gi", json!({}));
        view.add_vm("a", "5Gi", json!({}));
        view.add_vm("b", "3Gi", json!({}));
        assert_eq!(view.admit(&key("old"), Departure::Replacement), GRANTED);
        for gone in [
            Change::Pod(key("old"), None),
            Change::Vmi(key("old"), None),
            Change::Vm(key("old"), None),
        ] {
            view.delta_after(gone);
        }
        assert_eq!(view.verdicts(["a", "b"]), [Fits, NoRoom]);
        if successor_comes {
            view.delta_after(Change::Vm(key("new"), Some(vm(json!({})).into())));
            view.see_pod(launcher(
                "new",
                "3Gi",
                json!({"spec": {"nodeName": "elsewhere"}}),
            ));
        } else {
            assert!(view.next_wake().is_some());
            view.expire_reservations(Instant::now() + Duration::from_secs(601));
        }
        assert_eq!(view.verdicts(["a", "b"]), [Fits, Fits]);
    }
}

#[test]
fn a_plan_leaves_out_all_its_hosts_and_its_vms_compete() {
    let mut view = View::with_hosts(&["h2", "h3"]);
    for name in ["a", "b"] {
        view.add_vm(name, "5Gi", json!({}));
        view.see_vmi(name, json!({"status": {"evacuationNodeName": null}}));
    }
    let mut plan = |hosts: &[&str]| {
        let hosts = || hosts.iter().map(|host| (*host).to_owned()).collect();
        ["a", "b"].map(|name| {
            view.room_in_plan(&key(name), hosts())
                .unwrap()
                .unwrap()
                .state()
        })
    };
    assert_eq!(plan(&["h1"]), [Fits, Fits]);
    assert_eq!(plan(&["h1", "h2"]), [Fits, NoRoom]);
    assert_eq!(plan(&["h1", "h2", "h3"]), [NoRoom, NoRoom]);
}

#[test]
fn a_passing_gap_in_the_pods_is_waited_out_and_a_missing_right_is_not() {
    let mut view = View::with_hosts(&[]);
    view.delta_after(Change::Source(source(Kind::Pod), Some(Gap::Listing)));
    view.add_vm("a", "5Gi", json!({}));
    assert_eq!(
        (view.partial(), &view.entry(&key("a")).unwrap().preflight),
        (None, &None)
    );
    assert!(matches!(
        view.admit(&key("a"), Departure::Restart),
        Admission::Wait(_)
    ));
    assert_eq!(view.admit(&key("a"), Departure::Migration), Admission::FREE);

    view.delta_after(Change::Source(
        source(Kind::Pod),
        Some(Gap::Forbidden("no".into())),
    ));
    assert_eq!(view.verdicts(["a"]), [Unspecified]);
    assert_eq!(view.admit(&key("a"), Departure::Restart), Admission::FREE);
    assert!(view.cluster().limitations[0].contains("unchecked"));

    view.delta_after(Change::Source(source(Kind::Pod), None));
    assert_eq!(view.verdicts(["a"]), [NoRoom]);
}

#[test]
fn a_drain_taint_is_a_cordon() {
    let mut view = View::complete();
    let tainted = |key: &str| {
        set_host(
            key,
            json!({"spec": {"taints": [{"key": key, "effect": "NoSchedule"}]}}),
        )
    };
    for key in [
        "kubevirt.io/drain",
        "karpenter.sh/disrupted",
        "ToBeDeletedByClusterAutoscaler",
        "by-flag",
    ] {
        let host = view.update(tainted(key)).hosts.remove(0);
        assert_eq!((host.cordoned, &*host.drain_taint), (true, key));
    }
    assert!(!view.update(tainted("custom")).hosts[0].cordoned);
    let kubevirt =
        decode(json!({"spec": {"configuration": {"migrations": {"nodeDrainTaintKey": "custom"}}}}));
    let hosts = view.update(Change::KubeVirt(Some(kubevirt))).hosts;
    let cordons: Vec<_> = hosts
        .iter()
        .map(|host| (&*host.name, host.cordoned))
        .collect();
    assert_eq!(cordons, [("custom", true), ("kubevirt.io/drain", false)]);
}
