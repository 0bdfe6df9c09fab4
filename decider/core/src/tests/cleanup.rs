//! Cordons, VMIMs and marks that outlive their reason.

use super::*;

#[test]
fn a_mark_that_the_descheduler_set_again_unseen_restarts_nothing() {
    let mut b = Bench::new(json!({}));
    b.add("h", &["a"], stuck);
    b.vmi("a", |vmi| vmi.mark = vmi.host.clone());
    assert_eq!(b.state("a"), "Draining/Evicting");
    b.vmi("a", |vmi| vmi.descheduled = true);
    b.wait("1h");
    assert_eq!(b.state("a"), "Waiting/HostNotCordoned");
}

#[test]
fn a_cordon_set_after_an_unseen_reboot_is_lifted_once_ready_cannot_be_stale() {
    let mut b = Bench::new(json!({}));
    b.add("h", &["a"], stuck);
    b.mark(&["a"]);
    b.cordoned_for_drain("a");
    b.wait("9m");
    b.new_vmi("a");
    assert_eq!(b.state("a"), "Gone/VmRemoved");
    b.wait("4m");
    assert_eq!(b.node_intent("a"), None);
    b.wait("1m");
    assert_eq!(b.node_intent("a"), Some(NodeIntent::Release));
}

#[test]
fn a_vmim_of_ours_that_no_record_names_is_withdrawn_unless_the_vm_is_only_observed() {
    for (mode, name, intent) in [
        ("Act", "decant-0123456789abcdef", Some(VmIntent::Withdraw)),
        ("Act", "decant-by-hand", None),
        ("Observe", "decant-0123456789abcdef", None),
    ] {
        let mut b = Bench::new(json!({"mode": mode}));
        b.add("h", &["a"], |vm| {
            vm.migrations = vec![vmim(name, MigrationState::Pending)];
        });
        assert_eq!(b.vm_intent("a"), intent, "{mode} {name}");
    }
}

#[test]
fn a_vmim_of_an_earlier_evacuation_is_withdrawn_when_the_one_that_followed_it_falls_back() {
    let mut b = Bench::new(json!({}));
    b.add("h", &["a"], migratable);
    b.mark(&["a"]);
    b.migration("a", MigrationState::Started);
    b.vmi("a", |vmi| vmi.host = Some("other".into()));
    assert_eq!(b.state("a"), "Migrated/Migrated");
    b.mark(&["a"]);
    assert_eq!(b.state("a"), "Migrating/OtherMigration");
    b.wait("10m");
    assert_eq!(b.vm_intent("a"), Some(VmIntent::Withdraw));
}

#[test]
fn a_release_lifts_the_cordon_of_a_node_that_was_rebooted_unseen() {
    let mut b = Bench::new(json!({}));
    b.add("h", &["a"], stuck);
    b.mark(&["a"]);
    b.drained("a");
    // The boot ID in the cordon is the new one already, so no other will come.
    b.new_vmi("a");
    b.wait("20m");
    assert_eq!(b.state("a"), "Restarting/Overdue");
    b.order("a", OrderKind::Release).unwrap();
    assert_eq!(b.node_intent("a"), Some(NodeIntent::Release));
}

#[test]
fn a_retired_infra_cluster_is_forgotten_unless_a_policy_expects_it() {
    let mut b = Bench::new(json!({"allowVmsFrom": [{"infra": "granted"}]}));
    for infra in ["retired", "granted"] {
        let id = VmId {
            infra: infra.into(),
            ..vm_id("a")
        };
        let vm = Vm {
            guest: Some(guest_of(&format!("{infra}.a"))),
            ..Vm::default()
        };
        let update = InfraUpdate {
            vms: vec![(id, Some(vm))],
            ..InfraUpdate::default()
        };
        b.tell(Input::InfraSnapshot(infra.into(), update));
        b.wait("10m");
        b.tell(Input::InfraLost(infra.into()));
    }
    b.wait("45m");
    assert_eq!(b.core.infras().len(), 3);
    b.wait("3h");
    let left: Vec<_> = b.core.infras().into_iter().map(|it| it.as_str()).collect();
    assert_eq!(left, ["granted", "infra"]);
    assert_eq!(
        (b.core.vms().count(), b.core.fleet.guests.len(), b.wake),
        (1, 1, None)
    );
}

#[test]
fn a_cordon_without_a_record_stays_until_it_is_known_whether_its_machine_is_being_deleted() {
    let mut b = marked(json!({}), stuck);
    b.pool("workers", &["a"], |_| {});
    b.cordoned_for_drain("a");
    let machine = b.core.fleet.machine(&machine_of("a")).cloned();
    let deleting = machine.map(|it| Machine {
        deleting: true,
        ..it
    });
    b.node("a", |node| node.boot_id = "another".into());
    let mut snapshots = b.fail_over("1s");
    b.core = Core::new(b.core.settings.clone(), 9, Vec::new(), b.now);
    let inputs = [
        Input::Policies(vec![b.policy.clone()]),
        snapshots.remove(1),
        Input::Machine(machine_of("a"), deleting),
        Input::MachinesSynced(true),
        snapshots.remove(0),
    ];
    for input in inputs {
        b.tell(input);
        assert_ne!(b.node_intent("a"), Some(NodeIntent::Release));
    }
}
