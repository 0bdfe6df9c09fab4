//! An evacuation's trace: one span for the whole, and one for each phase.

use decant_core::record::{DrainProgress, FallbackCause, HistoryEntry, Phase, Reason, Record};
use decant_runtime::telemetry::{FinishedSpan, SpanIds};
use jiff::{SignedDuration, Timestamp};

use super::{new_entries, phases, span_in};

/// The span of the phase that `step` begins, or else of the whole evacuation.
pub(super) fn span_ids(record: &Record, step: Option<&HistoryEntry>) -> SpanIds {
    let part = step
        .filter(|step| !step.phase.is_final())
        .map(|step| format!("{} {}", step.phase, step.at));
    span_in(&record.trace_id(), &part.unwrap_or_default())
}

pub fn traceparent(record: &Record) -> String {
    span_ids(record, phases(record).last()).traceparent()
}

/// Why the phase that `next` ends has failed, if it has.
fn failure(record: &Record, phase: Phase, next: &HistoryEntry) -> Option<String> {
    let status = &record.status;
    let has_failed = match phase {
        Phase::Queued | Phase::Submitted | Phase::Migrating => {
            let is_forced =
                status.fallback.as_ref().map(|it| it.cause) == Some(FallbackCause::Forced);
            let goes_back = phase == Phase::Migrating && !next.phase.is_final();
            !is_forced && (next.reason == Reason::FallingBack || goes_back)
        }
        Phase::Draining => {
            let is_clean = |it: &DrainProgress| it.pods_left == 0 && it.pods_forced == 0;
            next.phase == Phase::Restarting && !status.drain.as_ref().is_some_and(is_clean)
        }
        Phase::Restarting => status.history.iter().any(|it| it.reason == Reason::Overdue),
        _ => false,
    };
    has_failed.then(|| next.message.clone())
}

/// Exports the spans that this change has ended, and returns how long those phases took. `host` is
/// the span of its host in the trace of its maintenance.
pub fn export(
    before: Option<&Record>,
    record: &Record,
    host: Option<SpanIds>,
) -> Vec<(Phase, SignedDuration)> {
    let Record { id, spec, status } = record;
    let root = span_ids(record, None);
    let export = |name: String,
                  ids: SpanIds,
                  start: Timestamp,
                  end: Timestamp,
                  outcome: &HistoryEntry,
                  error| {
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
            links: host.filter(|_| parent.is_none()).into_iter().collect(),
            error,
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
        // A phase that was left as it was entered has commanded nothing, and took no time.
        .filter(|(step, next)| entries.contains(next) && step.at < next.at)
    {
        export(
            step.phase.to_string(),
            span_ids(record, Some(step)),
            step.at,
            next.at,
            next,
            failure(record, step.phase, next),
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
            None,
        );
    }
    ended
}
