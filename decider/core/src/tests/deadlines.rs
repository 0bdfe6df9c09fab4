use super::*;
use crate::record::{Deadline, FallbackCause};

#[test]
fn a_migration_that_starts_at_the_last_moment_gets_a_whole_window_with_its_allowance() {
    let mut b = marked(json!({"timeouts": {"migrationPerGiB": "1m"}}), |vm| {
        vm.vmi.as_mut().unwrap().memory_bytes = 7 << 29
    });
    b.wait("9m59s");
    b.migration("a", MigrationState::Started);
    b.wait("13m59s");
    assert_eq!(
        (b.state("a").as_str(), b.node_intent("a")),
        ("Migrating/MigrationRunning", None)
    );
    b.wait("1s");
    assert_eq!(
        b.status("a").fallback.as_ref().unwrap().cause,
        FallbackCause::MigrationTimeout
    );
    assert_eq!(b.status("a").deadline(), Some(b.now + span("10m")));
    assert_eq!(b.vm_intent("a"), Some(VmIntent::Withdraw));
}

#[test]
fn post_copy_is_awaited_with_an_alert_and_cannot_be_forced_or_called_off() {
    let mut b = marked(json!({}), migratable);
    b.migration("a", MigrationState::Started);
    b.vmi("a", |vmi| vmi.post_copy = true);
    b.cordon("h", false);
    b.wait("2d");
    assert_eq!(
        (b.state("a").as_str(), b.status("a").alert),
        ("Migrating/PostCopy", true)
    );
    assert_eq!(
        b.order("a", OrderKind::ForceWithoutDrain),
        Err(crate::OrderRefused::PostCopy)
    );
    assert_eq!((b.vm_intent("a"), b.node_intent("a")), (None, None));
}

#[test]
fn an_unreadable_drain_deadline_gets_one_fresh_window() {
    let mut b = marked(json!({}), stuck);
    b.wait("9m");
    let mut record = b.record("a").clone();
    record.status.deadline = Some(Deadline::Unreadable("soon".to_owned()));
    b.tell(Input::Record(Box::new(record)));
    b.wait("9m59s");
    assert_eq!(b.vm_intent("a"), None);
    b.wait("1s");
    assert_eq!(b.vm_intent("a"), RESTART);
}

#[test]
fn a_window_that_ran_out_in_an_outage_is_given_again_once_the_guest_has_been_awaited() {
    let mut b = marked(json!({}), stuck);
    let deadline = b.status("a").deadline();
    let snapshots = b.fail_over("1h");
    b.wait("5m");
    assert_eq!(
        (b.state("a").as_str(), b.status("a").deadline()),
        ("Draining/InfraAway", deadline)
    );
    b.tell(snapshots[0].clone());
    b.wait("10m29s");
    assert_eq!(b.vm_intent("a"), None);
    b.wait("1s");
    assert_eq!(b.vm_intent("a"), RESTART);
}

#[test]
fn a_hold_that_is_lifted_and_set_again_gains_nothing() {
    let mut b = Bench::new(json!({"notice": "5m"}));
    b.add("h", &["a"], stuck);
    b.node("a", |node| node.held = true);
    b.mark(&["a"]);
    assert_eq!(
        (b.state("a").as_str(), b.node_intent("a")),
        ("Waiting/Notice", Some(NodeIntent::Announce))
    );
    b.wait("4m");
    b.node("a", |node| node.held = false);
    b.node("a", |node| node.held = true);
    b.wait("25m");
    assert_eq!(b.state("a"), "Waiting/Held");
    b.wait("1m");
    assert_eq!(b.state("a"), "Draining/Evicting");
}

#[test]
fn a_schedule_delays_the_drain_and_not_the_migration() {
    let mut b = marked(
        json!({"migrationAttempts": 1, "restartSchedules": [{"days": ["Sat"], "start": "02:00", "end": "04:00", "timeZone": "Europe/Berlin"}]}),
        migratable,
    );
    assert_eq!(b.vm_intent("a"), Some(VmIntent::Migrate));
    b.migration("a", MigrationState::Failed);
    let saturday = "2026-01-10T01:00:00Z".parse().unwrap();
    assert_eq!(
        (b.state("a").as_str(), b.status("a").earliest_start),
        ("Waiting/Schedule", Some(saturday))
    );
    b.wait("4d12h59m59s999ms");
    assert_eq!(
        b.vm_intent("a"),
        Some(VmIntent::Migrate),
        "Monday's failure is not Saturday's"
    );
    b.migration("a", MigrationState::Failed);
    assert_eq!(
        (b.state("a").as_str(), b.status("a").phase_since),
        ("Draining/Evicting", saturday)
    );
}

#[test]
fn an_invalid_policy_lets_a_vm_migrate_and_restarts_nothing() {
    let mut b = marked(
        json!({"freezes": [{"from": "2026-01-01", "to": "2026-02-01", "timeZone": "Berlin"}]}),
        migratable,
    );
    assert_eq!(b.vm_intent("a"), Some(VmIntent::Migrate));
    b.wait("60d");
    assert_eq!(
        (
            b.state("a").as_str(),
            b.status("a").alert,
            b.node_intent("a")
        ),
        ("Waiting/PolicyInvalid", true, None)
    );
}

#[test]
fn a_vm_in_another_namespace_reaches_the_guest_only_by_a_grant() {
    let mut b = Bench::new(json!({}));
    b.add("h", &["a"], stuck);
    b.add("h", &["evil.a"], |vm| {
        stuck(vm);
        (vm.guest, vm.node_name) = (Some(guest_of("a")), Some("a".into()));
    });
    b.mark(&["evil.a"]);
    b.wait("1h");
    assert_eq!(
        (b.state("evil.a").as_str(), b.node_intent("a")),
        ("Waiting/NotGranted", None)
    );
    b.tell(Input::Policies(vec![policy(
        "grant",
        json!({"allowVmsFrom": [{"namespace": "evil"}]}),
    )]));
    assert!(matches!(b.node_intent("a"), Some(NodeIntent::Drain(..))));
}

#[test]
fn a_migration_that_observing_kept_from_being_created_has_not_run_out_of_time() {
    let mut b = Bench::new(json!({}));
    b.add("h", &["a"], migratable);
    b.mark(&["a"]);
    let observe = policy("test", json!({"mode": "Observe"}));
    b.tell(Input::Policies(vec![observe]));
    b.wait("1h");
    b.tell(Input::Policies(Vec::new()));
    assert_eq!(b.vm_intent("a"), Some(VmIntent::Migrate));
    assert_eq!(b.status("a").deadline(), Some(b.now + span("10m")));
}

#[test]
fn a_freeze_that_ends_during_a_hold_is_no_longer_shown() {
    let freeze = json!({"from": "2026-01-05T11:00", "to": "2026-01-05T12:10"});
    let mut b = Bench::new(json!({"freezes": [freeze]}));
    b.add("h", &["a"], stuck);
    b.node("a", |node| node.held = true);
    b.mark(&["a"]);
    assert!(b.status("a").earliest_start.is_some());
    b.wait("20m");
    assert_eq!(b.state("a"), "Waiting/Held");
    assert_eq!(b.status("a").earliest_start, None);
}

#[test]
fn a_node_that_registers_late_in_the_drain_window_has_a_whole_one() {
    let mut b = Bench::new(json!({}));
    b.add("h", &["a"], stuck);
    b.tell(Input::GuestUpdate(guest_of("a"), vec![("a".into(), None)]));
    b.mark(&["a"]);
    b.wait("9m");
    b.node("a", |node| node.ready = true);
    b.wait("9m");
    assert_eq!(b.state("a"), "Draining/Evicting");
    b.wait("1m");
    assert_eq!(b.vm_intent("a"), RESTART);
}

#[test]
fn a_notice_claims_that_the_tenant_knows_only_while_the_node_shows_it() {
    let mut b = marked(json!({"notice": "1h"}), stuck);
    b.node("a", |node| node.announced = true);
    b.wait("1s");
    assert!(b.status("a").message.ends_with("the node shows the notice"));
    b.tell(Input::GuestLost(guest_of("a")));
    b.wait("1m");
    assert!(
        b.status("a")
            .message
            .ends_with("has not been told: the guest's agent is away")
    );
}

#[test]
fn an_outage_is_made_up_for_when_the_actuator_reconnects_at_once_after_it() {
    let mut b = marked(json!({}), migratable);
    let snapshots = b.fail_over("1h");
    b.core.apply(snapshots[0].clone(), b.now);
    snapshots.into_iter().for_each(|it| b.tell(it));
    assert_eq!(b.state("a"), "Submitted/MigrationPending");
}
