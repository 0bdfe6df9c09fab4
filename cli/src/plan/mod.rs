//! `decant plan`: what a drain would do.

mod roll;

use std::time::Duration;

use decant_proto::v1::{Gate, PlanRequest, PlanResponse, PlannedAction, PlannedVm};
use jiff::{SignedDuration, Timestamp};

use crate::{
    args::Plan,
    decider::Decider,
    failure::{Failure, Result},
    screen::{Line, Screen, Table, Tone},
    words,
};

pub async fn run(decider: &Decider, screen: &Screen, args: Plan) -> Result {
    if args.all {
        return roll::run(decider, screen, args).await;
    }
    let in_infra = |host: &String| match &args.fleet.infra {
        Some(infra) if !host.contains('/') => format!("{infra}/{host}"),
        _ => host.clone(),
    };
    let request = PlanRequest {
        hosts: args.hosts.iter().map(in_infra).collect(),
    };
    let plan = decider
        .ask(request, async |mut api, r| api.plan(r).await)
        .await?;
    screen.show("PlanResponse", &plan, || view(&plan, screen))?;
    match plan.blocked {
        true => Err(Failure::No(format!(
            "a drain of {} would be blocked",
            words::list(args.hosts)
        ))),
        false => check_longest(plan.longest, args.within),
    }
}

fn check_longest(longest: Option<prost_types::Duration>, within: Option<Duration>) -> Result {
    let Some(within) = within else { return Ok(()) };
    match longest {
        Some(it) if it.seconds.unsigned_abs() <= within.as_secs() => Ok(()),
        _ => Err(Failure::No(format!(
            "the longest time ({}) is over {}",
            length(longest).unwrap_or("no limit".into()),
            words::length(within.try_into().unwrap_or(SignedDuration::MAX))
        ))),
    }
}

fn longest(longest: Option<prost_types::Duration>) -> String {
    match length(longest) {
        Some(length) => {
            format!("At most {length}, if every migration fails and every window runs out.")
        }
        None => "The worst case has no time limit.".into(),
    }
}

/// The core words a notice or a hold as under way, which in a plan it is not.
fn gate(gate: &Gate, now: Timestamp, screen: &Screen) -> String {
    match (gate.reason.as_str(), words::time(gate.until)) {
        ("Notice", Some(until)) => {
            format!("the tenant's notice, until {}", screen.clock(until, now))
        }
        ("Held", Some(until)) => format!(
            "the tenant's hold, until {} at most",
            screen.clock(until, now)
        ),
        _ => gate.message.clone(),
    }
}

pub fn view(plan: &PlanResponse, screen: &Screen) -> Vec<Line> {
    let mut lines = match plan.vms.is_empty() {
        true => screen.paragraph("None of Decant's VMs would have to leave."),
        false => [
            table(plan, screen),
            vec![Line::default()],
            summary(plan, screen),
        ]
        .concat(),
    };
    if !plan.other_vms.is_empty() {
        let others = words::list(&plan.other_vms);
        lines.extend(
            screen.paragraph(
                Tone::Yellow
                    .of("Not Decant's, and left to KubeVirt: ")
                    .and(others),
            ),
        );
    }
    for it in &plan.unhandled {
        let text = format!("{}: {}. Fix: {}.", words::vm(&it.vm), it.message, it.fix);
        lines.extend(screen.hang(Tone::Red.of("error: "), text));
    }
    lines
}

fn table(plan: &PlanResponse, screen: &Screen) -> Vec<Line> {
    let mut table = Table::new(
        &[
            (
                "INFRA",
                screen.wide || words::differ(plan.vms.iter().map(|vm| &vm.infra)),
            ),
            (
                "HOST",
                screen.wide || words::differ(plan.vms.iter().map(|vm| &vm.host)),
            ),
            ("VM", true),
            ("GUEST", screen.wide),
            ("NODE", screen.wide),
            ("ACTION", true),
            (
                "ROUND",
                screen.wide || plan.vms.iter().any(|vm| vm.round > 0),
            ),
            ("AT MOST", true),
            ("REASON", screen.wide),
        ],
        "WHY",
    );
    for vm in &plan.vms {
        let (action, tone) = action(vm.action());
        let cells = [
            (&vm.infra).into(),
            (&vm.host).into(),
            words::vm(&vm.vm).into(),
            (&vm.guest).into(),
            (&vm.node).into(),
            tone.of(action),
            if vm.round > 0 {
                vm.round.to_string().into()
            } else {
                Line::default()
            },
            length(vm.longest).unwrap_or("no limit".into()).into(),
            (&vm.reason).into(),
        ];
        table.row(cells, notes(vm, words::now(plan.now), screen));
    }
    table.lines(screen)
}

fn notes(vm: &PlannedVm, now: Timestamp, screen: &Screen) -> Vec<Line> {
    let mut notes = vec![Line::from(&vm.message)];
    notes.extend(
        vm.errors
            .iter()
            .map(|error| Tone::Red.of("error: ").and(error)),
    );
    notes.extend(
        vm.warnings
            .iter()
            .map(|warning| Tone::Yellow.of("warning: ").and(warning)),
    );
    let label = |text| match vm.action() {
        PlannedAction::Migrate => Tone::Dim.of(format!("on fallback, {text}: ")),
        _ => Tone::Yellow.of(format!("{text}: ")),
    };
    let ahead = vm.gates.iter().filter(|it| it.message != vm.message);
    notes.extend(ahead.map(|it| label("would wait").and(gate(it, now, screen))));
    notes.extend(
        words::time(vm.earliest_start).map(|it| label("earliest start").and(screen.clock(it, now))),
    );
    if let Some(drain) = &vm.drain {
        notes.extend(
            drain
                .blockers
                .iter()
                .map(|b| label("would wait").and(words::blocker(b))),
        );
        notes.extend(words::losses(drain).map(|lost| label("would lose").and(lost)));
    }
    notes
}

fn summary(plan: &PlanResponse, screen: &Screen) -> Vec<Line> {
    let actions = words::tally(plan.vms.iter().map(|vm| match vm.action() {
        PlannedAction::Blocked => "blocked".into(),
        other => format!("to {}", action(other).0),
    }));
    let total = words::count(plan.vms.len(), "VM");
    let mut lines = screen.paragraph(
        Tone::Bold
            .of(format!("{total}: {actions}. "))
            .and(longest(plan.longest)),
    );
    if plan.vms.iter().any(|vm| vm.round > 1) {
        lines.extend(
            screen.paragraph("Within a guest, each round waits until the one before it is back."),
        );
    }
    lines
}

fn action(action: PlannedAction) -> (&'static str, Tone) {
    match action {
        PlannedAction::Migrate => ("migrate", Tone::Green),
        PlannedAction::Restart => ("restart", Tone::Yellow),
        PlannedAction::Replace => ("replace", Tone::Magenta),
        PlannedAction::Blocked => ("blocked", Tone::Red),
        PlannedAction::Unspecified => ("unknown", Tone::Dim),
    }
}

fn length(duration: Option<prost_types::Duration>) -> Option<String> {
    duration.map(|d| words::length(SignedDuration::from_secs(d.seconds)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::samples::{self, screen, text};

    #[test]
    fn a_plan_names_budgets_losses_rounds_and_the_longest_time() {
        let shown = text(&view(&samples::plan("a host device"), &screen(None)));
        for part in [
            "team-a/web-1  migrate  -      30m",
            "team-a/gpu-1  restart  2      no limit  a host device",
            "on fallback, would wait: pod shop/db-0 is held by PodDisruptionBudget db",
            "  would lose: shop/scratch (no controller), 2 more",
            "2 VMs: 1 to migrate, 1 to restart. The worst case has no time limit.",
            "left to KubeVirt: other/desktop",
        ] {
            assert!(shown.contains(part), "{part}\n{shown}");
        }
    }
}
