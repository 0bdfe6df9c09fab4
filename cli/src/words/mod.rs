//! The words that every view uses for the same things: here for times, numbers and lists.

mod evacuation;

use jiff::{SignedDuration, Timestamp};

pub use self::evacuation::*;

pub fn time(stamp: Option<prost_types::Timestamp>) -> Option<Timestamp> {
    stamp.and_then(decant_proto::time)
}

/// The decider's clock, which an answer's times are on; ours if the answer lacks it.
pub fn now(stamp: Option<prost_types::Timestamp>) -> Timestamp {
    time(stamp).unwrap_or_else(Timestamp::now)
}

/// Two units at most, as in `45s`, `9m30s`, `2h` or `3d4h`.
pub fn length(duration: SignedDuration) -> String {
    let seconds = (duration.as_millis().max(0) + 500) / 1000;
    let (big, small) = match seconds {
        0 if duration.is_positive() => return "<1s".into(),
        ..60 => return format!("{seconds}s"),
        60..3600 => ((60, 'm'), (1, 's')),
        3600..86_400 => ((3600, 'h'), (60, 'm')),
        _ => ((86_400, 'd'), (3600, 'h')),
    };
    match seconds % big.0 / small.0 {
        0 => format!("{}{}", seconds / big.0, big.1),
        rest => format!("{}{}{rest}{}", seconds / big.0, big.1, small.1),
    }
}

pub fn count(n: impl TryInto<u64>, noun: &str) -> String {
    match n.try_into().unwrap_or(0) {
        1 => format!("1 {noun}"),
        n => format!("{n} {noun}s"),
    }
}

/// As in `3 migrated, 1 restarted`, in the order of first appearance.
pub fn tally(words: impl IntoIterator<Item = String>) -> String {
    let mut counts: Vec<(String, usize)> = Vec::new();
    for word in words {
        match counts.iter_mut().find(|(known, _)| *known == word) {
            Some((_, n)) => *n += 1,
            None => counts.push((word, 1)),
        }
    }
    list(counts.iter().map(|(word, n)| format!("{n} {word}")))
}

pub fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    items
        .into_iter()
        .map(|item| item.to_string())
        .collect::<Vec<_>>()
        .join(", ")
}

/// Whether the items are not all the same, so that a column for them says something.
pub fn differ<T: PartialEq>(items: impl IntoIterator<Item = T>) -> bool {
    let mut items = items.into_iter();
    items
        .next()
        .is_some_and(|first| items.any(|item| item != first))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_length_has_two_units_at_most() {
        let cases = [
            (-5000, "0s"),
            (200, "<1s"),
            (59_600, "1m"),
            (570_000, "9m30s"),
            (7_210_000, "2h"),
            (273_600_000, "3d4h"),
        ];
        for (millis, expected) in cases {
            assert_eq!(length(SignedDuration::from_millis(millis)), expected);
        }
    }
}
