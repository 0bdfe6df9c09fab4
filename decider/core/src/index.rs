//! The two containers that keep an event's cost independent of the fleet's size.
//!
//! Like every map in the core they are persistent: a clone shares its nodes with the original.

use imbl::{OrdMap, OrdSet};
use jiff::Timestamp;

/// A map from a key to a set. It is one tree of pairs, since most keys have a single value.
#[derive(Clone, Debug)]
pub(crate) struct Index<K: Ord, V: Ord>(OrdSet<(K, Position<V>)>);

/// A value, or a bound below or above all values.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Position<V> {
    First,
    At(V),
    Last,
}

impl<V> Position<V> {
    fn value(&self) -> Option<&V> {
        match self {
            Self::At(value) => Some(value),
            Self::First | Self::Last => None,
        }
    }
}

impl<K: Ord, V: Ord> Default for Index<K, V> {
    fn default() -> Self {
        Self(OrdSet::new())
    }
}

impl<K: Ord + Clone, V: Ord + Clone> Index<K, V> {
    /// Puts `value` under `key`, or takes it out.
    pub fn set(&mut self, key: &K, value: &V, present: bool) {
        if present || !self.0.is_empty() {
            set_member(
                &mut self.0,
                &(key.clone(), Position::At(value.clone())),
                present,
            );
        }
    }

    pub fn get<'a>(&'a self, key: &K) -> impl DoubleEndedIterator<Item = &'a V> + use<'a, K, V> {
        let range = (key.clone(), Position::First)..(key.clone(), Position::Last);
        self.0.range(range).filter_map(|(_, at)| at.value())
    }

    pub fn has(&self, key: &K) -> bool {
        self.get(key).next().is_some()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        self.0
            .iter()
            .filter_map(|(key, at)| Some((key, at.value()?)))
    }

    pub fn keys(&self) -> impl Iterator<Item = &K> {
        let next = |key: &&K| {
            self.0
                .get_next(&((*key).clone(), Position::Last))
                .map(|(key, _)| key)
        };
        std::iter::successors(self.0.get_min().map(|(key, _)| key), next)
    }
}

pub(crate) fn set_member<T: Ord + Clone>(set: &mut OrdSet<T>, value: &T, present: bool) {
    if present {
        set.insert(value.clone());
    } else {
        set.remove(value);
    }
}

/// Inserts or removes, and returns what was there.
pub(crate) fn put<K: Ord + Clone, V: Clone>(
    map: &mut OrdMap<K, V>,
    key: &K,
    value: Option<V>,
) -> Option<V> {
    match value {
        Some(value) => map.insert(key.clone(), value),
        None => map.remove(key),
    }
}

pub(crate) fn retain<K: Ord + Clone, V: Clone>(
    map: &mut OrdMap<K, V>,
    keep: impl Fn(&K, &V) -> bool,
) {
    *map = std::mem::take(map)
        .into_iter()
        .filter(|(key, value)| keep(key, value))
        .collect();
}

/// At most one wake-up for each key.
#[derive(Clone, Debug)]
pub(crate) struct Timers<K: Ord> {
    by_key: OrdMap<K, Timestamp>,
    by_time: OrdSet<(Timestamp, K)>,
}

impl<K: Ord> Default for Timers<K> {
    fn default() -> Self {
        Self {
            by_key: OrdMap::new(),
            by_time: OrdSet::new(),
        }
    }
}

impl<K: Ord + Clone> Timers<K> {
    pub fn get(&self, key: &K) -> Option<Timestamp> {
        self.by_key.get(key).copied()
    }

    pub fn set(&mut self, key: &K, at: Option<Timestamp>) {
        if self.get(key) == at {
            return;
        }
        if let Some(old) = put(&mut self.by_key, key, at) {
            self.by_time.remove(&(old, key.clone()));
        }
        self.by_time.extend(at.map(|at| (at, key.clone())));
    }

    pub fn next(&self) -> Option<Timestamp> {
        self.by_time.get_min().map(|(at, _)| *at)
    }

    pub fn len(&self) -> usize {
        self.by_key.len()
    }

    pub fn pop_due(&mut self, now: Timestamp) -> Option<K> {
        let (_, key) = self.by_time.get_min().filter(|(at, _)| *at <= now)?.clone();
        self.set(&key, None);
        Some(key)
    }
}
