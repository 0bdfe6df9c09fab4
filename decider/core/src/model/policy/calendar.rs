//! Weekly schedules and dated freezes: when a drain may begin.
//!
//! Times of day are wall-clock times in their zone. One that a daylight-saving change skips moves
//! forward by the change; of one that occurs twice, the first counts.

use jiff::{
    Timestamp, ToSpan,
    civil::{Date, DateTime, Time, Weekday},
    tz::TimeZone,
};

use super::spec::{FreezeSpec, ScheduleSpec};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Schedule {
    days: Vec<Weekday>,
    start: Time,
    end: Time,
    zone: TimeZone,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Freeze {
    pub(crate) from: Timestamp,
    to: Timestamp,
    pub reason: Option<String>,
}

impl Schedule {
    pub(super) fn parse(spec: &ScheduleSpec) -> Result<Self, String> {
        let days = match &spec.days {
            None => Weekday::Monday.cycle_forward().take(7).collect(),
            Some(days) if days.is_empty() => {
                return Err("days is empty: name one, or leave it out".to_owned());
            }
            Some(days) => days
                .iter()
                .map(|day| weekday(day))
                .collect::<Result<_, _>>()?,
        };
        let end = if spec.end == "24:00" {
            Time::midnight()
        } else {
            time_of_day(&spec.end)?
        };
        Ok(Self {
            days,
            start: time_of_day(&spec.start)?,
            end,
            zone: zone(spec.time_zone.as_deref())?,
        })
    }

    /// The first moment from `time` on at which it is open.
    fn next_open(&self, time: Timestamp) -> Option<Timestamp> {
        let at = |date: Date, time: Time| self.zone.to_timestamp(date.to_datetime(time)).ok();
        // Yesterday's may still be open, and a change of clocks can swallow next week's.
        let yesterday = self.zone.to_datetime(time).date().yesterday().ok()?;
        yesterday
            .series(1.day())
            .take(16)
            .filter(|date| self.days.contains(&date.weekday()))
            .find_map(|date| {
                let last_day = if self.end > self.start {
                    date
                } else {
                    date.tomorrow().ok()?
                };
                let opens = at(date, self.start)?.max(time);
                (opens < at(last_day, self.end)?).then_some(opens)
            })
    }
}

impl Freeze {
    pub(super) fn parse(spec: &FreezeSpec) -> Result<Self, String> {
        let zone = zone(spec.time_zone.as_deref())?;
        let (from, to) = (moment(&spec.from, &zone, 0)?, moment(&spec.to, &zone, 1)?);
        if to <= from {
            return Err(format!(
                "it ends ({}) before it begins ({})",
                spec.to, spec.from
            ));
        }
        Ok(Self {
            from,
            to,
            reason: spec.reason.clone(),
        })
    }

    pub(crate) fn covers(&self, time: Timestamp) -> bool {
        (self.from..self.to).contains(&time)
    }
}

/// The first moment from `time` on that is inside a schedule, if there are any, and in no freeze.
pub(super) fn earliest(
    schedules: &[Schedule],
    freezes: &[Freeze],
    mut time: Timestamp,
) -> Timestamp {
    // Each round but the last leaves a freeze behind.
    loop {
        if !schedules.is_empty() {
            time = schedules
                .iter()
                .filter_map(|schedule| schedule.next_open(time))
                .min()
                .unwrap_or(Timestamp::MAX);
        }
        match freezes.iter().find(|freeze| freeze.covers(time)) {
            Some(freeze) => time = freeze.to,
            None => return time,
        }
    }
}

fn zone(name: Option<&str>) -> Result<TimeZone, String> {
    name.map_or(Ok(TimeZone::UTC), |name| {
        TimeZone::get(name)
            .ok()
            .filter(|zone| !zone.is_unknown())
            .ok_or_else(|| {
                format!("{name:?} is not a time zone: write an IANA name, such as Europe/Berlin")
            })
    })
}

fn weekday(text: &str) -> Result<Weekday, String> {
    Weekday::Monday
        .cycle_forward()
        .take(7)
        .find(|day| {
            let name = format!("{day:?}");
            text.eq_ignore_ascii_case(&name) || text.eq_ignore_ascii_case(&name[..3])
        })
        .ok_or_else(|| format!("{text:?} is not a day: write Mon, Tue, Wed, Thu, Fri, Sat or Sun"))
}

fn time_of_day(text: &str) -> Result<Time, String> {
    Time::strptime("%H:%M", text).map_err(|_| format!("{text:?} is not a time of day: write HH:MM"))
}

/// Reads a date or a time. A date alone stands for the midnight `days` after its beginning.
fn moment(text: &str, zone: &TimeZone, days: i32) -> Result<Timestamp, String> {
    let local = || {
        let days = if text.contains(['T', 't', ' ']) {
            0
        } else {
            days
        };
        zone.to_timestamp(text.parse::<DateTime>()?.checked_add(days.days())?)
    };
    text.parse()
        .or_else(|_| local())
        .map_err(|_| format!("{text:?} is not a date: write 2026-12-24 or 2026-12-24T18:00"))
}
