//! Faults that the simulation has found.

use super::*;
use crate::record::{Deadline, Phase};

/// A drain of `a` whose record is on its way into the store.
fn writing() -> (Bench, Record) {
    let mut b = Bench::new(json!({}));
    b.add("h", &["a"], stuck);
    b.store_works = false;
    b.mark(&["a"]);
    let record = b.unanswered.pop().unwrap();
    b.tell(Input::Record(Box::new(record.clone())));
    (b, record)
}

#[test]
fn a_record_that_is_deleted_before_its_write_is_answered_is_written_again() {
    let (mut b, record) = writing();
    b.tell(Input::RecordLost(record.id.clone()));
    b.tell(Input::Written(record.id, Written::Stored));
    assert_eq!(b.unanswered.len(), 1);
}

#[test]
fn an_edit_that_overtakes_the_answer_to_a_write_is_kept() {
    let (mut b, mut record) = writing();
    let later = b.now + span("2h");
    record.status.deadline = Some(Deadline::At(later));
    b.tell(Input::Record(Box::new(record.clone())));
    b.tell(Input::Written(record.id, Written::Stored));
    assert_eq!(b.status("a").deadline(), Some(later));
}

#[test]
fn a_submission_whose_write_may_still_land_keeps_its_migration_slot() {
    let mut b = Bench::new(json!({}));
    b.add("h", &["x.a", "x.b", "y.c"], migratable);
    b.mark(&["x.a"]);
    b.store_works = false;
    b.mark(&["x.b", "y.c"]);
    let [submitted, queued] = std::mem::take(&mut b.unanswered).try_into().unwrap();
    b.tell(Input::Written(queued.id, Written::Stored));
    b.tell(Input::Written(submitted.id, Written::Failed));
    assert!(b.unanswered.iter().all(|it| it.spec.vm() == vm_id("x.b")));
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
fn a_late_echo_of_an_earlier_record_with_the_same_name_is_not_taken_for_an_edit() {
    let mut b = Bench::new(json!({}));
    b.add("h", &["a"], migratable);
    b.mark(&["a"]);
    b.migration("a", MigrationState::Succeeded);
    let earlier = b.record("a").clone();
    b.tell(Input::RecordLost(earlier.id.clone()));
    b.mark(&["a"]);
    assert_eq!(b.record("a").id, earlier.id);
    b.tell(Input::Record(Box::new(earlier)));
    assert_eq!(b.core.records().count(), 1);
    assert_eq!(b.state("a"), "Submitted/MigrationPending");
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
fn a_drain_whose_write_may_still_land_keeps_its_slot_through_later_failed_writes() {
    let mut b = Bench::new(json!({"timeouts": patient()}));
    b.add("h", &["a"], migratable);
    b.add("h", &["b"], stuck);
    b.mark(&["a"]);
    b.store_works = false;
    let fail = |b: &mut Bench, phase| {
        let record = b.unanswered.pop().unwrap();
        assert_eq!(record.status.phase, phase);
        b.tell(Input::Written(record.id, Written::Failed));
    };
    b.migration("a", MigrationState::Failed);
    b.migration("a", MigrationState::Started);
    fail(&mut b, Phase::Draining);
    fail(&mut b, Phase::Migrating);
    b.mark(&["b"]);
    assert_eq!(b.unanswered.pop().unwrap().status.phase, Phase::Waiting);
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
fn a_vm_whose_last_migration_is_not_stored_as_ended_takes_a_slot_of_its_new_host() {
    let mut b = Bench::new(json!({}));
    b.add("h", &["a"], migratable);
    b.add("other", &["b", "c"], migratable);
    b.mark(&["a", "b"]);
    b.store_works = false;
    b.new_vmi("a");
    b.mark(&["a", "c"]);
    let phases: Vec<_> = b.unanswered.iter().map(|it| it.status.phase).collect();
    assert_eq!(phases, [Phase::Gone, Phase::Submitted, Phase::Queued]);
}
