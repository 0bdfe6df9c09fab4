//! A `HostMaintenance`: which hosts go when. It sits above evacuations, and only cordons and drains
//! hosts. What then happens to each VM is its evacuation's business.
//!
//! | File | Job |
//! |---|---|
//! | `terms`, `selector` | Reads the spec, and fixes the set of hosts |
//! | `assess`, `order` | What a host's drain would meet, and which host is next |
//! | `pending`, `notice` | A host before its turn, and what its tenants are told |
//! | `under_way` | A host from its cordon until all has recovered |

pub(crate) mod assess;
mod notice;
pub(crate) mod order;
mod pending;
mod record;
mod selector;
mod terms;
mod under_way;
mod wait;

use jiff::Timestamp;

pub use self::record::*;
use self::wait::Wait;
use crate::{
    Core, HostId, HostName, InfraName, MaintenanceName,
    clock::{Clock, after},
    command::{Action, HostIntent, SurveyRequest, Target},
    record::{Order, OrderKind},
    view::{Report, Survey},
};

pub const PROGRESSING: &str = "Progressing";
pub const BLOCKED: &str = "Blocked";
pub const COMPLETE: &str = "Complete";

pub(crate) struct Context<'a> {
    pub core: &'a Core,
    pub maintenance: &'a Maintenance,
    pub spec: &'a Spec,
    pub infra: &'a InfraName,
    /// No write of an earlier leader can start a host any more, in any maintenance.
    pub may_start: bool,
    pub clock: &'a Clock,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReleaseRefused {
    #[error("there is no such maintenance")]
    Unknown,
    #[error("it is left alone: {0}")]
    Unreadable(String),
    #[error("{0} is not one of its hosts")]
    NotItsHost(HostName),
    #[error("{0} is {1}, and has not been emptied; skip it to leave it out")]
    NotEmpty(HostName, HostPhase),
}

/// Decides on a maintenance, and returns the surveys to ask for.
pub(crate) fn step(status: &mut Status, cx: &Context) -> Vec<(HostName, SurveyRequest)> {
    let (now, presence) = (cx.clock.now, cx.core.fleet.infra_presence(cx.infra));
    status.started_at.get_or_insert(now);
    // Invariant 11: nothing is decided on a partial view.
    if !presence.synced {
        if cx
            .clock
            .passed(after(presence.since, cx.core.settings.agent_grace))
        {
            status.sum_up(Some(Wait::InfraAway(cx.infra.clone())), now);
        }
        return Vec::new();
    }
    if status.hosts.is_empty() {
        let hosts = cx
            .spec
            .problem()
            .map_or_else(|| cx.core.fleet.hosts_in_view(cx.infra), Err);
        match hosts.and_then(|hosts| cx.spec.select(hosts)) {
            Ok(names) => {
                status.infra = Some(cx.infra.clone());
                status.hosts = names
                    .into_iter()
                    .map(|name| HostStatus {
                        name,
                        ..HostStatus::default()
                    })
                    .collect();
            }
            Err(problem) => {
                status.sum_up(Some(Wait::Invalid(problem)), now);
                return Vec::new();
            }
        }
    }
    for host in &mut status.hosts {
        match &host.released {
            Some(order) if order.action == OrderKind::Cancel && host.phase != HostPhase::Done => {
                let message = format!("{} left it out: {}", order.by, order.reason);
                host.finish("Skipped", message, now);
            }
            _ => under_way::step(host, cx),
        }
    }
    let surveys = pending::step(status, cx);
    status.sum_up(None, now);
    surveys
}

impl Maintenance {
    /// It needs a person.
    pub fn is_blocked(&self) -> bool {
        self.unreadable.is_some() || self.status.condition(BLOCKED).is_some()
    }

    /// The W3C trace ID, which any leader derives alike.
    pub fn trace_id(&self) -> String {
        crate::digest(&[&self.uid], 16)
    }

    /// An order to release a host, or with `Cancel` to leave it out. `Ok(false)` if it changes nothing.
    pub(crate) fn accept(&self, name: &HostName, order: &Order) -> Result<bool, ReleaseRefused> {
        if let Some(why) = &self.unreadable {
            return Err(ReleaseRefused::Unreadable(why.clone()));
        }
        let host = self
            .status
            .host(name)
            .ok_or_else(|| ReleaseRefused::NotItsHost(name.clone()))?;
        match (order.action, host.phase) {
            (_, HostPhase::Done) => Ok(false),
            (OrderKind::Cancel, _) | (_, HostPhase::Empty) => Ok(true),
            (_, HostPhase::Recovering) => Ok(false),
            (_, phase) => Err(ReleaseRefused::NotEmpty(name.clone(), phase)),
        }
    }
}

impl Status {
    /// Sets the conditions from the hosts, or from what keeps the whole maintenance waiting.
    fn sum_up(&mut self, halt: Option<Wait>, now: Timestamp) {
        let count = |is: fn(&HostStatus) -> bool| self.hosts.iter().filter(|it| is(it)).count();
        let (done, all) = (count(|it| it.phase == HostPhase::Done), self.hosts.len());
        let (under_way, skipped) = (
            count(|it| it.phase.is_under_way()),
            count(|it| it.reason == "Skipped"),
        );
        let of_host = |host: &HostStatus| {
            (
                host.reason.clone(),
                format!("{}: {}", host.name, host.message),
            )
        };
        let halt = halt
            .map(|wait| wait.show())
            .map(|(reason, message, _)| (reason, message));
        let alerting = self
            .hosts
            .iter()
            .filter(|it| it.alert)
            .max_by_key(|it| it.phase);
        let blocked = halt.clone().or(alerting.map(of_host));
        let complete = all > 0 && done == all;
        let tally = match skipped {
            0 => format!("{done} of {all} hosts are done"),
            _ => format!(
                "{} of {all} hosts are done, and {skipped} left out",
                done - skipped
            ),
        };
        let next = self
            .hosts
            .iter()
            .filter(|it| it.phase == HostPhase::Pending)
            .min_by_key(|it| it.earliest_start);
        let progress = match (halt, next) {
            (Some(halt), _) => (false, halt),
            _ if under_way > 0 => (
                true,
                (
                    "Rolling".to_owned(),
                    format!("{tally}; under way: {under_way}"),
                ),
            ),
            (None, Some(next)) => (false, of_host(next)),
            (None, None) => (false, (COMPLETE.to_owned(), tally.clone())),
        };
        let unblocked = ("NotBlocked".to_owned(), String::new());
        let completion = (
            if complete { COMPLETE } else { "Incomplete" }.to_owned(),
            tally,
        );
        let conditions = [
            (PROGRESSING, progress),
            (BLOCKED, (blocked.is_some(), blocked.unwrap_or(unblocked))),
            (COMPLETE, (complete, completion)),
        ];
        let conditions = conditions.map(|(name, (holds, (reason, message)))| {
            let status = if holds { "True" } else { "False" }.to_owned();
            let unchanged = self
                .conditions
                .iter()
                .find(|it| it.r#type == name && it.status == status);
            Condition {
                r#type: name.to_owned(),
                last_transition_time: unchanged.map_or(now, |it| it.last_transition_time),
                status,
                reason,
                message,
            }
        });
        self.conditions = conditions.into();
        self.progress = format!("{done}/{all}");
        self.finished_at = complete.then_some(now);
    }
}

impl Context<'_> {
    fn host_id(&self, name: &HostName) -> HostId {
        HostId {
            infra: self.infra.clone(),
            name: name.clone(),
        }
    }

    fn is_emergency(&self) -> bool {
        self.spec.within.is_some()
    }

    /// The latest survey of a host, and the request that it answers.
    fn survey(&self, name: &HostName) -> Option<(&SurveyRequest, &Survey)> {
        let (request, survey) = self.core.maintenances.surveys.get(&self.host_id(name))?;
        Some((request, survey))
    }

    /// The report on the host's command, if `is` picks that command.
    fn report(&self, id: &HostId, is: impl FnOnce(&HostIntent) -> bool) -> Option<&Report> {
        let issued = self.core.outbox.get(&Target::Host(id.clone()))?;
        match &issued.command.action {
            Action::Host(command) if is(&command.intent) => issued.report.as_ref(),
            _ => None,
        }
    }

    fn other_maintenance_on(&self, name: &HostName) -> Option<(&MaintenanceName, HostPhase)> {
        let claims = self.core.maintenances.phases(&self.host_id(name));
        claims
            .filter(|(other, phase)| **other != self.maintenance.name && phase.is_under_way())
            .max_by_key(|(_, phase)| *phase)
    }
}
