//! The scheduler's rules for node selectors, required node affinity and tolerations.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::objects::{Host, PeerRules, PeerTerm, Spread, Taint};

const HOSTNAME: &str = "kubernetes.io/hostname";

/// Where a pod, or a VM's template, may run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(from = "Spec")]
pub struct Placement {
    /// It has one term.
    pub selector: Option<HostSelector>,
    pub affinity: Option<HostSelector>,
    pub tolerations: Vec<Toleration>,
    pub peers: PeerRules,
}

/// A host must meet every requirement of at least one term.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
pub struct HostSelector {
    #[serde(rename = "nodeSelectorTerms")]
    terms: Box<[Term]>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Term {
    match_expressions: Vec<Requirement>,
    /// The only field that Kubernetes allows here is the name.
    match_fields: Box<[Requirement]>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
struct Requirement {
    key: String,
    operator: String,
    values: Box<[String]>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
pub struct Toleration {
    key: String,
    operator: String,
    value: String,
    effect: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_selector: BTreeMap<String, String>,
    affinity: Affinity,
    tolerations: Vec<Toleration>,
    topology_spread_constraints: Vec<Spread>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Affinity {
    node_affinity: NodeAffinity,
    pod_affinity: PodAffinity,
    pod_anti_affinity: PodAffinity,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeAffinity {
    #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    required: Option<HostSelector>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PodAffinity {
    #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    required: Vec<PeerTerm>,
}

impl From<Spec> for Placement {
    fn from(spec: Spec) -> Self {
        let mut spread = spec.topology_spread_constraints;
        spread.retain(|spread| spread.when_unsatisfiable == "DoNotSchedule");
        let mut placement = Self {
            selector: None,
            affinity: spec.affinity.node_affinity.required,
            tolerations: spec.tolerations,
            peers: PeerRules {
                affinity: spec.affinity.pod_affinity.required,
                anti_affinity: spec.affinity.pod_anti_affinity.required,
                spread,
            },
        };
        for (key, value) in spec.node_selector {
            placement.select(key, value);
        }
        placement
    }
}

impl Placement {
    /// Adds a label to its node selector.
    pub fn select(&mut self, key: String, value: String) {
        let selector = self.selector.get_or_insert_with(|| HostSelector {
            terms: [Term::default()].into(),
        });
        selector.terms[0].match_expressions.push(Requirement {
            key,
            operator: "In".into(),
            values: [value].into(),
        });
    }

    /// Keeps some of the labels of its node selector.
    pub fn retain_selector(&mut self, keep: impl Fn(&str) -> bool) {
        self.selector.take_if(|selector| {
            let labels = &mut selector.terms[0].match_expressions;
            labels.retain(|label| keep(&label.key));
            labels.is_empty()
        });
    }

    /// Drops the rules of a pod that its VM's changed template overrides. One that the template
    /// merely lacks stays, since KubeVirt or a webhook may have added it, and would again.
    pub fn give_way_to(&mut self, template: &Self) {
        let labels = || {
            template
                .selector
                .iter()
                .flat_map(|selector| &selector.terms[0].match_expressions)
        };
        self.retain_selector(|key| !labels().any(|label| label.key == key));
        if template.affinity.is_some() {
            self.affinity = None;
        }
        if !template.peers.is_empty() {
            self.peers = PeerRules::default();
        }
        self.tolerations.clear();
    }

    pub fn tolerates(&self, taint: &Taint) -> bool {
        !taint.is_binding()
            || self.tolerations.iter().any(|toleration| {
                (toleration.effect.is_empty() || toleration.effect == taint.effect)
                    && (toleration.key.is_empty() || toleration.key == taint.key)
                    && (toleration.operator == "Exists" || toleration.value == taint.value)
            })
    }
}

impl HostSelector {
    pub fn allows(&self, name: &str, host: &Host) -> bool {
        self.terms.iter().any(
            |Term {
                 match_expressions: labels,
                 match_fields: fields,
             }| {
                // An empty term matches nothing.
                !(labels.is_empty() && fields.is_empty())
                    && labels
                        .iter()
                        .all(|r| r.is_met(host.labels.get(&r.key).map(String::as_str)))
                    && fields.iter().all(|r| r.is_met(Some(name)))
            },
        )
    }

    /// Whether every term names this host and no other, which shows without a list of hosts.
    pub fn names_only(&self, name: &str) -> bool {
        !self.terms.is_empty()
            && self.terms.iter().all(|term| {
                let by_label = term.match_expressions.iter().filter(|r| r.key == HOSTNAME);
                by_label
                    .chain(&term.match_fields)
                    .any(|r| r.operator == "In" && *r.values == [name])
            })
    }
}

impl Requirement {
    fn is_met(&self, value: Option<&str>) -> bool {
        let listed = value.is_some_and(|value| self.values.iter().any(|v| v == value));
        let order = || {
            Some(
                value?
                    .parse::<i64>()
                    .ok()?
                    .cmp(&self.values.first()?.parse().ok()?),
            )
        };
        match self.operator.as_str() {
            "In" => listed,
            "NotIn" => !listed,
            "Exists" => value.is_some(),
            "DoesNotExist" => value.is_none(),
            "Gt" => order().is_some_and(|order| order.is_gt()),
            "Lt" => order().is_some_and(|order| order.is_lt()),
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::objects::fixtures::{decode, host};

    #[test]
    fn each_operator_means_what_it_does_to_the_scheduler() {
        let (name, host) = host("h1", json!({"metadata": {"labels": {"cores": "8"}}}));
        let cases = [
            ("cores", "In", "8", true),
            ("cores", "In", "4", false),
            ("cores", "NotIn", "8", false),
            ("gpu", "NotIn", "8", true),
            ("cores", "Exists", "", true),
            ("cores", "DoesNotExist", "", false),
            ("cores", "Gt", "4", true),
            ("cores", "Lt", "8", false),
            ("gpu", "Lt", "8", false),
        ];
        for (key, operator, value, allowed) in cases {
            let term = json!({"matchExpressions": [{"key": key, "operator": operator, "values": [value]}]});
            let selector: HostSelector = decode(json!({"nodeSelectorTerms": [{}, term]}));
            assert_eq!(
                selector.allows(&name, &host),
                allowed,
                "{key} {operator} {value}"
            );
        }
    }

    #[test]
    fn a_toleration_must_match_the_key_the_value_and_the_effect() {
        let taint = decode(json!({"key": "gpu", "value": "a", "effect": "NoSchedule"}));
        let cases = [
            (json!({"key": "gpu", "value": "a"}), true),
            (json!({"operator": "Exists"}), true),
            (json!({"key": "gpu", "value": "b"}), false),
            (json!({"key": "ssd", "operator": "Exists"}), false),
            (
                json!({"key": "gpu", "operator": "Exists", "effect": "NoExecute"}),
                false,
            ),
        ];
        for (toleration, tolerated) in cases {
            let placement: Placement = decode(json!({"tolerations": [toleration]}));
            assert_eq!(placement.tolerates(&taint), tolerated, "{toleration}");
        }
    }
}
