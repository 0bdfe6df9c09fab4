//! Cluster API's MachineDrainRules.

use v1::DrainBehavior;

use super::*;

fn is(key: &str, value: &str) -> Vec<v1::LabelRequirement> {
    vec![v1::LabelRequirement {
        key: key.into(),
        operator: "In".into(),
        values: vec![value.into()],
    }]
}

/// A rule for the pods labelled `app=APP`.
pub fn rule(app: &str, behavior: DrainBehavior, order: i32) -> DrainRule {
    let pods = vec![v1::PodSelector {
        labels: is("app", app),
        namespace_labels: vec![],
    }];
    DrainRule {
        name: app.into(),
        behavior: behavior.into(),
        order,
        pods,
    }
}

/// A pod labelled `app=NAME`.
pub fn app(name: &str) -> Pod {
    Pod {
        labels: [("app".into(), name.into())].into(),
        family: name.into(),
        ..pod(name)
    }
}

pub fn with_rules(force: bool, rules: &[DrainRule], pods: impl IntoIterator<Item = Pod>) -> Bench {
    let mut bench = Bench::new(force, []);
    bench.drain.resume(rules);
    bench.list(pods);
    bench
}

#[test]
fn a_pods_label_comes_before_the_first_rule_that_selects_it() {
    let rules = [
        rule("early", DrainBehavior::Drain, -1),
        rule("early", DrainBehavior::Skip, 0),
        rule("job", DrainBehavior::WaitCompleted, 0),
        rule("labelled", DrainBehavior::Drain, -1),
        rule("late", DrainBehavior::Drain, 1),
        rule("plain", DrainBehavior::Unspecified, -1),
        rule("stays", DrainBehavior::Skip, 0),
    ];
    let mut bench = with_rules(
        false,
        &rules,
        ["early", "job", "late", "plain", "stays"].map(app),
    );
    bench.apply(Pod {
        behavior: pod::Behavior::Skip,
        ..app("labelled")
    });
    for name in ["early", "plain"] {
        assert_eq!(bench.calls(), [format!("evict {name}")]);
        bench.goes(name);
    }
    bench.now = at(3600);
    assert_eq!(bench.calls(), NONE);
    assert_eq!(
        bench.progress().blockers[0].message,
        "the MachineDrainRule job asks to let it finish"
    );
    bench.apply(Pod {
        phase: Phase::Finished,
        ..app("job")
    });
    assert_eq!(bench.calls(), ["evict late"]);
    bench.goes("late");
    assert_eq!(bench.calls(), ["list"]);
}

#[test]
fn a_rule_about_namespaces_is_not_guessed_at() {
    let skip = |key, value| {
        let mut rule = rule("a", DrainBehavior::Skip, 0);
        rule.pods[0].namespace_labels = is(key, value);
        with_rules(false, &[rule], [app("a")])
    };
    let namespace = |team| {
        let key = Key {
            name: "ns".into(),
            ..Key::default()
        };
        Event::Applied(key, decode(json!({"metadata": {"labels": {"team": team}}})))
    };
    for (event, call) in [
        (namespace("red"), "list"),
        (namespace("blue"), "evict a"),
        (Event::Partial(Gap::Forbidden(String::new())), "evict a"),
    ] {
        let mut bench = skip("team", "red");
        assert_eq!(bench.calls(), NONE);
        bench.see(Observation::Namespace(event));
        assert_eq!(bench.calls(), [call]);
    }
    assert_eq!(skip("kubernetes.io/metadata.name", "ns").calls(), ["list"]);
    assert_eq!(
        skip("kubernetes.io/metadata.name", "other").calls(),
        ["evict a"]
    );
}
