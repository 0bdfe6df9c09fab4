use super::*;
use crate::record::{Blocker, DrainProgress, Phase};

fn fail_writes(b: &mut Bench) {
    for record in std::mem::take(&mut b.unanswered) {
        b.core
            .apply(Input::Written(record.id, Written::Failed), b.now);
    }
    b.settle();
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
    b.settle();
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
    b.wait("7d");
    assert_eq!(names(&b), ["kept"]);
}
