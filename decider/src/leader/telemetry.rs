//! Log lines, spans and Events for the changes of an evacuation.
//!
//! All of it is derived from the stored history, so a trace stays one trace whichever leaders see
//! its phases begin and end.

use decant_core::{
    digest,
    record::{HistoryEntry, Phase, Reason, Record},
};
use decant_proto::v1 as pb;
use decant_runtime::telemetry::{FinishedSpan, SpanIds};
use jiff::{SignedDuration, Timestamp};

use crate::wire::outbound;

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

/// The span of the phase that `step` begins, or else of the whole evacuation.
fn span_ids(record: &Record, step: Option<&HistoryEntry>) -> SpanIds {
    let trace = record.trace_id();
    let part = step
        .filter(|step| !step.phase.is_final())
        .map(|step| format!("{} {}", step.phase, step.at));
    let span = digest(&[&trace, &part.unwrap_or_default()], 8);
    SpanIds {
        trace: u128::from_str_radix(&trace, 16).unwrap_or(1),
        span: u64::from_str_radix(&span, 16).unwrap_or(1),
    }
}

pub fn traceparent(record: &Record) -> String {
    span_ids(record, phases(record).last()).traceparent()
}

pub fn log(before: Option<&Record>, record: &Record) {
    let Record { id, spec, status } = record;
    let (vm, trace_id) = (spec.vm(), record.trace_id());
    for HistoryEntry {
        phase,
        reason,
        message,
        ..
    } in new_entries(before, record)
    {
        if status.alert && *reason == status.reason {
            tracing::warn!(evacuation = %id, %vm, host = %spec.host, %phase, %reason, %trace_id, "{message}");
        } else {
            tracing::info!(evacuation = %id, %vm, host = %spec.host, %phase, %reason, %trace_id, "{message}");
        }
    }
}

/// Exports the spans that this change has ended, and returns how long those phases took.
pub fn export_spans(before: Option<&Record>, record: &Record) -> Vec<(Phase, SignedDuration)> {
    let Record { id, spec, status } = record;
    let root = span_ids(record, None);
    let export =
        |name: String, ids: SpanIds, start: Timestamp, end: Timestamp, outcome: &HistoryEntry| {
            let attributes = vec![
                ("decant.evacuation", id.to_string()),
                ("decant.infra", spec.infra.to_string()),
                ("decant.host", spec.host.to_string()),
                ("decant.guest", spec.guest.to_string()),
                ("decant.vm", spec.vm().to_string()),
                (
                    "decant.outcome",
                    format!("{}: {}", outcome.phase, outcome.message),
                ),
            ];
            let parent = (ids != root).then_some(root.span);
            FinishedSpan {
                name,
                ids,
                parent,
                start: start.into(),
                end: end.into(),
                attributes,
            }
            .export();
        };
    let (entries, phases) = (
        new_entries(before, record),
        phases(record).collect::<Vec<_>>(),
    );
    let mut ended = Vec::new();
    for (step, next) in phases
        .iter()
        .zip(phases.iter().skip(1))
        .filter(|(_, next)| entries.contains(next))
    {
        export(
            step.phase.to_string(),
            span_ids(record, Some(step)),
            step.at,
            next.at,
            next,
        );
        ended.push((step.phase, next.at.duration_since(step.at)));
    }
    if let Some(end) = entries.last().filter(|step| step.phase.is_final()) {
        export(
            "evacuation".to_owned(),
            root,
            status.started_at,
            end.at,
            end,
        );
    }
    ended
}

/// An Event for each new phase and each new alert. An evacuation that is only observed has none,
/// since observing changes nothing in an infra cluster.
pub fn events<'a>(
    before: Option<&Record>,
    record: &'a Record,
) -> impl Iterator<Item = pb::VmEvent> + use<'a> {
    let status = &record.status;
    let observed =
        |step: &HistoryEntry| matches!(step.reason, Reason::Observing | Reason::Unfenced);
    let before_end = status
        .history
        .iter()
        .rfind(|step| !step.phase.is_final() && step.reason != Reason::InfraAway);
    let entries = if before_end.is_some_and(observed) {
        &[]
    } else {
        new_entries(before, record)
    };
    entries.iter().filter_map(move |step| {
        let alert = status.alert && step.reason == status.reason;
        (alert || step.reason == Reason::FallingBack || phases(record).any(|first| first == step))
            .then(|| pb::VmEvent {
                vm: Some(outbound::vm_name(&record.spec.vm())),
                reason: format!(
                    "Evacuation{}",
                    if alert {
                        "NeedsAttention".to_owned()
                    } else {
                        step.phase.to_string()
                    }
                ),
                message: format!(
                    "{} from host {}: {}",
                    record.id, record.spec.host, step.message
                ),
                warning: alert || step.reason == Reason::FallingBack,
            })
    })
}
