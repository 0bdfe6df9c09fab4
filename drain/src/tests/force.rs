//! Deleting the pods that a PDB will not let go.

use super::*;

#[test]
fn force_deletes_in_time_for_the_grace_period_but_never_in_the_first_half() {
    for (grace, second, call) in [
        (30, 569, "delete a 30"),
        (3600, 300, "delete a 300"),
        (0, 599, "delete a 1"),
    ] {
        let pod = Pod {
            grace: SignedDuration::from_secs(grace),
            ..pod("a")
        };
        let calls = Bench::new(true, [pod]).block("a", Cause::DisruptionBudget, 600);
        let first = calls.iter().find(|(_, call)| call != "evict a");
        assert_eq!(first, Some(&(second, call.to_owned())));
    }
}

#[test]
fn past_the_deadline_force_still_asks_first_and_leaves_a_second() {
    let mut bench = Bench::new(true, [pod("a")]);
    bench.now = at(700);
    let calls = bench.block("a", Cause::DisruptionBudget, 701);
    assert_eq!(calls, [(700, "evict a".into()), (700, "delete a 1".into())]);
}

#[test]
fn an_eviction_that_hangs_is_given_up_when_its_pod_is_due_to_be_deleted() {
    for (force, second, seconds) in [
        (true, 0, 30),
        (true, 560, 9),
        (true, 590, 2),
        (false, 560, 30),
    ] {
        let mut bench = Bench::new(force, [pod("a")]);
        let calls = bench
            .drain
            .step(&bench.node, bench.window, at(second))
            .calls;
        assert!(
            matches!(calls[..], [Call::Remove { limit, .. }] if limit.as_secs() == seconds),
            "{calls:?}"
        );
    }
}

#[test]
fn hold_never_deletes() {
    let calls = Bench::new(false, [pod("a")]).block("a", Cause::DisruptionBudget, 3600);
    assert!(
        calls.len() > 50 && calls.iter().all(|(_, call)| call == "evict a"),
        "{calls:?}"
    );
}

#[test]
fn force_gives_critical_pods_half_the_window_and_unfinished_ones_their_grace_period() {
    let critical = Pod {
        critical: true,
        ..pod("critical")
    };
    let mut bench = Bench::new(
        true,
        [
            critical,
            Pod {
                behavior: pod::Behavior::WaitCompleted,
                ..pod("job")
            },
        ],
    );
    assert_eq!((bench.calls(), bench.wake), (vec![], Some(at(300))));
    bench.now = at(300);
    assert_eq!(bench.calls(), ["evict critical"]);
    bench.goes("critical");
    assert_eq!((bench.calls(), bench.wake), (vec![], Some(at(569))));
    bench.now = at(569);
    assert_eq!(bench.calls(), ["delete job 30"]);
    bench.goes("job");
    assert_eq!(bench.progress().forced[0].cause, "WaitCompleted");
}

#[test]
fn a_forced_pod_is_reported_with_its_budget_on_top_of_what_was_recorded() {
    let mut bench = Bench::new(true, [pod("a"), pod("b")]);
    let earlier = v1::Blocker {
        pod: "ns/earlier".into(),
        ..<_>::default()
    };
    let recorded = v1::DrainProgress {
        pods_done: 4,
        pods_forced: 1,
        forced: vec![earlier],
        ..<_>::default()
    };
    bench.drain.recall(&recorded);
    bench.budget(0);
    bench.calls();
    bench.refuse("a", Cause::DisruptionBudget);
    bench.goes("b");
    bench.now = at(569);
    assert_eq!(bench.calls(), ["delete a 30"]);
    bench.goes("a");
    bench.progress();
    // The same command again, as after a lost link.
    bench.drain.recall(&recorded);
    let progress = bench.progress();
    assert_eq!((progress.pods_done, progress.pods_forced), (6, 2));
    let forced: Vec<_> = progress
        .forced
        .iter()
        .map(|it| (&*it.pod, &*it.pdb))
        .collect();
    assert_eq!(forced, [("ns/earlier", ""), ("ns/a", "pdb")]);
}
