//! The `status` of an `Evacuation`.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{FallbackCause, Method, OrderKind, Override, Phase, Reason};
use crate::{HostName, MaintenanceName, NodeName, VmiUid};

/// Enough for every phase and the reasons that matter, and small beside the object's size limit.
const HISTORY_LIMIT: usize = 24;
/// Those that count most come first.
const POLICY_LIMIT: usize = 20;

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Where the evacuation stands, and all that the decider needs to go on after a crash.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub phase: Phase,
    /// One word for what it waits for, or how it ended.
    #[serde(default)]
    #[schemars(with = "String")]
    pub reason: Reason,
    #[serde(default)]
    pub message: String,
    /// When the present wait ends, in RFC 3339. Absent if it has no limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub deadline: Option<Deadline>,
    /// It needs a person.
    #[serde(default, skip_serializing_if = "is_default")]
    pub alert: bool,
    pub started_at: Timestamp,
    pub phase_since: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub finished_at: Option<Timestamp>,

    /// This phase's window ended while Decant could not act, and has had its one extension.
    #[serde(default, skip_serializing_if = "is_default")]
    pub window_extended: bool,
    /// Other migrations fill KubeVirt's slots, so the submission window does not run.
    #[serde(default, skip_serializing_if = "is_default")]
    pub behind_others: bool,

    /// The host has been seen cordoned, so uncordoning it calls the evacuation off.
    #[serde(default, skip_serializing_if = "is_default")]
    pub host_cordoned: bool,
    /// That was a real cordon, so lifting it calls the evacuation off even if a drain taint stays.
    #[serde(default, skip_serializing_if = "is_default")]
    pub host_unschedulable: bool,
    /// The mark may not stand for a drain, so the VM is restarted only once the host is cordoned.
    #[serde(default, skip_serializing_if = "is_default")]
    pub needs_cordon: bool,
    /// The name of Decant's VMIM.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub migration: Option<String>,
    /// The name of someone else's VMIM that was followed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub followed: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fallback: Option<Fallback>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub attempts: Attempts,
    /// The next migration is not submitted before this time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retry_at: Option<Timestamp>,
    /// The node is drained, and a last migration is being tried.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_migration: Option<LastMigration>,

    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<NodeRef>,
    /// When the tenant was first told of the restart.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub announced_at: Option<Timestamp>,
    /// The earliest time that the notice period, schedules and freezes allow the drain.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub earliest_start: Option<Timestamp>,
    /// The latest time of the restart, as the tenant is told it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restart_by: Option<Timestamp>,
    /// When the tenant's hold first delayed the drain or, after the restart, the next one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub held_since: Option<Timestamp>,
    /// Seconds of notice that the tenant had in earlier, cancelled evacuations of this VMI.
    #[serde(default, skip_serializing_if = "is_default")]
    pub notice_given: u32,
    /// Seconds for which its hold delayed those.
    #[serde(default, skip_serializing_if = "is_default")]
    pub hold_given: u32,
    /// Since when nodes that Decant did not take down have stood in the way.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stalled_since: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub drain: Option<DrainProgress>,
    /// Since when the drained node has waited for KubeVirt to detach hotplugged volumes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub drained_at: Option<Timestamp>,
    /// When the node was found, if that was after the drain window had opened.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node_found_at: Option<Timestamp>,
    /// A safety check has held the delete back since it was due.
    #[serde(default, skip_serializing_if = "is_default")]
    pub delete_held: bool,
    /// Since when no delete has been commanded, after one may have been.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub delete_held_since: Option<Timestamp>,
    /// Under replaceFirst: the Machine that is detached from its pool, and its successor.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub detached: Option<Replacement>,
    /// The drain has not begun, since that successor is not Ready yet.
    #[serde(default, skip_serializing_if = "is_default")]
    pub awaiting_successor: bool,
    /// Why no successor became Ready, after which the Machine was put back.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub no_successor: Option<String>,
    /// No other host can run the VM, so it comes back only after its host is uncordoned.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pinned: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restart: Option<Restart>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub warning: Option<String>,

    /// CAPK had begun this eviction, and its annotations have been read.
    #[serde(default, skip_serializing_if = "is_default")]
    pub taken_over: bool,
    /// The drain deadline that CAPK had set.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub inherited_deadline: Option<Timestamp>,
    /// CAPK had cordoned the node; Adopted once the cordon carries Decant's mark.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub inherited_cordon: Option<InheritedCordon>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub left_mark: Option<LeftMark>,

    /// The HostMaintenance whose drain began it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub maintenance: Option<MaintenanceName>,
    /// Present if an emergency has set a deadline for its host.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub emergency: Option<Overridden>,
    /// The policies that have matched the guest while this ran.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub policies: Vec<String>,
    /// What operators have asked for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub orders: Vec<Order>,
    /// Phases and reasons so far, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub history: Vec<HistoryEntry>,
    /// The version of this format. A decider leaves a status of a higher one alone. Absent means 1.
    #[serde(default, skip_serializing_if = "is_default")]
    pub version: u32,
    /// The epoch of the leader that wrote this.
    #[serde(default)]
    pub epoch: u64,
    /// Counts the writes of leaders. An edit by hand leaves it as it is.
    #[serde(default)]
    pub revision: u64,
}

impl Status {
    /// The message of an evacuation on which no decision can be reached.
    pub const CIRCLING: &str = "Decant's rules contradict each other here, so it takes no further step; please report this";

    pub(super) fn new(now: Timestamp) -> Self {
        Self {
            phase: Phase::Waiting,
            reason: Reason::Unknown,
            message: String::new(),
            deadline: None,
            alert: false,
            started_at: now,
            phase_since: now,
            finished_at: None,
            host_cordoned: false,
            host_unschedulable: false,
            needs_cordon: false,
            migration: None,
            followed: None,
            fallback: None,
            window_extended: false,
            behind_others: false,
            attempts: Attempts::default(),
            retry_at: None,
            last_migration: None,
            notice_given: 0,
            hold_given: 0,
            drained_at: None,
            node_found_at: None,
            maintenance: None,
            emergency: None,
            delete_held: false,
            delete_held_since: None,
            detached: None,
            awaiting_successor: false,
            no_successor: None,
            node: None,
            announced_at: None,
            earliest_start: None,
            restart_by: None,
            held_since: None,
            stalled_since: None,
            drain: None,
            pinned: false,
            restart: None,
            warning: None,
            taken_over: false,
            inherited_deadline: None,
            inherited_cordon: None,
            left_mark: None,
            policies: Vec::new(),
            orders: Vec::new(),
            history: Vec::new(),
            version: 0,
            epoch: 0,
            revision: 0,
        }
    }

    /// The deadline, if there is one that can be read.
    pub fn deadline(&self) -> Option<Timestamp> {
        match self.deadline {
            Some(Deadline::At(time)) => Some(time),
            _ => None,
        }
    }

    pub fn ordered(&self, kind: OrderKind) -> Option<&Order> {
        self.orders.iter().find(|order| order.action == kind)
    }

    pub fn is_forced(&self) -> bool {
        self.ordered(OrderKind::Force)
            .or(self.ordered(OrderKind::ForceWithoutDrain))
            .is_some()
    }

    pub(crate) fn note_policies(&mut self, names: &[String]) {
        for name in names {
            if !self.policies.contains(name) && self.policies.len() < POLICY_LIMIT {
                self.policies.push(name.clone());
            }
        }
    }

    /// Shows a reason, and adds it to the history unless it is the last entry there.
    pub(crate) fn say(&mut self, reason: Reason, message: String, alert: bool, now: Timestamp) {
        self.reason = reason;
        self.message = message;
        self.alert = alert;
        let last = self.history.last();
        if last.is_some_and(|step| (step.phase, step.reason) == (self.phase, self.reason)) {
            return;
        }
        if self.history.len() >= HISTORY_LIMIT {
            // Changes of phase are the timeline, so a change of reason gives way first.
            let same_phase = self
                .history
                .windows(2)
                .position(|pair| pair[0].phase == pair[1].phase);
            self.history.remove(same_phase.map_or(1, |first| first + 1));
        }
        self.history.push(HistoryEntry {
            at: now,
            phase: self.phase,
            reason,
            message: self.message.clone(),
        });
    }

    /// The two differ at most in what is only shown to people.
    pub(crate) fn decides_as(&self, other: &Self) -> bool {
        let shown_as_other = Self {
            reason: other.reason,
            message: other.message.clone(),
            alert: other.alert,
            drain: other.drain.clone(),
            policies: other.policies.clone(),
            history: other.history.clone(),
            ..self.clone()
        };
        shown_as_other == *other
    }
}

/// A stored deadline. Anyone who may edit the object can make it garbage.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Deadline {
    At(Timestamp),
    Unreadable(String),
}

/// What an emergency has cost the tenant.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Overridden {
    /// When the host was to be empty.
    pub deadline: Timestamp,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub overridden: Vec<Override>,
}

/// The migrations so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Attempts {
    /// How many are over. The next VMIM's name follows from it.
    pub ended: u32,
    /// How many of them count against the policy's migrationAttempts.
    pub failed: u32,
    /// How often it has gone back to migrating after a fallback.
    pub second_looks: u32,
    /// It has had its one try after the drain.
    pub after_drain: bool,
    /// The last one was given up because the scheduler found no host.
    pub lacked_room: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum LastMigration {
    Submitted,
    Started,
}

/// Why it gave up on migrating. It is removed if the VM goes back to migrating.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Fallback {
    pub cause: FallbackCause,
    pub message: String,
    pub at: Timestamp,
}

/// The guest node, as it was before the restart.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeRef {
    pub name: NodeName,
    #[serde(default)]
    pub boot_id: String,
    /// It is a control-plane member, by the VMI's labels or its own.
    #[serde(default, skip_serializing_if = "is_default")]
    pub control_plane: bool,
    /// It shared an address with the VMI, and must do so again to count as back.
    #[serde(default, skip_serializing_if = "is_default")]
    pub address_matched: bool,
}

/// The restart or replacement.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Restart {
    pub method: Method,
    /// The VM was a control-plane member.
    #[serde(skip_serializing_if = "is_default")]
    pub control_plane: bool,
    /// The delete is being withdrawn.
    #[serde(skip_serializing_if = "is_default")]
    pub calling_off: bool,
    /// The return window has run out.
    #[serde(skip_serializing_if = "is_default")]
    pub overdue: bool,
    /// The VMI that followed. Once there is one, the VM is not started again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub new_vmi: Option<VmiUid>,
    /// When the node was first seen back, which lifts the cordon.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub back_at: Option<Timestamp>,
    /// Since when it has been back without a break.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub steady_since: Option<Timestamp>,
    /// The tenant's hold on the restarted node delays the guest's next restart.
    #[serde(skip_serializing_if = "is_default")]
    pub catching_up: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replacement: Option<Replacement>,
    /// The Machine of a VM that is restarted, in case someone else has it replaced meanwhile.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub machine: Option<Replacement>,
    /// How many nodes the guest had, less those that others had taken down.
    #[serde(skip_serializing_if = "is_default")]
    pub nodes_before: u32,
}

/// The Machine to delete, and how to know the one that replaces it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Replacement {
    pub machine_uid: String,
    pub pool: String,
    /// The creation time of the pool's newest Machine before the delete.
    pub newer_than: Timestamp,
    /// The KubevirtMachine that took its place.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub by: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum InheritedCordon {
    Adopting,
    Adopted,
}

/// The mark of a cancelled evacuation is still on the VMI. No new evacuation starts until it has
/// gone, or the host has been schedulable and is cordoned again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LeftMark {
    pub mark: HostName,
    #[serde(default)]
    pub host_was_schedulable: bool,
}

/// How far the drain has come. Each list holds ten items at most.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct DrainProgress {
    pub pods_done: u32,
    pub pods_left: u32,
    pub volumes_left: u32,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub blockers: Vec<Blocker>,
    /// Evicted pods that had no controller or had an emptyDir volume.
    pub pods_lost: u32,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub lost: Vec<LostPod>,
    /// Pods that were deleted past their PodDisruptionBudget, or whatever else held them.
    #[serde(skip_serializing_if = "is_default")]
    pub pods_forced: u32,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub forced: Vec<Blocker>,
}

/// A pod that the drain is waiting for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Blocker {
    pub pod: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub pdb: String,
    pub cause: String,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<Timestamp>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct LostPod {
    pub pod: String,
    pub cause: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Order {
    pub action: OrderKind,
    /// The identity in the operator's certificate.
    pub by: String,
    pub reason: String,
    pub at: Timestamp,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct HistoryEntry {
    pub at: Timestamp,
    pub phase: Phase,
    #[schemars(with = "String")]
    pub reason: Reason,
    pub message: String,
}

impl Order {
    /// A client that got no answer sends its order again. A force is stored as one without the drain
    /// if the drain had begun.
    pub(crate) fn repeats(&self, earlier: &Self) -> bool {
        let escalated =
            (self.action, earlier.action) == (OrderKind::Force, OrderKind::ForceWithoutDrain);
        (self.action == earlier.action || escalated)
            && self.by == earlier.by
            && self.reason == earlier.reason
    }
}
