use super::*;
use crate::record::{Blocker, Deadline, DrainProgress, Glimpse, Phase};

fn fail_writes(b: &mut Bench) {
    for record in std::mem::take(&mut b.unanswered) {
        b.core
            .apply(Input::Written(record.id, Written::Failed), b.now);
    }
    b.reconcile();
}

#[test]
fn nothing_is_commanded_before_it_is_stored_and_the_window_starts_when_it_is() {
    let mut b = Bench::new(json!({}));
    b.add("h", &["a", "b"], stuck);
    b.store_works = false;
    b.mark(&["a", "b"]);
    b.wait("1h");
    assert_eq!((b.node_intent("a"), b.vm_intent("a")), (None, None));
    b.store_works = true;
    fail_writes(&mut b);
    assert_eq!(b.status("a").deadline(), Some(b.now + span("10m")));
    assert_eq!(b.state("b"), "Waiting/Budget");
}

#[test]
fn a_drain_stops_as_soon_as_its_end_is_decided_and_its_cordon_goes_once_that_is_stored() {
    let mut b = Bench::new(json!({}));
    b.add("h", &["a"], stuck);
    b.mark(&["a"]);
    b.cordoned_for_drain("a");
    b.store_works = false;
    b.cordon("h", false);
    fail_writes(&mut b);
    assert_eq!(b.node_intent("a"), None);
    b.store_works = true;
    b.reconcile();
    assert_eq!(b.node_intent("a"), Some(NodeIntent::Release));
}

#[test]
fn a_deposed_leaders_late_write_is_written_over_and_a_later_leaders_ends_the_term() {
    let mut b = Bench::new(json!({}));
    b.add("h", &["a", "b"], stuck);
    b.mark(&["a", "b"]);
    let mut late = b.record("b").clone();
    for snapshot in b.fail_over("1s") {
        b.tell(snapshot);
    }
    (late.status.phase, late.status.revision) = (Phase::Draining, late.status.revision + 1);
    b.tell(Input::Record(Box::new(late.clone())));
    assert_eq!(
        (b.status("b").phase, b.status("b").epoch),
        (Phase::Waiting, 2)
    );
    late.status.epoch = 3;
    b.tell(Input::Record(Box::new(late)));
    assert_eq!(b.core.deposed_by(), Some(3));
}

#[test]
fn a_guest_that_reports_without_pause_costs_one_write_a_second() {
    let mut b = Bench::new(json!({}));
    b.add("h", &["a"], stuck);
    b.mark(&["a"]);
    let (target, before) = (Target::Node(guest_of("a"), "a".into()), b.writes);
    for pods_done in 0..1000 {
        let drain = DrainProgress {
            pods_done,
            blockers: vec![Blocker::default(); pods_done as usize % 2],
            ..DrainProgress::default()
        };
        b.tell(Input::Report(
            target.clone(),
            b.generations[&target],
            Report {
                drain: Some(drain),
                ..Report::default()
            },
        ));
        b.wait("10ms");
    }
    b.wait("1s");
    assert!(b.writes - before <= 11, "{}", b.writes - before);
    assert_eq!(b.status("a").drain.as_ref().unwrap().pods_done, 999);
}

#[test]
fn finished_records_go_by_count_and_by_age_but_not_while_their_mark_stays() {
    let mut b = Bench::with(
        Settings {
            retention_count: 2,
            ..Settings::default()
        },
        json!({}),
    );
    b.add("g", &["kept"], migratable);
    b.mark(&["kept"]);
    b.cordon("g", false);
    for name in ["a", "b", "c"] {
        b.add("h", &[name], migratable);
        b.mark(&[name]);
        b.migration(name, MigrationState::Succeeded);
    }
    let names = |b: &Bench| {
        b.core
            .records()
            .map(|record| record.spec.vmi.name.to_string())
            .collect::<Vec<_>>()
    };
    assert_eq!(names(&b), ["b", "c", "kept"]);
    b.wait("31d");
    assert_eq!(names(&b), ["kept"]);
}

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
fn a_drain_whose_write_may_still_land_keeps_its_slot_through_later_failed_writes() {
    let mut b = Bench::new(json!({"migrationAttempts": 1, "timeouts": patient()}));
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
fn a_later_releases_record_is_left_alone_with_an_alert_and_keeps_its_slot() {
    let mut b = Bench::new(json!({"maxUnavailable": 1}));
    b.add("h", &["a", "b"], stuck);
    b.mark(&["a"]);
    b.cordoned_for_drain("a");
    let Record { id, spec, .. } = b.record("a").clone();
    let status = json!({"version": 9, "phase": "Hibernating", "node": {"name": "a"}, "epoch": "?"});
    let glimpse: Glimpse = serde_json::from_value(status).unwrap();
    assert!(glimpse.is_newer());
    b.tell(Input::Record(
        Record::newer(id.clone(), spec, glimpse, b.now).into(),
    ));
    b.mark(&["b"]);
    let before = b.record("a").clone();
    b.wait("30d");
    assert_eq!(*b.record("a"), before);
    assert_eq!(
        [b.state("a"), b.state("b")],
        ["Restarting/NewerRelease", "Waiting/Budget"]
    );
    assert!(b.status("a").alert);
    assert_eq!((b.vm_intent("a"), b.node_intent("a")), (None, None));
    assert_eq!(
        b.order("a", OrderKind::Cancel),
        Err(crate::OrderRefused::NewerRelease)
    );

    b.tell(Input::RecordLost(id));
    assert_eq!(
        b.state("a"),
        "Draining/Evicting",
        "its mark opens a record of ours"
    );
}
