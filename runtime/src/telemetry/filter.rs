//! Reads `RUST_LOG`.
//!
//! To tracing, any word that is not one of its levels is a module, and a filter that names only
//! modules turns all others off. So `RUST_LOG=warning` would silence the log.

use anyhow::Context;
use tracing_subscriber::{EnvFilter, filter::LevelFilter};

/// kube logs each failed call, which its caller then reports with more context.
const DEFAULT: &str = "warn,decant=info,kube_client=off";

/// A setting without a level of its own adds to the default.
pub(super) fn parse(setting: &str) -> anyhow::Result<EnvFilter> {
    let mut directives: Vec<_> = setting
        .split(',')
        .map(str::trim)
        .filter(|directive| !directive.is_empty())
        .map(|directive| match directive.rsplit_once('=') {
            Some((target, level)) => format!("{target}={}", usual_name(level)),
            None => usual_name(directive).to_owned(),
        })
        .collect();
    if !directives.iter().any(|d| d.parse::<LevelFilter>().is_ok()) {
        directives.insert(0, DEFAULT.to_owned());
    }
    EnvFilter::try_new(directives.join(","))
        .context("RUST_LOG is not a filter such as decant=debug")
}

/// tracing's name for a level of syslog, Python, Go or .NET.
fn usual_name(level: &str) -> &str {
    match level.to_ascii_lowercase().as_str() {
        "warning" => "warn",
        "err" | "crit" | "critical" | "fatal" | "panic" => "error",
        "information" | "notice" => "info",
        "verbose" => "debug",
        _ => level,
    }
}

#[cfg(test)]
mod tests {
    use tracing::{Level, enabled};
    use tracing_subscriber::layer::SubscriberExt;

    /// Whether our errors, warnings, notes and details get through.
    fn shown(setting: &str) -> [bool; 4] {
        let subscriber = tracing_subscriber::registry().with(super::parse(setting).unwrap());
        tracing::subscriber::with_default(subscriber, || {
            [
                enabled!(Level::ERROR),
                enabled!(Level::WARN),
                enabled!(Level::INFO),
                enabled!(Level::DEBUG),
            ]
        })
    }

    #[test]
    fn only_off_silences_the_log() {
        for (settings, levels) in [
            (&["off"][..], 0),
            (&["error", "FATAL"], 1),
            (&["warning", " WARN ", "decant=Warning", "warning,"], 2),
            (&["", " ", "info", "chatty", "hyper=debug"], 3),
            (&["debug", "decant=debug", "warning, decant=debug"], 4),
        ] {
            for setting in settings {
                let expected = std::array::from_fn(|level| level < levels);
                assert_eq!(shown(setting), expected, "{setting:?}");
            }
        }
        assert!(super::parse("decant=loud").is_err());
    }
}
