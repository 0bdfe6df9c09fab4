//! Labels of pods and namespaces, and the selectors that match them.
//!
//! They are compared and never shown, so only hashes are kept: the text would be most of what a
//! pod costs.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, Hash, RandomState},
    sync::LazyLock,
};

use serde::Deserialize;

/// Stands for a value. The hash is keyed by process, so nobody can choose two that collide.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
#[serde(from = "String")]
pub struct Symbol(u64);

impl Symbol {
    pub fn of(value: impl Hash) -> Self {
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        Self(HASHER.hash_one(value))
    }
}

impl From<String> for Symbol {
    fn from(text: String) -> Self {
        Self::of(text)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "BTreeMap<Symbol, Symbol>")]
pub struct Labels(Box<[(Symbol, Symbol)]>);

impl From<BTreeMap<Symbol, Symbol>> for Labels {
    fn from(labels: BTreeMap<Symbol, Symbol>) -> Self {
        Self(labels.into_iter().collect())
    }
}

impl Labels {
    pub fn get(&self, key: Symbol) -> Option<Symbol> {
        let found = self.0.iter().find(|(known, _)| *known == key);
        found.map(|(_, value)| *value)
    }
}

/// An empty one matches everything.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
#[serde(from = "Selector")]
pub struct LabelSelector(Vec<Requirement>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
struct Requirement {
    key: Symbol,
    operator: Operator,
    #[serde(default)]
    values: Vec<Symbol>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
    #[serde(other)]
    Unknown,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Selector {
    match_labels: BTreeMap<Symbol, Symbol>,
    match_expressions: Vec<Requirement>,
}

impl From<Selector> for LabelSelector {
    fn from(selector: Selector) -> Self {
        let mut all = Self(selector.match_expressions);
        for (key, value) in selector.match_labels {
            all.require(key, Operator::In, value);
        }
        all
    }
}

impl LabelSelector {
    pub fn require(&mut self, key: Symbol, operator: Operator, value: Symbol) {
        let requirement = Requirement {
            key,
            operator,
            values: vec![value],
        };
        if !self.0.contains(&requirement) {
            self.0.push(requirement);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn mentions(&self, key: Symbol) -> bool {
        self.0.iter().any(|requirement| requirement.key == key)
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|requirement| {
            let value = labels.get(requirement.key);
            let listed = value.is_some_and(|value| requirement.values.contains(&value));
            match requirement.operator {
                Operator::In => listed,
                Operator::NotIn => !listed,
                Operator::Exists => value.is_some(),
                Operator::DoesNotExist => value.is_none(),
                Operator::Unknown => false,
            }
        })
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Namespace {
    pub metadata: NamespaceMeta,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct NamespaceMeta {
    pub labels: Labels,
}
