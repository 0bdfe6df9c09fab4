//! How a maintenance is shown.

use std::collections::BTreeMap;

use decant_proto::v1::{HostPhase, ListMaintenancesResponse, Maintenance, MaintenanceHost};
use jiff::Timestamp;

use crate::{
    screen::{Line, Screen, Table, Tone},
    words,
};

pub fn all(answer: &ListMaintenancesResponse, screen: &Screen) -> Vec<Line> {
    let screen = Screen {
        height: None,
        ..screen.clone()
    };
    fitted(Vec::new(), answer, &screen)
}

/// Goes below `lines`. A complete maintenance gets one line beside others. Hosts that are done, and then
/// those that wait, are folded until it fits the terminal.
pub fn fitted(lines: Vec<Line>, answer: &ListMaintenancesResponse, screen: &Screen) -> Vec<Line> {
    if answer.maintenances.is_empty() {
        return [lines, screen.paragraph("There is no maintenance.")].concat();
    }
    let now = words::now(answer.now);
    let folds: [&[HostPhase]; 3] = [
        &[],
        &[HostPhase::Done],
        &[HostPhase::Done, HostPhase::Pending],
    ];
    let mut picture = Vec::new();
    for folded in folds {
        let parts = answer.maintenances.iter().map(|it| match it.end_time {
            Some(_) if answer.maintenances.len() > 1 => screen.paragraph(headline(it)),
            _ => [
                screen.paragraph(headline(it)),
                hosts(it, folded, now, screen),
            ]
            .concat(),
        });
        picture = [
            lines.clone(),
            parts.collect::<Vec<_>>().join(&Line::default()),
        ]
        .concat();
        if screen.height.is_none_or(|height| picture.len() < height) {
            break;
        }
    }
    picture
}

/// A line for each maintenance that is not complete, and one for each host that is under way or alerts.
pub fn brief(answer: &ListMaintenancesResponse, screen: &Screen) -> Vec<Line> {
    let active = answer
        .maintenances
        .iter()
        .filter(|it| it.end_time.is_none());
    let lines = active.flat_map(|it| {
        let shown = it
            .hosts
            .iter()
            .filter(|it| it.alert || !matches!(it.phase(), HostPhase::Pending | HostPhase::Done));
        let hosts = shown.take(4).map(|it| {
            Line::from(format!("  {}  ", it.name))
                .and(phase(it).padded(12))
                .and(detail(it))
        });
        [headline(it)].into_iter().chain(hosts)
    });
    lines
        .map(|line| line.cut(screen.width.unwrap_or(usize::MAX)))
        .collect()
}

/// A line for each host whose phase or reason has changed.
pub fn changes(
    before: &ListMaintenancesResponse,
    after: &ListMaintenancesResponse,
    screen: &Screen,
) -> Vec<Line> {
    let hosts = |all: &ListMaintenancesResponse| -> BTreeMap<_, _> {
        let of = |it: &Maintenance| {
            it.hosts
                .iter()
                .map(|host| ((it.name.clone(), host.name.clone()), host.clone()))
                .collect::<Vec<_>>()
        };
        all.maintenances.iter().flat_map(of).collect()
    };
    let (known, now) = (hosts(before), words::now(after.now));
    let changed = hosts(after).into_iter().filter(|(key, it)| {
        known
            .get(key)
            .is_none_or(|old| (old.phase, &old.reason) != (it.phase, &it.reason))
    });
    let line = |((name, host), it): ((String, String), MaintenanceHost)| {
        Line::from(format!("{}  {name}  {host}  ", screen.clock(now, now)))
            .and(phase(&it).padded(12))
            .and(detail(&it))
    };
    let summaries = after
        .maintenances
        .iter()
        .filter(|it| it.end_time.is_some() || it.hosts.is_empty());
    changed.map(line).chain(summaries.map(headline)).collect()
}

fn headline(it: &Maintenance) -> Line {
    let spec = it.spec.clone().unwrap_or_default();
    let done = it
        .hosts
        .iter()
        .filter(|it| it.phase() == HostPhase::Done)
        .count();
    let state = match (it.blocked, it.end_time) {
        (_, Some(_)) => Tone::Green.of(format!("complete: {}", it.message)),
        _ if it.hosts.is_empty() || it.reason == "InfraAway" => Tone::Red.of(&it.message),
        (blocked, None) => {
            let paused = if spec.paused { ", paused" } else { "" };
            let alert = Tone::Red.of(if blocked { ", needs a person" } else { "" });
            Line::from(format!(
                "{done} of {} done{paused}",
                words::count(it.hosts.len(), "host")
            ))
            .and(alert)
        }
    };
    let emergency = if spec.within.is_empty() {
        String::new()
    } else {
        format!("; emergency, within {}", spec.within)
    };
    Tone::Bold
        .of(&it.name)
        .and(format!(" ({}{emergency}): ", spec.reason))
        .and(state)
}

fn hosts(it: &Maintenance, folded: &[HostPhase], now: Timestamp, screen: &Screen) -> Vec<Line> {
    let rank = |it: &&MaintenanceHost| match it.phase() {
        _ if it.alert => 0,
        HostPhase::Pending => 2,
        HostPhase::Done => 3,
        _ => 1,
    };
    let (mut shown, rest): (Vec<_>, Vec<_>) = it
        .hosts
        .iter()
        .partition(|it| it.alert || !folded.contains(&it.phase()));
    shown.sort_by_key(rank);
    let mut table = Table::new(
        &[
            ("HOST", true),
            ("PHASE", true),
            ("VMS", true),
            ("TIME", true),
            ("REASON", screen.wide),
        ],
        "DETAIL",
    );
    for it in &shown {
        let cells = [
            (&it.name).into(),
            phase(it),
            it.vm_count.to_string().into(),
            time(it, now, screen).into(),
            (&it.reason).into(),
        ];
        table.row(cells, [detail(it)]);
    }
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for it in &rest {
        groups
            .entry((rank(it), phase_name(it).0, &it.reason))
            .or_default()
            .push(&it.name);
    }
    let folds = groups.into_iter().map(|((_, phase, reason), names)| {
        let lead = Line::from(format!(
            "{} {} ({reason}): ",
            names.len(),
            phase.to_lowercase()
        ));
        lead.and(Tone::Dim.of(words::list(names)))
            .cut(screen.width.unwrap_or(usize::MAX))
    });
    let table = if shown.is_empty() {
        Vec::new()
    } else {
        table.lines(screen)
    };
    table.into_iter().chain(folds).collect()
}

fn time(it: &MaintenanceHost, now: Timestamp, screen: &Screen) -> String {
    let (start, deadline) = (words::time(it.start_time), words::time(it.deadline));
    match (it.phase(), start, deadline, words::time(it.earliest_start)) {
        (HostPhase::Evacuating, _, Some(end), _) if end >= now => {
            format!("{} left", words::length(end.duration_since(now)))
        }
        (HostPhase::Evacuating, _, Some(end), _) => {
            format!("{} late", words::length(now.duration_since(end)))
        }
        (_, Some(start), ..) => words::length(
            words::time(it.end_time)
                .unwrap_or(now)
                .duration_since(start),
        ),
        (.., Some(earliest)) => format!("from {}", screen.clock(earliest, now)),
        _ => String::new(),
    }
}

fn phase_name(it: &MaintenanceHost) -> (&'static str, Tone) {
    match it.phase() {
        HostPhase::Pending => ("Pending", Tone::Dim),
        HostPhase::Evacuating => ("Evacuating", Tone::Yellow),
        HostPhase::Empty => ("Empty", Tone::Magenta),
        HostPhase::Recovering => ("Recovering", Tone::Yellow),
        HostPhase::Done => ("Done", Tone::Green),
        HostPhase::Unspecified => ("Unknown", Tone::Dim),
    }
}

fn phase(it: &MaintenanceHost) -> Line {
    let (name, tone) = phase_name(it);
    tone.of(name)
}

fn detail(it: &MaintenanceHost) -> Line {
    match it.alert {
        true => Tone::Red.of("ALERT ").and(&it.message),
        false => Line::from(&it.message),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::samples::{screen, text};

    #[test]
    fn forty_hosts_fit_a_small_terminal_with_the_alert_on_top() {
        let host = |n: usize| {
            let (phase, reason) = match n {
                0..12 => (HostPhase::Done, "Recovered"),
                12..16 => (HostPhase::Evacuating, "VmsLeft"),
                _ => (HostPhase::Pending, "MaxParallel"),
            };
            MaintenanceHost {
                name: format!("host-{n:02}"),
                phase: phase.into(),
                reason: reason.to_owned(),
                message: "a message that is too long to stand beside its row in one line"
                    .to_owned(),
                alert: n == 39,
                ..MaintenanceHost::default()
            }
        };
        let maintenance = Maintenance {
            name: "kernel".to_owned(),
            hosts: (0..40).map(host).collect(),
            ..Maintenance::default()
        };
        let answer = ListMaintenancesResponse {
            maintenances: vec![maintenance],
            now: None,
        };
        let lines = fitted(
            Vec::new(),
            &answer,
            &Screen {
                height: Some(24),
                ..screen(Some(80))
            },
        );
        let shown = text(&lines);
        assert!(
            lines.len() < 24 && lines.iter().all(|it| it.width() <= 80),
            "{shown}"
        );
        assert!(lines[2].render(false).starts_with("host-39"), "{shown}");
        for part in [
            "12 of 40 hosts done",
            "23 pending (MaxParallel): host-16",
            "12 done",
        ] {
            assert!(shown.contains(part), "{part}\n{shown}");
        }
    }
}
