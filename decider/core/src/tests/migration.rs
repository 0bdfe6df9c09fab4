//! No VM is restarted that could have migrated.

use super::*;
use crate::record::FallbackCause;

fn cause(b: &Bench, name: &str) -> Option<FallbackCause> {
    b.status(name).fallback.as_ref().map(|it| it.cause)
}

fn foreign(b: &mut Bench, name: &str, state: MigrationState) {
    b.add("elsewhere", &[name], |vm| {
        vm.vmi.as_mut().unwrap().host = Some("h".into());
        vm.guest = None;
        vm.migrations = vec![vmim("theirs", state)];
    });
}

#[test]
fn a_failed_migration_is_tried_again_after_a_pause_under_a_new_name() {
    let mut b = marked(json!({"migrationAttempts": 3}), migratable);
    let mut names = std::collections::BTreeSet::new();
    for _ in 0..3 {
        assert_eq!(
            (b.vm_intent("a"), cause(&b, "a")),
            (Some(VmIntent::Migrate), None)
        );
        names.insert(b.status("a").migration.clone());
        b.migration("a", MigrationState::Failed);
        assert_eq!(b.vm_intent("a"), None);
        b.wait("5s");
    }
    assert_eq!(
        (names.len(), cause(&b, "a")),
        (3, Some(FallbackCause::MigrationFailed))
    );
}

#[test]
fn long_healthy_migrations_are_no_stall() {
    let mut b = Bench::new(json!({"timeouts": {"migration": "3h"}}));
    b.add("h", &["a", "b", "c", "d"], migratable);
    b.mark(&["a", "b", "c", "d"]);
    b.migration("a", MigrationState::Started);
    b.migration("b", MigrationState::Started);
    b.wait("179m");
    assert_eq!([b.state("c"), b.state("d")], ["Queued/MigrationSlot"; 2]);
}

#[test]
fn a_real_stall_lets_one_vm_through() {
    let mut b = Bench::new(json!({}));
    foreign(&mut b, "x", MigrationState::Started);
    foreign(&mut b, "y", MigrationState::Started);
    b.add("h", &["a", "b", "c"], migratable);
    b.mark(&["a", "b", "c"]);
    b.wait("45m");
    assert_eq!(
        ["a", "b", "c"].map(|it| b.vm_intent(it)),
        [Some(VmIntent::Migrate), None, None]
    );
}

#[test]
fn the_submission_window_does_not_run_while_others_overtake() {
    let mut b = marked(json!({"timeouts": {"submission": "1m"}}), migratable);
    b.migration("a", MigrationState::Pending);
    for round in 0..6 {
        let names = [format!("x{round}"), format!("y{round}")];
        names
            .iter()
            .for_each(|it| foreign(&mut b, it, MigrationState::Started));
        b.wait("5m59s");
        assert_eq!(b.state("a"), "Submitted/MigrationSlot");
        names
            .iter()
            .for_each(|it| foreign(&mut b, it, MigrationState::Succeeded));
    }
    b.wait("59s");
    assert_eq!(cause(&b, "a"), None);
    b.wait("1s");
    assert_eq!(cause(&b, "a"), Some(FallbackCause::SubmissionTimeout));
}

#[test]
fn a_migration_that_a_quota_holds_up_says_so_and_takes_no_slot() {
    let mut b = Bench::new(json!({}));
    b.add("h", &["a", "b", "c"], migratable);
    b.mark(&["a", "b", "c"]);
    b.migration("a", MigrationState::Pending);
    assert_eq!(b.vm_intent("c"), None);
    b.vm("a", |vm| {
        vm.migrations[0].held_up = Some("a ResourceQuota".to_owned())
    });
    assert_eq!(b.vm_intent("c"), Some(VmIntent::Migrate));
    assert_eq!(b.shown("a"), "Submitted/MigrationHeldUp");
}

#[test]
fn only_a_window_that_a_policy_sets_ends_before_kubevirts_own_timeout() {
    for (spec, window) in [
        (json!({}), "41m"),
        (json!({"timeouts": {"migration": "5m"}}), "5m"),
    ] {
        let mut b = marked(spec, |vm| vm.vmi.as_mut().unwrap().memory_bytes = 16 << 30);
        b.migration("a", MigrationState::Started);
        assert_eq!(b.status("a").deadline(), Some(b.now + span(window)));
    }
}

#[test]
fn a_waiting_vm_that_becomes_migratable_migrates_but_not_without_end() {
    let mut b = marked(json!({"notice": "1d"}), stuck);
    for look in 1..=5 {
        b.vmi("a", |vmi| vmi.not_migratable = None);
        assert_eq!(b.vm_intent("a").is_some(), look <= 3);
        b.vm("a", stuck);
        b.wait("10m");
    }
    assert_eq!(b.state("a"), "Waiting/Notice");
}

#[test]
fn a_vm_migrates_once_the_drain_has_detached_its_volume_and_is_uncordoned_with_no_reboot() {
    let mut b = marked(json!({}), stuck);
    b.vmi("a", |vmi| vmi.hotplug_blocks_migration = true);
    b.drained("a");
    b.wait("20s");
    b.vmi("a", |vmi| {
        (vmi.not_migratable, vmi.hotplug_blocks_migration) = (None, false)
    });
    assert_eq!(b.state("a"), "Draining/MigrationPending");
    assert_eq!(b.vm_intent("a"), Some(VmIntent::Migrate));
    b.migration("a", MigrationState::Started);
    assert!(matches!(b.node_intent("a"), Some(NodeIntent::Cordon(_))));
    b.migration("a", MigrationState::Succeeded);
    assert_eq!(b.state("a"), "Migrated/Migrated");
    assert_eq!(b.node_intent("a"), Some(NodeIntent::Release));
}

#[test]
fn the_try_after_the_drain_is_one_attempt_inside_a_window_of_its_own() {
    let mut b = marked(json!({}), migratable);
    for _ in 0..2 {
        assert_eq!(b.vm_intent("a"), Some(VmIntent::Migrate));
        b.migration("a", MigrationState::Started);
        b.wait("9m59s");
        assert_eq!(b.vm_intent("a"), None);
        b.wait("1s");
        assert_eq!(b.vm_intent("a"), Some(VmIntent::Withdraw));
        b.migration("a", MigrationState::Failed);
        b.drained("a");
    }
    assert_eq!(b.vm_intent("a"), RESTART);
}

#[test]
fn a_drain_tool_that_times_out_and_tries_again_makes_progress() {
    let mut b = Bench::new(json!({"notice": "15s"}));
    b.add("h", &["a"], stuck);
    let mut try_for_8s = |pause| {
        b.wait(pause);
        b.mark(&["a"]);
        b.wait("8s");
        let state = b.state("a");
        b.cordon("h", false);
        b.vmi("a", |vmi| vmi.mark = None);
        state
    };
    assert_eq!(
        ["1s", "1h", "3h"].map(&mut try_for_8s),
        ["Waiting/Notice", "Draining/Evicting", "Waiting/Notice"]
    );
}

#[test]
fn a_vmim_that_was_withdrawn_while_the_vm_was_only_observed_does_not_lend_its_name_to_the_next() {
    let mut b = marked(json!({}), migratable);
    let first = b.status("a").migration.clone();
    b.tell(Input::Policies(vec![policy(
        "test",
        json!({"mode": "Observe"}),
    )]));
    b.tell(Input::Policies(vec![b.policy.clone()]));
    assert_eq!(b.state("a"), "Submitted/MigrationPending");
    assert_ne!(b.status("a").migration, first);
}

#[test]
fn a_submitted_vm_waits_the_stall_time_behind_migrations_that_overstay() {
    let mut b = marked(json!({"timeouts": {"submission": "1m"}}), migratable);
    b.migration("a", MigrationState::Pending);
    for name in ["x", "y"] {
        foreign(&mut b, name, MigrationState::Started);
    }
    // Their windows, and then the stall time.
    b.wait("39m");
    assert_eq!(b.state("a"), "Submitted/MigrationSlot");
    b.wait("3m");
    assert_eq!(cause(&b, "a"), Some(FallbackCause::SubmissionTimeout));
}

#[test]
fn a_try_after_the_drain_that_is_withdrawn_for_lack_of_room_is_made_again() {
    let mut b = marked(json!({}), stuck);
    b.vmi("a", |vmi| vmi.hotplug_blocks_migration = true);
    b.drained("a");
    b.vmi("a", |vmi| {
        (vmi.not_migratable, vmi.hotplug_blocks_migration) = (None, false)
    });
    b.migration("a", MigrationState::Pending);
    b.preflight("a", |it| it.room = Room::None("no memory".to_owned()));
    assert_eq!(b.state("a"), "Waiting/NoRoom");
    b.preflight("a", |it| it.room = Room::Fits);
    b.migration("a", MigrationState::Failed);
    b.drained("a");
    assert_eq!(b.vm_intent("a"), Some(VmIntent::Migrate));
}

#[test]
fn someone_elses_migration_is_followed_once_the_vm_can_migrate() {
    let mut b = marked(json!({"notice": "1h"}), stuck);
    b.vm("a", |vm| {
        vm.vmi.as_mut().unwrap().not_migratable = None;
        vm.migrations = vec![vmim("theirs", MigrationState::Started)];
    });
    assert_eq!(b.state("a"), "Migrating/OtherMigration");
}

#[test]
fn under_stop_in_place_the_scheduler_is_asked_again_before_the_drain_and_not_at_once() {
    let mut b = marked(
        json!({"onNoRoom": "StopInPlace", "notice": "1h"}),
        migratable,
    );
    scheduler_refuses(&mut b);
    assert_eq!(b.state("a"), "Waiting/Notice");
    b.wait("1h");
    assert_eq!(b.vm_intent("a"), Some(VmIntent::Migrate));
}

/// The scheduler finds no host for the VMIM's target pod, and the VMIM is withdrawn.
fn scheduler_refuses(b: &mut Bench) {
    assert_eq!(b.vm_intent("a"), Some(VmIntent::Migrate));
    b.migration("a", MigrationState::Pending);
    b.vm("a", |vm| {
        vm.migrations[0].unschedulable = Some("no memory".to_owned())
    });
    b.vm("a", |vm| vm.migrations.clear());
}

#[test]
fn under_stop_in_place_the_scheduler_is_asked_again_after_a_second_wait_however_short() {
    let spec = json!({"onNoRoom": "StopInPlace"});
    let mut b = marked(spec, migratable);
    for _ in 0..2 {
        b.node("a", |node| node.held = true);
        scheduler_refuses(&mut b);
        b.wait("1m");
        assert_eq!(b.state("a"), "Waiting/Held");
        b.node("a", |node| node.held = false);
    }
    assert_eq!(b.vm_intent("a"), Some(VmIntent::Migrate));
}

#[test]
fn under_stop_in_place_the_scheduler_is_asked_again_before_a_delete_that_was_held() {
    let mut b = marked(json!({"onNoRoom": "StopInPlace"}), migratable);
    scheduler_refuses(&mut b);
    b.drained("a");
    b.preflight("a", |it| it.cannot_start = Some("a change".to_owned()));
    scheduler_refuses(&mut b);
    b.wait("4h");
    assert_eq!(b.state("a"), "Draining/CannotStart");
    b.preflight("a", |it| it.cannot_start = None);
    assert_eq!(b.vm_intent("a"), Some(VmIntent::Migrate));
}

#[test]
fn a_vm_that_becomes_migratable_while_its_delete_is_held_migrates() {
    let mut b = marked(json!({}), stuck);
    b.drained("a");
    b.preflight("a", |it| it.cannot_start = Some("a volume".to_owned()));
    b.vmi("a", |vmi| vmi.not_migratable = None);
    assert_eq!(b.state("a"), "Restarting/CannotStart");
    b.confirm("a");
    b.preflight("a", |it| it.cannot_start = None);
    assert_eq!(b.vm_intent("a"), Some(VmIntent::Migrate));
}
