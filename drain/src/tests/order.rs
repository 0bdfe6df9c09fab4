//! Holds the drain's order against `kubectl drain`, which has none, on random nodes.

use super::{
    handling::{app, rule, with_rules},
    *,
};

const SEEDS: u64 = 3000;
/// Far more than the slowest node here needs, however its pods are ordered.
const HORIZON: i64 = 3600;

/// A pod of the model. Its index is its name.
#[derive(Debug)]
struct Modelled {
    order: i32,
    critical: bool,
    exits_in: i64,
    /// It cannot go until these have.
    after: Vec<usize>,
    held_by: Hold,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Hold {
    Refusal(Cause),
    /// Its eviction is accepted and has no effect, as under a webhook that makes it a dry run.
    DryRun,
    /// It terminates, and stays.
    Finalizer,
}

fn node(seed: u64) -> Vec<Modelled> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let (count, tangled) = (rng.usize(1..8), rng.u8(..4));
    let holds = [
        Hold::Refusal(Cause::DisruptionBudget),
        Hold::Refusal(Cause::Webhook),
        Hold::DryRun,
        Hold::Finalizer,
    ];
    let pod = |own| Modelled {
        order: rng.i32(-1..2),
        critical: rng.bool(),
        exits_in: rng.i64(0..30),
        after: (0..count)
            .filter(|other| *other != own && rng.u8(..12) < tangled)
            .collect(),
        held_by: holds[rng.usize(..holds.len())],
    };
    (0..count).map(pod).collect()
}

/// kubectl asks for every pod again and again, so each goes once those before it have.
fn kubectl_finishes(pods: &[Modelled]) -> bool {
    let mut gone = vec![false; pods.len()];
    for _ in pods {
        for (index, pod) in pods.iter().enumerate() {
            gone[index] = pod.after.iter().all(|other| gone[*other]);
        }
    }
    !gone.contains(&false)
}

/// When each pod began to terminate and when it went, if the drain ended with all gone.
fn drain(pods: &[Modelled], force: bool) -> Option<Vec<(i64, i64)>> {
    let object = |index: usize| Pod {
        critical: pods[index].critical,
        ..app(&index.to_string())
    };
    let rules = pods.iter().enumerate();
    let rules: Vec<_> = rules
        .map(|(index, pod)| rule(&index.to_string(), v1::DrainBehavior::Drain, pod.order))
        .collect();
    let mut bench = with_rules(force, &rules, (0..pods.len()).map(object));
    bench.window.deadline = at(HORIZON);
    let (mut began, mut gone) = (vec![None; pods.len()], vec![None; pods.len()]);
    while bench.now < at(HORIZON) {
        let now = bench.now.as_second();
        let free = |pod: &Modelled, gone: &[Option<i64>]| {
            pod.after.iter().all(|other| gone[*other].is_some())
        };
        let exit = |index: usize, began: &[Option<i64>], gone: &[Option<i64>]| {
            let leaving = gone[index].is_none() && free(&pods[index], gone);
            leaving.then_some(began[index]? + pods[index].exits_in)
        };
        while let Some(index) =
            (0..pods.len()).find(|index| exit(*index, &began, &gone).is_some_and(|at| at <= now))
        {
            gone[index] = Some(now);
            bench.see(Observation::Pod(Event::Deleted(key(&index.to_string()))));
        }
        if !gone.contains(&None) {
            assert_eq!(bench.calls(), ["list"]);
            return began.into_iter().zip(gone).map(|(a, b)| a.zip(b)).collect();
        }
        let calls = bench.calls();
        for call in calls.iter().filter(|call| *call != "list") {
            let name = call.strip_prefix("evict ")?;
            let index: usize = name.parse().unwrap();
            let held = !free(&pods[index], &gone);
            match pods[index].held_by {
                Hold::Refusal(cause) if held => bench.refuse(name, cause),
                Hold::DryRun if held => bench.answer(name, Ok(())),
                _ => {
                    began[index] = Some(now);
                    bench.answer(name, Ok(()));
                    bench.apply(Pod {
                        terminating: true,
                        ..object(index)
                    });
                }
            }
        }
        if calls.is_empty() {
            let exits = (0..pods.len()).filter_map(|index| exit(index, &began, &gone));
            bench.now = exits.map(at).chain(bench.wake).min()?;
        }
    }
    None
}

#[test]
fn what_kubectl_would_finish_is_finished_with_no_pod_forced() {
    let mut against_the_order = 0;
    for seed in 0..SEEDS {
        let pods = node(seed);
        if !kubectl_finishes(&pods) {
            continue;
        }
        for force in [false, true] {
            assert!(drain(&pods, force).is_some(), "seed {seed}: {pods:#?}");
        }
        let batch = |pod: &Modelled| (pod.order, pod.critical);
        let needs_later = |pod: &Modelled| {
            pod.after
                .iter()
                .any(|other| batch(&pods[*other]) > batch(pod))
        };
        against_the_order += u64::from(pods.iter().any(needs_later));
    }
    assert!(against_the_order > SEEDS / 10, "{against_the_order}");
}

#[test]
fn where_nothing_blocks_each_batch_has_gone_before_the_next_begins() {
    for seed in 0..SEEDS {
        let mut pods = node(seed);
        pods.iter_mut().for_each(|pod| pod.after.clear());
        let times = drain(&pods, seed % 2 == 0).unwrap();
        for (first, (_, gone)) in pods.iter().zip(&times) {
            for (second, (began, _)) in pods.iter().zip(&times) {
                let ordered = (first.order, first.critical) < (second.order, second.critical);
                assert!(!ordered || gone <= began, "seed {seed}: {pods:#?}");
            }
        }
    }
}
