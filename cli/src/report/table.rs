//! The report for people: a row for each guest and, for one guest, a row for each evacuation.

use decant_proto::v1::{Evacuation, Phase};
use jiff::Timestamp;

use super::{Report, Summary};
use crate::{
    impact::{self, Impact},
    screen::{Line, Screen, Table, Tone},
    words,
};

pub fn view(report: &Report, screen: &Screen) -> Vec<Line> {
    let ends = [(" since", report.since), (" before", report.before)].into_iter();
    let ends = ends.filter_map(|(word, time)| Some(format!("{word} {}", date(time?, screen))));
    let of = report.guest.as_ref().map(|guest| format!(" of {guest}"));
    let title = format!(
        "{}{}{}.",
        words::count(report.evacuations.len(), "evacuation"),
        of.unwrap_or_default(),
        ends.collect::<Vec<_>>().join(" and"),
    );
    let mut sections = vec![screen.paragraph(title)];
    if !report.evacuations.is_empty() {
        sections.push(guests(&report.summaries(), screen));
        if report.guest.is_some() {
            sections.push(evacuations(report, screen));
        }
    }
    sections.push(screen.paragraph(Tone::Dim.of(report.reach(screen))));
    sections.join(&Line::default())
}

pub fn date(time: Timestamp, screen: &Screen) -> String {
    let local = time.to_zoned(screen.zone.clone());
    local.strftime("%F %R %Z").to_string()
}

fn guests(summaries: &[Summary], screen: &Screen) -> Vec<Line> {
    let replaced = summaries.iter().any(|it| it.count(Phase::Replaced) > 0);
    let columns = [
        ("GUEST", true),
        ("MIGRATED", true),
        ("RESTARTED", true),
        ("REPLACED", replaced),
        ("OUT OF SERVICE", true),
        ("FORCED PODS", true),
    ];
    let mut table = Table::new(&columns, "WHY");
    for it in summaries {
        let count = |phase| Line::from(it.count(phase).to_string());
        let forced = it.impact.pods_forced;
        let tone = if forced > 0 {
            Tone::Yellow
        } else {
            Tone::Plain
        };
        let causes = it.evacuations.iter().filter_map(|e| e.fallback.as_ref());
        let causes = words::tally(causes.map(|fallback| fallback.cause.clone()));
        let others = [
            (
                it.impact.pods_stopped as usize,
                "pod",
                "stopped with the VM",
            ),
            (it.impact.undrained, "node", "stopped without a drain"),
            (it.count(Phase::Cancelled), "evacuation", "cancelled"),
            (it.count(Phase::Gone), "VM", "removed by someone else"),
            (it.under_way(), "evacuation", "under way"),
        ];
        let others = others.into_iter().filter(|(n, ..)| *n > 0);
        let others = others.map(|(n, noun, what)| format!("{} {what}", words::count(n, noun)));
        let why = [causes].into_iter().chain(others);
        let why: Vec<_> = why.filter(|part| !part.is_empty()).collect();
        table.row(
            [
                it.guest.into(),
                count(Phase::Migrated),
                count(Phase::Restarted),
                count(Phase::Replaced),
                it.impact.out_of_service().into(),
                tone.of(forced.to_string()),
            ],
            [why.join("; ").into()],
        );
    }
    table.lines(screen)
}

fn evacuations(report: &Report, screen: &Screen) -> Vec<Line> {
    let columns = ["STARTED", "VM", "HOST", "OUTCOME", "OUT OF SERVICE"].map(|it| (it, true));
    let mut table = Table::new(&columns, "WHY");
    for e in &report.evacuations {
        let started = words::time(e.start_time).unwrap_or(report.now);
        let started = started.to_zoned(screen.zone.clone()).strftime("%F %R");
        table.row(
            [
                started.to_string().into(),
                e.vm.as_ref().map_or("", |vm| &vm.name).into(),
                (&e.host).into(),
                words::phase(e.phase()),
                Impact::of(&[e], report.now).out_of_service().into(),
            ],
            why(e),
        );
    }
    table.lines(screen)
}

fn why(e: &Evacuation) -> Vec<Line> {
    let cause = e.fallback.iter().map(|it| Line::from(&it.message));
    let mut lines: Vec<_> = cause.collect();
    if !e.maintenance.is_empty() {
        lines.push(format!("maintenance {}", e.maintenance).into());
    }
    if !matches!(
        e.phase(),
        Phase::Migrated | Phase::Restarted | Phase::Replaced
    ) {
        lines.push((&e.message).into());
    }
    let forces = e.orders.iter().filter(|it| it.action.starts_with("Force"));
    lines.extend(forces.map(|it| format!("forced {}", words::order(it)).into()));
    let harm = impact::harm(e).into_iter();
    lines.extend(harm.map(|(label, text)| Tone::Yellow.of(label).and(" ").and(text)));
    lines
}
