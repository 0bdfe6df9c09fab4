use super::*;

fn draining(b: &Bench, names: &[&str]) -> usize {
    names
        .iter()
        .filter(|name| b.state(name).starts_with("Draining"))
        .count()
}

#[test]
fn a_share_is_rounded_up_and_nodes_that_are_down_count_against_it() {
    let mut b = Bench::new(json!({"maxUnavailable": "50%"}));
    b.add("h", &["a", "b", "c", "d"], stuck);
    b.add("g", &["e"], stuck);
    b.node("e", |node| node.ready = false);
    b.mark(&["a", "b", "c", "d"]);
    assert_eq!(draining(&b, &["a", "b", "c", "d"]), 2);
    b.mark(&["e"]);
    assert_eq!(
        draining(&b, &["e"]),
        1,
        "a node that is down needs no free slot"
    );
}

#[test]
fn slots_survive_a_change_of_leader() {
    let mut b = Bench::new(json!({}));
    b.add("h", &["a", "b"], stuck);
    b.mark(&["a", "b"]);
    for snapshot in b.fail_over("1s") {
        b.tell(snapshot);
    }
    b.wait("2s");
    assert_eq!(
        [b.state("a"), b.state("b")],
        ["Draining/Evicting", "Waiting/Budget"]
    );
}

#[test]
fn a_budget_that_others_fill_gives_way_after_the_stall_time_one_node_at_a_time() {
    let mut b = Bench::new(json!({"maxUnavailable": 2, "timeouts": patient()}));
    b.add("h", &["a", "b", "c", "d"], stuck);
    b.node("c", |node| node.cordoned = true);
    b.node("d", |node| node.ready = false);
    b.mark(&["a", "b"]);
    b.wait("29m");
    assert_eq!(draining(&b, &["a", "b"]), 0);
    b.wait("1d");
    assert_eq!(
        [b.state("a"), b.state("b")],
        ["Draining/Evicting", "Waiting/Budget"]
    );
    b.restart("a");
    assert_eq!(b.state("b"), "Draining/Evicting");
}

#[test]
fn a_node_that_never_rejoins_keeps_its_slot_until_it_is_released() {
    let mut b = Bench::new(json!({"maxUnavailable": 1}));
    b.add("h", &["a", "b"], stuck);
    b.mark(&["a", "b"]);
    b.drained("a");
    b.new_vmi("a");
    b.node("a", |node| node.ready = false);
    b.wait("7d");
    assert_eq!(
        [b.state("a"), b.state("b")],
        ["Restarting/Overdue", "Waiting/Budget"]
    );
    b.order("a", OrderKind::Release).unwrap();
    assert_eq!(
        b.node_intent("a")
            .filter(|intent| *intent == NodeIntent::Release),
        None,
        "it is not back"
    );
    b.wait("30m");
    assert_eq!(
        [b.state("a"), b.state("b")],
        ["Restarted/Released", "Draining/Evicting"]
    );
}

#[test]
fn a_slot_is_freed_only_on_a_new_boot_with_the_address_after_the_settle_time_and_the_hold() {
    let mut b = Bench::new(json!({"settle": "2m", "timeouts": patient()}));
    b.add("h", &["a", "b"], stuck);
    b.mark(&["a", "b"]);
    b.drained("a");
    b.new_vmi("a");
    b.vmi("a", |vmi| vmi.addresses = vec!["new ip".to_owned()]);
    b.wait("2s");
    assert!(b.status("a").message.contains("new boot"));
    b.node("a", |node| node.boot_id = "2".to_owned());
    b.wait("2s");
    assert!(b.status("a").message.contains("address"));
    b.node("a", |node| node.addresses = vec!["new ip".to_owned()]);
    b.rejoins("a");
    b.wait("1m");
    assert_eq!(b.state("a"), "Restarting/Settling");
    b.node("a", |node| node.held = true);
    b.wait("29m");
    assert_eq!(
        [b.state("a"), b.state("b")],
        ["Restarting/Held", "Waiting/Held"]
    );
    b.wait("1m");
    assert_eq!(
        [b.state("a"), b.state("b")],
        ["Restarted/Recovered", "Draining/Evicting"]
    );
}

#[test]
fn no_timer_overrides_a_quorum_that_the_labels_name() {
    let mut b = Bench::new(json!({"maxUnavailable": "100%"}));
    b.add("h", &["a", "b", "c"], member);
    b.node("c", |node| node.ready = false);
    b.mark(&["a"]);
    b.wait("100d");
    assert_eq!(
        (b.state("a").as_str(), b.status("a").alert),
        ("Waiting/Quorum", true)
    );
    b.order("a", OrderKind::Force).unwrap();
    assert_eq!(b.state("a"), "Draining/Evicting");
}

#[test]
fn a_quorum_that_only_nodes_claim_gives_way_after_the_stall_time() {
    let mut b = Bench::new(json!({"maxUnavailable": "100%"}));
    b.add("h", &["a"], stuck);
    for (name, ready) in [("a", true), ("forged-1", false), ("forged-2", false)] {
        b.node(name, |node| {
            (node.control_plane, node.ready) = (true, ready)
        });
    }
    b.mark(&["a"]);
    b.wait("29m");
    assert_eq!(b.state("a"), "Waiting/Quorum");
    b.wait("1m");
    assert_eq!(b.state("a"), "Draining/Evicting");
}

#[test]
fn two_members_go_one_at_a_time_with_a_warning() {
    let mut b = Bench::new(json!({"maxUnavailable": "100%"}));
    b.add("h", &["a", "b"], member);
    b.mark(&["a", "b"]);
    assert_eq!(
        [b.state("a"), b.state("b")],
        ["Draining/Evicting", "Waiting/Quorum"]
    );
    assert!(
        b.status("a")
            .warning
            .as_ref()
            .unwrap()
            .contains("cannot keep a majority")
    );
}

#[test]
fn without_the_agent_workers_go_one_at_a_time_and_members_wait() {
    let mut b = Bench::new(json!({"maxUnavailable": "100%"}));
    b.add("h", &["a", "b"], stuck);
    b.add("h", &["cp"], member);
    b.tell(Input::GuestLost(guest_of("a")));
    b.mark(&["a", "b", "cp"]);
    assert_eq!(b.state("a"), "Waiting/AwaitingGuest");
    // Its window is extended once for the absent agent, and no more.
    b.wait("20m30s");
    assert_eq!(
        [b.state("a"), b.state("b")],
        ["Restarting/Deleting", "Waiting/Budget"]
    );
    b.new_vmi("a");
    b.wait("20m");
    b.new_vmi("b");
    b.wait("6d");
    assert_eq!(
        [b.state("b"), b.state("cp")],
        ["Restarted/Unverified", "Waiting/Quorum"]
    );
}

#[test]
fn a_pinned_vm_is_not_overdue_before_the_uncordon_and_its_neighbour_is_a_deadlock_at_once() {
    let mut b = Bench::new(json!({}));
    b.add("h", &["a", "b"], pinned);
    b.mark(&["a", "b"]);
    assert_eq!(
        (b.state("b").as_str(), b.status("b").alert),
        ("Waiting/Deadlock", true)
    );
    assert!(
        b.status("b")
            .message
            .contains("only force or a larger budget")
    );
    b.drained("a");
    b.vm("a", |vm| vm.vmi = None);
    b.wait("3d");
    assert_eq!(
        (b.state("a").as_str(), b.status("a").alert),
        ("Restarting/AwaitingHost", false)
    );
    b.cordon("h", false);
    assert_eq!(b.status("a").deadline(), Some(b.now + span("15m")));
}

#[test]
fn a_release_frees_the_slot_at_once_and_still_has_the_vm_started() {
    let mut b = Bench::new(json!({}));
    b.add("h", &["a", "b"], stuck);
    b.mark(&["a", "b"]);
    b.drained("a");
    b.vmi("a", |vmi| vmi.terminating = true);
    assert_eq!(b.state("b"), "Waiting/Budget");
    b.order("a", OrderKind::Release).unwrap();
    // The node is down without Decant's doing now, which gives way after the stall time.
    b.wait("30m");
    assert_eq!(b.state("b"), "Draining/Evicting");
    b.vm("a", |vm| vm.vmi = None);
    assert_eq!(b.vm_intent("a"), Some(VmIntent::Restart { forced: false }));
    b.vm("a", |vm| vm.vmi = Some(Vmi::default()));
    assert_eq!(b.state("a"), "Restarted/Released");
}

#[test]
fn a_vm_that_is_evacuated_again_before_it_is_back_counts_once() {
    let mut b = Bench::new(json!({"maxUnavailable": 2}));
    b.add("h", &["a", "b", "c"], stuck);
    b.mark(&["a"]);
    b.drained("a");
    b.new_vmi("a");
    b.mark(&["a", "b", "c"]);
    assert_eq!(b.core.active_records().count(), 4);
    assert_eq!(b.state("b"), "Draining/Evicting");
    assert_eq!(b.state("c"), "Waiting/Budget");
}

#[test]
fn forged_members_never_make_up_for_a_labelled_one_that_is_down() {
    let mut b =
        Bench::new(json!({"maxUnavailable": "100%", "allowVmsFrom": [{"infra": "unheard"}]}));
    b.add("h", &["a", "b", "c"], member);
    b.node("c", |node| node.ready = false);
    for name in ["forged-1", "forged-2", "forged-3"] {
        b.node(name, |node| (node.control_plane, node.ready) = (true, true));
    }
    b.mark(&["a"]);
    b.wait("1d");
    assert_eq!(b.state("a"), "Waiting/Quorum");
}

#[test]
fn a_vm_that_is_back_is_not_taken_down_again_on_its_old_slot() {
    let mut b = Bench::new(json!({"maxUnavailable": 1, "settle": "1h", "timeouts": patient()}));
    b.add("h", &["a", "b"], stuck);
    b.mark(&["a", "b"]);
    b.restart("a");
    b.wait("1s");
    assert_eq!(b.state("a"), "Restarting/Settling");
    b.order("b", OrderKind::Force).unwrap();
    b.mark(&["a"]);
    assert_eq!(b.state("a"), "Waiting/Budget");
}

#[test]
fn a_vm_whose_node_has_not_registered_again_needs_no_second_slot() {
    let mut b = Bench::new(json!({"maxUnavailable": 2, "timeouts": patient()}));
    b.add("h", &["a", "b"], stuck);
    b.mark(&["a", "b"]);
    b.drained("a");
    b.new_vmi("a");
    b.tell(Input::GuestUpdate(guest_of("a"), vec![("a".into(), None)]));
    b.mark(&["a"]);
    assert_eq!(b.state("a"), "Draining/NodeNotFound");
}

#[test]
fn a_pinned_vm_that_is_running_again_is_no_deadlock() {
    let mut b = Bench::new(json!({}));
    b.add("h", &["a", "b"], pinned);
    b.mark(&["a", "b"]);
    b.drained("a");
    assert_eq!(b.state("b"), "Waiting/Deadlock");
    b.new_vmi("a");
    b.wait("1s");
    assert_eq!(b.state("b"), "Waiting/Budget");
}

#[test]
fn a_long_line_is_served_in_order_and_only_its_head_is_written_to_meanwhile() {
    let names: Vec<_> = (0..40).map(|n| format!("vm-{n:02}")).collect();
    let names: Vec<_> = names.iter().map(String::as_str).collect();
    let mut b = Bench::new(json!({"maxUnavailable": 2, "timeouts": patient()}));
    b.add("h", &names, stuck);
    b.mark(&names);
    let (writes, last) = (b.writes, b.status("vm-39").revision);
    for name in &names[..30] {
        b.restart(name);
        b.wait("2s");
    }
    assert_eq!(
        [30, 31, 32].map(|n| b.state(names[n])),
        ["Draining/Evicting", "Draining/Evicting", "Waiting/Budget"]
    );
    assert_eq!(b.status("vm-39").revision, last);
    assert!(b.writes - writes < 30 * 10, "{}", b.writes - writes);
}

#[test]
fn the_stall_time_runs_for_the_whole_line() {
    let names = ["a", "b", "c", "d", "e", "f"];
    let mut b = Bench::new(json!({"maxUnavailable": 1, "timeouts": patient()}));
    b.add("h", &names, stuck);
    b.add("other", &["broken"], stuck);
    b.mark(&names);
    b.node("broken", |node| node.ready = false);
    b.wait("30m");
    names.iter().for_each(|name| b.restart(name));
    assert_eq!(b.state("f"), "Restarted/Recovered");
}

#[test]
fn a_draining_node_that_its_tenant_had_cordoned_counts_at_anothers_delete() {
    let mut b = Bench::new(json!({"maxUnavailable": 2}));
    b.add("h", &["a", "b", "c"], stuck);
    b.node("b", |node| node.cordoned = true);
    b.mark(&["b", "a"]);
    b.node("c", |node| node.cordoned = true);
    b.drained("a");
    assert_eq!(
        [b.shown("a"), b.shown("b")],
        ["Draining/Budget", "Draining/Evicting"]
    );
}

#[test]
fn a_draining_node_that_someone_has_deleted_counts_at_anothers_delete() {
    let mut b = Bench::new(json!({"maxUnavailable": 2}));
    b.add("h", &["a", "b", "c"], stuck);
    b.mark(&["b", "a"]);
    b.tell(Input::GuestUpdate(guest_of("b"), vec![("b".into(), None)]));
    b.node("c", |node| node.cordoned = true);
    b.drained("a");
    assert_eq!(b.shown("a"), "Draining/Budget");
}

#[test]
fn a_later_evacuation_that_is_called_off_before_its_delete_frees_no_slot() {
    let mut b = Bench::new(json!({"maxUnavailable": 1}));
    b.add("h", &["a", "b"], stuck);
    b.mark(&["a", "b"]);
    b.drained("a");
    b.new_vmi("a");
    b.node("a", |node| node.ready = false);
    let first = b.record("a").id.clone();
    b.mark(&["a"]);
    b.drained("a");
    assert_eq!(b.state("a"), "Restarting/Deleting");
    assert!(b.core.record(&first).unwrap().is_active());
}

#[test]
fn a_quorum_that_a_member_with_a_vm_has_lost_outlasts_the_stall_time() {
    let mut b = Bench::new(json!({"maxUnavailable": "100%"}));
    b.add("h", &["a", "b"], stuck);
    for (name, ready) in [("a", true), ("b", false), ("no-vm", false)] {
        b.node(name, |node| {
            (node.control_plane, node.ready) = (true, ready)
        });
    }
    b.mark(&["a"]);
    b.wait("1d");
    assert_eq!(b.state("a"), "Waiting/Quorum");
}

#[test]
fn a_vm_that_drains_without_a_node_is_down_at_anothers_delete() {
    let mut b = Bench::new(json!({"maxUnavailable": 2}));
    b.add("h", &["a", "b", "c", "d"], stuck);
    b.tell(Input::GuestUpdate(guest_of("a"), vec![("a".into(), None)]));
    b.mark(&["a", "b"]);
    b.node("c", |node| node.ready = false);
    b.drained("b");
    assert_eq!(b.shown("b"), "Draining/Budget");
}
