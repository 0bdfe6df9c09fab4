//! Durations as people type them.

use jiff::{SignedDuration, SpanRelativeTo, fmt::friendly::SpanParser};

/// Far beyond any sensible window, and far from overflowing a time.
const LONGEST: SignedDuration = SignedDuration::from_hours(366 * 24);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum DurationError {
    #[error("{0} has no unit: write {0}s for seconds or {0}m for minutes")]
    BareNumber(String),
    #[error("{0:?} is not a duration: write one like 90s, 10m, 1h30m or 2d")]
    Unreadable(String),
    #[error("{0:?} is negative or longer than a year")]
    OutOfRange(String),
}

/// Reads `90s`, `10m`, `1h30m`, `2d` and the like. A day is 24 hours.
pub fn parse_duration(text: &str) -> Result<SignedDuration, DurationError> {
    let text = text.trim();
    if !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(DurationError::BareNumber(text.to_owned()));
    }
    let duration = SpanParser::new()
        .parse_span(text)
        .and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()))
        .map_err(|_| DurationError::Unreadable(text.to_owned()))?;
    if duration.is_negative() || duration > LONGEST {
        return Err(DurationError::OutOfRange(text.to_owned()));
    }
    Ok(duration)
}
