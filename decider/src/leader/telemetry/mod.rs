//! Log lines, spans and Events for the changes of evacuations and maintenances.
//!
//! All of it is derived from what is stored, so a trace stays one trace whichever leaders see its
//! phases begin and end.

pub mod events;
pub mod log;
pub mod maintenance;
pub mod spans;

use decant_core::{
    digest,
    record::{Blocker, HistoryEntry, Record},
};
use decant_runtime::telemetry::SpanIds;

/// The entries of the history that `before` lacks.
fn new_entries<'a>(before: Option<&Record>, record: &'a Record) -> &'a [HistoryEntry] {
    let history = &record.status.history;
    let last = before.and_then(|before| before.status.history.last());
    let known = last.and_then(|last| history.iter().rposition(|step| step == last));
    &history[known.map_or(0, |known| known + 1)..]
}

/// The first step of each phase.
fn phases(record: &Record) -> impl Iterator<Item = &HistoryEntry> {
    record
        .status
        .history
        .chunk_by(|a, b| a.phase == b.phase)
        .filter_map(<[HistoryEntry]>::first)
}

/// The same in every leader. `part` tells a trace's spans apart, and is empty for its root.
fn span_in(trace: &str, part: &str) -> SpanIds {
    SpanIds {
        trace: u128::from_str_radix(trace, 16).unwrap_or(1),
        span: u64::from_str_radix(&digest(&[trace, part], 8), 16).unwrap_or(1),
    }
}

/// Each pod with what held it.
fn named(pods: &[Blocker]) -> String {
    let pods = pods.iter().map(|it| match it.pdb.as_str() {
        "" => format!("{} ({})", it.pod, it.cause),
        pdb => format!("{} ({pdb})", it.pod),
    });
    pods.collect::<Vec<_>>().join(", ")
}
