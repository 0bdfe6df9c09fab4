//! One row for each evacuation. JSON has the same cells under the same names.

use decant_proto::v1::Evacuation;
use decant_runtime::text;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::Report;
use crate::{impact::Impact, words};

/// Add cells at the end: people's sheets refer to them by position.
pub fn row(e: &Evacuation, now: Timestamp) -> Vec<(&'static str, Value)> {
    let time = |stamp| json!(words::time(stamp).map(|it| it.strftime("%FT%TZ").to_string()));
    let impact = Impact::of(&[e], now);
    let fallback = e.fallback.clone().unwrap_or_default();
    let drain = e.drain.clone().unwrap_or_default();
    let named = |count: u64, pods| match u32::try_from(count) {
        Ok(count @ 1..) => words::pods(count, pods),
        _ => String::new(),
    };
    let orders = e.orders.iter();
    let orders = orders.map(|it| format!("{} {}", it.action, words::order(it)));
    vec![
        ("guest", json!(e.guest)),
        ("vm", json!(words::vm(&e.vm))),
        ("node", json!(e.node)),
        ("infra", json!(e.infra)),
        ("host", json!(e.host)),
        ("evacuation", json!(e.name)),
        ("startTime", time(e.start_time)),
        ("endTime", time(e.end_time)),
        ("phase", json!(words::phase_name(e.phase()))),
        ("reason", json!(e.reason)),
        ("fallbackCause", json!(fallback.cause)),
        ("fallbackMessage", json!(fallback.message)),
        ("outOfServiceSeconds", json!(impact.out_of_service_seconds)),
        ("podsEvicted", json!(impact.pods_evicted)),
        ("podsForced", json!(impact.pods_forced)),
        (
            "podsStopped",
            json!(e.impact.as_ref().and_then(|it| it.pods_stopped)),
        ),
        ("podsLost", json!(impact.pods_lost)),
        ("forced", json!(named(impact.pods_forced, &drain.forced))),
        (
            "stopped",
            json!(named(impact.pods_stopped, &drain.blockers)),
        ),
        ("policies", json!(words::list(&e.policies))),
        ("orders", json!(words::list(orders))),
        ("maintenance", json!(e.maintenance)),
        ("overridden", json!(words::list(&e.overridden))),
    ]
}

pub fn write(report: &Report) -> String {
    let line = |cells: Vec<String>| cells.join(",") + "\r\n";
    let header = row(&Evacuation::default(), report.now).into_iter();
    let rows = report.evacuations.iter().map(|e| {
        let cells = row(e, report.now).into_iter();
        line(cells.map(|(_, value)| cell(&value)).collect())
    });
    line(header.map(|(name, _)| name.to_owned()).collect()) + &rows.collect::<String>()
}

/// Tenants choose some of the text, and a spreadsheet runs a cell that starts like a formula. Where
/// the locale's separator is the semicolon, a cell also starts after one.
fn cell(value: &Value) -> String {
    let text = match value {
        Value::Null => return String::new(),
        Value::String(text) => text::clean(text, usize::MAX),
        number => return number.to_string(),
    };
    let inert = text.split(';').map(|part| {
        let start = part.trim_start_matches(|c: char| c.is_whitespace() || c == '"');
        let mark = if start.starts_with(['=', '+', '-', '@']) {
            "'"
        } else {
            ""
        };
        format!("{mark}{part}")
    });
    let text = inert.collect::<Vec<_>>().join(";");
    if text.contains([',', '"', ';']) {
        format!("\"{}\"", text.replace('"', "\"\""))
    } else {
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::samples::{HOSTILE, is_harmless};

    #[test]
    fn no_cell_is_a_formula_or_breaks_its_row() {
        for (text, expected) in [
            ("team-a/db", "team-a/db"),
            ("=1+1", "'=1+1"),
            (" @SUM(A1)", "' @SUM(A1)"),
            ("-2,\"x\"", r#""'-2,""x""""#),
            ("a;=1+1", r#""a;'=1+1""#),
        ] {
            assert_eq!(cell(&json!(text)), expected);
        }
        let hostile = cell(&json!(HOSTILE));
        assert!(
            is_harmless(&hostile) && !hostile.contains('\n'),
            "{hostile:?}"
        );
    }
}
