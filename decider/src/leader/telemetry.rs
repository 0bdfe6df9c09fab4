//! Log lines, spans and Events for the changes of an evacuation.
//!
//! All of it is derived from the stored history, so a trace stays one trace whichever leaders see
//! its phases begin and end.

use decant_core::{
    digest,
    record::{Blocker, DrainProgress, FallbackCause, HistoryEntry, Phase, Reason, Record},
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
    if !record.is_active() && before.is_none_or(Record::is_active) {
        log_finished(record);
    }
}

/// One line with all that `decant report` says, for keeping longer than the record is kept.
fn log_finished(record: &Record) {
    let Record { id, spec, status } = record;
    let ended = status.finished_at.unwrap_or(status.phase_since);
    let stretches = record.out_of_service().into_iter();
    let out: SignedDuration = stretches
        .map(|(start, end)| end.unwrap_or(ended).duration_since(start))
        .sum();
    let drain = status.drain.clone().unwrap_or_default();
    let named = |pods: &[Blocker]| {
        let pods = pods.iter().map(|it| match it.pdb.as_str() {
            "" => format!("{} ({})", it.pod, it.cause),
            pdb => format!("{} ({pdb})", it.pod),
        });
        pods.collect::<Vec<_>>().join(", ")
    };
    let was_left = record.pods_stopped().is_some_and(|count| count > 0);
    let orders = status.orders.iter();
    let orders: Vec<_> = orders
        .map(|it| format!("{} by {}: {}", it.action, it.by, it.reason))
        .collect();
    tracing::info!(
        evacuation = %id,
        infra = %spec.infra,
        host = %spec.host,
        guest = %spec.guest,
        vm = %spec.vm(),
        node = status.node.as_ref().map(|it| it.name.as_str()),
        outcome = %status.phase,
        reason = %status.reason,
        started_at = %status.started_at,
        finished_at = %ended,
        fallback_cause = status.fallback.as_ref().map(|it| it.cause.to_string()),
        fallback_message = status.fallback.as_ref().map(|it| it.message.as_str()),
        out_of_service_seconds = out.as_secs(),
        pods_evicted = drain.pods_done.saturating_sub(drain.pods_forced),
        pods_forced = drain.pods_forced,
        pods_stopped = record.pods_stopped(),
        pods_lost = drain.pods_lost,
        forced = named(&drain.forced),
        stopped = named(if was_left { &drain.blockers } else { &[] }),
        policies = status.policies.join(", "),
        orders = orders.join("; "),
        trace_id = record.trace_id(),
        "evacuation finished"
    );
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

/// Exports the spans that this change has ended, and returns how long those phases took.
pub fn export_spans(before: Option<&Record>, record: &Record) -> Vec<(Phase, SignedDuration)> {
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
