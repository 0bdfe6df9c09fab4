//! The hosts that await their turn: what holds each back, and which one starts.

use std::collections::BTreeSet;

use decant_guards::fault;
use jiff::SignedDuration;

use super::{
    Context, HostPhase, HostStatus, Status, Until, assess::Assessment, notice, order, under_way,
    wait::Wait,
};
use crate::{
    HostId, HostName,
    clock::after,
    command::{HostIntent, SurveyRequest},
    evacuation::outlook::{Gate, GateKind},
    record::Reason,
    view::Host,
};

/// A host starts only on a survey that is younger than this.
const FRESH: SignedDuration = SignedDuration::from_secs(10);
const RESURVEY_PER_HOST: SignedDuration = SignedDuration::from_millis(100);

/// The hosts that are out of service, of which a survey must know.
struct Outage {
    out: BTreeSet<HostName>,
    evacuating: Vec<HostName>,
    /// How many hosts of any kind take no pods. Every maintenance counts the same.
    unavailable: usize,
}

/// Returns the surveys to ask for.
pub(super) fn step(status: &mut Status, cx: &Context) -> Vec<(HostName, SurveyRequest)> {
    let outage = Outage::of(status, cx);
    let request = SurveyRequest {
        beside: outage.evacuating.clone(),
        hosts_out: outage.unavailable,
        asked_at: cx.clock.now,
    };
    let resurvey = cx.core.settings.resurvey
        + RESURVEY_PER_HOST * i32::try_from(status.hosts.len()).unwrap_or(0);
    let is_younger = |name: &HostName, age| {
        cx.survey(name).is_some_and(|(asked, _)| {
            (&asked.beside, asked.hosts_out) == (&request.beside, request.hosts_out)
                && !cx.clock.passed(after(asked.asked_at, age))
        })
    };
    let halt = halt(cx);
    let (mut ask, mut ready, mut unsurveyed) = (Vec::new(), Vec::new(), false);
    for (index, host) in status.hosts.iter_mut().enumerate() {
        if host.phase != HostPhase::Pending {
            continue;
        }
        let assessment = assess(host, cx);
        notice::update(host, &assessment, cx);
        assessment
            .next_change()
            .into_iter()
            .for_each(|time| cx.clock.wake_at(time));
        host.earliest_start = None;
        let mut wait = fault_of(&assessment.host, cx);
        if cx.survey(&host.name).is_none() {
            ask.push(host.name.clone());
            unsurveyed |= wait.is_none();
            wait = wait.or(Some(Wait::Surveying));
        }
        if !cx.is_emergency() {
            let not_before = cx.spec.not_before.filter(|time| !cx.clock.passed(*time));
            let start =
                not_before.and_then(|time| assessment.find_start(cx.core, time, cx.clock.now));
            host.earliest_start = start.or(assessment.earliest_start);
            wait = wait.or_else(|| gate_of(&assessment));
        }
        // Only a new survey shows that room has come, or that a disk is back.
        if matches!(&wait, Some(Wait::Gate(_, gate, _)) if gate.blocks())
            && !is_younger(&host.name, resurvey)
        {
            ask.push(host.name.clone());
        }
        match (wait, &halt) {
            (Some(wait), _) if wait.show().2 => host.say(&wait),
            (_, Some(wait)) => host.say(wait),
            (Some(wait), None) => host.say(&wait),
            (None, None) => ready.push((index, assessment)),
        }
    }

    let under_way: Vec<_> = status
        .hosts
        .iter()
        .filter(|it| it.phase.is_under_way())
        .cloned()
        .collect();
    let busy: Vec<_> = under_way.iter().map(|it| assess(it, cx)).collect();
    let busy: Vec<_> = busy.iter().collect();
    let places = cx.spec.places(status.hosts.len()).unwrap_or(0);
    let will_return = |it: &HostStatus| {
        !it.alert && (it.phase, cx.spec.until) != (HostPhase::Empty, Until::Released)
    };
    ready.sort_by(|(_, one), (_, other)| order::cost(one).cmp(&order::cost(other)));
    // One host starts at a time, and the rest stand behind it.
    let mut in_line = unsurveyed || !cx.may_start;
    // The least that a host needs which awaits done hosts. Only a smaller one is worth a survey.
    let mut too_large = u128::MAX;
    for (index, assessment) in &ready {
        let host = &mut status.hosts[*index];
        let out = outage.out.len() - usize::from(outage.out.contains(&host.name));
        let needs_place = !outage.out.contains(&host.name);
        let wait = if (under_way.len() >= places || (needs_place && out >= places))
            && !fault!("max-parallel-ignored")
        {
            let others = outage
                .out
                .iter()
                .filter(|name| under_way.iter().all(|it| it.name != **name));
            let others: Vec<_> = others.cloned().collect();
            let is_rolled = |name| cx.other_maintenance_on(name).is_some();
            let stuck =
                under_way.is_empty() && (cx.is_emergency() || !others.iter().any(is_rolled));
            Wait::MaxParallel {
                out,
                places,
                others,
                stuck,
            }
        } else if let Some((guest, with)) =
            order::rival(assessment, &busy).filter(|_| !cx.is_emergency())
        {
            Wait::Competing {
                guest: guest.clone(),
                with: with.clone(),
            }
        } else if in_line {
            Wait::InLine
        } else if order::need(assessment) >= too_large {
            Wait::AwaitingDoneHosts
        } else {
            let moves_twice = cx.survey(&host.name).is_some_and(|(_, it)| it.moves_twice);
            let holds_on = moves_twice && under_way.iter().any(will_return) && !cx.is_emergency();
            let current = is_younger(&host.name, if holds_on { resurvey } else { FRESH });
            ask.extend((!current).then(|| host.name.clone()));
            if holds_on {
                too_large = order::need(assessment);
            } else {
                in_line = true;
            }
            match cx.core.fleet.host(&assessment.host) {
                _ if holds_on => Wait::AwaitingDoneHosts,
                Some(view) if current => {
                    under_way::begin(host, view, cx);
                    continue;
                }
                _ => Wait::Surveying,
            }
        };
        host.say(&wait);
    }
    ask.into_iter()
        .map(|name| (name, request.clone()))
        .collect()
}

fn assess(host: &HostStatus, cx: &Context) -> Assessment {
    let survey = cx.survey(&host.name).map(|(_, survey)| survey);
    Assessment::of(
        cx.core,
        cx.host_id(&host.name),
        survey,
        host.notice.as_ref(),
        cx.clock.now,
    )
}

/// What keeps every host from starting.
fn halt(cx: &Context) -> Option<Wait> {
    if let Some(problem) = cx.spec.problem() {
        return Some(Wait::Invalid(problem));
    }
    if cx.spec.paused && !fault!("maintenance-pause-ignored") {
        return Some(Wait::Paused);
    }
    if let Some(order) = cx.core.pause(cx.infra) {
        return Some(Wait::InfraPaused(order.clone()));
    }
    cx.spec
        .not_before
        .filter(|time| !cx.clock.passed(*time))
        .map(Wait::NotBefore)
}

/// What even an emergency cannot pass.
fn fault_of(id: &HostId, cx: &Context) -> Option<Wait> {
    let Some(host) = cx.core.fleet.host(id) else {
        return Some(Wait::NotFound);
    };
    // An emergency joins a drain that is under way, and one reboot then serves both.
    let other = cx.other_maintenance_on(&id.name);
    if let Some((name, _)) =
        other.filter(|(_, phase)| !cx.is_emergency() || *phase != HostPhase::Evacuating)
    {
        return Some(Wait::InAnother(name.clone()));
    }
    let steering = cx.report(id, |intent| matches!(intent, HostIntent::Await { .. }));
    match steering.filter(|it| it.is_failing()) {
        _ if host.boot_id.is_empty() => Some(Wait::Unsupported),
        Some(report) => Some(Wait::Refused(report.message.clone())),
        None => host.down.then_some(Wait::HostDown),
    }
}

/// The gate at which its drain would stand, cordoned.
fn gate_of(host: &Assessment) -> Option<Wait> {
    if fault!("roll-ignores-gates") {
        return None;
    }
    let gates = host
        .gates()
        .filter(|(_, gate)| gate.kind != GateKind::Stall);
    let worst = gates
        .clone()
        .max_by_key(|(_, gate)| (gate.kind, gate.until));
    let Some((vm, gate)) = worst else {
        let (until, vm) = (
            host.earliest_start?,
            host.vms.iter().find(|it| it.restarts())?,
        );
        let message =
            format!("the restart schedules and freezes leave time for this host from {until:.0}");
        let gate = Gate::timed(Reason::Schedule, message, until);
        return Some(Wait::Gate(vm.vm.clone(), gate, Vec::new()));
    };
    let more: BTreeSet<_> = gates
        .map(|(_, it)| it.reason.clone())
        .filter(|it| *it != gate.reason)
        .collect();
    Some(Wait::Gate(
        vm.clone(),
        gate.clone(),
        more.into_iter().collect(),
    ))
}

impl Outage {
    /// Outside the maintenance, only hosts for VMs count.
    fn of(status: &Status, cx: &Context) -> Self {
        let fleet = &cx.core.fleet;
        let counts = |name: &HostName, host: &Host| {
            status.host(name).is_some()
                || host.runs_vms().is_some()
                || fleet.vms_by_host.has(&cx.host_id(name))
        };
        let hosts = fleet
            .infras
            .get(cx.infra)
            .into_iter()
            .flat_map(|it| &it.hosts);
        let all_unavailable = hosts
            .clone()
            .filter(|(_, host)| host.is_unavailable())
            .count();
        let unavailable = hosts.filter(|(name, host)| {
            host.is_unavailable() && counts(name, host) && !fault!("others-take-no-place")
        });
        let own = status.hosts.iter().map(|it| (&it.name, it.phase));
        let under_way = own.chain(
            cx.core
                .maintenances
                .under_way(cx.infra, &cx.maintenance.name),
        );
        let under_way: Vec<_> = under_way
            .filter(|(_, phase)| phase.is_under_way())
            .collect();
        let evacuating = under_way
            .iter()
            .filter(|(_, phase)| *phase == HostPhase::Evacuating);
        let evacuating: BTreeSet<_> = evacuating.map(|(name, _)| (*name).clone()).collect();
        Self {
            out: under_way
                .iter()
                .map(|(name, _)| *name)
                .chain(unavailable.map(|(name, _)| name))
                .cloned()
                .collect(),
            evacuating: evacuating.into_iter().collect(),
            unavailable: all_unavailable,
        }
    }
}
