//! `within`: what it overrides, what it does not, and how it divides its time.

use super::*;
use crate::record::Override;

fn declare(b: &mut Bench) -> Timestamp {
    b.start("m", json!({"hosts": ["h"], "within": "10m"}));
    b.host_status("m", "h").emergency.unwrap().since
}

fn overridden(b: &Bench, name: &str) -> Vec<Override> {
    b.status(name).emergency.clone().unwrap().overridden
}

#[test]
fn it_goes_past_every_time_of_the_tenant_and_the_record_says_so() {
    let freezes = json!([{"from": "2026-01-05", "to": "2026-01-06"}]);
    let mut b = Bench::new(json!({"notice": "1m", "freezes": freezes, "onDrainTimeout": "Hold"}));
    b.add("h", &["a"], stuck);
    b.node("a", |it| it.held = true);
    let since = declare(&mut b);
    assert_eq!(b.status("a").deadline(), Some(since + span("9m")));
    assert!(forces_pods(&b, "a"));
    b.wait("9m");
    assert_eq!(b.vm_intent("a"), RESTART);
    use Override::*;
    assert_eq!(
        overridden(&b, "a"),
        [Notice, Hold, Freeze, Windows, OnDrainTimeout]
    );
}

#[test]
fn a_migration_that_runs_already_keeps_running_in_a_shorter_window() {
    let mut b = marked(json!({"timeouts": patient()}), migratable);
    b.migration("a", MigrationState::Started);
    let since = declare(&mut b);
    assert_eq!(
        (b.state("a").as_str(), b.status("a").deadline()),
        ("Migrating/MigrationRunning", Some(since + span("6m")))
    );
    b.wait("6m");
    assert_eq!(
        (b.state("a").as_str(), b.status("a").deadline()),
        ("Draining/Evicting", Some(since + span("9m")))
    );
}

#[test]
fn a_vm_that_gets_no_migration_slot_in_time_is_drained_in_time() {
    let mut b = Bench::new(json!({"timeouts": patient(), "maxUnavailable": 3}));
    b.add("h", &["a", "b", "c"], migratable);
    declare(&mut b);
    ["a", "b"]
        .into_iter()
        .for_each(|name| b.migration(name, MigrationState::Started));
    b.wait("3m");
    assert_eq!(b.state("c"), "Queued/MigrationSlot");
    b.wait("1m");
    assert_eq!(b.state("c"), "Draining/Evicting");
}

#[test]
fn restarts_that_go_in_turn_share_the_time() {
    let mut b = Bench::new(json!({"maxUnavailable": 1}));
    b.add("h", &["a", "b"], stuck);
    let since = declare(&mut b);
    let window = b.status("a").deadline().unwrap().duration_since(since);
    assert_eq!(
        (window.as_mins(), b.state("b").as_str()),
        (3, "Waiting/Budget")
    );
}

#[test]
fn what_it_cannot_override_is_said_at_once_with_the_force_that_would_help() {
    let no_room: fn(&mut Vm) =
        |vm| vm.preflight.as_mut().unwrap().room = Room::None("no memory".to_owned());
    let last_member: fn(&mut Vm) = |vm| {
        member(vm);
        vm.preflight.as_mut().unwrap().wipes_disk = Some("a containerDisk".to_owned());
    };
    let cases = [
        (&["a"][..], no_room, "--skip-drain"),
        (&["a"], last_member, "destroy"),
        (&["a", "b", "c", "d"], stuck, "budget"),
    ];
    for (names, shape, words) in cases {
        let mut b = Bench::new(json!({"maxUnavailable": 1}));
        b.add("h", names, shape);
        declare(&mut b);
        let host = b.host_status("m", "h");
        assert!(host.alert && host.reason == "DeadlineAtRisk", "{host:?}");
        assert!(
            host.message.contains(words) && host.message.contains("decant force"),
            "{host:?}"
        );
        b.wait("11m");
        assert_eq!(b.vm_intent(names[names.len() - 1]), None);
    }
}

#[test]
fn a_vm_that_finds_room_after_the_deadline_still_tries_to_migrate() {
    let mut b = Bench::new(json!({}));
    b.add("h", &["a"], |vm| {
        vm.preflight.as_mut().unwrap().room = Room::None("no memory".to_owned())
    });
    declare(&mut b);
    b.wait("1h");
    b.preflight("a", |it| it.room = Room::Fits);
    assert_eq!(
        (b.vm_intent("a"), b.status("a").deadline()),
        (Some(VmIntent::Migrate), Some(b.now + span("1m")))
    );
}

#[test]
fn it_joins_a_roll_that_is_draining_the_host() {
    let mut b = Bench::new(json!({"timeouts": patient()}));
    b.add("h", &["a"], stuck);
    b.start("roll", json!({"hosts": ["h"]}));
    let since = declare(&mut b);
    assert_eq!(b.status("a").deadline(), Some(since + span("9m")));
    b.empty("h", "other");
    b.reboot("h");
    assert_eq!([b.roll("roll"), b.roll("m")], [["Done/Recovered"]; 2]);
}
