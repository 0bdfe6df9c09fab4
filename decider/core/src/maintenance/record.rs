//! The `spec` and `status` of a `HostMaintenance`.
//!
//! Every later release must open what this one stored. Add optional fields; change none.
//! The doc comments become the CRD's descriptions.

use std::collections::BTreeMap;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::Display;

use crate::{
    HostName, InfraName, MaintenanceName,
    policy::{BudgetText, DurationText},
    record::{Order, is_default},
};

/// Raise it when a decider of this release would act wrongly on what the next one stores.
pub const STATUS_VERSION: u32 = 1;
/// With that many, the status stays well within an object's size limit.
pub const MOST_HOSTS: usize = 1000;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Maintenance {
    pub name: MaintenanceName,
    pub uid: String,
    /// The object's resourceVersion, on which a write of its status is conditional.
    pub version: String,
    pub spec: Spec,
    pub status: Status,
    /// Why it is left alone together with its hosts: a later release stored it, or it cannot be read.
    pub unreadable: Option<String>,
}

/// Empties hosts in turn for work that needs them empty, such as a reboot.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Spec {
    /// Why. Tenants see it.
    #[schemars(length(min = 1, max = 200))]
    pub reason: String,
    /// The hosts, by name. Give this or hostSelector.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = MOST_HOSTS))]
    pub hosts: Option<Vec<HostName>>,
    /// The hosts, by their labels. The set is fixed when the maintenance is first seen.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host_selector: Option<HostSelector>,
    /// The infra cluster. Default: the home one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub infra: Option<InfraName>,
    /// How many hosts may be out of service: a count, or a share of these hosts that is rounded up.
    /// Hosts that are down or cordoned for other reasons count too. Default: 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_parallel: Option<BudgetText>,
    /// No host starts before this time. Tenants are told at once.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub not_before: Option<Timestamp>,
    /// An emergency: each host is to be empty this long after its turn begins. It overrides notice,
    /// holds, schedules, freezes and onDrainTimeout: Hold.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub within: Option<DurationText>,
    /// What ends the work on an empty host: a Reboot (the default), or being Released by an operator.
    #[serde(default)]
    pub until: Until,
    /// No further host starts.
    #[serde(default)]
    pub paused: bool,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, Display,
)]
pub enum Until {
    #[default]
    Reboot,
    Released,
}

/// A label selector.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HostSelector {
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub match_labels: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub match_expressions: Vec<Requirement>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Requirement {
    pub key: String,
    pub operator: Operator,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub values: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

/// Where the maintenance stands, and all that the decider needs to go on after a crash.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Status {
    /// Progressing, Blocked and Complete.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// How many hosts are done, such as 3/20.
    pub progress: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub infra: Option<InfraName>,
    /// In the order of their names. Empty until the set is fixed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub hosts: Vec<HostStatus>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub finished_at: Option<Timestamp>,
    /// The installation of Decant that carries it out. Others pass it over.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub installation: Option<String>,
    /// The version of this format. A decider leaves a status of a higher one alone.
    pub version: u32,
    /// The epoch of the leader that wrote this.
    pub epoch: u64,
    /// Counts the writes of leaders.
    pub revision: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    pub r#type: String,
    /// True or False.
    pub status: String,
    pub reason: String,
    pub message: String,
    pub last_transition_time: Timestamp,
}

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    JsonSchema,
    Display,
)]
pub enum HostPhase {
    #[default]
    Pending,
    Evacuating,
    Empty,
    Recovering,
    Done,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HostStatus {
    pub name: HostName,
    pub phase: HostPhase,
    /// One word for what it waits for, or how it ended.
    #[serde(default)]
    pub reason: String,
    #[serde(default)]
    pub message: String,
    /// It needs a person.
    #[serde(default, skip_serializing_if = "is_default")]
    pub alert: bool,
    /// The earliest time that notice, holds, schedules and freezes allow its turn.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub earliest_start: Option<Timestamp>,
    /// When its turn began.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub started_at: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub empty_at: Option<Timestamp>,
    /// When its work was over.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub back_at: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub finished_at: Option<Timestamp>,
    /// Under `within`, the time in which it is to be emptied.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub emergency: Option<Emergency>,
    /// The boot in which it became empty.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub boot_id: String,
    /// virt-handler was at work there when its turn began, and must be so again.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ran_vms: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub notice: Option<Notice>,
    /// An operator has said that its work is done, or is to be left out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub released: Option<Order>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Emergency {
    pub since: Timestamp,
    pub deadline: Timestamp,
}

/// What the tenants of a host are told before its turn.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Notice {
    /// The VMs that would be restarted, as NAMESPACE/NAME.
    pub vms: Vec<String>,
    /// When the last of them was added.
    pub listed_at: Timestamp,
    /// Since when all their nodes have shown the notice, as far as those can be seen.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub announced_at: Option<Timestamp>,
    /// When a tenant's hold first delayed the host.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub held_since: Option<Timestamp>,
}

impl HostPhase {
    /// It takes one of the places of `maxParallel`.
    pub fn is_under_way(self) -> bool {
        matches!(self, Self::Evacuating | Self::Empty | Self::Recovering)
    }
}

impl Status {
    pub fn host(&self, name: &HostName) -> Option<&HostStatus> {
        let found = self.hosts.binary_search_by(|it| it.name.cmp(name));
        self.hosts.get(found.ok()?)
    }

    pub fn is_complete(&self) -> bool {
        self.finished_at.is_some()
    }

    /// The condition of that type, if it is true.
    pub fn condition(&self, name: &str) -> Option<&Condition> {
        let mut conditions = self.conditions.iter();
        conditions.find(|it| it.r#type == name && it.status == "True")
    }

    /// The two differ at most in what is only shown to people.
    pub(crate) fn decides_as(&self, other: &Self) -> bool {
        let same = |(own, other): (&HostStatus, &HostStatus)| {
            let shown_as_other = HostStatus {
                reason: other.reason.clone(),
                message: other.message.clone(),
                earliest_start: other.earliest_start,
                ..own.clone()
            };
            shown_as_other == *other
        };
        self.hosts.len() == other.hosts.len() && self.hosts.iter().zip(&other.hosts).all(same)
    }
}
