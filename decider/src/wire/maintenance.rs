//! Maintenances and their forecasts, to and from operators.

use decant_core::{
    Core, HostId, InfraName,
    maintenance::{BLOCKED, HostPhase, HostStatus, Maintenance, PROGRESSING, Spec, Until},
    roll::RollPlan,
};
use decant_proto::{timestamp, v1 as pb};
use jiff::Timestamp;

use super::outbound::{self, count, duration, text};

/// More than anyone reads, and far from the size limit of a message.
const MOST_GATES: usize = 500;

/// Host names are left to the caller, who knows the hosts.
pub fn read_spec(spec: &pb::MaintenanceSpec) -> Result<Spec, String> {
    fn given(text: &str) -> Option<&str> {
        Some(text.trim()).filter(|it| !it.is_empty())
    }
    let reason = given(&spec.reason).ok_or("a maintenance needs a reason, which tenants see")?;
    let max_parallel = given(&spec.max_parallel).map(Into::into);
    let spec = Spec {
        reason: reason.to_owned(),
        hosts: (!spec.hosts.is_empty()).then(|| spec.hosts.iter().map(Into::into).collect()),
        host_selector: given(&spec.host_selector).map(str::parse).transpose()?,
        infra: given(&spec.infra).map(Into::into),
        max_parallel,
        not_before: spec.not_before.and_then(decant_proto::time),
        within: given(&spec.within).map(Into::into),
        until: if spec.until_released {
            Until::Released
        } else {
            Until::Reboot
        },
        paused: spec.paused,
    };
    spec.problem().map_or(Ok(spec), Err)
}

pub fn maintenance(core: &Core, it: &Maintenance) -> pb::Maintenance {
    let (spec, status) = (&it.spec, &it.status);
    let infra = status
        .infra
        .as_ref()
        .or(spec.infra.as_ref())
        .unwrap_or(&core.settings().home_infra);
    let progress = status.conditions.iter().find(|it| it.r#type == PROGRESSING);
    let (reason, message) = match (&it.unreadable, status.condition(BLOCKED).or(progress)) {
        (Some(why), _) => ("Unreadable".to_owned(), format!("it is left alone: {why}")),
        (None, Some(condition)) => (condition.reason.clone(), condition.message.clone()),
        (None, None) => (
            "New".to_owned(),
            "the decider has stored nothing of it yet".to_owned(),
        ),
    };
    pb::Maintenance {
        name: it.name.to_string(),
        spec: Some(pb::MaintenanceSpec {
            reason: spec.reason.clone(),
            hosts: spec
                .hosts
                .iter()
                .flatten()
                .map(ToString::to_string)
                .collect(),
            host_selector: text(spec.host_selector.as_ref()),
            infra: infra.to_string(),
            max_parallel: text(spec.max_parallel.as_ref().map(|it| &it.0)),
            not_before: spec.not_before.map(timestamp),
            within: text(spec.within.as_ref().map(|it| &it.0)),
            until_released: spec.until == Until::Released,
            paused: spec.paused,
        }),
        hosts: status
            .hosts
            .iter()
            .map(|it| host(core, infra, it))
            .collect(),
        reason,
        message,
        blocked: it.is_blocked(),
        start_time: status.started_at.map(timestamp),
        end_time: status.finished_at.map(timestamp),
        trace_id: it.trace_id(),
    }
}

fn host(core: &Core, infra: &InfraName, it: &HostStatus) -> pb::MaintenanceHost {
    let phase = match it.phase {
        HostPhase::Pending => pb::HostPhase::Pending,
        HostPhase::Evacuating => pb::HostPhase::Evacuating,
        HostPhase::Empty => pb::HostPhase::Empty,
        HostPhase::Recovering => pb::HostPhase::Recovering,
        HostPhase::Done => pb::HostPhase::Done,
    };
    let on_it = core.host(&HostId {
        infra: infra.clone(),
        name: it.name.clone(),
    });
    pb::MaintenanceHost {
        name: it.name.to_string(),
        phase: phase.into(),
        reason: it.reason.clone(),
        message: it.message.clone(),
        alert: it.alert,
        earliest_start: it.earliest_start.map(timestamp),
        start_time: it.started_at.map(timestamp),
        empty_time: it.empty_at.map(timestamp),
        end_time: it.finished_at.map(timestamp),
        deadline: it.emergency.map(|it| timestamp(it.deadline)),
        vm_count: count(on_it.vms.len() + on_it.other_vms.len()),
    }
}

pub fn roll_plan(infra: &InfraName, mut plan: RollPlan, now: Timestamp) -> pb::PlanRollResponse {
    let names = |hosts: &[_]| {
        hosts
            .iter()
            .map(|it: &decant_core::HostName| it.to_string())
            .collect()
    };
    let rounds = plan.rounds.iter().map(|it| pb::PlannedRound {
        hosts: names(&it.hosts),
        start_time: Some(timestamp(it.start)),
        migrations: count(it.migrations),
        restarts: count(it.restarts),
        moves_twice: it.moves_twice,
    });
    let guests = plan.guests.iter().map(|(guest, it)| pb::PlannedGuest {
        guest: guest.to_string(),
        migrate: count(it.migrate),
        restart: count(it.restart),
        replace: count(it.replace),
        blocked: count(it.blocked),
    });
    plan.gates.sort_by_key(|(.., gate)| !gate.blocks());
    let gates = plan
        .gates
        .iter()
        .take(MOST_GATES)
        .map(|(host, vm, gate)| pb::PlannedGate {
            host: host.to_string(),
            vm: Some(outbound::vm_name(vm)),
            gate: Some(outbound::gate(gate)),
        });
    pb::PlanRollResponse {
        infra: infra.to_string(),
        max_parallel: count(plan.places),
        rounds: rounds.collect(),
        blocked_hosts: names(&plan.blocked),
        guests: guests.collect(),
        gates: gates.collect(),
        expected: Some(duration(plan.expected)),
        longest: plan.longest.map(duration),
        per_migration: Some(duration(plan.pace.migration)),
        per_restart: Some(duration(plan.pace.restart)),
        per_host: Some(duration(plan.pace.host_work)),
        now: Some(timestamp(now)),
        warnings: plan.warnings,
    }
}
