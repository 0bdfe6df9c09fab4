//! What differs on a host.

use super::*;

/// The launcher of the VM of the same name.
fn launcher(name: &str, labels: Value) -> Pod {
    let mut metadata =
        json!({"uid": name, "labels": labels, "annotations": {"kubevirt.io/domain": name}});
    metadata["labels"]["kubevirt.io/created-by"] = name.into();
    decode(json!({"metadata": metadata}))
}

#[test]
fn launchers_go_first_whatever_their_labels_and_hold_up_no_batch() {
    let critical = |pod| Pod {
        critical: true,
        ..pod
    };
    let pods = [
        pod("a"),
        critical(pod("b")),
        critical(launcher("y", json!({}))),
        launcher("z", json!({"cluster.x-k8s.io/drain": "skip"})),
    ];
    let mut bench = Bench::of(Kind::Host, false, pods.clone());
    assert_eq!(bench.calls(), ["evict y", "evict z", "evict a"]);
    bench.goes("a");
    assert_eq!(bench.calls(), ["evict b"]);
    assert_eq!(Bench::new(false, pods).calls(), ["evict a"]);
}

#[test]
fn a_launcher_is_asked_rarely_and_again_soon_after_its_mark_was_cleared() {
    let mut bench = Bench::of(Kind::Host, false, [launcher("vm", json!({}))]);
    let calls = bench.block("vm", Cause::Webhook, 600);
    assert!((15..35).contains(&calls.len()), "{calls:?}");
    assert_eq!(bench.calls(), ["evict vm"]);
    bench.refuse("vm", Cause::Webhook);
    assert_eq!(bench.drain.notes.take(), []);

    bench.node.unmarked.insert(key("vm"));
    assert_eq!(bench.calls(), NONE);
    assert_eq!(bench.wake, Some(bench.now + SignedDuration::from_secs(1)));
}

#[test]
fn no_pod_is_deleted_even_under_a_window_that_forces() {
    let mut bench = Bench::of(Kind::Host, true, [pod("a")]);
    let calls = bench.block("a", Cause::DisruptionBudget, 900);
    assert!(calls.iter().all(|(_, call)| call == "evict a"), "{calls:?}");
}

#[test]
fn a_missing_right_refuses_the_drain_and_is_tried_slowly() {
    let mut bench = Bench::of(Kind::Host, false, [pod("a")]);
    let calls = bench.block("a", Cause::Forbidden, 300);
    assert!((5..=11).contains(&calls.len()), "{calls:?}");
    assert_eq!(bench.drain.state(), State::Refused("no".into()));
    assert_eq!(bench.calls(), ["evict a"]);
    bench.goes("a");
    assert_eq!(bench.drain.state(), State::Working);
}
