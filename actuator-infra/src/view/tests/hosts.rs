//! What is said of hosts, and their surveys.

use decant_proto::v1::{HostSurvey, RoomState};

use super::*;
use crate::objects::fixtures::launcher;

impl View {
    /// A VM without a mark, with this spec in its template.
    fn run_vm(&mut self, name: &str, host: &str, memory: &str, spec: Value) {
        self.delta_after(Change::Vm(key(name), Some(vm_with(spec).into())));
        self.see_pod(launcher(name, memory, json!({"spec": {"nodeName": host}})));
        self.see_vmi(
            name,
            json!({"status": {"nodeName": host, "evacuationNodeName": ""}}),
        );
    }

    fn survey_now(&mut self, host: &str, beside: &[&str]) -> HostSurvey {
        self.survey(
            host,
            &beside.iter().map(|it| it.to_string()).collect(),
            Instant::now(),
        )
    }

    /// The VMs that find no room, and whether some would move twice.
    fn outlook(&mut self, host: &str, beside: &[&str]) -> (String, bool) {
        let survey = self.survey_now(host, beside);
        let stuck = survey.vms.into_iter().filter_map(|vm| {
            let room = vm.way_back.unwrap().room.unwrap();
            (room.state() != RoomState::Fits).then(|| vm.name.unwrap().name)
        });
        (stuck.collect(), survey.moves_twice)
    }
}

fn awaiting() -> Value {
    json!({"spec": {"taints": [{"key": "decant.dev/awaiting-maintenance", "effect": "PreferNoSchedule"}]}})
}

fn fleet(hosts: &[&str]) -> View {
    let mut view = View::complete();
    for name in hosts {
        view.delta_after(set_host(name, json!({})));
    }
    view
}

#[test]
fn a_host_is_described_without_kubevirts_labels_or_anothers_mark_and_a_heartbeat_is_no_news() {
    let mut view = View::complete();
    view.request_snapshot("one");
    view.take_delta();
    let node = |version: &str, installation: &str| {
        let mark = json!({"installation": installation, "maintenance": "m", "cordoned": true});
        let metadata = json!({
            "resourceVersion": version,
            "labels": {"cpu-feature.node.kubevirt.io/sse": "true", "decant.dev/maintenance": "empty"},
            "annotations": {"decant.dev/maintenance-mark": mark.to_string(), "kubevirt.io/heartbeat": version},
        });
        let ready = json!({"type": "Ready", "status": "True", "lastHeartbeatTime": version});
        set_host(
            "h1",
            json!({"metadata": metadata, "status": {"conditions": [ready], "nodeInfo": {"bootID": "b"}}}),
        )
    };
    let host = view.update(node("1", "one")).hosts.remove(0);
    assert_eq!(
        (host.down, &*host.boot_id, host.memory_bytes),
        (false, "b", 8 << 30)
    );
    assert_eq!(host.labels.len(), 2);
    assert!(
        host.mark
            .is_some_and(|it| it.maintenance == "m" && it.cordoned && it.signalled)
    );

    let version = view.rooms.version;
    assert_eq!(view.delta_after(node("2", "one")), None);
    assert_eq!(view.rooms.version, version);
    assert_eq!(view.host_view("h1").unwrap().revision.version, "2");
    assert_eq!(view.update(node("3", "two")).hosts[0].mark, None);
}

#[test]
fn a_vm_that_is_not_ours_still_says_its_strategy_and_whether_it_names_a_guest() {
    let mut view = View::complete();
    let said = |vm: &v1::Vm| {
        (
            vm.eviction_strategy.clone(),
            vm.names_guest,
            vm.guest.clone(),
        )
    };
    let update = view.update(set_vmi(json!({"spec": {"evictionStrategy": null}})));
    assert_eq!(said(&update.vms[0]), ("None".into(), true, String::new()));
    let cr = decode(json!({"spec": {"configuration": {"evictionStrategy": "LiveMigrate"}}}));
    assert_eq!(
        view.delta_after(Change::KubeVirt(Some(cr))),
        Some(Delta::Snapshot)
    );
    assert_eq!(
        view.describe(&key("w")).unwrap().eviction_strategy,
        "LiveMigrate"
    );
    let update = view.update(set_vmi(json!({"metadata": {"labels": null}})));
    assert_eq!(
        said(&update.vms[0]),
        ("External".into(), false, String::new())
    );
}

#[test]
fn a_host_has_vms_until_the_last_has_finished_or_left() {
    let mut view = fleet(&["h1", "h2"]);
    view.run_vm("a", "h1", "1Gi", json!({}));
    view.run_vm("b", "h1", "1Gi", json!({}));
    view.see_vmi("a", json!({"status": {"phase": "Failed"}}));
    assert_eq!(view.host_view("h1").unwrap().unmarked, [key("b")].into());
    view.take_touched_hosts();
    view.see_vmi("b", json!({"status": {"nodeName": "h2"}}));
    assert_eq!(view.take_touched_hosts().len(), 2);
    assert_eq!(
        ["h1", "h2"].map(|it| view.host_view(it).unwrap().has_vms),
        [false, true]
    );
}

#[test]
fn the_vms_of_hosts_beside_it_compete_first_and_may_not_go_to_it() {
    let mut view = fleet(&["h1", "h2", "h3"]);
    view.run_vm("a", "h1", "2Gi", json!({}));
    view.run_vm("b", "h2", "4Gi", json!({}));
    view.run_vm("c", "h3", "3Gi", json!({}));
    assert_eq!(view.outlook("h1", &[]), (String::new(), false));
    // By itself, b would go to the emptier h1.
    assert_eq!(view.outlook("h1", &["h2"]).0, "a");
    assert_eq!(view.outlook("h3", &["h2"]).0, "c");
    assert_eq!(view.outlook("h2", &["h2"]).0, "");
    view.delta_after(set_host("h4", json!({})));
    assert_eq!(view.outlook("h1", &["h2"]).0, "");
}

#[test]
fn a_vm_moves_twice_if_only_hosts_that_await_their_turn_have_room_unless_it_is_pinned() {
    let mut view = fleet(&["h1", "done"]);
    view.delta_after(set_host("h2", awaiting()));
    let pinned = json!({"nodeSelector": {"kubernetes.io/hostname": "h1"}});
    view.run_vm("pinned", "h1", "1Gi", pinned);
    view.run_vm("a", "h1", "5Gi", json!({}));
    assert_eq!(view.outlook("h1", &[]), ("pinned".into(), false));
    view.run_vm("b", "done", "4Gi", json!({}));
    assert_eq!(view.outlook("h1", &[]), ("pinned".into(), true));

    view.delta_after(Change::Source(source(Kind::Pod), Some(Gap::Listing)));
    assert!(view.survey_gap().is_some());
    view.delta_after(Change::Source(
        source(Kind::Pod),
        Some(Gap::Forbidden("no".into())),
    ));
    assert_eq!(view.outlook("h1", &[]), ("apinned".into(), false));
}
