//! An end of a report's period, as it is typed.

use std::{str::FromStr, time::Duration};

use decant_runtime::flags;
use jiff::{Timestamp, Zoned, civil::DateTime, tz::TimeZone};

#[derive(Clone, Copy)]
pub enum Moment {
    Ago(Duration),
    Exact(Timestamp),
    Local(DateTime),
}

impl FromStr for Moment {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let moment = if text.contains('[') {
            text.parse().ok().map(|it: Zoned| Self::Exact(it.into()))
        } else {
            let exact = || text.parse().ok().map(Self::Exact);
            let local = || text.parse().ok().map(Self::Local);
            let ago = flags::duration(text).ok().map(Self::Ago);
            ago.or_else(exact).or_else(local)
        };
        moment.ok_or("expected a length of time such as 12h or 7d, or a date such as 2026-12-01")
    }
}

impl Moment {
    /// The same, with a length counted forwards.
    pub fn ahead_of(self, now: Timestamp, zone: &TimeZone) -> Timestamp {
        match self {
            Self::Ago(length) => now.saturating_add(length).unwrap_or(Timestamp::MAX),
            _ => self.at(now, zone),
        }
    }

    pub fn at(self, now: Timestamp, zone: &TimeZone) -> Timestamp {
        match self {
            Self::Ago(length) => now.saturating_sub(length).unwrap_or(Timestamp::MIN),
            Self::Exact(time) => time,
            Self::Local(time) => zone.to_timestamp(time).unwrap_or(Timestamp::MAX),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_date_is_local_unless_it_says_otherwise() {
        let zone = TimeZone::get("America/Los_Angeles").unwrap();
        for (text, expected) in [
            ("3h", "2026-01-01T00:00:00Z"),
            ("2025-12-01", "2025-12-01T08:00:00Z"),
            ("2025-12-01T10:00Z", "2025-12-01T10:00:00Z"),
            ("2025-12-01[Europe/Berlin]", "2025-11-30T23:00:00Z"),
        ] {
            let moment: Moment = text.parse().unwrap();
            assert_eq!(
                moment.at(crate::samples::at(0), &zone).to_string(),
                expected
            );
        }
        assert!("01/12/2025".parse::<Moment>().is_err());
    }
}
