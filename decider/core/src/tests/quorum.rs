//! A guest's etcd survives.

use super::*;
use crate::record::Method;

const MEMBERS: [&str; 3] = ["cp-1", "cp-2", "cp-3"];

fn kubeadm(machine: &mut Machine) {
    machine.control_plane = true;
    machine.kubeadm = true;
    machine.etcd_healthy = Some(true);
    machine.remediation = Remediation::SkippedByOthers;
}

fn control_plane(names: &[&str], spec: Value) -> Bench {
    let mut b = Bench::new(spec);
    b.add("h", names, member);
    b.pool("cp", names, kubeadm);
    b
}

fn method(b: &Bench, name: &str) -> Method {
    b.status(name).restart.as_ref().unwrap().method
}

#[test]
fn a_member_that_dies_during_anothers_drain_keeps_that_one_running() {
    let losses: [fn(&mut Bench); 4] = [
        |b| b.node("cp-2", |node| node.ready = false),
        |b| b.vmi("cp-2", |vmi| vmi.ready = false),
        |b| b.machine("cp-2", |it| it.etcd_healthy = Some(false)),
        |b| b.remove("cp-2"),
    ];
    for lose in losses {
        let mut b = control_plane(&MEMBERS, json!({"maxUnavailable": "100%"}));
        b.mark(&["cp-1"]);
        assert!(forces_pods(&b, "cp-1"));
        lose(&mut b);
        assert!(!forces_pods(&b, "cp-1"));
        b.wait("30d");
        assert_eq!(
            (b.state("cp-1").as_str(), b.status("cp-1").alert),
            ("Draining/Quorum", true)
        );
        assert_eq!(b.vm_intent("cp-1"), None);
    }
}

#[test]
fn a_stored_delete_is_not_sent_again_if_quorum_was_lost_in_an_outage() {
    let mut b = control_plane(&MEMBERS, json!({}));
    b.mark(&["cp-1"]);
    b.drained("cp-1");
    b.core.apply(
        Input::GuestUpdate(guest_of("cp-2"), vec![("cp-2".into(), None)]),
        b.now,
    );
    let snapshots = b.fail_over("1h");
    b.tell(Input::MachinesSynced(true));
    b.tell(Input::Policies(vec![policy(
        "test",
        json!({"unfenced": "Act"}),
    )]));
    for snapshot in snapshots {
        b.tell(snapshot);
        assert_ne!(b.vm_intent("cp-1"), RESTART);
    }
    assert_eq!(b.shown("cp-1"), "Restarting/Quorum");
    b.node("cp-2", |node| node.ready = true);
    assert_eq!(b.vm_intent("cp-1"), RESTART);
    assert_eq!(b.status("cp-1").deadline(), Some(b.now + span("15m")));
}

#[test]
fn nodes_with_only_the_etcd_role_go_one_at_a_time_and_are_the_quorum() {
    let mut b = Bench::new(json!({"maxUnavailable": "100%"}));
    b.add("h", &["e-1", "e-2", "e-3"], stuck);
    b.add("h", &MEMBERS, member);
    for name in ["e-1", "e-2", "e-3"] {
        b.node(name, |node| node.etcd = true);
    }
    b.mark(&["e-1", "e-2"]);
    assert_eq!(
        [b.state("e-1"), b.state("e-2")],
        ["Draining/Evicting", "Waiting/Quorum"]
    );
    b.restart("e-1");
    b.node("e-3", |node| node.ready = false);
    b.wait("30d");
    assert_eq!(
        b.state("e-2"),
        "Draining/Quorum",
        "five of six with a role are up"
    );
}

#[test]
fn a_member_is_back_only_with_its_etcd() {
    let mut b = control_plane(&MEMBERS, json!({}));
    b.mark(&["cp-1"]);
    b.drained("cp-1");
    b.machine("cp-1", |it| it.etcd_healthy = Some(false));
    b.new_vmi("cp-1");
    b.node("cp-1", |node| node.boot_id = "2".to_owned());
    b.wait("1s");
    assert_eq!(
        b.status("cp-1").message,
        "node cp-1 has no healthy etcd member"
    );
    b.machine("cp-1", |it| it.etcd_healthy = Some(true));
    assert_eq!(b.node_intent("cp-1"), Some(NodeIntent::Release));
}

#[test]
fn the_last_member_waits_where_it_would_not_come_back_and_is_never_replaced() {
    let harms: [fn(&mut Preflight); 3] = [
        |it| it.wipes_disk = Some("a containerDisk".to_owned()),
        |it| it.needs_new_machine = Some("runStrategy Once".to_owned()),
        |it| it.address = AddressOnRestart::Changes,
    ];
    for (harm, members) in harms.into_iter().flat_map(|harm| [(harm, 1), (harm, 2)]) {
        let mut b = control_plane(&MEMBERS[..members], json!({}));
        b.preflight("cp-1", harm);
        b.mark(&["cp-1"]);
        b.wait("30d");
        assert_eq!(
            (b.state("cp-1").as_str(), b.status("cp-1").alert),
            ("Waiting/LastMember", true)
        );
        b.order("cp-1", OrderKind::Force).unwrap();
        b.drained("cp-1");
        assert!(members == 2 || method(&b, "cp-1") == Method::Restart);
    }
    let mut b = control_plane(&["cp-1"], json!({"fallback": "Replace"}));
    b.mark(&["cp-1"]);
    b.drained("cp-1");
    assert_eq!(method(&b, "cp-1"), Method::Restart);
}

#[test]
fn a_kubeadm_member_whose_address_changes_is_replaced_and_an_uncertain_one_is_warned_of() {
    for (address, how, warns) in [
        (AddressOnRestart::Changes, Method::Replace, false),
        (AddressOnRestart::Uncertain, Method::Restart, true),
        (AddressOnRestart::Kept, Method::Restart, false),
    ] {
        let mut b = control_plane(&MEMBERS, json!({}));
        b.preflight("cp-1", |it| it.address = address);
        b.mark(&["cp-1"]);
        b.drained("cp-1");
        assert_eq!(
            (method(&b, "cp-1"), b.status("cp-1").warning.is_some()),
            (how, warns)
        );
    }
}

#[test]
fn the_stale_node_of_a_deleted_vm_does_not_stand_for_its_dead_member() {
    let mut b = control_plane(&MEMBERS, json!({"maxUnavailable": "100%"}));
    b.node("cp-2", |node| node.control_plane = true);
    b.machine("cp-2", |it| it.etcd_healthy = Some(false));
    let update = InfraUpdate {
        vms: vec![(vm_id("cp-2"), None)],
        ..InfraUpdate::default()
    };
    b.tell(Input::InfraUpdate("infra".into(), update));
    b.mark(&["cp-1"]);
    assert_eq!(b.state("cp-1"), "Waiting/Quorum");
}

#[test]
fn a_member_that_must_be_replaced_is_not_restarted_instead_while_cluster_api_is_paused() {
    let mut b = control_plane(&MEMBERS, json!({}));
    b.preflight("cp-1", |it| it.address = AddressOnRestart::Changes);
    b.machine("cp-1", |it| it.paused = true);
    b.mark(&["cp-1"]);
    b.wait("30d");
    assert_eq!(
        (b.state("cp-1").as_str(), b.status("cp-1").alert),
        ("Waiting/CannotStart", true)
    );
    b.machine("cp-1", |it| it.paused = false);
    b.drained("cp-1");
    assert_eq!(method(&b, "cp-1"), Method::Replace);
}

#[test]
fn a_report_on_etcd_from_before_the_restart_does_not_let_the_next_member_go() {
    let mut b = control_plane(&MEMBERS, json!({"maxUnavailable": "100%"}));
    b.mark(&["cp-1", "cp-2"]);
    b.restart("cp-1");
    b.wait("20s");
    assert_eq!(
        [b.state("cp-1"), b.state("cp-2")],
        ["Restarting/Settling", "Waiting/Quorum"]
    );
    b.machine("cp-1", |it| it.etcd_healthy = Some(false));
    b.wait("1m");
    assert_eq!(b.state("cp-1"), "Restarting/AwaitingNode");
    b.machine("cp-1", |it| it.etcd_healthy = Some(true));
    b.wait("31s");
    assert_eq!(
        [b.state("cp-1"), b.state("cp-2")],
        ["Restarted/Recovered", "Draining/Evicting"]
    );
}
