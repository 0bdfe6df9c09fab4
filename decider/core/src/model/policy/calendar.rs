//! Weekly schedules and dated freezes: when a drain may begin.
//!
//! Times of day are wall-clock times in their zone. One that a daylight-saving change skips moves
//! forward by the change; of one that occurs twice, the first counts.

use jiff::{
    Timestamp, ToSpan,
    civil::{Date, Time, Weekday},
    fmt::temporal::{Pieces, PiecesOffset},
    tz::TimeZone,
};

use super::{
    duration::is_digits,
    spec::{FreezeSpec, ScheduleSpec},
};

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
            Some(days) if days.len() > 7 => {
                return Err("days has more than seven entries".to_owned());
            }
            Some(days) => {
                let ranges = days.iter().map(|days| weekdays(days));
                ranges.collect::<Result<Vec<_>, _>>()?.concat()
            }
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
        let from = Bound::parse(&spec.from, &zone, 0)?.earliest;
        let to = Bound::parse(&spec.to, &zone, 1)?.latest;
        if spec
            .reason
            .as_ref()
            .is_some_and(|it| it.chars().count() > 200)
        {
            return Err("its reason is longer than 200 characters".to_owned());
        }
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

    /// How the times that can be read in two ways were read.
    pub(super) fn doubts(spec: &FreezeSpec) -> impl Iterator<Item = String> {
        let zone = zone(spec.time_zone.as_deref()).unwrap_or(TimeZone::UTC);
        let bounds = [(&spec.from, 0), (&spec.to, 1)].into_iter();
        bounds.filter_map(move |(text, days)| Bound::parse(text, &zone, days).ok()?.doubt)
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

/// Reads `Mon`, or a range such as `Mon-Fri` or `Fri-Mon`.
fn weekdays(text: &str) -> Result<Vec<Weekday>, String> {
    let (first, last) = match text.split_once(['-', '–']) {
        Some((first, last)) => (first.trim_end_matches(' '), last.trim_start_matches(' ')),
        None => (text, text),
    };
    let (first, last) = weekday(first).zip(weekday(last)).ok_or_else(|| {
        format!("{text:?} is not a day: write a list such as [Sat, Sun] or [Mon-Fri]")
    })?;
    let length = usize::from(last.since(first).unsigned_abs()) + 1;
    Ok(first.cycle_forward().take(length).collect())
}

fn weekday(text: &str) -> Option<Weekday> {
    Weekday::Monday.cycle_forward().take(7).find(|day| {
        let name = format!("{day:?}");
        text.eq_ignore_ascii_case(&name) || text.eq_ignore_ascii_case(&name[..3])
    })
}

fn time_of_day(text: &str) -> Result<Time, String> {
    let time = || {
        let (hour, minute) = text.split_once(':')?;
        if !is_digits(hour) || hour.len() > 2 || !is_digits(minute) || minute.len() != 2 {
            return None;
        }
        Time::new(hour.parse().ok()?, minute.parse().ok()?, 0, 0).ok()
    };
    time().ok_or_else(|| format!("{text:?} is not a time of day: write HH:MM, such as \"22:00\""))
}

/// One end of a freeze.
///
/// kustomize reads an unquoted `2026-12-26` or `2026-12-26 18:00:00` as a YAML timestamp, and writes
/// it back as `2026-12-26T00:00:00Z` or `2026-12-26T18:00:00Z`. So a `Z` may not be the author's.
struct Bound {
    earliest: Timestamp,
    latest: Timestamp,
    doubt: Option<String>,
}

impl Bound {
    /// A date alone stands for the midnight `days` after its beginning.
    fn parse(text: &str, default: &TimeZone, days: i32) -> Result<Self, String> {
        let unreadable = || format!("{text:?} is not a date: write 2026-12-24 or 2026-12-24T18:00");
        let pieces = Pieces::parse(text).map_err(|_| unreadable())?;
        let (date, written) = (pieces.date(), pieces.date().to_string());
        let rest = text.strip_prefix(&written).ok_or_else(unreadable)?;
        if rest.starts_with('t') {
            return Err(unreadable());
        }
        let named = pieces.to_time_zone().map_err(|_| {
            format!("{text:?} has an unknown time zone: write an IANA name, such as Europe/Berlin")
        })?;
        let zone = named.as_ref().unwrap_or(default);
        let as_date = pieces.time().is_none() || rest == "T00:00:00Z";
        let wall_clock = date.to_datetime(pieces.time().unwrap_or_default());
        let local = wall_clock
            .checked_add(if as_date { days } else { 0 }.days())
            .and_then(|time| zone.to_timestamp(time))
            .map_err(|_| unreadable())?;
        let certain = |time| Self {
            earliest: time,
            latest: time,
            doubt: None,
        };
        let Some(offset) = pieces.offset() else {
            return Ok(certain(local));
        };
        let is_utc = matches!(offset, PiecesOffset::Zulu);
        let offset = offset.to_numeric_offset();
        let exact = offset.to_timestamp(wall_clock).map_err(|_| unreadable())?;
        if named.is_some() && !is_utc && zone.to_offset(exact) != offset {
            return Err(format!(
                "{text:?} has an offset that its zone does not have then: leave one of them out"
            ));
        }
        if named.is_some() || !is_utc || exact == local {
            return Ok(certain(exact));
        }
        Ok(if as_date {
            Self {
                doubt: Some(format!(
                    "{text} is taken for the date {written}, which kustomize rewrites so: quote the date, or write {written}T00:00+00:00 for that instant"
                )),
                ..certain(local)
            }
        } else {
            Self {
                earliest: exact.min(local),
                latest: exact.max(local),
                doubt: Some(format!(
                    "{text} may be a time in the freeze's timeZone that kustomize has rewritten, so the freeze covers both: quote it without the Z, or write +00:00"
                )),
            }
        })
    }
}
