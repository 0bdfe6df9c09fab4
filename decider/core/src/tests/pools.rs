//! The budget is counted against what a guest should have, whoever deletes what.

use super::*;

const WORKERS: [&str; 3] = ["a", "b", "c"];

/// The node of `a` is drained and its delete is commanded; `b` waits for the slot.
fn deleting(fallback: &str) -> Bench {
    let mut b = Bench::new(json!({"maxUnavailable": 1, "fallback": fallback}));
    b.add("h", &WORKERS, stuck);
    b.pool("workers", &WORKERS, |_| {});
    b.mark(&["a", "b"]);
    b.drained("a");
    b
}

#[test]
fn a_slot_is_kept_when_a_health_check_deletes_the_machine_until_its_successor_serves() {
    let mut b = deleting("Restart");
    b.new_vmi("a");
    b.remove("a");
    b.wait("30d");
    assert_eq!(
        [b.state("a"), b.state("b")],
        ["Restarting/Overdue", "Waiting/Budget"]
    );
    b.add("other", &["d"], stuck);
    b.node("d", |node| node.ready = false);
    b.pool("workers", &["d"], |_| {});
    assert_eq!(b.state("b"), "Waiting/Budget");
    b.node("d", |node| node.ready = true);
    assert_eq!(
        [b.state("a"), b.state("b")],
        ["Replaced/Recovered", "Draining/Evicting"]
    );
}

#[test]
fn a_deleted_vm_without_a_machine_keeps_its_slot_and_a_halted_one_does_not() {
    for (deleted, state) in [(true, "Restarting/AwaitingNode"), (false, "Gone/VmRemoved")] {
        let mut b = Bench::new(json!({}));
        b.add("h", &WORKERS, stuck);
        b.mark(&["a"]);
        b.drained("a");
        b.vm("a", |vm| {
            (vm.owner, vm.deleted, vm.vmi) = (Owner::Stopping, deleted, None)
        });
        b.remove("a");
        assert_eq!(b.shown("a"), state);
        b.add("other", &["d"], stuck);
        assert_eq!(b.state("a"), "Gone/VmRemoved");
    }
}

#[test]
fn a_scale_down_ends_the_wait_for_a_successor() {
    let mut b = deleting("Replace");
    b.confirm("a");
    b.remove("a");
    assert_eq!(b.shown("a"), "Restarting/AwaitingNode");
    b.tell(Input::Pool(guest_of("a"), "workers".to_owned(), Some(2)));
    assert_eq!(
        [b.state("a"), b.state("b")],
        ["Replaced/Recovered", "Draining/Evicting"]
    );
}

#[test]
fn cluster_api_is_kept_from_draining_again_and_its_node_is_not_uncordoned() {
    let mut b = deleting("Replace");
    b.confirm("a");
    b.machine("a", |it| it.deleting = true);
    assert!(matches!(
        machine_command(&b, "a"),
        Some(MachineCommand::Delete { .. })
    ));
    b.machine("a", |it| it.skips_drain = true);
    assert_eq!(machine_command(&b, "a"), None);
    b.vmi("a", |vmi| vmi.terminating = true);
    b.vm("a", |vm| vm.owner = Owner::Stopping);
    b.order("a", OrderKind::Release).unwrap();
    assert_eq!(b.state("a"), "Replaced/Released");
    assert_eq!(b.node_intent("a"), None);
}

#[test]
fn a_paused_pool_replaces_nothing_and_what_needs_a_new_machine_waits() {
    let mut b = Bench::new(json!({"maxUnavailable": 2, "fallback": "Replace"}));
    b.add("h", &WORKERS, stuck);
    b.pool("workers", &WORKERS, |it| it.paused = true);
    b.preflight("b", |it| {
        it.needs_new_machine = Some("a containerDisk".to_owned())
    });
    b.mark(&["a", "b"]);
    b.drained("a");
    assert_eq!(
        (b.vm_intent("a"), b.state("b").as_str()),
        (RESTART, "Waiting/CannotStart")
    );
}

#[test]
fn a_vm_or_machine_without_a_node_is_down() {
    let losses: [fn(&mut Bench); 2] = [
        |b| b.tell(Input::GuestUpdate(guest_of("c"), vec![("c".into(), None)])),
        |b| b.remove("c"),
    ];
    for lose in losses {
        let mut b = Bench::new(json!({"maxUnavailable": 1}));
        b.add("h", &WORKERS, stuck);
        b.pool("workers", &WORKERS, |_| {});
        lose(&mut b);
        b.mark(&["a"]);
        assert!(
            b.status("a").message.starts_with("1 of 3 nodes are down"),
            "{:?}",
            b.status("a")
        );
    }
}

#[test]
fn nodes_that_someone_else_cordoned_go_a_budget_at_a_time() {
    let mut b = Bench::new(json!({"maxUnavailable": 1}));
    b.add("h", &WORKERS, stuck);
    for name in WORKERS {
        b.node(name, |node| node.cordoned = true);
    }
    b.mark(&WORKERS);
    b.wait("10m");
    assert_eq!(
        WORKERS.map(|it| b.state(it)),
        ["Restarting/Deleting", "Waiting/Budget", "Waiting/Budget"]
    );
}

#[test]
fn a_node_that_fails_during_two_drains_lets_only_one_of_them_go_on() {
    let mut b = Bench::new(json!({"maxUnavailable": 2, "timeouts": patient()}));
    b.add("h", &WORKERS, stuck);
    b.mark(&["a", "b"]);
    b.node("c", |node| node.ready = false);
    b.drained("a");
    b.drained("b");
    assert_eq!(
        [b.shown("a"), b.shown("b")],
        ["Restarting/Deleting", "Draining/Budget"]
    );
    b.node("c", |node| node.ready = true);
    assert_eq!(b.vm_intent("b"), RESTART);
}

#[test]
fn a_machines_delete_that_a_gate_holds_back_is_called_off_once_it_cannot_be_on_its_way() {
    let mut b = deleting("Replace");
    b.node("c", |node| node.ready = false);
    b.cordon("h", false);
    assert_eq!(b.shown("a"), "Restarting/Budget");
    assert_eq!(
        b.order("a", OrderKind::Cancel),
        Err(crate::OrderRefused::BeingReplaced)
    );
    b.wait("2m");
    assert_eq!(b.state("a"), "Restarting/CallingOff");
    b.confirm("a");
    assert_eq!(b.state("a"), "Cancelled/HostUncordoned");
}

#[test]
fn a_bare_vmi_that_was_forced_is_not_waited_for() {
    let mut b = Bench::new(json!({}));
    b.add("h", &WORKERS, stuck);
    b.vm("a", |vm| vm.owner = Owner::None);
    b.mark(&["a"]);
    b.order("a", OrderKind::ForceWithoutDrain).unwrap();
    b.remove("a");
    assert_eq!(b.state("a"), "Gone/VmRemoved");
}

#[test]
fn a_node_outside_the_pools_does_not_hide_a_missing_machine() {
    let mut b = Bench::new(json!({"maxUnavailable": 1}));
    b.add("h", &WORKERS, stuck);
    b.pool("workers", &WORKERS, |_| {});
    b.add("other", &["d"], stuck);
    b.remove("c");
    b.mark(&["a"]);
    assert_eq!(b.state("a"), "Waiting/Budget");
}

#[test]
fn a_machine_that_was_made_while_the_delete_was_held_is_no_successor() {
    let mut b = deleting("Replace");
    b.remove("c");
    assert_eq!(b.shown("a"), "Restarting/Budget");
    b.add("other", &["d"], stuck);
    b.node("d", |node| node.ready = false);
    b.pool("workers", &["d"], |_| {});
    b.node("d", |node| node.ready = true);
    b.confirm("a");
    b.remove("a");
    assert_eq!(b.shown("a"), "Restarting/AwaitingNode");
}

#[test]
fn a_failed_node_still_counts_at_anothers_delete_once_it_is_being_drained() {
    let mut b = Bench::new(json!({"maxUnavailable": 1}));
    b.add("h", &WORKERS, stuck);
    b.mark(&["a"]);
    b.node("b", |node| node.ready = false);
    b.mark(&["b"]);
    b.drained("a");
    assert_eq!(
        [b.shown("a"), b.state("b")],
        ["Draining/Budget", "Draining/Evicting"]
    );
}

#[test]
fn whole_pools_end_the_wait_for_a_vm_whose_machine_had_gone_first() {
    let mut b = Bench::new(json!({"maxUnavailable": 2, "unfenced": "Act"}));
    b.add("h", &WORKERS, stuck);
    b.pool("workers", &WORKERS, |_| {});
    b.mark(&["a"]);
    b.tell(Input::Machine(machine_of("a"), None));
    b.drained("a");
    b.remove("a");
    assert_eq!(b.shown("a"), "Restarting/AwaitingNode");
    let guest = guest_of("a");
    b.tell(Input::Pool(guest, "workers".to_owned(), Some(2)));
    assert_eq!(b.state("a"), "Gone/VmRemoved");
}

#[test]
fn a_new_leader_leaves_remediation_off_until_it_sees_the_vm() {
    let mut b = deleting("Restart");
    b.machine("a", |it| it.remediation = Remediation::SkippedByUs);
    b.new_vmi("a");
    b.vmi("a", |vmi| (vmi.host, vmi.ready) = (None, false));
    b.wait("1h");
    assert_eq!(b.state("a"), "Restarting/Overdue");
    let machine = b.core.fleet.machine(&machine_of("a")).cloned();
    b.fail_over("1m");
    b.tell(Input::Machine(machine_of("a"), machine));
    b.tell(Input::MachinesSynced(true));
    assert_eq!(machine_command(&b, "a"), None);
}

#[test]
fn a_machine_is_not_deleted_if_its_pool_is_paused_after_the_decision() {
    let mut b = deleting("Replace");
    b.confirm("a");
    b.machine("a", |it| it.paused = true);
    assert_eq!(b.state("a"), "Restarting/CannotStart");
    assert_eq!(machine_command(&b, "a"), None);
    b.machine("a", |it| it.paused = false);
    b.confirm("a");
    assert!(matches!(
        machine_command(&b, "a"),
        Some(MachineCommand::Delete { .. })
    ));
}

#[test]
fn a_new_machine_whose_vm_is_not_seen_yet_is_down_whatever_other_nodes_there_are() {
    let mut b = Bench::new(json!({"maxUnavailable": 1}));
    b.add("h", &["a", "b"], stuck);
    b.pool("workers", &["a", "b"], |_| {});
    b.node("metal", |node| node.ready = true);
    let new = Machine {
        joining: true,
        ..Machine::clone(&b.core.fleet.machines[&machine_of("b")])
    };
    b.tell(Input::Machine(machine_of("c"), Some(new)));
    b.mark(&["a"]);
    assert_eq!(b.state("a"), "Waiting/Budget");
}

#[test]
fn a_machine_that_has_lost_its_vm_is_down_among_vms_that_have_no_machine() {
    let mut b = Bench::new(json!({"maxUnavailable": 1}));
    b.add("h", &WORKERS, stuck);
    b.pool("workers", &["c"], |_| {});
    b.tell(Input::InfraUpdate(
        vm_id("c").infra,
        InfraUpdate {
            vms: vec![(vm_id("c"), None)],
            ..InfraUpdate::default()
        },
    ));
    b.tell(Input::GuestUpdate(guest_of("c"), vec![("c".into(), None)]));
    b.mark(&["a"]);
    assert!(
        b.status("a").message.starts_with("1 of 3 nodes are down"),
        "{:?}",
        b.status("a")
    );
}

#[test]
fn a_cleared_mark_frees_no_slot_while_the_machines_delete_may_be_on_its_way() {
    for lands in [true, false] {
        let mut b = Bench::new(json!({"fallback": "Replace"}));
        b.add("h", &["a", "b"], stuck);
        b.pool("workers", &["a", "b"], |it| {
            it.remediation = Remediation::SkippedByOthers
        });
        b.mark(&["a", "b"]);
        b.drained("a");
        b.confirm("a");
        b.vmi("a", |it| it.mark = None);
        assert_eq!(
            (b.state("a").as_str(), machine_command(&b, "a")),
            ("Restarting/CallingOff", None)
        );
        b.confirm("a");
        b.machine("a", |it| it.deleting = lands);
        b.node("a", |it| (it.cordoned, it.cordon) = (false, None));
        b.wait("10m");
        let expected = match lands {
            true => ["Restarting/AwaitingVm", "Waiting/Budget"],
            false => ["Cancelled/MarkCleared", "Draining/Evicting"],
        };
        assert_eq!([b.shown("a"), b.shown("b")], expected);
    }
}

#[test]
fn a_node_whose_machine_is_being_deleted_is_down_before_cluster_api_cordons_it() {
    let mut b = Bench::new(json!({}));
    b.add("h", &["a", "b", "c"], stuck);
    b.pool("workers", &["a", "b", "c"], |_| {});
    b.machine("b", |it| it.deleting = true);
    b.mark(&["a"]);
    assert_eq!(b.state("a"), "Waiting/Budget");
}

#[test]
fn a_machine_that_is_leaving_and_its_successor_are_one_node_of_a_share() {
    for has_successor in [false, true] {
        let mut b = Bench::new(json!({"maxUnavailable": "50%"}));
        let names = &["a", "b", "c"][..2 + usize::from(has_successor)];
        b.add("h", names, stuck);
        b.pool("workers", names, |_| {});
        b.tell(Input::Pool(guest_of("a"), "workers".to_owned(), Some(2)));
        b.machine("b", |it| it.deleting = true);
        b.mark(&["a"]);
        assert_eq!(b.state("a"), "Waiting/Budget");
        let message = &b.status("a").message;
        assert!(message.contains(" of 2 "), "{message}");
    }
}
