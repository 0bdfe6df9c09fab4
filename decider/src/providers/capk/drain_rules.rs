//! Cluster API's MachineDrainRules. Which of them apply to a Machine is decided here; which pods
//! they select, by the guest's actuator.

use std::collections::BTreeMap;

use decant_proto::v1 as pb;
use decant_runtime::k8s::{Event, Gap, Key, Watch};
use futures::{StreamExt, stream::BoxStream};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::{
    Client,
    core::{Selector, SelectorExt},
};
use prost::Message;
use serde::Deserialize;

pub const DRAIN_RULES: &str = "machinedrainrules";
/// A tenant may write rules, and they travel in each command.
const MOST_RULES: usize = 64;
const MOST_BYTES: usize = 64 * 1024;

pub type Labels = BTreeMap<String, String>;

/// A MachineDrainRule of v1beta1 or v1beta2.
#[derive(Debug, Deserialize)]
#[serde(try_from = "Object")]
struct Rule {
    /// Selectors for a Machine and for its Cluster. With none, it applies to every Machine.
    machines: Vec<(Selector, Selector)>,
    rule: pb::DrainRule,
}

#[derive(Deserialize)]
struct Object {
    spec: Spec,
}

#[derive(Deserialize)]
struct Spec {
    drain: Drain,
    #[serde(default)]
    machines: Vec<Selectors>,
    #[serde(default)]
    pods: Vec<Selectors>,
}

#[derive(Deserialize)]
struct Drain {
    behavior: Behavior,
    order: Option<i32>,
}

#[derive(Deserialize)]
enum Behavior {
    Drain,
    Skip,
    WaitCompleted,
}

/// An absent selector selects everything here, unlike a PDB's.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Selectors {
    selector: LabelSelector,
    cluster_selector: LabelSelector,
    namespace_selector: LabelSelector,
}

fn parse(selector: &LabelSelector) -> Result<Selector, String> {
    Selector::try_from(selector.clone()).map_err(|error| error.to_string())
}

fn requirements(selector: LabelSelector) -> Result<Vec<pb::LabelRequirement>, String> {
    parse(&selector)?;
    let labels = selector.match_labels.into_iter().flatten();
    let labels = labels.map(|(key, value)| (key, "In".to_owned(), vec![value]));
    let expressions = selector.match_expressions.into_iter().flatten();
    let expressions = expressions.map(|it| (it.key, it.operator, it.values.unwrap_or_default()));
    let all = labels.chain(expressions);
    Ok(all
        .map(|(key, operator, values)| pb::LabelRequirement {
            key,
            operator,
            values,
        })
        .collect())
}

impl TryFrom<Object> for Rule {
    type Error = String;

    fn try_from(Object { spec }: Object) -> Result<Self, String> {
        let behavior = match spec.drain.behavior {
            Behavior::Drain => pb::DrainBehavior::Drain,
            Behavior::Skip => pb::DrainBehavior::Skip,
            Behavior::WaitCompleted => pb::DrainBehavior::WaitCompleted,
        };
        let machines = spec
            .machines
            .iter()
            .map(|it| Ok((parse(&it.selector)?, parse(&it.cluster_selector)?)));
        let pods = spec.pods.into_iter().map(|it| {
            Ok(pb::PodSelector {
                labels: requirements(it.selector)?,
                namespace_labels: requirements(it.namespace_selector)?,
            })
        });
        Ok(Self {
            machines: machines.collect::<Result<_, String>>()?,
            rule: pb::DrainRule {
                name: String::new(),
                behavior: behavior.into(),
                order: spec.drain.order.unwrap_or(0),
                pods: pods.collect::<Result<_, String>>()?,
            },
        })
    }
}

pub enum Change {
    Rule,
    Coverage,
}

pub struct DrainRules {
    client: Client,
    /// With the API version that is watched.
    events: Option<(&'static str, BoxStream<'static, Event<Rule>>)>,
    pub rules: Rules,
    pub gap: Option<Gap>,
}

impl DrainRules {
    pub fn new(client: Client) -> Self {
        Self {
            client,
            events: None,
            rules: Rules::default(),
            gap: None,
        }
    }

    /// Watches them in the version in which Cluster API serves Machines.
    pub fn watch(&mut self, api_version: &'static str) {
        if self
            .events
            .as_ref()
            .is_none_or(|(watched, _)| *watched != api_version)
        {
            let watch = Watch::new(self.client.clone(), api_version, DRAIN_RULES, None);
            self.events = Some((api_version, watch.optional().stream()));
            self.rules.0.clear();
            self.gap = Some(Gap::Listing);
        }
    }

    /// Cancel safe.
    pub async fn next(&mut self) -> Change {
        if let Some((_, events)) = &mut self.events
            && let Some(event) = events.next().await
        {
            return self.apply(event);
        }
        std::future::pending().await
    }

    fn apply(&mut self, event: Event<Rule>) -> Change {
        match event {
            Event::Applied(key, rule) => {
                self.rules.insert(key, rule);
                return Change::Rule;
            }
            Event::Deleted(key) | Event::Malformed(key, _) => {
                self.rules.0.remove(&key);
                return Change::Rule;
            }
            Event::Partial(gap) => {
                if gap.is_absent() {
                    self.rules.0.clear();
                }
                self.gap = Some(gap);
            }
            Event::Complete => self.gap = None,
        }
        Change::Coverage
    }
}

#[derive(Default)]
pub struct Rules(BTreeMap<Key, Rule>);

impl Rules {
    fn insert(&mut self, key: Key, mut rule: Rule) {
        rule.rule.name.clone_from(&key.name);
        self.0.insert(key, rule);
    }

    /// The rules for a Machine, by name. Where its Cluster cannot be read, a rule that asks about
    /// that does not apply.
    pub fn of(
        &self,
        namespace: &str,
        machine: &Labels,
        cluster: Option<&Labels>,
    ) -> Vec<pb::DrainRule> {
        let selects = |(of_machine, of_cluster): &(Selector, Selector)| {
            of_machine.matches(machine)
                && cluster.map_or(of_cluster.selects_all(), |it| of_cluster.matches(it))
        };
        let first = Key {
            namespace: namespace.to_owned(),
            name: String::new(),
        };
        let mut bytes = 0;
        self.0
            .range(first..)
            .take_while(|(key, _)| key.namespace == namespace)
            .filter(|(_, it)| it.machines.is_empty() || it.machines.iter().any(selects))
            .take(MOST_RULES)
            .take_while(|(_, it)| {
                bytes += it.rule.encoded_len();
                bytes <= MOST_BYTES
            })
            .map(|(_, it)| it.rule.clone())
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn add(rules: &mut Rules, namespace: &str, name: &str, mut spec: Value) {
        spec["drain"] = json!({"behavior": "Skip"});
        let key = Key {
            namespace: namespace.into(),
            name: name.into(),
        };
        rules.insert(key, from_value(json!({"spec": spec})).unwrap());
    }

    #[test]
    fn a_rule_applies_if_one_of_its_entries_selects_both_the_machine_and_its_cluster() {
        let mut rules = Rules::default();
        let is = |value| json!({"matchLabels": {"is": value}});
        for (name, machines) in [
            ("e-all", json!([])),
            (
                "d-second",
                json!([{"selector": is("cpu")}, {"selector": is("gpu")}]),
            ),
            (
                "c-both",
                json!([{"selector": is("gpu"), "clusterSelector": is("prod")}]),
            ),
            (
                "b-half",
                json!([{"selector": is("gpu"), "clusterSelector": is("test")}]),
            ),
            ("a-empty", json!([{"selector": {}}])),
        ] {
            add(&mut rules, "ns", name, json!({"machines": machines}));
        }
        add(&mut rules, "ns2", "elsewhere", json!({}));
        let labels = |value: &str| Labels::from([("is".into(), value.into())]);
        let names = |cluster: Option<&Labels>| -> Vec<_> {
            rules
                .of("ns", &labels("gpu"), cluster)
                .into_iter()
                .map(|rule| rule.name)
                .collect()
        };
        assert_eq!(
            names(Some(&labels("prod"))),
            ["a-empty", "c-both", "d-second", "e-all"]
        );
        assert_eq!(names(None), ["a-empty", "d-second", "e-all"]);
    }

    #[test]
    fn a_rule_in_unknown_words_is_refused_and_not_taken_for_a_wider_one() {
        let odd = json!({"matchExpressions": [{"key": "a", "operator": "Near", "values": ["b"]}]});
        for spec in [
            json!({"drain": {"behavior": "Hibernate"}}),
            json!({"drain": {"behavior": "Skip"}, "pods": [{"selector": odd}]}),
            json!({"drain": {"behavior": "Skip"}, "machines": [{"clusterSelector": odd}]}),
        ] {
            assert!(from_value::<Rule>(json!({"spec": spec})).is_err(), "{spec}");
        }
    }

    #[test]
    fn what_a_tenant_can_add_to_a_command_is_bounded() {
        let mut rules = Rules::default();
        let large = json!({"pods": [{"selector": {"matchLabels": {"a": "b".repeat(10_000)}}}]});
        for n in 0..100 {
            add(&mut rules, "many", &n.to_string(), json!({}));
            add(&mut rules, "large", &n.to_string(), large.clone());
        }
        let count = |namespace| rules.of(namespace, &Labels::new(), None).len();
        assert_eq!((count("many"), count("large")), (MOST_RULES, 6));
    }
}
