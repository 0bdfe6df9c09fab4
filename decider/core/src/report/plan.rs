//! What a drain would do, found by letting a copy of the core do it to a make-believe world.
//!
//! It runs twice. In the likely run everything that can work does so at once, which gives each
//! VM's action and the order. In the slowest run every migration fails and every window is used up.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};

use super::dry_run::{DryRun, Pace};
use crate::{
    Core, GuestId, HostId, NodeName, Outlook, VmId,
    clock::Clock,
    evacuation::outlook::{Gate, GateKind},
    record::{DrainProgress, Method, Phase, Reason, Record},
    view::{Preflight, Room},
};

/// A VM that would have to leave.
#[derive(Clone, Debug)]
pub struct Subject {
    pub vm: VmId,
    pub host: HostId,
    pub guest: GuestId,
    pub node: Option<NodeName>,
    /// The caller fills in these two by asking the agents.
    pub preflight: Result<Preflight, String>,
    pub drain: Result<DrainProgress, String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PlannedAction {
    #[default]
    Migrate,
    Restart,
    Replace,
    Blocked,
}

#[derive(Debug)]
pub struct Planned {
    pub subject: Subject,
    pub action: PlannedAction,
    pub reason: String,
    pub message: String,
    /// Restarts of one guest with the same round go together. 0 if it is not restarted.
    pub round: u32,
    /// `None` if the slowest run has no end.
    pub longest: Option<SignedDuration>,
    /// What lies before its restart. For a VM that migrates, the times that a restart would wait for.
    pub outlook: Outlook,
    pub warnings: Vec<String>,
    pub errors: Vec<String>,
}

impl Core {
    /// Decant's VMs on `hosts`.
    pub fn subjects(&self, hosts: &BTreeSet<HostId>) -> Vec<Subject> {
        let on_hosts = hosts
            .iter()
            .flat_map(|host| self.host(host).vms.into_iter().map(move |id| (host, id)));
        on_hosts
            .filter_map(|(host, id)| {
                let vm = self.fleet.vms.get(id)?;
                let guest = vm.guest.clone()?;
                let nodes = self
                    .fleet
                    .synced_guest(&guest)
                    .filter(|it| it.members.contains_key(id));
                let node = nodes.and_then(|it| Some(it.node_of(id)?.0.clone()));
                let no_node = if nodes.is_some() {
                    "no single node of the guest fits the VM"
                } else {
                    "the guest's agent is away or out of its reach"
                };
                let preflight = Err("the infra actuator was not asked".to_owned());
                Some(Subject {
                    vm: id.clone(),
                    host: host.clone(),
                    guest,
                    node,
                    preflight,
                    drain: Err(no_node.to_owned()),
                })
            })
            .collect()
    }

    /// The subjects in the order in which they would leave.
    pub fn plan(self, subjects: Vec<Subject>, now: Timestamp) -> Vec<Planned> {
        let slowest = DryRun::run(self.clone(), &subjects, Pace::Slowest, now);
        let likely = DryRun::run(self.clone(), &subjects, Pace::Likely, now);
        let rounds = rounds(
            subjects
                .iter()
                .filter_map(|subject| likely.record(&subject.vm)),
        );
        let mut plan: Vec<_> = subjects
            .into_iter()
            .map(|subject| {
                let record = likely.record(&subject.vm);
                let (action, reason, message) =
                    action(record, likely.left_at(&subject.vm).is_some());
                let (mut warnings, errors) = checks(&subject, action);
                warnings.extend(record.and_then(|record| record.status.warning.clone()));
                let round = rounds.get(&subject.vm).copied().unwrap_or(0);
                let longest = slowest
                    .left_at(&subject.vm)
                    .map(|left| left.duration_since(now));
                if self.fleet.synced_guest(&subject.guest).is_none() && action == PlannedAction::Migrate {
                    warnings.push("its guest's agent is away, so if its migration fails it is restarted undrained".to_owned());
                }
                Planned {
                    outlook: self.planned_outlook(&subject, action, slowest.record(&subject.vm), now),
                    subject,
                    action,
                    reason,
                    message,
                    round,
                    longest,
                    warnings,
                    errors,
                }
            })
            .collect();
        plan.sort_by_cached_key(|Planned { subject, .. }| {
            (
                likely.left_at(&subject.vm).unwrap_or(Timestamp::MAX),
                subject.vm.clone(),
            )
        });
        plan
    }

    fn planned_outlook(
        &self,
        subject: &Subject,
        action: PlannedAction,
        slowest: Option<&Record>,
        now: Timestamp,
    ) -> Outlook {
        let (id, preflight) = (&subject.vm, subject.preflight.as_ref().ok());
        let waiting = self
            .records_of(id)
            .find(|it| it.status.phase == Phase::Waiting);
        let notice = self
            .maintenances
            .of_host(&subject.host)
            .find_map(|(_, it)| it.notice.as_ref());
        let supposed = || {
            self.suppose(
                id,
                self.fleet.vm(id)?,
                preflight,
                notice,
                true,
                &Clock::new(now),
            )
        };
        let mut outlook = waiting
            .map(|it| self.outlook(it, now))
            .or_else(supposed)
            .unwrap_or_default();
        outlook
            .gates
            .retain(|it| it.kind == GateKind::Timed || action != PlannedAction::Migrate);
        // The longest time may run into a freeze that a start today would not.
        let history = slowest.map_or(&[][..], |it| &it.status.history);
        let late = history
            .windows(2)
            .find(|it| it[0].reason == Reason::Schedule);
        let named = outlook
            .gates
            .iter()
            .any(|it| it.reason == Reason::Schedule.to_string());
        if let Some([met, next]) = late.filter(|_| !named) {
            outlook.gates.push(Gate::timed(
                met.reason,
                format!("at the slowest, {}", met.message),
                next.at,
            ));
        }
        outlook
    }
}

fn action(record: Option<&Record>, left: bool) -> (PlannedAction, String, String) {
    let Some(status) = record.map(|record| &record.status) else {
        return if left {
            (
                PlannedAction::Restart,
                "Terminating".to_owned(),
                "the VMI is already shutting down".to_owned(),
            )
        } else {
            (
                PlannedAction::Blocked,
                "InfraAway".to_owned(),
                "the view of its infra cluster is not complete".to_owned(),
            )
        };
    };
    match (&status.fallback, &status.restart) {
        _ if !left => (
            PlannedAction::Blocked,
            status.reason.to_string(),
            status.message.clone(),
        ),
        (Some(fallback), Some(restart)) => {
            let action = if restart.method == Method::Replace {
                PlannedAction::Replace
            } else {
                PlannedAction::Restart
            };
            let first = status
                .detached
                .as_ref()
                .map_or("", |_| "; its successor is made first");
            (
                action,
                fallback.cause.to_string(),
                format!("{}{first}", fallback.message),
            )
        }
        _ => (
            PlannedAction::Migrate,
            "Migratable".to_owned(),
            "the VMI can live-migrate".to_owned(),
        ),
    }
}

/// The warnings and the errors about the way out and the way back.
fn checks(subject: &Subject, action: PlannedAction) -> (Vec<String>, Vec<String>) {
    let (mut warnings, mut errors) = (Vec::new(), Vec::new());
    match &subject.preflight {
        Err(cause) => warnings.push(format!("the way back was not checked: {cause}")),
        Ok(preflight) => {
            let pinned = preflight
                .pinned
                .as_ref()
                .map(|cause| format!("it comes back only once its host is uncordoned: {cause}"));
            // Where room is checked, the verdict on it says the same and more.
            let no_other_host = match (&preflight.room, &preflight.no_other_host) {
                (Room::Unchecked(_), Some(cause)) => {
                    Some(format!("no other schedulable host allows it: {cause}"))
                }
                _ => None,
            };
            warnings.extend(pinned.or(no_other_host));
            if let (Room::Unchecked(why), PlannedAction::Migrate) = (&preflight.room, action)
                && !why.is_empty()
            {
                warnings.push(format!("room on other hosts is unchecked: {why}"));
            }
            if let (Some(cause), PlannedAction::Restart) = (&preflight.needs_new_machine, action) {
                warnings.push(format!("its node may not rejoin after a restart: {cause}"));
            }
            for problem in &preflight.disk_problems {
                match action {
                    PlannedAction::Migrate if problem.on_restart => {
                        warnings.push(format!("if its migration fails: {}", problem.message))
                    }
                    PlannedAction::Replace => errors.push(problem.message.clone()),
                    PlannedAction::Restart | PlannedAction::Blocked if problem.on_restart => {
                        errors.push(problem.message.clone())
                    }
                    _ => {}
                }
            }
        }
    }
    match (&subject.drain, action) {
        (Err(cause), PlannedAction::Restart | PlannedAction::Replace) => warnings.push(format!(
            "it would go undrained when its drain window ends: {cause}"
        )),
        (Ok(drain), PlannedAction::Restart | PlannedAction::Replace)
            if !drain.blockers.is_empty() =>
        {
            warnings.push("unless their PodDisruptionBudgets make room, blocked pods are deleted when the drain window ends".to_owned());
        }
        _ => {}
    }
    (warnings, errors)
}

/// A restart's round is one more than that of the latest of its guest that had ended before it began.
fn rounds<'a>(records: impl Iterator<Item = &'a Record>) -> BTreeMap<VmId, u32> {
    let mut events = Vec::new();
    for record in records.filter(|it| it.status.phase != Phase::Draining) {
        if let Some(began) = record
            .status
            .history
            .iter()
            .find(|it| it.phase.holds_slot())
        {
            events.push((began.at, true, record));
            events.extend(
                record
                    .status
                    .finished_at
                    .map(|ended| (ended, false, record)),
            );
        }
    }
    events.sort_by_key(|(at, begins, _)| (*at, *begins));
    let (mut rounds, mut ended) = (BTreeMap::new(), BTreeMap::new());
    for (_, begins, Record { spec, .. }) in events {
        let latest: &mut u32 = ended.entry(&spec.guest).or_default();
        if begins {
            rounds.insert(spec.vm(), *latest + 1);
        } else {
            *latest = rounds.get(&spec.vm()).copied().unwrap_or(0).max(*latest);
        }
    }
    rounds
}
