//! What both pictures draw: a bar for each phase of each evacuation, and each guest's disruption.

use std::collections::BTreeMap;

use decant_proto::v1::{Evacuation, Phase};
use jiff::{SignedDuration, Timestamp};

use crate::{impact::Impact, words};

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
    /// The host, or the guest if its VMs were on several.
    pub subject: String,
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
                disruption: disruption(&evacuations, now),
                rows,
            }
        });
        Some(Self {
            subject: if words::differ(evacuations.iter().map(|e| &e.host)) {
                evacuations.first()?.guest.clone()
            } else {
                evacuations.first()?.host.clone()
            },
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

fn disruption(evacuations: &[&Evacuation], now: Timestamp) -> String {
    let outcomes = evacuations.iter().map(|e| words::phase_name(e.phase()));
    let outcomes = words::tally(outcomes.map(|word| word.to_lowercase()));
    // A decider of release 0.1 does not say.
    if evacuations.iter().any(|e| e.impact.is_none()) {
        return outcomes;
    }
    format!("{outcomes}; {}", Impact::of(evacuations, now).sentence())
}

pub fn start(evacuation: &Evacuation, now: Timestamp) -> Timestamp {
    words::time(evacuation.start_time).unwrap_or(now)
}

pub fn end(evacuation: &Evacuation, now: Timestamp) -> Timestamp {
    words::time(evacuation.end_time)
        .unwrap_or(now)
        .max(start(evacuation, now))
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
    fn a_node_that_was_out_twice_counts_once() {
        let restart = |at| {
            let phases = [(at, Phase::Restarting), (at + 10, Phase::Restarted)];
            evacuation("a/b", &phases)
        };
        let chart = Chart::of(&[restart(0), restart(100)], at(500)).unwrap();
        let said = &chart.guests[0].disruption;
        assert!(said.contains("1 node out of service, 20s in all"), "{said}");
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
