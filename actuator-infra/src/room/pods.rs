//! Every pod that holds room or wants some, with the sums that a check needs.

use std::{collections::BTreeMap, sync::Arc};

use decant_runtime::k8s::Key;
use imbl::OrdMap;

use crate::objects::{Labels, PeerTerm, Pod, Resources, Symbol};

/// How many pods of some sort each host has.
pub type Counts = BTreeMap<Symbol, i64>;

/// The maps are persistent, so a copy to try placements on costs nothing.
#[derive(Clone, Default)]
pub struct Pods {
    pub namespaces: OrdMap<String, Labels>,
    bound: OrdMap<Key, Arc<Pod>>,
    unbound: OrdMap<Key, Arc<Pod>>,
    requested: OrdMap<Symbol, Arc<Resources>>,
    /// Where the pods are that have each anti-affinity term, by the one namespace that the term is
    /// about, or else under `None`.
    repellers: OrdMap<Option<Symbol>, OrdMap<PeerTerm, Arc<Counts>>>,
}

pub fn count(counts: &mut Counts, host: Symbol, change: i64) {
    let count = counts.entry(host).or_default();
    *count += change;
    if *count == 0 {
        counts.remove(&host);
    }
}

impl Pods {
    pub fn get(&self, key: &Key) -> Option<&Arc<Pod>> {
        self.bound.get(key).or_else(|| self.unbound.get(key))
    }

    /// The key must be free.
    pub fn insert(&mut self, pod: Arc<Pod>) {
        self.sum(&pod, 1);
        match pod.host {
            Some(_) => self.bound.insert(pod.key.clone(), pod),
            None => self.unbound.insert(pod.key.clone(), pod),
        };
    }

    pub fn remove(&mut self, key: &Key) -> Option<Arc<Pod>> {
        let pod = self
            .bound
            .remove(key)
            .or_else(|| self.unbound.remove(key))?;
        self.sum(&pod, -1);
        Some(pod)
    }

    fn sum(&mut self, pod: &Pod, sign: i64) {
        let Some(host) = pod.host else { return };
        let requested = Arc::make_mut(self.requested.entry(host).or_default());
        // Wrapping, so that removing a pod with absurd requests undoes adding it.
        requested.combine(&pod.shape.requests, |sum, more| {
            sum.wrapping_add(sign * more)
        });
        if requested.is_empty() {
            self.requested.remove(&host);
        }
        for term in &pod.shape.placement.peers.anti_affinity {
            let scope = match (&term.namespaces[..], &term.namespace_selector) {
                ([namespace], None) => Some(Symbol::of(namespace)),
                _ => None,
            };
            let terms = self.repellers.entry(scope).or_default();
            let counts = Arc::make_mut(terms.entry(term.clone()).or_default());
            count(counts, host, sign);
            if counts.is_empty() {
                terms.remove(term);
            }
            if terms.is_empty() {
                self.repellers.remove(&scope);
            }
        }
    }

    pub fn requested(&self, host: Symbol, resource: &str) -> i64 {
        self.requested.get(&host).map_or(0, |sum| sum.get(resource))
    }

    pub fn wanting_room(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.unbound.values().filter(|pod| pod.wants_room)
    }

    /// The pods with a host that a term could match, going by their namespaces.
    pub fn in_reach_of(&self, term: &PeerTerm) -> Vec<&Arc<Pod>> {
        if term.namespace_selector.is_some() {
            return self.bound.values().collect();
        }
        let mut namespaces: Vec<_> = term.namespaces.iter().collect();
        namespaces.sort();
        namespaces.dedup();
        let mut pods = Vec::new();
        for namespace in namespaces {
            let first = Key {
                namespace: namespace.clone(),
                name: String::new(),
            };
            let inside = self
                .bound
                .range(first..)
                .take_while(|(key, _)| key.namespace == *namespace);
            pods.extend(inside.map(|(_, pod)| pod));
        }
        pods
    }

    /// The anti-affinity terms of others that match a pod, and where those others are.
    pub fn repellers(&self, pod: &Pod) -> impl Iterator<Item = (&PeerTerm, &Arc<Counts>)> {
        let scopes = [Some(Symbol::of(&pod.key.namespace)), None].into_iter();
        let terms = scopes
            .filter_map(|scope| self.repellers.get(&scope))
            .flatten();
        terms.filter(move |(term, _)| self.matches(term, pod))
    }

    pub fn matches(&self, term: &PeerTerm, pod: &Pod) -> bool {
        let namespace = &pod.key.namespace;
        let selected = || {
            let labels = self.namespaces.get(namespace).cloned().unwrap_or_default();
            term.namespace_selector
                .iter()
                .any(|selector| selector.matches(&labels))
        };
        term.label_selector
            .iter()
            .any(|selector| selector.matches(&pod.labels))
            && (term.namespaces.contains(namespace) || selected())
    }
}
