//! Sizes as Kubernetes writes them.

use std::fmt;

use serde::Deserialize;
use serde_json::Value;

const BINARY: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
const DECIMAL: [&str; 6] = ["k", "M", "G", "T", "P", "E"];

/// A size. One that cannot be read is zero, which stands for unknown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(from = "Value")]
pub struct Bytes(pub u64);

impl Bytes {
    /// This size if it is known, or else the other.
    pub fn or(self, other: Self) -> Self {
        if self.0 == 0 { other } else { self }
    }
}

impl From<Value> for Bytes {
    fn from(value: Value) -> Self {
        Self(whole(&value, 1.0))
    }
}

/// A quantity times `scale`, rounded up. Zero if it cannot be read.
pub(super) fn whole(value: &Value, scale: f64) -> u64 {
    let number = value.as_str().map_or(value.as_f64(), parse);
    // In binary, 700 × 0.001 × 1000 comes out a hair above 700.
    let scaled = number.unwrap_or_default() * scale - 1e-6;
    (scaled.ceil() as u64).min(i64::MAX.unsigned_abs())
}

fn parse(text: &str) -> Option<f64> {
    let scales = |units: [&'static str; 6], base: f64| {
        (1..)
            .zip(units)
            .map(move |(power, unit)| (unit, base.powi(power)))
    };
    let (number, scale) = scales(BINARY, 1024.0)
        .chain(scales(DECIMAL, 1000.0))
        .chain([("m", 0.001), ("", 1.0)])
        .find_map(|(unit, scale)| Some((text.strip_suffix(unit)?, scale)))?;
    number
        .parse()
        .ok()
        .filter(|n: &f64| n.is_finite())
        .map(|number| number * scale)
}

impl fmt::Display for Bytes {
    /// Exact, so that two sizes that differ never read the same.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let powers = (self.0.trailing_zeros() as usize / 10).min(BINARY.len());
        match powers.checked_sub(1) {
            Some(unit) => write!(f, "{}{}", self.0 >> (10 * powers), BINARY[unit]),
            None => write!(f, "{} bytes", self.0),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn every_notation_is_read_and_garbage_is_unknown() {
        let cases = [
            (json!("1.5Gi"), 3 << 29),
            (json!("2G"), 2_000_000_000),
            (json!("12e3"), 12_000),
            (json!("1500m"), 2),
            (json!(4096), 4096),
            (json!("-1Gi"), 0),
            (json!("inf"), 0),
            (json!("lots"), 0),
        ];
        for (value, bytes) in cases {
            assert_eq!(Bytes::from(value.clone()), Bytes(bytes), "{value}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: prop::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_printed_size_reads_back(count in 1..1u64 << 20, shift in 10..40u32) {
            let size = Bytes(count << shift);
            prop_assert_eq!(Bytes::from(json!(size.to_string())), size);
        }

        #[test]
        fn text_without_a_digit_is_never_a_size(text in "[^0-9]*") {
            prop_assert_eq!(Bytes::from(json!(text)), Bytes(0));
        }
    }
}
