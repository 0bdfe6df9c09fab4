//! `decant plan`: what a drain would do.

use decant_proto::v1::{PlanRequest, PlanResponse, PlannedAction, PlannedVm};
use jiff::SignedDuration;

use crate::{
    decider::Decider,
    failure::{Failure, Result},
    screen::{Line, Screen, Table, Tone},
    words,
};

pub async fn run(decider: &Decider, screen: &Screen, hosts: Vec<String>) -> Result {
    let request = PlanRequest {
        hosts: hosts.clone(),
    };
    let plan = decider
        .ask(request, async |mut api, r| api.plan(r).await)
        .await?;
    screen.show("PlanResponse", &plan, || view(&plan, screen))?;
    match plan.blocked {
        true => Err(Failure::No(format!(
            "a drain of {} would be blocked",
            words::list(hosts)
        ))),
        false => Ok(()),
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
        table.row(cells, notes(vm));
    }
    table.lines(screen)
}

fn notes(vm: &PlannedVm) -> Vec<Line> {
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
    if let Some(drain) = &vm.drain {
        let label = |text| match vm.action() {
            PlannedAction::Migrate => Tone::Dim.of(format!("on fallback, {text}: ")),
            _ => Tone::Yellow.of(format!("{text}: ")),
        };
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
    let longest = match length(plan.longest) {
        Some(length) => {
            format!("At most {length}, if every migration fails and every window runs out.")
        }
        None => "The worst case has no time limit.".into(),
    };
    let total = words::count(plan.vms.len(), "VM");
    let mut lines = screen.paragraph(Tone::Bold.of(format!("{total}: {actions}. ")).and(longest));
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
