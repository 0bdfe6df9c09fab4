//! An evacuation's log lines.

use decant_core::record::{HistoryEntry, Record};
use jiff::SignedDuration;

use super::{named, new_entries};

pub fn change(before: Option<&Record>, record: &Record) {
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
        finished(record);
    }
}

/// One line with all that `decant report` says, for keeping longer than the record is kept.
fn finished(record: &Record) {
    let Record { id, spec, status } = record;
    let ended = status.finished_at.unwrap_or(status.phase_since);
    let stretches = record.out_of_service().into_iter();
    let out: SignedDuration = stretches
        .map(|(start, end)| end.unwrap_or(ended).duration_since(start))
        .sum();
    let drain = status.drain.clone().unwrap_or_default();
    let was_left = record.pods_stopped().is_some_and(|count| count > 0);
    let orders = status.orders.iter();
    let orders: Vec<_> = orders
        .map(|it| format!("{} by {}: {}", it.action, it.by, it.reason))
        .collect();
    let overridden = status.emergency.iter().flat_map(|it| &it.overridden);
    let overridden: Vec<_> = overridden.map(ToString::to_string).collect();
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
        maintenance = status.maintenance.as_ref().map(|it| it.as_str()),
        overridden = overridden.join(", "),
        orders = orders.join("; "),
        trace_id = record.trace_id(),
        "evacuation finished"
    );
}
