//! `decant plan --all`: a forecast of a maintenance of every host.

use std::collections::BTreeMap;

use decant_proto::v1::{PlanRollRequest, PlanRollResponse, PlannedGuest};

use super::{check_longest, length};
use crate::{
    args::Plan,
    decider::Decider,
    failure::{Failure, Result},
    screen::{Line, Screen, Table, Tone},
    words,
};

/// Beyond this many rows, `-o wide` has the rest.
const MOST_ROWS: usize = 20;

pub async fn run(decider: &Decider, screen: &Screen, args: Plan) -> Result {
    let request = PlanRollRequest {
        infra: args.fleet.infra.unwrap_or_default(),
        max_parallel: args.fleet.max_parallel.unwrap_or_default(),
    };
    let plan = decider
        .ask(request, async |mut api, r| api.plan_roll(r).await)
        .await?;
    screen.show("PlanRollResponse", &plan, || view(&plan, screen))?;
    match plan.blocked_hosts.len() {
        0 => check_longest(plan.longest, args.within),
        count => Err(Failure::No(format!(
            "{} would never start",
            words::count(count, "host")
        ))),
    }
}

fn view(plan: &PlanRollResponse, screen: &Screen) -> Vec<Line> {
    let parts = [
        rounds(plan, screen),
        guests(plan, screen),
        problems(plan, screen),
        summary(plan, screen),
    ];
    let parts: Vec<_> = parts.into_iter().filter(|it| !it.is_empty()).collect();
    parts.join(&Line::default())
}

fn most(screen: &Screen) -> usize {
    if screen.wide { usize::MAX } else { MOST_ROWS }
}

fn more(count: usize, noun: &str, screen: &Screen) -> Option<Line> {
    let left = count.checked_sub(most(screen)).filter(|it| *it > 0)?;
    Some(Tone::Dim.of(format!(
        "… and {}; -o wide shows all",
        words::count(left, &format!("more {noun}"))
    )))
}

fn rounds(plan: &PlanRollResponse, screen: &Screen) -> Vec<Line> {
    let now = words::now(plan.now);
    let mut table = Table::new(
        &[
            ("ROUND", true),
            ("EXPECTED", true),
            ("MIGRATE", true),
            ("RESTART", true),
        ],
        "HOSTS",
    );
    for (index, it) in plan.rounds.iter().enumerate().take(most(screen)) {
        let start = words::time(it.start_time).unwrap_or(now);
        let start = if start > now {
            format!("in {}", words::length(start.duration_since(now)))
        } else {
            "now".to_owned()
        };
        let cells = [
            (index + 1).to_string(),
            start,
            it.migrations.to_string(),
            it.restarts.to_string(),
        ];
        let twice = Tone::Dim.of(if it.moves_twice {
            " (these VMs move twice)"
        } else {
            ""
        });
        table.row(
            cells.map(Line::from),
            [Line::from(words::list(&it.hosts)).and(twice)],
        );
    }
    let lines = if plan.rounds.is_empty() {
        Vec::new()
    } else {
        table.lines(screen)
    };
    lines
        .into_iter()
        .chain(more(plan.rounds.len(), "round", screen))
        .collect()
}

fn guests(plan: &PlanRollResponse, screen: &Screen) -> Vec<Line> {
    let mut guests: Vec<_> = plan.guests.iter().collect();
    guests.sort_by_key(|it| std::cmp::Reverse((it.blocked, it.restart + it.replace)));
    let mut table = Table::new(
        &[
            ("GUEST", true),
            ("MIGRATE", true),
            ("RESTART", true),
            ("REPLACE", true),
            ("BLOCKED", true),
        ],
        "",
    );
    for PlannedGuest {
        guest,
        migrate,
        restart,
        replace,
        blocked,
    } in guests.iter().take(most(screen))
    {
        let count = |count: &u32, tone: Tone| {
            if *count > 0 {
                tone.of(count.to_string())
            } else {
                Line::default()
            }
        };
        let cells = [
            guest.into(),
            count(migrate, Tone::Green),
            count(restart, Tone::Yellow),
            count(replace, Tone::Magenta),
            count(blocked, Tone::Red),
        ];
        table.row(cells, []);
    }
    let lines = if guests.is_empty() {
        Vec::new()
    } else {
        table.lines(screen)
    };
    lines
        .into_iter()
        .chain(more(guests.len(), "guest", screen))
        .collect()
}

/// VMs that stand at the same gate share a line.
fn problems(plan: &PlanRollResponse, screen: &Screen) -> Vec<Line> {
    let mut gates = BTreeMap::<_, Vec<_>>::new();
    for it in &plan.gates {
        let gate = it.gate.clone().unwrap_or_default();
        let vm = format!("{} on {}", words::vm(&it.vm), it.host);
        gates
            .entry((
                !gate.blocks,
                super::gate(&gate, words::now(plan.now), screen),
            ))
            .or_default()
            .push(vm);
    }
    let count = gates.len();
    let gates = gates
        .into_iter()
        .take(most(screen))
        .flat_map(|((passes, text), mut vms)| {
            let lead = if passes {
                Tone::Yellow.of("waits:   ")
            } else {
                Tone::Red.of("blocked: ")
            };
            if !screen.wide && vms.len() > 3 {
                let rest = vms.split_off(2).len();
                vms.push(format!("{rest} more"));
            }
            screen.hang(lead, format!("{}: {text}", words::list(vms)))
        });
    let warnings = plan
        .warnings
        .iter()
        .take(most(screen))
        .flat_map(|it| screen.hang(Tone::Yellow.of("warning: "), it));
    gates
        .chain(more(count, "gate", screen))
        .chain(warnings)
        .chain(more(plan.warnings.len(), "warning", screen))
        .collect()
}

fn summary(plan: &PlanRollResponse, screen: &Screen) -> Vec<Line> {
    let hosts: usize = plan.rounds.iter().map(|it| it.hosts.len()).sum();
    let show = |duration| length(duration).unwrap_or_default();
    let rounds = format!(
        "{} in {}, up to {} at a time. ",
        words::count(hosts, "host"),
        words::count(plan.rounds.len(), "round"),
        plan.max_parallel
    );
    let forecast = format!(
        "Forecast: about {}, if a migration takes {}, a restart {} and the work on a host {}. {}",
        show(plan.expected),
        show(plan.per_migration),
        show(plan.per_restart),
        show(plan.per_host),
        super::longest(plan.longest)
    );
    let mut lines = screen.paragraph(Tone::Bold.of(rounds).and(forecast));
    if !plan.blocked_hosts.is_empty() {
        lines.extend(
            screen.paragraph(
                Tone::Red
                    .of("Would never start: ")
                    .and(words::list(&plan.blocked_hosts)),
            ),
        );
    }
    lines
}
