//! A VM is taken down only if it can start again.

use super::*;

fn no_room(preflight: &mut Preflight) {
    preflight.room = Room::None("4Gi of memory".to_owned());
}

fn room(preflight: &mut Preflight) {
    preflight.room = Room::Fits;
}

#[test]
fn without_room_a_vm_keeps_running_with_an_alert_and_goes_on_when_there_is_some() {
    for (shape, then) in [
        (stuck as fn(&mut Vm), "Draining/Evicting"),
        (migratable, "Submitted/MigrationPending"),
    ] {
        let mut b = Bench::new(json!({}));
        b.add("h", &["a"], shape);
        b.preflight("a", no_room);
        b.mark(&["a"]);
        b.wait("30d");
        let status = b.status("a");
        assert!(
            status.alert && status.message.ends_with("4Gi of memory"),
            "{status:?}"
        );
        assert_eq!((b.vm_intent("a"), b.node_intent("a")), (None, None));
        b.preflight("a", room);
        assert_eq!(b.state("a"), then);
    }
}

#[test]
fn room_that_goes_during_the_drain_gives_the_node_back() {
    let mut b = marked(json!({}), stuck);
    b.cordoned_for_drain("a");
    b.preflight("a", no_room);
    assert_eq!(b.state("a"), "Waiting/NoRoom");
    assert_eq!(b.node_intent("a"), Some(NodeIntent::Release));
}

#[test]
fn room_that_goes_after_the_decision_withdraws_the_delete_before_the_node_is_given_back() {
    let mut b = marked(json!({}), stuck);
    b.drained("a");
    assert_eq!(b.vm_intent("a"), RESTART);
    b.preflight("a", no_room);
    assert_eq!(b.state("a"), "Restarting/NoRoom");
    assert_eq!(b.vm_intent("a"), Some(VmIntent::Confirm));
    b.confirm("a");
    assert_eq!(b.state("a"), "Waiting/NoRoom");
    assert_eq!(b.node_intent("a"), Some(NodeIntent::Release));
}

#[test]
fn a_target_pod_without_a_host_is_no_failed_attempt() {
    let mut b = marked(json!({}), migratable);
    for _ in 0..5 {
        b.migration("a", MigrationState::Pending);
        b.vm("a", |vm| {
            vm.migrations[0].unschedulable = Some("0/2 nodes".to_owned())
        });
        assert_eq!(b.vm_intent("a"), Some(VmIntent::Withdraw));
        b.vm("a", |vm| vm.migrations.clear());
        assert_eq!(b.shown("a"), "Queued/NoRoom");
        b.wait("1m");
        assert_eq!(b.vm_intent("a"), Some(VmIntent::Migrate));
    }
}

#[test]
fn a_pinned_vm_is_stopped_in_place_without_sitting_out_a_migration() {
    let pin: fn(&mut Preflight) = |it| it.pinned = Some("a hostDisk".to_owned());
    for (on_no_room, change) in [("Wait", pin), ("StopInPlace", no_room)] {
        let mut b = marked(json!({"onNoRoom": on_no_room}), migratable);
        b.preflight("a", change);
        b.drained("a");
        let issued = b.core.outbox.get(&Target::Vm(vm_id("a"))).unwrap();
        assert!(matches!(&issued.command.action, Action::Vm(it) if !it.needs_room));
        b.vm("a", |vm| vm.vmi = None);
        assert_eq!(b.state("a"), "Restarting/AwaitingHost");
    }
}

#[test]
fn a_vm_drained_for_lack_of_room_is_not_deleted_under_someone_elses_migration() {
    for state in [MigrationState::Pending, MigrationState::Started] {
        let mut b = marked(json!({"onNoRoom": "StopInPlace"}), migratable);
        b.preflight("a", no_room);
        assert_eq!(b.state("a"), "Draining/Evicting");
        b.vm("a", |vm| {
            vm.migrations = vec![Migration {
                name: "by-hand".to_owned(),
                state,
                ..Migration::default()
            }];
        });
        b.preflight("a", room);
        b.drained("a");
        assert!(b.status("a").last_migration.is_some(), "{}", b.state("a"));
    }
}

#[test]
fn an_unschedulable_vmi_keeps_its_machine_from_remediation_and_is_not_advised_to_be_released() {
    let mut b = Bench::new(json!({}));
    b.add("h", &["a"], stuck);
    b.pool("workers", &["a"], |_| {});
    b.machine("a", |it| it.remediation = Remediation::SkippedByUs);
    b.mark(&["a"]);
    b.drained("a");
    b.new_vmi("a");
    b.vmi("a", |vmi| {
        (vmi.ready, vmi.unschedulable) = (false, Some("0/2 nodes".to_owned()))
    });
    b.wait("30d");
    assert_eq!(
        (b.state("a").as_str(), b.status("a").alert),
        ("Restarting/NoRoom", true)
    );
    assert_eq!(machine_command(&b, "a"), None);
    let advice = b.core.advice(b.record("a"));
    assert!(!advice.options.concat().contains("release"), "{advice:?}");

    b.vmi("a", |vmi| vmi.unschedulable = None);
    b.wait("14m");
    assert_eq!(
        machine_command(&b, "a"),
        None,
        "it has a whole window to boot in"
    );
    b.wait("1m");
    assert_eq!(
        machine_command(&b, "a"),
        Some(MachineCommand::AllowRemediation)
    );
}

#[test]
fn a_change_of_volumes_holds_the_delete_and_the_pods_get_their_grace_afterwards() {
    let mut b = marked(json!({}), stuck);
    b.preflight("a", |it| {
        it.cannot_start = Some("its volumes are being changed".to_owned())
    });
    b.wait("1h");
    assert_eq!(b.state("a"), "Draining/CannotStart");
    assert!(!forces_pods(&b, "a"));
    b.preflight("a", |it| it.cannot_start = None);
    assert!(forces_pods(&b, "a"));
    b.wait("2m");
    assert_eq!(b.vm_intent("a"), RESTART);
}

#[test]
fn room_that_cannot_be_checked_is_said_and_stops_nothing() {
    let b = marked(json!({}), |vm| {
        stuck(vm);
        vm.preflight.as_mut().unwrap().room = Room::Unchecked("pods cannot be listed".to_owned());
    });
    assert_eq!(b.state("a"), "Draining/Evicting");
    assert_eq!(
        b.status("a").warning.as_deref(),
        Some("room on other hosts is unchecked: pods cannot be listed")
    );
}

#[test]
fn a_force_that_is_sent_twice_is_one_force() {
    let mut b = marked(json!({"notice": "1h"}), stuck);
    for _ in 0..2 {
        assert_eq!(b.order("a", OrderKind::Force), Ok(OrderKind::Force));
        assert_eq!(b.state("a"), "Draining/Evicting");
    }
    for _ in 0..2 {
        assert_eq!(
            b.order("a", OrderKind::ForceWithoutDrain),
            Ok(OrderKind::ForceWithoutDrain)
        );
        b.vmi("a", |vmi| vmi.terminating = true);
    }
    assert_eq!(b.status("a").orders.len(), 2);
}

#[test]
fn a_drained_vm_for_which_the_scheduler_finds_no_host_gets_its_node_back_and_waits() {
    let mut b = marked(json!({}), stuck);
    b.vmi("a", |vmi| vmi.not_migratable = None);
    b.drained("a");
    b.migration("a", MigrationState::Pending);
    b.vm("a", |vm| {
        vm.migrations[0].unschedulable = Some("0/2 nodes".to_owned())
    });
    b.vm("a", |vm| vm.migrations.clear());
    assert_eq!(
        (b.shown("a").as_str(), b.node_intent("a")),
        ("Queued/NoRoom", Some(NodeIntent::Release))
    );
    b.wait("1m");
    assert_eq!(b.vm_intent("a"), Some(VmIntent::Migrate));
}
