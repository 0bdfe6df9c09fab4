//! The scheduler's rules for node selectors, required node affinity and tolerations.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::objects::{Host, Taint};

const HOSTNAME: &str = "kubernetes.io/hostname";

/// Where a VM's template lets it run.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Spec")]
pub struct Placement {
    pub selector: Option<HostSelector>,
    pub affinity: Option<HostSelector>,
    tolerations: Box<[Toleration]>,
}

/// A host must meet every requirement of at least one term.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct HostSelector {
    #[serde(rename = "nodeSelectorTerms")]
    terms: Box<[Term]>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Term {
    match_expressions: Box<[Requirement]>,
    /// The only field that Kubernetes allows here is the name.
    match_fields: Box<[Requirement]>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Requirement {
    key: String,
    operator: String,
    values: Box<[String]>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Toleration {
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
    tolerations: Box<[Toleration]>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Affinity {
    node_affinity: NodeAffinity,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeAffinity {
    #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    required: Option<HostSelector>,
}

impl From<Spec> for Placement {
    fn from(spec: Spec) -> Self {
        let equals = |(key, value)| Requirement {
            key,
            operator: "In".into(),
            values: [value].into(),
        };
        let selector = (!spec.node_selector.is_empty()).then(|| {
            let match_expressions = spec.node_selector.into_iter().map(equals).collect();
            HostSelector {
                terms: [Term {
                    match_expressions,
                    ..Term::default()
                }]
                .into(),
            }
        });
        Self {
            selector,
            affinity: spec.affinity.node_affinity.required,
            tolerations: spec.tolerations,
        }
    }
}

impl Placement {
    pub fn tolerates(&self, taint: &Taint) -> bool {
        taint.effect == "PreferNoSchedule"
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
