//! The rules of a drain, as pure functions: what each pod needs, and which calls come next.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use decant_proto::v1::Blocker;
use decant_runtime::{backoff::Backoff, k8s::Key};
use jiff::{SignedDuration, Timestamp};

use super::{
    budget::{Budget, Forecast, forecast},
    handling::Handling,
    pod::{Behavior, Phase, Pod},
    refusal::Refusal,
};

/// Calls in flight for one node. More only queue in a small guest's API server.
pub const PARALLEL_CALLS: usize = 16;
/// A pod that tolerates the cordon, or names its node, is put back by its controller after each
/// eviction. After this many returns it is taken for such a pod.
pub const MOST_RETURNS: u8 = 3;
/// Time for a kubelet that is only just unreachable to come back and see the pod terminating.
pub const UNREACHABLE_WAIT: SignedDuration = SignedDuration::from_secs(5);
/// Long enough for a refusal that passes by itself, such as that of a PDB not yet counted.
const BLOCKED_AFTER: SignedDuration = SignedDuration::from_secs(5);
/// Time for a delete to reach the kubelet, so that the whole grace period fits.
const DELETE_MARGIN: SignedDuration = SignedDuration::from_secs(1);

/// The API server itself retries a contested PDB for 10 s, and webhooks come on top of that.
const LONGEST_CALL: Duration = Duration::from_secs(30);
/// Enough for any API server that is not waiting for something.
const SHORTEST_CALL: Duration = Duration::from_secs(2);

/// The drain's window.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    pub start: Timestamp,
    pub deadline: Timestamp,
    pub force: bool,
}

impl Window {
    fn half(self) -> SignedDuration {
        self.deadline
            .duration_since(self.start)
            .max(SignedDuration::ZERO)
            / 2
    }

    /// From when a pod that is still there may be deleted. Never, unless the policy is `Force`.
    fn last_call(self, pod: &Pod) -> Option<Timestamp> {
        let lead = (pod.grace + DELETE_MARGIN).min(self.half());
        self.force.then(|| after(self.deadline, -lead))
    }

    /// From when no batch waits for another, so that the last still has time to go within its PDBs.
    fn order_ends(self) -> Option<Timestamp> {
        self.force.then(|| after(self.deadline, -self.half()))
    }

    /// How long a call may take. An eviction that hangs must not use up the pod's grace period.
    pub fn time_for(self, action: Action, pod: &Pod, now: Timestamp) -> Duration {
        let (Action::Evict, Some(delete_at)) = (action, self.last_call(pod)) else {
            return LONGEST_CALL;
        };
        let left = Duration::try_from(delete_at.duration_since(now)).unwrap_or_default();
        left.clamp(SHORTEST_CALL, LONGEST_CALL)
    }

    /// At least 1: with 0 the API server removes the pod without waiting for its containers.
    fn grace_seconds(self, pod: &Pod, now: Timestamp) -> i64 {
        pod.grace
            .min(self.deadline.duration_since(now))
            .as_secs()
            .max(1)
    }
}

/// `time + span`, or the end of time.
pub fn after(time: Timestamp, span: SignedDuration) -> Timestamp {
    time.saturating_add(span).unwrap_or(time)
}

/// A pod on the node, and our dealings with it.
#[derive(Debug)]
pub struct Tracked {
    pub pod: Pod,
    /// `None` until its namespace has been seen, if a rule asks about that.
    pub handling: Option<Handling>,
    /// The PDBs that select it.
    pub budgets: Vec<Arc<Budget>>,
    /// It runs this very process.
    pub own: bool,
    /// How many evicted pods in a row it is the replacement of.
    pub returns: u8,
    pub first_seen: Timestamp,
    /// When we first saw it terminating. Its own timestamp is from the tenant's clock.
    pub terminating_since: Option<Timestamp>,
    /// When we first asked it to leave.
    pub asked_since: Option<Timestamp>,
    /// What held it when we turned to deleting it.
    pub forced: Option<Box<Blocker>>,
    pub last_call: Option<Action>,
    pub calling: bool,
    /// The latest refusal, and when the refusals began.
    pub refused: Option<(Refusal, Timestamp)>,
    pub retry_at: Timestamp,
    pub backoff: Backoff,
    /// It or one of its PDBs has changed since the last call began.
    pub changed: bool,
}

impl Tracked {
    pub fn behavior(&self) -> Option<Behavior> {
        Some(self.handling.as_ref()?.behavior)
    }

    /// Lower batches go first. A pod whose order is unknown may belong to the very first.
    fn batch(&self) -> Batch {
        let order = self
            .handling
            .as_ref()
            .map_or(i32::MIN, |handling| handling.order);
        (order, self.pod.critical)
    }

    /// From when it no longer holds up later batches, since it may be waiting for one of them.
    fn blocked_from(&self, need: Need) -> Option<Timestamp> {
        let since = match need {
            Need::Eviction => self.asked_since?,
            Need::Budget => self.first_seen,
            // Past its grace period, a finalizer holds it.
            Need::Exit(_) => after(self.terminating_since?, self.pod.grace),
            _ => return None,
        };
        Some(after(since, BLOCKED_AFTER))
    }
}

/// A MachineDrainRule's order, and within that, whether the pod is critical.
type Batch = (i32, bool);

/// What the rules know besides the pods.
pub struct Facts<'a> {
    pub now: Timestamp,
    pub window: Window,
    pub unreachable: bool,
    /// How long past its grace period a terminating pod is waited for.
    pub patience: SignedDuration,
    /// Whether the DaemonSet of this UID exists; `None` while that is not known.
    pub daemon_set_exists: &'a dyn Fn(&str) -> Option<bool>,
    pub budgets_known: bool,
    /// See [`over_budget`].
    pub over_budget: HashSet<&'a str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    Eviction,
    /// It is to run to its end.
    Completion,
    /// It keeps coming back, and its PDB is spent on others that do. An eviction would not help.
    Budget,
    /// It is terminating, and is waited for until then.
    Exit(Timestamp),
    /// We cannot tell yet.
    Unknown,
    /// It is meant to stay.
    Stays,
    Finished,
    /// It should have gone, and is no longer waited for.
    Stuck,
    KeepsReturning,
}

impl Need {
    pub fn is_awaited(self) -> bool {
        matches!(
            self,
            Self::Eviction | Self::Completion | Self::Budget | Self::Exit(_) | Self::Unknown
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Evict,
    /// Goes past any PDB.
    Delete {
        grace_seconds: i64,
    },
}

impl Action {
    pub fn name(self) -> &'static str {
        match self {
            Self::Evict => "evict",
            Self::Delete { .. } => "delete",
        }
    }
}

pub fn need(tracked: &Tracked, facts: &Facts) -> Need {
    let pod = &tracked.pod;
    if pod.phase == Phase::Finished {
        return Need::Finished;
    }
    if tracked.own || tracked.behavior() == Some(Behavior::Skip) {
        return Need::Stays;
    }
    match pod.daemon_set.as_deref().map(facts.daemon_set_exists) {
        Some(Some(true)) => return Need::Stays,
        Some(None) => return Need::Unknown,
        _ => {}
    }
    if let Some(since) = tracked.terminating_since {
        let wait = if facts.unreachable {
            UNREACHABLE_WAIT
        } else {
            pod.grace + facts.patience
        };
        let until = after(since, wait);
        return if facts.now < until {
            Need::Exit(until)
        } else {
            Need::Stuck
        };
    }
    match tracked.behavior() {
        None | Some(Behavior::Unreadable) => Need::Unknown,
        Some(Behavior::WaitCompleted) => Need::Completion,
        _ if tracked.returns < MOST_RETURNS => Need::Eviction,
        // To leave a pod is to take it down with the VM, so its PDB has a say in that too.
        _ if !facts.budgets_known => Need::Unknown,
        _ if matches!(forecast(pod, &tracked.budgets), Forecast::Refused) => Need::Eviction,
        _ if facts.over_budget.contains(pod.uid.as_str()) => Need::Budget,
        _ => Need::KeepsReturning,
    }
}

/// The UIDs of pods that keep coming back, beyond those that their PDB lets go down together.
pub fn over_budget(pods: &BTreeMap<Key, Tracked>) -> HashSet<&str> {
    let mut spending = Spending::default();
    pods.iter()
        .filter(|(key, tracked)| tracked.returns >= MOST_RETURNS && !spending.take(key, tracked))
        .map(|(_, tracked)| tracked.pod.uid.as_str())
        .collect()
}

#[derive(Debug, Default)]
pub struct Next {
    pub calls: Vec<(Key, Action)>,
    /// How many pods the drain waits for.
    pub awaited: usize,
    /// When to ask again if nothing happens.
    pub wake: Option<Timestamp>,
}

/// The batch that later ones wait for, and when that may change with time alone.
///
/// Launchers are in no batch. A batch in which every pod is blocked holds up none. Longhorn, for one, keeps a PDB on its engine
/// pod until the volumes of all other pods have detached, the critical ones included.
fn front(awaited: &[(&Key, &Tracked, Need)], facts: &Facts) -> (Option<Batch>, Option<Timestamp>) {
    let order_ends = facts.window.order_ends();
    if order_ends.is_some_and(|time| time <= facts.now) {
        return (None, None);
    }
    let moving = awaited
        .iter()
        .filter(|(_, tracked, _)| tracked.pod.vm.is_none())
        .map(|(_, tracked, need)| (tracked.batch(), tracked.blocked_from(*need)))
        .filter(|(_, blocked)| blocked.is_none_or(|time| time > facts.now));
    let front = moving.clone().map(|(batch, _)| batch).min();
    let blocked = moving.filter_map(|(_, blocked)| blocked);
    (front, blocked.chain(order_ends).min())
}

/// Chooses at most `room` calls.
pub fn next(pods: &BTreeMap<Key, Tracked>, facts: &Facts, room: usize) -> Next {
    let awaited = pods
        .iter()
        .map(|(key, tracked)| (key, tracked, need(tracked, facts)));
    let awaited: Vec<_> = awaited.filter(|(.., need)| need.is_awaited()).collect();
    let (front, front_ends) = front(&awaited, facts);
    let mut spending = Spending::default();
    for (key, tracked, _) in awaited.iter().filter(|(_, tracked, _)| tracked.calling) {
        spending.take(key, tracked);
    }

    let (mut due, mut wakes) = (Vec::new(), Vec::new());
    for &(key, tracked, need) in awaited.iter().filter(|(_, tracked, _)| !tracked.calling) {
        let last_call = facts.window.last_call(&tracked.pod);
        let late = last_call.is_some_and(|time| time <= facts.now);
        let delete = || Action::Delete {
            grace_seconds: facts.window.grace_seconds(&tracked.pod, facts.now),
        };
        let refusal = tracked.refused.as_ref().map(|(refusal, _)| refusal.cause);
        let deleting = matches!(tracked.last_call, Some(Action::Delete { .. }));
        let call = match need {
            Need::Exit(until) => {
                wakes.push(until);
                continue;
            }
            Need::Unknown => continue,
            _ if late && deleting => Some((delete(), tracked.retry_at)),
            _ if late && (need != Need::Eviction || refusal.is_some()) => {
                Some((delete(), facts.now))
            }
            Need::Completion | Need::Budget => None,
            _ if tracked.pod.vm.is_none() && front.is_some_and(|front| front < tracked.batch()) => {
                wakes.extend(front_ends);
                None
            }
            _ if refusal.is_some_and(|cause| cause.is_budget())
                && tracked.changed
                && spending.take(key, tracked) =>
            {
                Some((Action::Evict, facts.now))
            }
            _ => Some((Action::Evict, tracked.retry_at)),
        };
        wakes.extend(last_call.filter(|time| *time > facts.now));
        match call {
            Some((action, at)) if at <= facts.now => {
                due.push(((tracked.retry_at, tracked.pod.vm.is_none()), key, action));
            }
            Some((_, at)) => wakes.push(at),
            None => {}
        }
    }
    // Pods that have not been tried go first, so that blocked ones cannot crowd them out. Of those,
    // launchers lead: a VM takes longest to leave.
    due.sort_by_key(|(order, ..)| *order);
    Next {
        calls: due
            .into_iter()
            .take(room)
            .map(|(_, key, action)| (key.clone(), action))
            .collect(),
        awaited: awaited.len(),
        wake: wakes.into_iter().min(),
    }
}

/// Disruptions that calls are about to spend. A PDB that allows one wakes one pod, not all of them.
#[derive(Default)]
struct Spending<'a>(HashMap<(&'a str, &'a str), usize>);

impl<'a> Spending<'a> {
    /// Whether the pod's eviction is expected to pass beside those taken so far.
    fn take(&mut self, key: &'a Key, tracked: &'a Tracked) -> bool {
        match forecast(&tracked.pod, &tracked.budgets) {
            Forecast::Free => true,
            Forecast::Refused => false,
            Forecast::Spends(budget) => {
                let spent = self.0.entry((&key.namespace, &budget.name)).or_default();
                *spent += 1;
                *spent <= budget.allowed()
            }
        }
    }
}
