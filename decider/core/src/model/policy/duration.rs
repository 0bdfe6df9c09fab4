//! Durations as people type them.

use jiff::SignedDuration;

/// Far beyond any sensible window, and far from overflowing a time.
const LONGEST: SignedDuration = SignedDuration::from_hours(366 * 24);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum DurationError {
    #[error("{0} has no unit: write {0}s for seconds or {0}m for minutes")]
    BareNumber(String),
    #[error("{0:?} is not a duration: write one like 90s, 10m, 1h30m or 2d")]
    Unreadable(String),
    #[error("{0:?} is longer than a year")]
    OutOfRange(String),
}

/// Reads `90s`, `10m`, `1h30m`, `1.5d` and the like: what the CRD admits, and no more. A day is 24
/// hours. jiff's parser allows no fraction of a day, and none before another unit.
pub fn parse_duration(text: &str) -> Result<SignedDuration, DurationError> {
    if is_digits(text) {
        return Err(DurationError::BareNumber(text.to_owned()));
    }
    let mut rest = text;
    let mut seconds = 0.0;
    loop {
        let (part, tail) =
            first_part(rest).ok_or_else(|| DurationError::Unreadable(text.to_owned()))?;
        seconds += part;
        rest = tail;
        if rest.is_empty() {
            break;
        }
    }
    if seconds > LONGEST.as_secs_f64() {
        return Err(DurationError::OutOfRange(text.to_owned()));
    }
    Ok(SignedDuration::from_millis((seconds * 1e3).round() as i64))
}

/// The seconds of the first number and its unit, and what follows them.
fn first_part(text: &str) -> Option<(f64, &str)> {
    let (number, rest) = leading(text, |c| c.is_ascii_digit() || c == '.');
    let (unit, rest) = leading(rest, |c| c.is_ascii_alphabetic());
    let seconds = match unit {
        "ms" => 0.001,
        "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
        "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
        "h" | "hr" | "hrs" | "hour" | "hours" => 3600.0,
        "d" | "day" | "days" => 86_400.0,
        "w" | "week" | "weeks" => 604_800.0,
        _ => return None,
    };
    if !number.split('.').all(is_digits) {
        return None;
    }
    Some((number.parse::<f64>().ok()? * seconds, rest))
}

/// The characters at the start that fit, and what follows them and one space.
fn leading(text: &str, fits: impl Fn(char) -> bool) -> (&str, &str) {
    let rest = text.trim_start_matches(fits);
    let start = &text[..text.len() - rest.len()];
    (start, rest.strip_prefix(' ').unwrap_or(rest))
}

pub(super) fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}
