//! The `spec` of an `EvacuationPolicy`, as the operator wrote it.
//!
//! The schemas make the API server refuse what it can check. They use rules and no `pattern`, whose
//! refusal would show a regular expression. The doc comments become the CRD's descriptions.

use std::{borrow::Cow, fmt};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// The longest lists that the CRD admits.
pub(super) const MOST_GUESTS: usize = 1000;
pub(super) const MOST_SCHEDULES: usize = 50;
pub(super) const MOST_FREEZES: usize = 200;
pub(super) const MOST_GRANTS: usize = 200;

const DAY: &str = "(mon(day)?|tue(sday)?|wed(nesday)?|thu(rsday)?|fri(day)?|sat(urday)?|sun(day)?)";
const TIME: &str = "([01]?[0-9]|2[0-3]):[0-5][0-9]";

/// Has the API server refuse, with `hint`, a string or any item of a list that does not fit `regex`.
fn must_match(regex: &str, hint: &str) -> impl FnMut(&mut Schema) + use<> {
    let rules = json!([{"rule": format!("self.matches('^({regex})$')"), "message": hint}]);
    move |schema| {
        let schema = schema.ensure_object();
        let text = match schema.get_mut("items").and_then(Value::as_object_mut) {
            Some(item) => item,
            None => schema,
        };
        // Without a bound, the API server finds the rule too costly. This is a namespace and a name.
        text.insert("maxLength".to_owned(), json!(320));
        text.insert("x-kubernetes-validations".to_owned(), rules.clone());
    }
}

fn date() -> impl FnMut(&mut Schema) {
    must_match(
        "[0-9]{4}-[0-9]{2}-[0-9]{2}([[T ].+)?",
        "write a date or a time, such as 2026-12-24 or 2026-12-24T18:00",
    )
}

/// How guests' nodes are evacuated. Where several policies match a guest, each field comes from the
/// most specific one that sets it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PolicySpec {
    /// NAMESPACE/NAME patterns, in which * stands for any text. Default: ["*/*"].
    #[schemars(length(min = 1, max = MOST_GUESTS))]
    #[schemars(transform = must_match("[a-z0-9*-]+/[A-Za-z0-9*._-]+", "write NAMESPACE/NAME, such as team-a/prod, team-a/* or */*"))]
    pub guests: Option<Vec<String>>,
    /// Act (the default), or Observe: record what would be done and change nothing.
    pub mode: Option<Mode>,
    pub timeouts: Option<TimeoutsSpec>,
    /// Force (the default) deletes the VMI when the drain window ends. Hold never overrides a
    /// PodDisruptionBudget.
    pub on_drain_timeout: Option<OnDrainTimeout>,
    /// How many of a guest's nodes may be down: a count, or a share that is rounded up. Default: 10%.
    pub max_unavailable: Option<BudgetText>,
    /// Restart the VM, Replace its Machine, or Auto (the default): restart unless only a new Machine
    /// can work.
    pub fallback: Option<FallbackMode>,
    /// How many migrations must fail before the VM falls back to a restart. Default: 2.
    #[schemars(range(min = 1, max = 10))]
    pub migration_attempts: Option<i64>,
    /// For a VM that no other host has room for: Wait (the default) with an alert, or StopInPlace:
    /// drain and stop it, so that it comes back once its own host is uncordoned.
    pub on_no_room: Option<OnNoRoom>,
    /// Where a MachineDeployment's Machine is replaced, have its successor Ready before the drain
    /// begins. Default: false.
    pub replace_first: Option<bool>,
    /// What to do about CAPK's VMs where CAPK is not fenced off: Observe (the default), or Act and
    /// accept the race.
    pub unfenced: Option<Mode>,
    /// How long the tenant is told of a restart before its drain begins. Default: 0s.
    pub notice: Option<DurationText>,
    /// How long a restarted node must stay Ready before its budget slot is freed. Default: 0s.
    pub settle: Option<DurationText>,
    /// How long decant.dev/hold on a Node may delay its drain, and the restart after it. Default: 30m.
    pub max_hold: Option<DurationText>,
    /// Drains begin only inside one of these. Default: at any time. Migrations are exempt.
    #[schemars(length(max = MOST_SCHEDULES))]
    pub restart_schedules: Option<Vec<ScheduleSpec>>,
    /// No drain begins inside one of these. Migrations are exempt.
    #[schemars(length(max = MOST_FREEZES))]
    pub freezes: Option<Vec<FreezeSpec>>,
    /// Where these guests' VMs may be, besides their own namespace in the home infra cluster.
    #[schemars(length(max = MOST_GRANTS))]
    pub allow_vms_from: Option<Vec<GrantSpec>>,
}

/// Each phase's window.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TimeoutsSpec {
    /// For a VMIM to start. Default: 10m.
    pub submission: Option<DurationText>,
    /// For a started migration to end. Default: a minute past KubeVirt's own timeout, and 10m at least.
    pub migration: Option<DurationText>,
    /// Added to the migration window for each GiB of the VM's memory. Default: 0s.
    #[serde(rename = "migrationPerGiB")]
    pub migration_per_gib: Option<DurationText>,
    /// For the guest node to drain. Default: 10m.
    pub drain: Option<DurationText>,
    /// For the node to come back before it is overdue. Default: 15m.
    pub r#return: Option<DurationText>,
    /// For a line that does not move, or a budget that others have filled. Default: 30m.
    pub stall: Option<DurationText>,
}

/// A weekly time of day. One that does not end after its start ends on the next day.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ScheduleSpec {
    /// The days on which it starts, such as Mon, Monday or Mon-Fri. Default: every day.
    #[schemars(length(min = 1, max = 7))]
    #[schemars(transform = must_match(&format!("(?i){DAY}( *[–-] *{DAY})?"), "write a list of days or ranges, such as [Sat, Sun] or [Mon-Fri]"))]
    pub days: Option<Vec<String>>,
    /// HH:MM, on a 24-hour clock.
    #[schemars(transform = must_match(TIME, "write HH:MM on a 24-hour clock, such as 22:00"))]
    pub start: String,
    /// HH:MM, up to 24:00.
    #[schemars(transform = must_match(&format!("{TIME}|24:00"), "write HH:MM on a 24-hour clock, up to 24:00"))]
    pub end: String,
    /// An IANA name, such as Europe/Berlin. Default: UTC.
    pub time_zone: Option<String>,
}

/// A dated time without restarts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FreezeSpec {
    /// 2026-12-24, 2026-12-24T18:00, 2026-12-24T18:00[Europe/Berlin], or RFC 3339.
    #[schemars(transform = date())]
    pub from: String,
    /// In the same forms. A date without a time includes that whole day.
    #[schemars(transform = date())]
    pub to: String,
    /// An IANA name, for times without an offset. Default: UTC.
    pub time_zone: Option<String>,
    /// Shown by the evacuations that wait for it.
    #[schemars(length(max = 200))]
    pub reason: Option<String>,
}

/// Lets VMs in a namespace of an infra cluster be nodes of the policy's guests.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct GrantSpec {
    /// The infra cluster's name. Default: the home one.
    #[schemars(transform = must_match("[a-z0-9.-]+", "write one infra cluster's name, in lower case"))]
    pub infra: Option<String>,
    /// The VMs' namespace; * stands for any text. Default: the guest's own.
    #[schemars(transform = must_match("[a-z0-9*-]+", "write a namespace in lower case, in which * stands for any text"))]
    pub namespace: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Mode {
    Act,
    Observe,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum OnDrainTimeout {
    Force,
    Hold,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum FallbackMode {
    Auto,
    Restart,
    Replace,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum OnNoRoom {
    Wait,
    StopInPlace,
}

/// YAML makes a number of `600`. The schemas let it in so that their rule can refuse it with a hint.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Scalar {
    Number(i64),
    Text(String),
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Text(text) => text.fmt(f),
        }
    }
}

macro_rules! checked_scalar {
    ($name:ident, $rule:expr, $hint:expr) => {
        #[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub struct $name(pub Scalar);

        impl From<&str> for $name {
            fn from(text: &str) -> Self {
                Self(Scalar::Text(text.to_owned()))
            }
        }

        impl JsonSchema for $name {
            fn schema_name() -> Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!({
                    "x-kubernetes-int-or-string": true,
                    "maxLength": 40,
                    "x-kubernetes-validations": [{"rule": $rule, "message": $hint}],
                })
            }
        }
    };
}

checked_scalar!(
    DurationText,
    "type(self) == string && self.matches('^([0-9]+([.][0-9]+)? ?(ms|s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?|w|weeks?) ?)+$')",
    "write a duration with its unit, such as 90s, 10m, 1h30m or 2d"
);
checked_scalar!(
    BudgetText,
    "type(self) == int ? self >= 1 : self.matches('^([1-9][0-9]{0,5}|([1-9][0-9]?|100) ?%)$')",
    "write a count of 1 or more, or a share from 1% to 100%"
);
