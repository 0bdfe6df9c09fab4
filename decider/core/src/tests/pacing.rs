use super::*;
use crate::{Control, record::Phase};

fn submitted<'a>(b: &Bench, names: &[&'a str]) -> Vec<&'a str> {
    names
        .iter()
        .copied()
        .filter(|name| b.status(name).phase == Phase::Submitted)
        .collect()
}

#[test]
fn guests_take_turns_at_a_hosts_two_slots() {
    let names = ["big.1", "big.2", "big.3", "big.4", "small.1", "small.2"];
    let mut b = Bench::new(json!({}));
    b.add("h", &names, migratable);
    b.mark(&names);
    let mut order = Vec::new();
    while let Some(next) = submitted(&b, &names)
        .into_iter()
        .min_by_key(|name| b.status(name).phase_since)
    {
        assert!(submitted(&b, &names).len() <= 2);
        order.push(next);
        b.migration(next, MigrationState::Succeeded);
        b.wait("1s");
    }
    assert_eq!(
        order,
        ["big.1", "big.2", "small.1", "big.3", "small.2", "big.4"]
    );
}

#[test]
fn other_peoples_migrations_fill_the_clusters_slots_until_the_line_has_stalled() {
    let mut b = Bench::new(json!({}));
    for name in ["1", "2", "3", "4", "5"] {
        b.add(name, &[name], |vm| {
            vm.guest = None;
            vm.migrations = vec![Migration {
                name: "theirs".to_owned(),
                state: MigrationState::Started,
                withdrawn: false,
                message: String::new(),
                ended: None,
                ..Default::default()
            }];
        });
    }
    b.add("h", &["a"], migratable);
    b.mark(&["a"]);
    // Their windows, and then the stall time.
    b.wait("39m");
    assert_eq!(
        (b.state("a").as_str(), b.vm_intent("a")),
        ("Queued/MigrationSlot", None)
    );
    b.wait("1m");
    assert_eq!(b.vm_intent("a"), Some(VmIntent::Migrate));
}

#[test]
fn a_line_that_moves_never_stalls_and_costs_few_writes() {
    let names: Vec<_> = (0..40).map(|n| n.to_string()).collect();
    let names: Vec<_> = names.iter().map(String::as_str).collect();
    let mut b = Bench::new(json!({}));
    b.add("h", &names, migratable);
    b.mark(&names);
    for pair in names.chunks(2) {
        assert_eq!(submitted(&b, &names), pair);
        pair.iter()
            .for_each(|name| b.migration(name, MigrationState::Started));
        b.wait("9m");
        pair.iter()
            .for_each(|name| b.migration(name, MigrationState::Succeeded));
    }
    assert!(
        names
            .iter()
            .all(|name| b.state(name) == "Migrated/Migrated")
    );
    assert!(b.writes <= 8 * names.len(), "{}", b.writes);
}

/// Fails one migration for each of `namespaces`, and returns the last VM.
fn fail(b: &mut Bench, namespaces: &[&str]) -> String {
    let names: Vec<_> = namespaces
        .iter()
        .enumerate()
        .map(|(n, namespace)| format!("{namespace}.{n}"))
        .collect();
    for name in &names {
        b.add(name, &[name], migratable);
        b.mark(&[name]);
        b.migration(name, MigrationState::Failed);
    }
    names.last().unwrap().clone()
}

fn breaker_bench() -> Bench {
    Bench::with(
        Settings {
            breaker_failures: 4,
            ..Settings::default()
        },
        json!({"maxUnavailable": "100%", "migrationAttempts": 1, "timeouts": patient()}),
    )
}

#[test]
fn failures_in_too_few_namespaces_stop_nothing() {
    let mut b = breaker_bench();
    let last = fail(&mut b, &["x", "y", "x", "y", "x", "y"]);
    assert_eq!(b.state(&last), "Draining/Evicting");
}

#[test]
fn a_run_of_failures_stops_fallbacks_of_migratable_vms_across_a_restart_until_a_resume() {
    let mut b = breaker_bench();
    let last = fail(&mut b, &["x", "y", "x", "z"]);
    b.add("h", &["gpu"], stuck);
    b.mark(&["gpu"]);
    for snapshot in b.fail_over("1m") {
        b.tell(snapshot);
    }
    b.wait("1d");
    assert_eq!(
        [b.state(&last), b.state("gpu")],
        ["Waiting/BreakerOpen", "Draining/Evicting"]
    );
    let resume = Order {
        action: OrderKind::Resume,
        by: "operator".to_owned(),
        reason: String::new(),
        at: b.now,
    };
    b.tell(Input::Control(
        "infra".into(),
        Control {
            pause: None,
            resume: Some(resume),
        },
    ));
    b.migration(&last, MigrationState::Failed);
    assert_eq!(b.state(&last), "Draining/Evicting");
}

#[test]
fn a_migration_that_succeeds_closes_the_breaker() {
    let mut b = breaker_bench();
    let last = fail(&mut b, &["x", "y", "x", "z"]);
    b.add("h", &["a"], migratable);
    b.mark(&["a"]);
    assert_eq!(b.state(&last), "Waiting/BreakerOpen");
    b.migration("a", MigrationState::Succeeded);
    assert_eq!(b.state(&last), "Draining/Evicting");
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
