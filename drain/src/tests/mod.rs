//! The drain on a virtual clock: objects and answers go in, calls come out.

mod force;
mod handling;
mod hosts;
mod order;

use decant_proto::v1;
use decant_runtime::k8s::{Event, Gap};
use serde_json::{Value, json};

use super::{view::Observation, *};

const START: Timestamp = Timestamp::UNIX_EPOCH;

struct Bench {
    drain: Drain,
    node: Node,
    window: Window,
    now: Timestamp,
    wake: Option<Timestamp>,
}

fn key(name: &str) -> Key {
    Key {
        namespace: "ns".into(),
        name: name.into(),
    }
}

fn at(seconds: i64) -> Timestamp {
    START + SignedDuration::from_secs(seconds)
}

/// A Ready pod of the ReplicaSet `web`.
fn pod(name: &str) -> Pod {
    Pod {
        uid: name.into(),
        labels: [("app".into(), "web".into())].into(),
        family: "web".into(),
        controlled: true,
        ready: true,
        grace: SignedDuration::from_secs(30),
        ..Pod::default()
    }
}

fn decode<T: serde::de::DeserializeOwned>(object: Value) -> T {
    serde_json::from_value(object).unwrap()
}

impl Bench {
    /// A drain of these pods with a window of 600 s, its watches complete.
    fn new(force: bool, pods: impl IntoIterator<Item = Pod>) -> Self {
        Self::of(Kind::GuestNode, force, pods)
    }

    fn of(kind: Kind, force: bool, pods: impl IntoIterator<Item = Pod>) -> Self {
        let settings = Settings {
            kind,
            own_pod: None,
            patience: SignedDuration::from_secs(60),
        };
        let node = Node {
            cordoned: true,
            ..Node::default()
        };
        let window = Window {
            start: START,
            deadline: at(600),
            force,
        };
        let mut bench = Self {
            drain: Drain::new("n", &settings),
            node,
            window,
            now: START,
            wake: None,
        };
        bench.list(pods);
        bench
    }

    fn list(&mut self, pods: impl IntoIterator<Item = Pod>) {
        pods.into_iter().for_each(|pod| self.apply(pod));
        self.see(Observation::Pod(Event::Complete));
        self.see(Observation::Budget(Event::Complete));
        self.see(Observation::DaemonSet(Event::Complete));
        self.see(Observation::Attachment(Event::Complete));
    }

    fn see(&mut self, observation: Observation) {
        self.drain.view.observe(observation, self.now);
    }

    fn apply(&mut self, pod: Pod) {
        self.see(Observation::Pod(Event::Applied(key(&pod.uid), pod)));
    }

    fn budget(&mut self, allowed: u32) {
        let budget = decode(json!({
            "metadata": {"name": "pdb"},
            "spec": {"selector": {"matchLabels": {"app": "web"}}},
            "status": {"disruptionsAllowed": allowed},
        }));
        self.see(Observation::Budget(Event::Applied(key("pdb"), budget)));
    }

    fn calls(&mut self) -> Vec<String> {
        let step = self.drain.step(&self.node, self.window, self.now);
        self.wake = step.wake;
        let words = step.calls.into_iter().map(|call| match call {
            Call::Remove {
                pod,
                action: Action::Evict,
                ..
            } => format!("evict {}", pod.name),
            Call::Remove {
                pod,
                action: Action::Delete { grace_seconds },
                ..
            } => {
                format!("delete {} {grace_seconds}", pod.name)
            }
            Call::FindVolume { claim } => format!("find {}", claim.name),
            Call::ListPods => "list".into(),
        });
        words.collect()
    }

    fn answer(&mut self, name: &str, result: Result<(), Refusal>) {
        self.drain.answered(
            Answer::Removed {
                pod: key(name),
                uid: name.into(),
                result,
            },
            self.now,
        );
    }

    fn refuse(&mut self, name: &str, cause: Cause) {
        self.answer(name, Err(Refusal::new(cause, "no")));
    }

    fn goes(&mut self, name: &str) {
        self.answer(name, Ok(()));
        self.see(Observation::Pod(Event::Deleted(key(name))));
    }

    fn listed(&mut self, names: &[&str]) {
        let pods = names.iter().map(|name| (key(name), pod(name))).collect();
        self.drain.answered(Answer::Pods(Ok(pods)), self.now);
    }

    /// Refuses every call for the pod until `end`, and returns each with its second.
    fn block(&mut self, name: &str, cause: Cause, end: i64) -> Vec<(i64, String)> {
        let mut made = Vec::new();
        while self.now < at(end) {
            let calls = self.calls();
            if calls.is_empty() {
                self.now = self.wake.unwrap();
            }
            for call in calls {
                made.push((self.now.as_second(), call));
                self.refuse(name, cause);
            }
        }
        made
    }

    fn progress(&mut self) -> v1::DrainProgress {
        self.drain.take_notes(&self.node, self.window, self.now);
        self.drain.progress(&self.node, self.window, self.now)
    }
}

const NONE: [&str; 0] = [];

#[test]
fn nothing_is_evicted_from_a_schedulable_node_or_on_a_partial_view() {
    let mut bench = Bench::new(true, [pod("a")]);
    bench.node.cordoned = false;
    assert_eq!(bench.calls(), NONE);
    bench.node.cordoned = true;
    bench.see(Observation::Pod(Event::Partial(Gap::Listing)));
    assert_eq!(bench.calls(), NONE);
    bench.see(Observation::Pod(Event::Complete));
    assert_eq!(bench.calls(), ["evict a"]);
}

#[test]
fn a_node_is_drained_only_after_a_fresh_list_that_shows_nothing_new() {
    let mut bench = Bench::new(false, []);
    assert_eq!(bench.calls(), ["list"]);
    bench.listed(&["unwatched"]);
    assert!(bench.calls().is_empty() && !bench.drain.is_done());

    bench.now = bench.wake.unwrap();
    assert_eq!(bench.calls(), ["list"]);
    bench.apply(pod("late"));
    assert_eq!(bench.calls(), ["evict late"]);
    bench.goes("late");
    bench.listed(&[]);
    assert!(
        !bench.drain.is_done(),
        "that list began before the last pod went"
    );

    assert_eq!(bench.calls(), ["list"]);
    bench.listed(&[]);
    assert!(bench.calls().is_empty() && bench.drain.is_done());
}

#[test]
fn calls_are_bounded_and_untried_pods_go_before_retries() {
    let mut bench = Bench::new(false, (10..50).map(|n| pod(&n.to_string())));
    assert_eq!(bench.calls().len(), PARALLEL_CALLS);
    assert_eq!(bench.calls(), NONE);
    bench.refuse("10", Cause::Webhook);
    bench.now = at(100);
    assert_eq!(bench.calls(), [format!("evict {}", 10 + PARALLEL_CALLS)]);
}

#[test]
fn a_budget_that_allows_one_disruption_wakes_one_pod_at_once() {
    let mut bench = Bench::new(false, [pod("a"), pod("b")]);
    bench.budget(0);
    assert_eq!(bench.calls(), ["evict a", "evict b"]);
    bench.refuse("a", Cause::DisruptionBudget);
    bench.refuse("b", Cause::DisruptionBudget);
    bench.budget(0);
    assert_eq!(bench.calls(), NONE);
    bench.budget(1);
    assert_eq!(bench.calls().len(), 1);
    assert_eq!(bench.calls(), NONE);
}

#[test]
fn a_budget_that_opens_while_the_refusal_is_on_its_way_is_not_missed() {
    let mut bench = Bench::new(false, [pod("a")]);
    assert_eq!(bench.calls(), ["evict a"]);
    bench.budget(1);
    bench.refuse("a", Cause::DisruptionBudget);
    assert_eq!(bench.calls(), ["evict a"]);
    bench.refuse("a", Cause::DisruptionBudget);
    assert_eq!(
        bench.calls(),
        NONE,
        "a wrong forecast must not become a busy loop"
    );
}

#[test]
fn a_pod_blocked_for_a_minute_costs_fewer_calls_than_one_every_five_seconds() {
    for cause in [Cause::DisruptionBudget, Cause::Webhook] {
        let calls = Bench::new(false, [pod("a")]).block("a", cause, 60);
        assert!((3..12).contains(&calls.len()), "{calls:?}");
    }
}

#[test]
fn retry_after_is_honoured_even_if_a_budget_changes() {
    let mut bench = Bench::new(false, [pod("a")]);
    bench.calls();
    bench.answer("a", Err(Refusal::read(429, Some("7"), b"")));
    bench.budget(1);
    assert_eq!((bench.calls(), bench.wake), (vec![], Some(at(7))));
}

#[test]
fn a_terminating_pod_is_awaited_for_its_grace_period_and_a_stated_time() {
    for (unreachable, until) in [(false, 90), (true, 5)] {
        let mut bench = Bench::new(
            true,
            [Pod {
                terminating: true,
                ..pod("a")
            }],
        );
        bench.node.unreachable = unreachable;
        assert_eq!((bench.calls(), bench.wake), (vec![], Some(at(until))));
        bench.now = at(until);
        assert_eq!(bench.calls(), ["list"]);
    }
}

#[test]
fn a_pod_that_keeps_coming_back_is_left_once_its_budget_agrees() {
    let mut bench = Bench::new(false, []);
    for name in ["a", "b", "c"] {
        bench.apply(pod(name));
        assert_eq!(bench.calls(), [format!("evict {name}")]);
        bench.goes(name);
    }
    bench.budget(0);
    bench.apply(pod("d"));
    assert_eq!(bench.calls(), ["evict d"]);
    bench.refuse("d", Cause::DisruptionBudget);
    bench.budget(1);
    assert_eq!(bench.calls(), ["list"]);
    bench.apply(pod("scaled-up"));
    assert_eq!(bench.calls(), ["evict scaled-up"], "it replaces no pod");
}

#[test]
fn pods_that_keep_coming_back_are_left_only_if_their_budget_allows_them_all() {
    for force in [false, true] {
        let mut bench = Bench::new(force, []);
        for names in [["a", "b"], ["c", "d"], ["e", "f"]] {
            names.into_iter().for_each(|name| bench.apply(pod(name)));
            assert_eq!(bench.calls().len(), 2);
            names.into_iter().for_each(|name| bench.goes(name));
        }
        bench.budget(1);
        bench.apply(pod("g"));
        bench.apply(pod("h"));
        assert_eq!(bench.calls(), NONE);
        let blocker = bench.progress().blockers.remove(0);
        assert_eq!((&*blocker.pod, &*blocker.pdb), ("ns/h", "pdb"));
        if force {
            bench.now = bench.wake.unwrap();
            assert_eq!(bench.calls(), ["delete h 30"]);
        } else {
            bench.budget(2);
            assert_eq!(bench.calls(), ["list"]);
        }
    }
}

#[test]
fn a_daemon_sets_pod_is_not_taken_for_an_orphan_before_the_list_is_in() {
    let mut bench = Bench::new(
        false,
        [Pod {
            daemon_set: Some("ds".into()),
            ..pod("a")
        }],
    );
    bench.see(Observation::DaemonSet(Event::Partial(Gap::Listing)));
    assert_eq!(bench.calls(), NONE);
    bench.see(Observation::DaemonSet(Event::Complete));
    assert_eq!(bench.calls(), ["evict a"]);
}

#[test]
fn a_pod_that_does_not_decode_keeps_the_node_from_being_drained() {
    let mut bench = Bench::new(true, []);
    bench.see(Observation::Pod(Event::Malformed(key("a"), String::new())));
    assert_eq!(bench.calls(), NONE);
    assert_eq!(bench.progress().blockers[0].cause, "Unreadable");
}

#[test]
fn the_tally_survives_a_break_in_which_pods_went() {
    let bare = |name| Pod {
        controlled: false,
        ..pod(name)
    };
    let mut bench = Bench::new(false, [bare("a"), bare("b"), pod("c")]);
    bench.calls();
    bench.goes("a");
    bench.refuse("c", Cause::Webhook);
    bench.now = at(100);
    bench.drain.resume(&[]);
    bench.list([pod("c")]);
    let progress = bench.progress();
    assert_eq!(
        (progress.pods_done, progress.pods_left, progress.pods_lost),
        (2, 1, 2)
    );
    assert_eq!(
        progress.blockers[0].since,
        Some(decant_proto::timestamp(START))
    );
}

#[test]
fn progress_and_notes_are_bounded_however_many_pods_are_blocked() {
    let mut bench = Bench::new(false, (0..500).map(|n| pod(&n.to_string())));
    while let calls @ [_, ..] = &bench.calls()[..] {
        calls
            .iter()
            .for_each(|call| bench.refuse(&call["evict ".len()..], Cause::Webhook));
    }
    assert_eq!(
        bench
            .drain
            .take_notes(&bench.node, bench.window, bench.now)
            .len(),
        10
    );
    let progress = bench.progress();
    assert_eq!((progress.pods_left, progress.blockers.len()), (500, 10));
}
