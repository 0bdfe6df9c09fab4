//! Evacuations and plans, as operators get them.

use decant_core::{
    Core, Gate, VmId,
    plan::{Planned, PlannedAction},
    record::{Blocker, DrainProgress, Order, Phase, Record},
};
use decant_proto::{timestamp, v1 as pb};
use jiff::{SignedDuration, Timestamp};

pub fn text(value: Option<&impl ToString>) -> String {
    value.map(ToString::to_string).unwrap_or_default()
}

pub fn count(count: usize) -> u32 {
    count.try_into().unwrap_or(u32::MAX)
}

/// To the second: a plan's own steps take milliseconds that mean nothing.
pub fn duration(span: SignedDuration) -> prost_types::Duration {
    prost_types::Duration {
        seconds: span
            .saturating_add(SignedDuration::from_millis(500))
            .as_secs(),
        nanos: 0,
    }
}

pub fn vm_name(id: &VmId) -> pb::VmName {
    pb::VmName {
        namespace: id.namespace.to_string(),
        name: id.name.to_string(),
    }
}

pub fn gate(gate: &Gate) -> pb::Gate {
    pb::Gate {
        reason: gate.reason.clone(),
        message: gate.message.clone(),
        until: gate.until.map(timestamp),
        blocks: gate.blocks(),
    }
}

fn phase(phase: Phase) -> i32 {
    match phase {
        Phase::Queued => pb::Phase::Queued,
        Phase::Submitted => pb::Phase::Submitted,
        Phase::Migrating => pb::Phase::Migrating,
        Phase::Waiting => pb::Phase::Waiting,
        Phase::Draining => pb::Phase::Draining,
        Phase::Restarting => pb::Phase::Restarting,
        Phase::Migrated => pb::Phase::Migrated,
        Phase::Restarted => pb::Phase::Restarted,
        Phase::Replaced => pb::Phase::Replaced,
        Phase::Cancelled => pb::Phase::Cancelled,
        Phase::Gone => pb::Phase::Gone,
    }
    .into()
}

pub fn evacuation(core: &Core, record: &Record, now: Timestamp) -> pb::Evacuation {
    let Record { id, spec, status } = record;
    let advice = core.advice(record);
    let outlook = core.outlook(record, now);
    let overridden = status.emergency.iter().flat_map(|it| &it.overridden);
    let history = status.history.iter().map(|step| pb::Step {
        time: Some(timestamp(step.at)),
        phase: phase(step.phase),
        reason: step.reason.to_string(),
        message: step.message.clone(),
    });
    pb::Evacuation {
        name: id.to_string(),
        infra: spec.infra.to_string(),
        host: spec.host.to_string(),
        guest: spec.guest.to_string(),
        vm: Some(vm_name(&spec.vm())),
        vmi_uid: spec.vmi.uid.to_string(),
        phase: phase(status.phase),
        reason: status.reason.to_string(),
        message: status.message.clone(),
        deadline: status.deadline().map(timestamp),
        alert: status.alert,
        next: advice.next.to_owned(),
        advice: advice.options,
        start_time: Some(timestamp(status.started_at)),
        phase_time: Some(timestamp(status.phase_since)),
        end_time: status.finished_at.map(timestamp),
        node: text(status.node.as_ref().map(|node| &node.name)),
        fallback: status.fallback.as_ref().map(|fallback| pb::Fallback {
            cause: fallback.cause.to_string(),
            message: fallback.message.clone(),
            time: Some(timestamp(fallback.at)),
        }),
        drain: status.drain.as_ref().map(progress),
        earliest_start: outlook
            .earliest_start
            .or(status.earliest_start)
            .map(timestamp),
        history: history.collect(),
        orders: status.orders.iter().map(order).collect(),
        trace_id: record.trace_id(),
        warning: text(status.warning.as_ref()),
        impact: Some(impact(record)),
        policies: status.policies.clone(),
        maintenance: text(status.maintenance.as_ref()),
        overridden: overridden.map(ToString::to_string).collect(),
        gates: outlook.gates.iter().map(gate).collect(),
        failing_calls: core.failing_calls_of(record),
    }
}

fn impact(record: &Record) -> pb::Impact {
    let intervals = record.out_of_service().into_iter();
    let intervals = intervals.map(|(start, end)| pb::Interval {
        start_time: Some(timestamp(start)),
        end_time: end.map(timestamp),
    });
    pb::Impact {
        out_of_service: intervals.collect(),
        vm_stopped: record.stopped_vm(),
        pods_stopped: record.pods_stopped(),
    }
}

pub fn retention(core: &Core) -> pb::Retention {
    pb::Retention {
        oldest_end_time: core.records_since().map(timestamp),
        max_age: Some(duration(core.settings().retention)),
        max_count: count(core.settings().retention_count),
    }
}

pub fn order(order: &Order) -> pb::Order {
    pb::Order {
        action: order.action.to_string(),
        by: order.by.clone(),
        reason: order.reason.clone(),
        time: Some(timestamp(order.at)),
    }
}

pub fn progress(drain: &DrainProgress) -> pb::DrainProgress {
    let blocker = |blocker: Blocker| pb::Blocker {
        pod: blocker.pod,
        pdb: blocker.pdb,
        cause: blocker.cause,
        message: blocker.message,
        since: blocker.since.map(timestamp),
    };
    pb::DrainProgress {
        pods_done: drain.pods_done,
        pods_left: drain.pods_left,
        volumes_left: drain.volumes_left,
        blockers: drain.blockers.iter().cloned().map(blocker).collect(),
        pods_forced: drain.pods_forced,
        forced: drain.forced.iter().cloned().map(blocker).collect(),
        pods_lost: drain.pods_lost,
        lost: drain
            .lost
            .iter()
            .cloned()
            .map(|lost| pb::LostPod {
                pod: lost.pod,
                cause: lost.cause,
            })
            .collect(),
    }
}

pub fn planned(planned: Planned) -> pb::PlannedVm {
    let subject = planned.subject;
    let action = match planned.action {
        PlannedAction::Migrate => pb::PlannedAction::Migrate,
        PlannedAction::Restart => pb::PlannedAction::Restart,
        PlannedAction::Replace => pb::PlannedAction::Replace,
        PlannedAction::Blocked => pb::PlannedAction::Blocked,
    };
    pb::PlannedVm {
        infra: subject.host.infra.to_string(),
        host: subject.host.name.to_string(),
        guest: subject.guest.to_string(),
        vm: Some(vm_name(&subject.vm)),
        node: text(subject.node.as_ref()),
        action: action.into(),
        reason: planned.reason,
        message: planned.message,
        round: planned.round,
        longest: planned.longest.map(duration),
        drain: subject.drain.as_ref().ok().map(progress),
        warnings: planned.warnings,
        errors: planned.errors,
        gates: planned.outlook.gates.iter().map(gate).collect(),
        earliest_start: planned.outlook.earliest_start.map(timestamp),
    }
}
