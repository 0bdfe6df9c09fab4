//! What both pictures draw: a bar for each phase of each evacuation, and each guest's disruption.

use std::collections::BTreeMap;

use decant_proto::v1::{Evacuation, Phase};
use jiff::{SignedDuration, Timestamp};

use crate::words;

/// The phases that take time, in the legend's order.
const PHASES: [Phase; 6] = [
    Phase::Queued,
    Phase::Submitted,
    Phase::Migrating,
    Phase::Waiting,
    Phase::Draining,
    Phase::Restarting,
];

pub struct Chart {
    pub host: String,
    start: Timestamp,
    length: SignedDuration,
    pub guests: Vec<Guest>,
}

pub struct Guest {
    pub name: String,
    pub rows: Vec<Row>,
    pub disruption: String,
}

pub struct Row {
    pub vm: String,
    pub bars: Vec<Bar>,
    /// The final phase, or the present one.
    pub outcome: Phase,
    pub length: SignedDuration,
}

pub struct Bar {
    pub phase: Phase,
    pub from: Timestamp,
    pub to: Timestamp,
}

impl Chart {
    pub fn of(evacuations: &[Evacuation], now: Timestamp) -> Option<Self> {
        let first = evacuations.iter().map(|e| start(e, now)).min()?;
        let last = evacuations.iter().map(|e| end(e, now)).max()?;
        let mut guests = BTreeMap::<_, Vec<_>>::new();
        for evacuation in evacuations {
            guests
                .entry(&evacuation.guest)
                .or_default()
                .push(evacuation);
        }
        let guests = guests.into_iter().map(|(name, mut evacuations)| {
            evacuations.sort_by_cached_key(|e| (words::vm(&e.vm), start(e, now)));
            let rows: Vec<_> = evacuations.iter().map(|e| Row::of(e, now)).collect();
            Guest {
                name: name.clone(),
                disruption: disruption(&evacuations, &rows),
                rows,
            }
        });
        Some(Self {
            host: evacuations.first()?.host.clone(),
            start: first,
            length: last
                .duration_since(first)
                .max(SignedDuration::from_millis(1)),
            guests: guests.collect(),
        })
    }

    pub fn rows(&self) -> impl Iterator<Item = &Row> {
        self.guests.iter().flat_map(|guest| &guest.rows)
    }

    pub fn title(&self, zone: &jiff::tz::TimeZone) -> String {
        format!(
            "{} in {}, from {}",
            words::count(self.rows().count(), "evacuation"),
            words::length(self.length),
            self.start.to_zoned(zone.clone()).strftime("%F %T %Z")
        )
    }

    /// Where a time lies on the axis, from 0 to 1.
    pub fn share(&self, time: Timestamp) -> f64 {
        time.duration_since(self.start)
            .div_duration_f64(self.length)
            .clamp(0.0, 1.0)
    }

    /// Round times for the axis, with their shares: the start, and `most` others at most.
    pub fn ticks(&self, most: usize) -> Vec<(f64, String)> {
        let round = [
            1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21_600, 43_200,
        ];
        let (seconds, most) = (self.length.as_secs(), most.max(1) as i64);
        let days = (seconds / most / 86_400 + 1) * 86_400;
        let step = round
            .into_iter()
            .find(|step| seconds <= step * most)
            .unwrap_or(days);
        let times = (0..=seconds / step).map(|n| SignedDuration::from_secs(n * step));
        times
            .map(|time| (time.div_duration_f64(self.length), words::length(time)))
            .collect()
    }

    pub fn phases(&self) -> impl Iterator<Item = Phase> {
        let is_drawn = |phase: &Phase| {
            self.rows()
                .flat_map(|row| &row.bars)
                .any(|bar| bar.phase == *phase)
        };
        PHASES.into_iter().filter(is_drawn)
    }
}

impl Row {
    fn of(e: &Evacuation, now: Timestamp) -> Self {
        let mut changes: Vec<_> = e
            .history
            .iter()
            .filter_map(|s| Some((s.phase(), words::time(s.time)?)))
            .collect();
        changes.dedup_by_key(|(phase, _)| *phase);
        let ends = changes
            .iter()
            .skip(1)
            .map(|(_, time)| *time)
            .chain([end(e, now)]);
        let bars = changes.iter().zip(ends).map(|(&(phase, from), to)| Bar {
            phase,
            from,
            to: to.max(from),
        });
        Self {
            vm: e.vm.as_ref().map(|vm| vm.name.clone()).unwrap_or_default(),
            bars: bars
                .filter(|bar| PHASES.contains(&bar.phase) && bar.to > bar.from)
                .collect(),
            outcome: e.phase(),
            length: end(e, now).duration_since(start(e, now)),
        }
    }
}

/// A node is out of service from its cordon until it is back.
fn disruption(evacuations: &[&Evacuation], rows: &[Row]) -> String {
    let is_out = |bar: &&Bar| matches!(bar.phase, Phase::Draining | Phase::Restarting);
    let outcomes = words::tally(
        rows.iter()
            .map(|row| words::phase_name(row.outcome).to_lowercase()),
    );
    let nodes = rows
        .iter()
        .filter(|row| row.bars.iter().any(|bar| is_out(&bar)))
        .count();
    if nodes == 0 {
        return format!("{outcomes}; no node out of service, no pod evicted");
    }
    let out = rows
        .iter()
        .flat_map(|row| &row.bars)
        .filter(is_out)
        .map(|bar| (bar.from, bar.to));
    let time = merged(out.collect(), SignedDuration::ZERO)
        .iter()
        .map(|(from, to)| to.duration_since(*from))
        .sum();
    let drains = || evacuations.iter().filter_map(|e| e.drain.as_ref());
    let evicted: u64 = drains().map(|drain| u64::from(drain.pods_done)).sum();
    let deleted = evacuations.iter().filter(|e| {
        matches!(
            e.phase(),
            Phase::Restarting | Phase::Restarted | Phase::Replaced
        )
    });
    let stopped: u64 = deleted
        .filter_map(|e| e.drain.as_ref())
        .map(|drain| u64::from(drain.pods_left))
        .sum();
    let lost: u64 = drains().map(|drain| u64::from(drain.pods_lost)).sum();
    let extras = [(lost, "lost"), (stopped, "stopped with the VM")]
        .into_iter()
        .filter(|(n, _)| *n > 0);
    let pods = [words::count(evicted, "pod") + " evicted"]
        .into_iter()
        .chain(extras.map(|(n, what)| format!("{n} {what}")));
    format!(
        "{outcomes}; {} out of service, {} in all; {}",
        words::count(nodes, "node"),
        words::length(time),
        words::list(pods)
    )
}

pub fn start(evacuation: &Evacuation, now: Timestamp) -> Timestamp {
    words::time(evacuation.start_time).unwrap_or(now)
}

pub fn end(evacuation: &Evacuation, now: Timestamp) -> Timestamp {
    words::time(evacuation.end_time)
        .unwrap_or(now)
        .max(start(evacuation, now))
}

/// Joins the spans that overlap or are at most `gap` apart.
pub fn merged(
    mut spans: Vec<(Timestamp, Timestamp)>,
    gap: SignedDuration,
) -> Vec<(Timestamp, Timestamp)> {
    spans.sort();
    spans.dedup_by(|next, run| {
        let joins = next.0.duration_since(run.1) <= gap;
        if joins {
            run.1 = run.1.max(next.1);
        }
        joins
    });
    spans
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::samples::{self, at, evacuation};

    #[test]
    fn nodes_that_were_out_together_count_that_time_once() {
        let chart = Chart::of(&samples::history(""), at(500)).unwrap();
        let lines: Vec<_> = chart
            .guests
            .iter()
            .map(|guest| guest.disruption.as_str())
            .collect();
        assert_eq!(
            lines,
            [
                "2 restarted; 2 nodes out of service, 1m40s in all; 4 pods evicted, 3 lost, 1 stopped with the VM",
                "1 migrated; no node out of service, no pod evicted",
            ]
        );
    }

    #[test]
    fn the_axis_has_a_few_round_ticks_at_any_length() {
        for seconds in [0, 1, 59, 3600, 100_000, 40_000_000] {
            let chart =
                Chart::of(&[evacuation("a/b", &[(0, Phase::Waiting)])], at(seconds)).unwrap();
            let ticks = chart.ticks(5);
            assert!(
                (1..=6).contains(&ticks.len()) && ticks.iter().all(|tick| tick.0 <= 1.0),
                "{ticks:?}"
            );
        }
    }
}
