//! The drain of one Node, a guest's or a host, as a state machine. It is told what the watches see,
//! how its calls ended and the time; it answers with the next calls. [`Job`] does the I/O.

mod blocker;
mod budget;
mod calls;
mod handling;
mod launchers;
mod notes;
pub mod object;
mod pod;
mod progress;
mod refusal;
mod rules;
mod run;
mod status;
mod target;
#[cfg(test)]
mod tests;
mod view;
mod volumes;

use std::{collections::BTreeSet, time::Duration};

use decant_guards::BlockerCause as Cause;
use decant_proto::v1::DrainRule;
use decant_runtime::{backoff::Backoff, k8s::Key};
use jiff::{SignedDuration, Timestamp};

pub use self::{
    notes::Note,
    run::{Job, Terms, preview},
    status::{State, Status},
    target::{CSI_PREFIX, Node, Target},
};
use self::{
    notes::Notes,
    pod::{Phase, Pod},
    refusal::Refusal,
    rules::{Action, Facts, Need, PARALLEL_CALLS, Window, after},
    view::View,
    volumes::Volume,
};

/// For a pod that a PDB blocks. The PDB's watch wakes it, so this is only a safety net.
const BUDGET_BACKOFF: Backoff = Backoff::new(Duration::from_secs(4), Duration::from_secs(40));
/// For any other refusal. Over a minute this makes fewer calls than kubectl, which asks every 5 s.
const CALL_BACKOFF: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(20));
/// For a host's pod that we have no right to evict. It takes an operator to mend that.
const FORBIDDEN_BACKOFF: Backoff = Backoff::new(Duration::from_secs(30), Duration::from_secs(60));
/// An accepted eviction shows in the watch long before this, unless admission made it a dry run.
const ACCEPTED_WAIT: Duration = Duration::from_secs(10);

/// Whose Node it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    GuestNode,
    /// No pod is ever deleted, KubeVirt's launcher pods are treated apart, and a missing right
    /// refuses the drain.
    Host,
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub kind: Kind,
    /// It is never evicted.
    pub own_pod: Option<Key>,
    /// How long past its grace period a terminating pod is waited for.
    pub patience: SignedDuration,
}

#[derive(Clone, Debug, PartialEq)]
enum Call {
    Remove {
        pod: Key,
        uid: String,
        action: Action,
        limit: Duration,
    },
    FindVolume {
        claim: Key,
    },
    ListPods,
}

enum Answer {
    Removed {
        pod: Key,
        uid: String,
        result: Result<(), Refusal>,
    },
    Volume {
        claim: Key,
        result: Result<Volume, String>,
    },
    Pods(Result<Vec<(Key, Pod)>, String>),
}

#[derive(Debug, Default)]
struct Step {
    calls: Vec<Call>,
    wake: Option<Timestamp>,
}

/// The evidence that no pod is missing from the watch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Proof {
    #[default]
    None,
    Asked,
    Given,
}

/// The one read that may be under way beside the evictions.
#[derive(Debug, Default)]
struct Read {
    busy: bool,
    retry_at: Option<Timestamp>,
    backoff: Backoff,
    error: Option<String>,
}

#[derive(Debug)]
struct Drain {
    view: View,
    patience: SignedDuration,
    removing: usize,
    read: Read,
    volumes_left: usize,
    proof: Proof,
    notes: Notes,
    /// As of the last step.
    unmarked: BTreeSet<Key>,
}

impl Drain {
    fn new(node: &str, settings: &Settings) -> Self {
        Self {
            view: View::new(node, settings),
            patience: settings.patience,
            removing: 0,
            read: Read::default(),
            volumes_left: 0,
            proof: Proof::None,
            notes: Notes::default(),
            unmarked: BTreeSet::new(),
        }
    }

    /// Goes on after a break, in which the watches and the calls in flight were dropped.
    fn resume(&mut self, rules: &[DrainRule]) {
        self.view.resume(rules);
        self.removing = 0;
        self.read = Read::default();
        self.proof = Proof::None;
    }

    fn is_done(&self) -> bool {
        self.proof == Proof::Given
    }

    fn with_facts<T>(
        &self,
        node: &Node,
        window: Window,
        now: Timestamp,
        read: impl FnOnce(&Facts) -> T,
    ) -> T {
        read(&Facts {
            now,
            window: Window {
                force: window.force && self.view.kind == Kind::GuestNode,
                ..window
            },
            unreachable: node.unreachable,
            patience: self.patience,
            daemon_set_exists: &|uid| self.view.daemon_set_exists(uid),
            budgets_known: self.view.budgets_known(),
            over_budget: rules::over_budget(&self.view.pods),
        })
    }

    fn step(&mut self, node: &Node, window: Window, now: Timestamp) -> Step {
        // An evicted pod's replacement could land on a node that is schedulable.
        if !node.cordoned || !self.view.pods_known() {
            self.proof = Proof::None;
            return Step::default();
        }
        self.hasten_launchers(node, now);
        let room = PARALLEL_CALLS.saturating_sub(self.removing);
        let next = self.with_facts(node, window, now, |f| rules::next(&self.view.pods, f, room));
        if next.awaited == 0 {
            return self.finish(node, window, now);
        }
        self.proof = Proof::None;
        self.volumes_left = 0;
        let calls = next.calls.into_iter().filter_map(|(pod, action)| {
            let target = self.view.begin_call(&pod, action, now)?;
            let (uid, limit) = (target.uid.clone(), window.time_for(action, target, now));
            Some(Call::Remove {
                pod,
                uid,
                action,
                limit,
            })
        });
        let calls: Vec<_> = calls.collect();
        self.removing += calls.len();
        Step {
            calls,
            wake: next.wake,
        }
    }

    /// No pod is awaited. That leaves the volumes, and then the proof.
    fn finish(&mut self, node: &Node, window: Window, now: Timestamp) -> Step {
        let (volumes_left, unknown_claim) = self.with_facts(node, window, now, |facts| {
            let staying = self.view.pods.iter();
            let staying =
                staying.filter(|(_, tracked)| rules::need(tracked, facts) != Need::Finished);
            let claims = staying.flat_map(|(key, tracked)| {
                tracked.pod.claims.iter().map(|name| Key {
                    name: name.clone(),
                    ..key.clone()
                })
            });
            // A volume detaches only once the kubelet has unmounted it, and this one is silent.
            if node.unreachable {
                (0, None)
            } else {
                self.view.volumes.left(&node.volumes, claims)
            }
        });
        self.volumes_left = volumes_left;
        let wanted = if volumes_left > 0 || !self.view.attachments_known() {
            self.proof = Proof::None;
            unknown_claim.map(|claim| Call::FindVolume { claim })
        } else {
            (self.proof == Proof::None).then_some(Call::ListPods)
        };
        let (Some(call), false) = (wanted, self.read.busy) else {
            return Step::default();
        };
        if let Some(retry_at) = self.read.retry_at.filter(|at| *at > now) {
            return Step {
                calls: Vec::new(),
                wake: Some(retry_at),
            };
        }
        self.read.busy = true;
        if call == Call::ListPods {
            self.proof = Proof::Asked;
        }
        Step {
            calls: vec![call],
            wake: None,
        }
    }

    fn answered(&mut self, answer: Answer, now: Timestamp) {
        match answer {
            Answer::Removed { pod, uid, result } => {
                self.removing = self.removing.saturating_sub(1);
                self.removed(&pod, &uid, result, now);
            }
            Answer::Volume {
                claim,
                result: Ok(volume),
            } => {
                self.view.volumes.claims.insert(claim, volume);
                self.read = Read::default();
            }
            Answer::Pods(Ok(listed)) if listed.iter().all(|(key, pod)| self.explains(key, pod)) => {
                self.read = Read::default();
                if self.proof == Proof::Asked {
                    self.proof = Proof::Given;
                }
            }
            // The watch is behind, and is about to bring a pod.
            Answer::Pods(Ok(_)) => self.read_again(None, now),
            Answer::Pods(Err(error))
            | Answer::Volume {
                result: Err(error), ..
            } => {
                self.read_again(Some(error), now);
            }
        }
    }

    fn explains(&self, key: &Key, listed: &Pod) -> bool {
        let tracked = self.view.pods.get(key);
        listed.phase == Phase::Finished || tracked.is_some_and(|t| t.pod.uid == listed.uid)
    }

    fn read_again(&mut self, error: Option<String>, now: Timestamp) {
        self.read.retry_at = Some(later(now, self.read.backoff.delay()));
        self.read.busy = false;
        self.read.error = error;
        self.proof = Proof::None;
    }

    fn removed(&mut self, key: &Key, uid: &str, result: Result<(), Refusal>, now: Timestamp) {
        let Some(tracked) = self.view.pods.get_mut(key).filter(|t| t.pod.uid == uid) else {
            return;
        };
        tracked.calling = false;
        let earlier = tracked.refused.take();
        let refusal = match result {
            Err(refusal) if refusal.cause != Cause::Gone => refusal,
            _ => return tracked.retry_at = later(now, ACCEPTED_WAIT),
        };
        if earlier
            .as_ref()
            .is_none_or(|(earlier, _)| earlier.cause != refusal.cause)
        {
            let is_launcher = tracked.pod.vm.is_some();
            tracked.backoff = match refusal.cause {
                Cause::Forbidden if self.view.kind == Kind::Host => FORBIDDEN_BACKOFF,
                _ if is_launcher => launchers::BACKOFF,
                cause if cause.is_budget() => BUDGET_BACKOFF,
                _ => CALL_BACKOFF,
            };
            if !is_launcher {
                self.notes.blocked(key, &refusal);
            }
        }
        tracked.retry_at = later(now, tracked.backoff.delay().max(refusal.retry_after));
        tracked.refused = Some((refusal, earlier.map_or(now, |(_, since)| since)));
    }
}

fn later(now: Timestamp, delay: Duration) -> Timestamp {
    after(now, delay.try_into().unwrap_or(SignedDuration::MAX))
}
