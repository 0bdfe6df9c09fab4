mod hosts;
mod room;

use decant_proto::v1::Owner;
use decant_runtime::k8s::Gap;
use serde_json::{Value, json};

use super::*;
use crate::{
    feed::Kind,
    objects::{
        Symbol,
        fixtures::{decode, host, key, migration, vm, vm_with, vmi},
    },
};

fn source(kind: Kind) -> Source {
    Source {
        kind,
        namespace: None,
    }
}

impl View {
    /// A complete view of an empty cluster, with flags that say 9 and 3.
    pub fn complete() -> Self {
        use Kind::*;
        let sources = [
            Vmi, Vm, Migration, Host, KubeVirt, Claim, DataVolume, DataSource, Volume, Pod,
            Namespace,
        ]
        .map(source);
        let mut view = Self::new(
            sources.to_vec(),
            Limits {
                per_cluster: 9,
                per_host: 3,
            },
            vec!["by-flag".into()],
        );
        for source in sources {
            view.apply(Change::Source(source, None));
        }
        assert_eq!(view.take_delta(), Some(Delta::Snapshot));
        view
    }

    fn delta_after(&mut self, change: Change) -> Option<Delta> {
        self.apply(change);
        self.take_delta()
    }

    fn update(&mut self, change: Change) -> InfraUpdate {
        match self.delta_after(change) {
            Some(Delta::Update(update)) => update,
            delta => panic!("expected an update, got {delta:?}"),
        }
    }
}

fn set_vmi(change: Value) -> Change {
    Change::Vmi(key("w"), Some(vmi(change).into()))
}

fn set_vm(change: Value) -> Change {
    Change::Vm(key("w"), Some(vm(change).into()))
}

fn set_host(name: &str, change: Value) -> Change {
    Change::Host(
        Key {
            name: name.into(),
            ..Key::default()
        },
        Some(Host::clone(&host(name, change).1)),
    )
}

#[test]
fn a_mark_is_passed_on_at_once_with_its_preflight_and_noise_is_not() {
    let mut view = View::complete();
    view.delta_after(set_vm(json!({})));
    let unmarked = view.update(set_vmi(json!({"status": {"evacuationNodeName": null}})));
    assert_eq!(unmarked.vms[0].way_back, None);
    let marked = view.update(set_vmi(json!({}))).vms.remove(0);
    assert_eq!(
        (marked.owner(), marked.guest.as_str()),
        (Owner::Active, "ns/blue")
    );
    assert_eq!(
        marked.way_back.unwrap().no_other_host,
        "there is no other host"
    );
    assert_eq!(
        view.delta_after(set_vmi(json!({"metadata": {"resourceVersion": "8"}}))),
        None
    );
}

#[test]
fn a_vm_is_removed_only_when_neither_it_nor_its_vmi_is_left() {
    let mut view = View::complete();
    view.delta_after(set_vm(json!({})));
    view.delta_after(set_vmi(json!({})));
    let between = view.update(Change::Vmi(key("w"), None)).vms.remove(0);
    assert_eq!((between.vmi, between.guest.as_str()), (None, "ns/blue"));
    assert_eq!(
        view.update(Change::Vm(key("w"), None)).removed_vms,
        [name(&key("w"))]
    );
    assert_eq!(view.vm_count(), 0);
}

#[test]
fn a_vmi_without_a_vm_is_told_from_one_whose_vm_has_gone() {
    let mut view = View::complete();
    assert_eq!(
        view.update(set_vmi(json!({}))).vms[0].owner(),
        Owner::Stopping
    );
    let standalone = json!({"metadata": {"ownerReferences": null}});
    assert_eq!(view.update(set_vmi(standalone)).vms[0].owner(), Owner::None);
}

#[test]
fn a_vm_that_is_deleted_is_told_from_one_that_is_halted() {
    let mut view = View::complete();
    view.delta_after(set_vmi(json!({})));
    let mut deleted = |change| view.update(set_vm(change)).vms[0].deleted;
    assert!(!deleted(json!({"spec": {"runStrategy": "Halted"}})));
    assert!(deleted(json!({"metadata": {"deletionTimestamp": "now"}})));
}

#[test]
fn a_stop_is_remembered_until_the_vm_runs_again() {
    let mut view = View::complete();
    let manual = |requests: Value| {
        set_vm(
            json!({"spec": {"runStrategy": "Manual"}, "status": {"stateChangeRequests": requests}}),
        )
    };
    view.delta_after(set_vmi(json!({})));
    view.delta_after(manual(json!([{"action": "Stop"}])));
    view.delta_after(manual(json!([])));
    assert_eq!(
        view.update(Change::Vmi(key("w"), None)).vms[0].owner(),
        Owner::Stopping
    );
    let again = view.update(set_vmi(json!({"metadata": {"uid": "vmi-2"}})));
    assert_eq!(again.vms[0].owner(), Owner::Active);
}

#[test]
fn a_vmim_is_listed_with_the_vmi_that_it_names() {
    let mut view = View::complete();
    assert_eq!(
        view.delta_after(Change::Migration(key("m"), Some(migration(json!({}))))),
        None
    );
    assert_eq!(
        view.update(set_vmi(json!({}))).vms[0].migrations[0].name,
        "m"
    );
    assert_eq!(
        view.update(Change::Migration(key("m"), None)).vms[0].migrations,
        []
    );
}

#[test]
fn a_gap_is_told_at_once_and_ends_with_a_snapshot_in_parts() {
    let mut view = View::complete();
    let gap = view.delta_after(Change::Source(source(Kind::Vmi), Some(Gap::NotInstalled)));
    assert!(matches!(gap, Some(Delta::Partial(why)) if why.contains("install KubeVirt")));
    for n in 0..1200 {
        assert_eq!(
            view.delta_after(Change::Vmi(
                key(&n.to_string()),
                Some(vmi(json!({})).into())
            )),
            None
        );
    }
    assert_eq!(
        view.delta_after(Change::Source(source(Kind::Vmi), None)),
        Some(Delta::Snapshot)
    );
    assert_eq!(
        view.snapshot()
            .map(|part| part.vms.len())
            .collect::<Vec<_>>(),
        [0, 500, 500, 200]
    );
}

#[test]
fn without_the_right_to_read_hosts_none_are_reported_and_the_cost_is_named() {
    let mut view = View::complete();
    assert!(
        view.update(set_host("h1", json!({"spec": {"unschedulable": true}})))
            .hosts[0]
            .cordoned
    );
    let forbidden = Change::Source(source(Kind::Host), Some(Gap::Forbidden("no".into())));
    assert_eq!(view.delta_after(forbidden), Some(Delta::Snapshot));
    assert_eq!(view.describe_hosts(), []);
    assert!(view.cluster().limitations[0].contains("cordons are not seen"));
}

#[test]
fn limits_come_from_kubevirts_cr_and_only_without_it_from_the_flags() {
    let mut view = View::complete();
    let limits =
        |cluster: &InfraCluster| (cluster.migrations_per_cluster, cluster.migrations_per_host);
    assert_eq!(limits(view.cluster()), (9, 3));
    let migrations = json!({"parallelMigrationsPerCluster": 20});
    let kubevirt = decode(json!({"spec": {"configuration": {"migrations": migrations}}}));
    assert_eq!(
        limits(
            &view
                .update(Change::KubeVirt(Some(kubevirt)))
                .cluster
                .unwrap()
        ),
        (20, 2)
    );
}

#[test]
fn the_preflight_follows_hosts_and_disks_and_waits_for_a_failed_read() {
    let mut view = View::complete();
    let volumes = json!([{"name": "a", "persistentVolumeClaim": {"claimName": "root"}}]);
    view.delta_after(Change::Vm(
        key("w"),
        Some(vm_with(json!({"volumes": volumes})).into()),
    ));
    let claims = |gap| Change::Source(source(Kind::Claim), gap);
    assert_eq!(
        view.delta_after(claims(Some(Gap::Unreachable("down".into())))),
        None
    );
    assert_eq!(view.update(set_vmi(json!({}))).vms[0].way_back, None);

    let mut preflight = |change| view.update(change).vms.remove(0).way_back.unwrap();
    assert_eq!(preflight(claims(None)).disk_problems.len(), 1);
    assert_eq!(
        preflight(Change::Claim(key("root"), Some(decode(json!({}))))).disk_problems,
        []
    );
    assert_eq!(preflight(set_host("h2", json!({}))).no_other_host, "");
}

#[test]
fn a_pinned_vm_stays_pinned_while_its_command_waits_for_the_next_vmi() {
    let mut view = View::complete();
    view.delta_after(set_host("h1", json!({})));
    let pinned = vm_with(json!({"nodeSelector": {"kubernetes.io/hostname": "h1"}}));
    view.delta_after(Change::Vm(key("w"), Some(pinned.into())));
    view.set_commanded(&key("w"), Some("h1".into()));
    let Some(Delta::Update(update)) = view.take_delta() else {
        panic!("no update")
    };
    assert_ne!(update.vms[0].way_back.as_ref().unwrap().pinned, "");
}
