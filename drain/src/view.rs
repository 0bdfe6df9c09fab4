//! What a drain's watches have shown, and the tally of the pods that have left.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use decant_guards::{BlockerCause, LossCause};
use decant_proto::v1::{Blocker, DrainRule};
use decant_runtime::{
    backoff::Backoff,
    k8s::{Event, Gap, Key},
};
use jiff::Timestamp;

use super::{
    Kind, Settings, blocker,
    budget::Budget,
    handling::DrainRules,
    pod::{Behavior, Phase, Pod},
    rules::{Action, Need, Tracked},
    volumes::{Attachment, Volumes},
};
use crate::object::Head;

pub enum Observation {
    Pod(Event<Pod>),
    Budget(Event<Budget>),
    DaemonSet(Event<Head>),
    Attachment(Event<Attachment>),
    Namespace(Event<Head>),
}

/// A pod that went at our request.
#[derive(Debug)]
pub struct Departure {
    pub pod: Key,
    pub action: Action,
    pub loss: Option<LossCause>,
    pub forced: Option<Box<Blocker>>,
}

#[derive(Debug)]
pub struct View {
    node: String,
    pub kind: Kind,
    own_pod: Option<Key>,
    pub pods: BTreeMap<Key, Tracked>,
    pub volumes: Volumes,
    pub rules: DrainRules,
    budgets: BTreeMap<Key, Arc<Budget>>,
    /// The UID of each DaemonSet.
    daemon_sets: HashMap<Key, String>,
    daemon_set_uids: HashSet<String>,
    gaps: Gaps,
    /// Pods from before a break that the new watch has not shown yet.
    unseen: HashSet<Key>,
    /// By namespace and family: the `returns` of evicted pods that no pod has replaced yet.
    unreplaced: HashMap<(String, String), Vec<u8>>,
    /// How many pods have ended during the drain.
    pub done: u32,
    /// Since they were last taken.
    pub departures: Vec<Departure>,
}

#[derive(Debug)]
struct Gaps {
    pods: Option<Gap>,
    budgets: Option<Gap>,
    daemon_sets: Option<Gap>,
    attachments: Option<Gap>,
    namespaces: Option<Gap>,
}

const LISTING: Gaps = Gaps {
    pods: Some(Gap::Listing),
    budgets: Some(Gap::Listing),
    daemon_sets: Some(Gap::Listing),
    attachments: Some(Gap::Listing),
    namespaces: None,
};

/// The object that an event is about and its new state, after noting any gap.
fn change<T>(event: Event<T>, gap: &mut Option<Gap>) -> Option<(Key, Option<T>)> {
    match event {
        Event::Applied(key, object) => return Some((key, Some(object))),
        Event::Deleted(key) | Event::Malformed(key, _) => return Some((key, None)),
        Event::Partial(cause) => *gap = Some(cause),
        Event::Complete => *gap = None,
    }
    None
}

/// A kind that we may not read is done without.
fn is_known(gap: Option<&Gap>) -> bool {
    gap.is_none_or(Gap::is_absent)
}

impl View {
    pub fn new(node: &str, settings: &Settings) -> Self {
        Self {
            node: node.to_owned(),
            kind: settings.kind,
            own_pod: settings.own_pod.clone(),
            pods: BTreeMap::new(),
            volumes: Volumes::default(),
            rules: DrainRules::default(),
            budgets: BTreeMap::new(),
            daemon_sets: HashMap::new(),
            daemon_set_uids: HashSet::new(),
            gaps: LISTING,
            unseen: HashSet::new(),
            unreplaced: HashMap::new(),
            done: 0,
            departures: Vec::new(),
        }
    }

    /// New watches take over. They will not say what went in between.
    pub fn resume(&mut self, rules: &[DrainRule]) {
        self.rules = DrainRules::new(rules);
        self.gaps = LISTING;
        self.gaps.namespaces = self.rules.need_namespaces().then_some(Gap::Listing);
        self.apply_rules(None);
        self.budgets.clear();
        self.daemon_sets.clear();
        self.daemon_set_uids.clear();
        self.volumes.attachments.clear();
        self.unseen = self.pods.keys().cloned().collect();
        for tracked in self.pods.values_mut() {
            tracked.calling = false;
            tracked.budgets.clear();
        }
    }

    pub fn pods_known(&self) -> bool {
        self.gaps.pods.is_none()
    }

    pub fn budgets_known(&self) -> bool {
        is_known(self.gaps.budgets.as_ref())
    }

    pub fn attachments_known(&self) -> bool {
        is_known(self.gaps.attachments.as_ref())
    }

    /// Every watch has listed its objects, or is done without.
    pub fn is_listed(&self) -> bool {
        let others = self.budgets_known()
            && self.attachments_known()
            && is_known(self.gaps.namespaces.as_ref());
        self.pods_known() && others && is_known(self.gaps.daemon_sets.as_ref())
    }

    /// A drain gets by without reading PDBs, but a plan would wrongly say that none blocks.
    pub fn blind_to_budgets(&self) -> Option<String> {
        let gap = self.gaps.budgets.as_ref().filter(|gap| gap.is_absent())?;
        Some(format!("cannot read PDBs: {gap}"))
    }

    /// Without the right to look, every DaemonSet counts as existing: orphans are rare.
    pub fn daemon_set_exists(&self, uid: &str) -> Option<bool> {
        match &self.gaps.daemon_sets {
            None => Some(self.daemon_set_uids.contains(uid)),
            Some(gap) => gap.is_absent().then_some(true),
        }
    }

    /// The API server's words, if we may not watch the pods or evict one.
    pub fn missing_right(&self) -> Option<&str> {
        if let Some(Gap::Forbidden(words)) = &self.gaps.pods {
            return Some(words);
        }
        let mut refusals = self.pods.values().filter_map(|it| it.refused.as_ref());
        let (refusal, _) = refusals.find(|(it, _)| it.cause == BlockerCause::Forbidden)?;
        Some(&refusal.message)
    }

    /// What keeps a watch that the drain needs from working.
    pub fn trouble(&self) -> Option<String> {
        let Gaps {
            pods,
            budgets,
            daemon_sets,
            attachments,
            namespaces,
        } = &self.gaps;
        let others = [
            ("PDBs", budgets),
            ("DaemonSets", daemon_sets),
            ("volumes", attachments),
            ("namespaces", namespaces),
        ];
        let needed = others
            .into_iter()
            .filter(|(_, gap)| !is_known(gap.as_ref()));
        [("pods", pods)]
            .into_iter()
            .chain(needed)
            .find_map(|(kind, gap)| {
                let gap = gap.as_ref().filter(|gap| **gap != Gap::Listing)?;
                Some(format!("cannot watch {kind}: {gap}"))
            })
    }

    pub fn observe(&mut self, observation: Observation, now: Timestamp) {
        match observation {
            Observation::Pod(Event::Malformed(key, _)) => {
                self.apply_pod(
                    key,
                    Pod {
                        behavior: Behavior::Unreadable,
                        ..Pod::default()
                    },
                    now,
                );
            }
            Observation::Pod(event) => match change(event, &mut self.gaps.pods) {
                Some((key, Some(pod))) => self.apply_pod(key, pod, now),
                Some((key, None)) => self.remove_pod(&key),
                None if self.pods_known() => {
                    std::mem::take(&mut self.unseen)
                        .iter()
                        .for_each(|key| self.remove_pod(key));
                }
                None => {}
            },
            Observation::Budget(event) => {
                if let Some((key, budget)) = change(event, &mut self.gaps.budgets) {
                    self.apply_budget(key, budget.map(Arc::new));
                }
            }
            Observation::DaemonSet(event) => {
                if let Some((key, head)) = change(event, &mut self.gaps.daemon_sets) {
                    if let Some(uid) = self.daemon_sets.remove(&key) {
                        self.daemon_set_uids.remove(&uid);
                    }
                    if let Some(Head { metadata }) = head {
                        self.daemon_set_uids.insert(metadata.uid.clone());
                        self.daemon_sets.insert(key, metadata.uid);
                    }
                }
            }
            Observation::Namespace(event) => match change(event, &mut self.gaps.namespaces) {
                Some((key, Some(Head { metadata }))) => {
                    self.rules
                        .namespaces
                        .insert(key.name.clone(), metadata.labels);
                    self.apply_rules(Some(&key.name));
                }
                Some((key, None)) => drop(self.rules.namespaces.remove(&key.name)),
                None => self.apply_rules(None),
            },
            Observation::Attachment(event) => {
                if let Some((key, attachment)) = change(event, &mut self.gaps.attachments) {
                    match attachment.and_then(|attachment| attachment.volume_on(&self.node)) {
                        Some(volume) => self.volumes.attachments.insert(key, volume),
                        None => self.volumes.attachments.remove(&key),
                    };
                }
            }
        }
    }

    /// Notes that a call for the pod begins.
    pub fn begin_call(&mut self, key: &Key, action: Action, now: Timestamp) -> Option<&Pod> {
        let tracked = self.pods.get_mut(key)?;
        if action != Action::Evict && tracked.forced.is_none() {
            // Besides a refused eviction, only these two lead to a delete.
            let need = match tracked.behavior() {
                Some(Behavior::WaitCompleted) => Need::Completion,
                _ => Need::Budget,
            };
            tracked.forced = blocker::of(key, tracked, need).map(Box::new);
        }
        tracked.asked_since.get_or_insert(now);
        tracked.calling = true;
        tracked.changed = false;
        tracked.last_call = Some(action);
        Some(&tracked.pod)
    }

    fn namespaces_unreadable(&self) -> bool {
        self.gaps.namespaces.as_ref().is_some_and(Gap::is_absent)
    }

    /// Works out again what is to be done with the pods of one namespace, or of all.
    fn apply_rules(&mut self, namespace: Option<&str>) {
        let unreadable = self.namespaces_unreadable();
        for (key, tracked) in &mut self.pods {
            if namespace.is_none_or(|namespace| namespace == key.namespace) {
                tracked.handling = self
                    .rules
                    .handling(&key.namespace, &tracked.pod, unreadable);
            }
        }
    }

    fn apply_pod(&mut self, key: Key, mut pod: Pod, now: Timestamp) {
        match self.kind {
            Kind::GuestNode => pod.vm = None,
            // A launcher has its VM's labels, by which a tenant must not be able to hold a host.
            Kind::Host if pod.vm.is_some() => pod.behavior = Behavior::Evict,
            Kind::Host => {}
        }
        self.unseen.remove(&key);
        if self
            .pods
            .get(&key)
            .is_some_and(|tracked| tracked.pod.uid != pod.uid)
        {
            self.remove_pod(&key);
        }
        let mut tracked = self.pods.remove(&key).unwrap_or_else(|| {
            let replaced = self
                .unreplaced
                .get_mut(&(key.namespace.clone(), pod.family.clone()));
            Tracked {
                pod: pod.clone(),
                handling: None,
                asked_since: None,
                forced: None,
                budgets: Vec::new(),
                own: self.own_pod.as_ref() == Some(&key),
                returns: replaced
                    .and_then(Vec::pop)
                    .map_or(0, |returns| returns.saturating_add(1)),
                first_seen: now,
                terminating_since: pod.terminating.then_some(now),
                last_call: None,
                calling: false,
                refused: None,
                retry_at: Timestamp::MIN,
                backoff: Backoff::default(),
                changed: false,
            }
        });
        tracked.handling = self
            .rules
            .handling(&key.namespace, &pod, self.namespaces_unreadable());
        if pod.terminating && tracked.terminating_since.is_none() {
            tracked.terminating_since = Some(now);
            self.depart(&key, &tracked);
        }
        if pod.phase == Phase::Finished && tracked.pod.phase != Phase::Finished {
            self.count_done(&tracked);
        }
        let nearby = self.budgets.range(first_of(&key)..);
        let nearby = nearby.take_while(|(budget, _)| budget.namespace == key.namespace);
        let selecting = nearby.filter(|(_, budget)| budget.selects(&pod));
        tracked.budgets = selecting.map(|(_, budget)| budget.clone()).collect();
        tracked.changed |= tracked.pod != pod;
        tracked.pod = pod;
        self.pods.insert(key, tracked);
    }

    fn remove_pod(&mut self, key: &Key) {
        let Some(tracked) = self.pods.remove(key) else {
            return;
        };
        if tracked.terminating_since.is_none() {
            self.depart(key, &tracked);
        }
        if tracked.pod.phase != Phase::Finished {
            self.count_done(&tracked);
        }
    }

    /// Reads success from the watch, which may be ahead of the call's answer or outlive the call.
    fn depart(&mut self, key: &Key, tracked: &Tracked) {
        let was_refused = tracked.refused.is_some() && !tracked.calling;
        let (Some(action), false) = (tracked.last_call, was_refused) else {
            return;
        };
        let family = (key.namespace.clone(), tracked.pod.family.clone());
        self.unreplaced
            .entry(family)
            .or_default()
            .push(tracked.returns);
        self.departures.push(Departure {
            pod: key.clone(),
            action,
            loss: tracked.pod.loss(),
            forced: tracked.forced.clone(),
        });
    }

    fn count_done(&mut self, tracked: &Tracked) {
        let skipped = tracked.behavior() == Some(Behavior::Skip);
        let staying = tracked.own || skipped || tracked.pod.daemon_set.is_some();
        self.done += u32::from(tracked.last_call.is_some() || !staying);
    }

    fn apply_budget(&mut self, key: Key, budget: Option<Arc<Budget>>) {
        let nearby = self.pods.range_mut(first_of(&key)..);
        for (_, tracked) in nearby.take_while(|(pod, _)| pod.namespace == key.namespace) {
            let had = tracked.budgets.len();
            tracked.budgets.retain(|old| old.name != key.name);
            tracked.changed |= tracked.budgets.len() != had;
            if let Some(budget) = budget
                .as_ref()
                .filter(|budget| budget.selects(&tracked.pod))
            {
                tracked.budgets.push(budget.clone());
                tracked.budgets.sort_by(|a, b| a.name.cmp(&b.name));
                tracked.changed = true;
            }
        }
        match budget {
            Some(budget) => self.budgets.insert(key, budget),
            None => self.budgets.remove(&key),
        };
    }
}

/// Sorts before every key of that namespace.
fn first_of(key: &Key) -> Key {
    Key {
        namespace: key.namespace.clone(),
        name: String::new(),
    }
}
