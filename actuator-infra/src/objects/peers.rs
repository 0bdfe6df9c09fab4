//! What a pod requires of the pods around it: affinity, anti-affinity and topology spread.

use serde::Deserialize;

use super::labels::{LabelSelector, Labels, Operator, Symbol};

/// Only what is required. A preference never leaves a pod without a host.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct PeerRules {
    pub affinity: Vec<PeerTerm>,
    pub anti_affinity: Vec<PeerTerm>,
    pub spread: Vec<Spread>,
}

/// Some pods, and the label by which hosts count as one place.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PeerTerm {
    pub topology_key: String,
    /// An absent one matches no pod.
    pub label_selector: Option<LabelSelector>,
    pub namespaces: Vec<String>,
    pub namespace_selector: Option<LabelSelector>,
    match_label_keys: Vec<Symbol>,
    mismatch_label_keys: Vec<Symbol>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spread {
    #[serde(flatten)]
    pub term: PeerTerm,
    pub max_skew: i64,
    pub min_domains: usize,
    pub when_unsatisfiable: String,
    pub node_affinity_policy: String,
    pub node_taints_policy: String,
}

impl PeerRules {
    pub fn is_empty(&self) -> bool {
        self.affinity.is_empty() && self.anti_affinity.is_empty() && self.spread.is_empty()
    }

    /// Fills in what the terms leave to the pod that has them: its namespace, and its values of
    /// `matchLabelKeys`.
    pub fn resolve(&mut self, namespace: &str, labels: &Labels) {
        let spread = self.spread.iter_mut().map(|spread| &mut spread.term);
        for term in spread
            .chain(&mut self.affinity)
            .chain(&mut self.anti_affinity)
        {
            if term.namespaces.is_empty() && term.namespace_selector.is_none() {
                term.namespaces.push(namespace.to_owned());
            }
            let same = term
                .match_label_keys
                .drain(..)
                .map(|key| (key, Operator::In));
            let other = term
                .mismatch_label_keys
                .drain(..)
                .map(|key| (key, Operator::NotIn));
            for (key, operator) in same.chain(other) {
                if let (Some(selector), Some(value)) = (&mut term.label_selector, labels.get(key)) {
                    selector.require(key, operator, value);
                }
            }
        }
    }

    /// Adds the rules that it lacks.
    pub fn extend(&mut self, other: Self) {
        fn merge<T: PartialEq>(all: &mut Vec<T>, mut more: Vec<T>) {
            more.retain(|rule| !all.contains(rule));
            all.append(&mut more);
        }
        merge(&mut self.affinity, other.affinity);
        merge(&mut self.anti_affinity, other.anti_affinity);
        merge(&mut self.spread, other.spread);
    }
}
