//! A host from its cordon until it and its guests have recovered.

use decant_guards::{BlockerCause, fault};
use jiff::Timestamp;

use super::{Context, Emergency, HostPhase, HostStatus, Until, assess::USUAL_RESTART, wait::Wait};
use crate::{
    HostId,
    clock::after,
    command::HostIntent,
    record::{Phase, Reason, Record},
    report::advice,
    view::{Host, Report, Unhandled},
};

/// A phase that it enters runs at once, until one says what it waits for.
pub(super) fn step(status: &mut HostStatus, cx: &Context) {
    let (id, now) = (cx.host_id(&status.name), cx.clock.now);
    let host = cx.core.fleet.host(&id);
    loop {
        let (wait, since) = match status.phase {
            HostPhase::Evacuating => (evacuating(status, &id, host, cx), status.started_at),
            HostPhase::Empty => (empty(status, &id, host, cx), status.empty_at),
            HostPhase::Recovering => (recovering(status, &id, host, cx), status.back_at),
            HostPhase::Pending | HostPhase::Done => return,
        };
        let Some(mut wait) = wait else { continue };
        // Evacuations have deadlines of their own, and a release comes when the work is done.
        let has_limit = match &wait {
            Wait::AwaitingRelease => false,
            Wait::VmsLeft { .. }
                if cx
                    .core
                    .host(&id)
                    .evacuations
                    .iter()
                    .any(|it| it.status.phase != Phase::Restarting) =>
            {
                false
            }
            wait => !wait.show().2,
        };
        if has_limit
            && cx
                .clock
                .passed(after(since.unwrap_or(now), cx.core.settings.host_timeout))
        {
            wait = Wait::Overdue(wait.into());
        }
        return status.say(&wait);
    }
}

pub(super) fn begin(status: &mut HostStatus, host: &Host, cx: &Context) {
    status.phase = HostPhase::Evacuating;
    status.started_at = Some(cx.clock.now);
    status.earliest_start = None;
    status.ran_vms = host.runs_vms() == Some(true);
    step(status, cx);
}

/// Each of these returns `None` once it has changed the phase.
fn evacuating(
    status: &mut HostStatus,
    id: &HostId,
    host: Option<&Host>,
    cx: &Context,
) -> Option<Wait> {
    let now = cx.clock.now;
    // A limit that is set or changed during the turn counts from then.
    let limit = cx.spec.time_limit().ok().flatten();
    status
        .emergency
        .take_if(|it| Some(it.deadline.duration_since(it.since)) != limit);
    status.emergency = status.emergency.or(limit.map(|limit| Emergency {
        since: now,
        deadline: after(now, limit),
    }));

    let Some(host) = host else {
        return Some(Wait::NotFound);
    };
    let report = cx.report(id, |intent| *intent == HostIntent::Drain);
    if let Some(report) = report.filter(|it| it.outcome == crate::view::Outcome::Refused) {
        return Some(Wait::Refused(report.message.clone()));
    }
    let wait = match vms_left(id, cx) {
        Some(wait) if !fault!("host-empty-with-vms") => wait,
        _ if host.cordoned && report.is_some_and(Report::is_done) => {
            status.phase = HostPhase::Empty;
            status.empty_at = Some(now);
            status.boot_id = host.boot_id.clone();
            status.notice = None;
            return None;
        }
        _ => pods_left(report),
    };
    let Some(Emergency { deadline, .. }) = status.emergency else {
        return Some(wait);
    };
    let cause = obstacle(id, deadline, cx).or_else(|| {
        let (_, message, alert) = wait.show();
        (alert || cx.clock.passed(deadline)).then_some(message)
    });
    Some(cause.map_or(wait, |cause| Wait::DeadlineAtRisk { deadline, cause }))
}

fn vms_left(id: &HostId, cx: &Context) -> Option<Wait> {
    let evacuations = cx.core.host(id).evacuations;
    let left = cx.core.fleet.running_on(id).map(|(vm_id, vm)| {
        let record = evacuations.iter().find(|it| it.spec.vm() == *vm_id);
        let (state, alert) = match (record, Unhandled::of(vm), vm.lack_of_room()) {
            (Some(it), ..) => (
                it.status.message.clone(),
                it.status.alert
                    || it.status.reason == Reason::Observing
                    || is_behind_an_alert(it, cx),
            ),
            (None, Some(Unhandled::KilledUndrained) | None, None) => {
                ("it is being evicted".to_owned(), false)
            }
            (None, Some(Unhandled::KilledUndrained) | None, Some(lack)) => (lack.clone(), true),
            (None, Some(unhandled), _) => (unhandled.message().to_owned(), true),
        };
        (vm_id, state, alert)
    });
    let left: Vec<_> = left.collect();
    let (vm, state, alert) = left.iter().min_by_key(|(.., alert)| !alert)?.clone();
    Some(Wait::VmsLeft {
        count: left.len(),
        vm: vm.clone(),
        state,
        alert,
    })
}

/// It waits for a slot whose holder needs a person, or the uncordon of another host.
fn is_behind_an_alert(record: &Record, cx: &Context) -> bool {
    let mut holders = cx.core.cache.holders(&record.spec.guest);
    matches!(record.status.reason, Reason::Budget | Reason::Quorum)
        && holders
            .any(|it| it.record.status.alert || it.record.status.reason == Reason::AwaitingHost)
}

fn pods_left(report: Option<&Report>) -> Wait {
    let Some(report) = report else {
        return Wait::Cordoning;
    };
    let progress = report.drain.clone().unwrap_or_default();
    let mut blockers = progress.blockers.iter();
    Wait::PodsLeft(
        match blockers.find(|it| it.cause.parse() != Ok(BlockerCause::Terminating)) {
            _ if report.is_failing() => format!("its drain is failing: {}", report.message),
            Some(it) => format!(
                "pods left: {}; {} is blocked: {}",
                progress.pods_left, it.pod, it.message
            ),
            None if progress.pods_left > 0 => format!("pods left: {}", progress.pods_left),
            None if progress.volumes_left > 0 => {
                format!("volumes still attached: {}", progress.volumes_left)
            }
            None => return Wait::Cordoning,
        },
    )
}

/// What an emergency does not override and cannot outwait, with the order that would.
fn obstacle(id: &HostId, deadline: Timestamp, cx: &Context) -> Option<String> {
    let evacuations = cx.core.host(id).evacuations;
    let undeleted = |it: &&&Record| it.status.phase != Phase::Restarting || it.status.delete_held;
    let waits_for_slot = |it: &&Record| matches!(it.status.reason, Reason::Budget | Reason::Quorum);
    let record = evacuations.iter().filter(undeleted).find(|it| {
        let rounds = || {
            let line = evacuations
                .iter()
                .filter(|other| other.spec.guest == it.spec.guest && waits_for_slot(other));
            i32::try_from(line.count().div_ceil(cx.core.budget_of(&it.spec.guest))).unwrap_or(1)
        };
        it.status.alert
            || matches!(it.status.reason, Reason::Paused | Reason::Observing)
            || (waits_for_slot(it)
                && (it.status.deadline() > Some(deadline)
                    || cx.clock.passed(after(deadline, -USUAL_RESTART * rounds()))))
    })?;
    let order = advice::override_option(record).map_or(String::new(), |it| format!(". {it}"));
    Some(format!(
        "{}: {}{order}",
        record.spec.vm(),
        record.status.message
    ))
}

fn empty(status: &mut HostStatus, id: &HostId, host: Option<&Host>, cx: &Context) -> Option<Wait> {
    let rebooted = host.is_some_and(|it| !it.boot_id.is_empty() && it.boot_id != status.boot_id);
    if status.released.is_some()
        || (cx.spec.until == Until::Reboot && (rebooted || fault!("reboot-not-awaited")))
    {
        status.phase = HostPhase::Recovering;
        status.back_at = Some(cx.clock.now);
        return None;
    }
    // Someone has uncordoned it for a moment, or a VM tolerates the cordon.
    if cx.core.fleet.running_on(id).next().is_some() && !fault!("host-empty-with-vms") {
        status.phase = HostPhase::Evacuating;
        return None;
    }
    if let Some(report) = cx.report(id, |_| true).filter(|it| it.is_failing()) {
        return Some(Wait::Refused(report.message.clone()));
    }
    Some(match (cx.spec.until, host) {
        (Until::Released, _) => Wait::AwaitingRelease,
        (Until::Reboot, None) => Wait::NotFound,
        (Until::Reboot, Some(host)) if host.down => Wait::AwaitingReady,
        (Until::Reboot, Some(_)) => Wait::AwaitingReboot,
    })
}

fn recovering(
    status: &mut HostStatus,
    id: &HostId,
    host: Option<&Host>,
    cx: &Context,
) -> Option<Wait> {
    let Some(host) = host else {
        return Some(Wait::NotFound);
    };
    if host.down && !fault!("down-host-frees-its-place") {
        return Some(Wait::AwaitingReady);
    }
    if host
        .mark
        .iter()
        .any(|it| it.maintenance == cx.maintenance.name && (it.cordoned || it.signalled))
    {
        let failing = cx.report(id, |_| true).filter(|it| it.is_failing());
        return Some(failing.map_or(Wait::Uncordoning, |it| Wait::Refused(it.message.clone())));
    }
    if status.ran_vms && host.runs_vms() != Some(true) {
        return Some(Wait::AwaitingKubeVirt);
    }
    let evacuations = cx.core.host(id).evacuations;
    let away = evacuations
        .iter()
        .filter(|it| it.status.phase == Phase::Restarting);
    if let Some(it) = away.min_by_key(|it| !it.status.alert) {
        let (state, alert) = (it.status.message.clone(), it.status.alert);
        return Some(Wait::AwaitingGuest {
            vm: it.spec.vm(),
            state,
            alert,
        });
    }
    status.finish(
        "Recovered",
        "it and its guests have recovered".to_owned(),
        cx.clock.now,
    );
    None
}

impl HostStatus {
    pub(super) fn finish(&mut self, reason: &str, message: String, now: Timestamp) {
        self.phase = HostPhase::Done;
        self.finished_at = Some(now);
        self.reason = reason.to_owned();
        self.message = message;
        self.alert = false;
        self.earliest_start = None;
        self.notice = None;
    }

    /// What is to be true of a host that is under way. `None` once nothing of ours is to be left.
    pub(crate) fn intent(&self, host: &Host, has_vms: bool) -> Option<HostIntent> {
        match self.phase {
            HostPhase::Evacuating => Some(HostIntent::Drain),
            // The label goes at once, and the phase follows when it is stored.
            HostPhase::Empty if has_vms && !fault!("host-empty-with-vms") => {
                Some(HostIntent::Cordon)
            }
            HostPhase::Empty => Some(HostIntent::Signal {
                boot_id: self.boot_id.clone(),
            }),
            HostPhase::Recovering if host.down && host.cordoned => Some(HostIntent::Cordon),
            HostPhase::Pending | HostPhase::Recovering | HostPhase::Done => None,
        }
    }
}
