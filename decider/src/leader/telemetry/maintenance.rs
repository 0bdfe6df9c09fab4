//! A maintenance's log lines, and its trace: one span for the whole, and one for each host, which
//! links that host's evacuations.

use decant_core::{
    Core, HostName, MaintenanceName,
    maintenance::{HostPhase, HostStatus, Maintenance},
};
use decant_runtime::{
    telemetry::{FinishedSpan, SpanIds},
    text,
};
use jiff::Timestamp;

use super::{span_in, spans::span_ids};

pub fn log(was: Option<&Maintenance>, now: &Maintenance) {
    let maintenance = &now.name;
    if let Some(why) = &now.unreadable {
        return tracing::warn!(%maintenance, why = text::line(why), "it is left alone, together with its hosts");
    }
    for host in &now.status.hosts {
        let earlier = was.and_then(|it| it.status.host(&host.name));
        let (name, phase, reason, message) = (&host.name, host.phase, &host.reason, &host.message);
        match earlier.map(|it| (it.phase, it.alert)) {
            Some((_, false)) if host.alert => {
                tracing::warn!(%maintenance, host = %name, %phase, reason, "{message}")
            }
            Some((before, _)) if before != phase => {
                tracing::info!(%maintenance, host = %name, %phase, reason, "{message}")
            }
            _ => {}
        }
    }
}

/// `None` unless that maintenance has begun the host's turn.
pub fn host_span(core: &Core, name: &MaintenanceName, host: &HostName) -> Option<SpanIds> {
    let maintenance = core.maintenances().find(|it| it.name == *name)?;
    maintenance.status.host(host)?.started_at?;
    Some(span_in(&maintenance.trace_id(), host.as_str()))
}

/// Exports the spans that have ended between two versions.
pub fn export(core: &Core, was: &Maintenance, now: &Maintenance) {
    for host in now
        .status
        .hosts
        .iter()
        .filter(|it| it.phase == HostPhase::Done)
    {
        let earlier = was.status.host(&host.name);
        if let Some(end) = host.finished_at
            && earlier.is_none_or(|it| it.phase != HostPhase::Done)
        {
            export_host(
                core,
                now,
                host,
                end,
                &format!("{}: {}", host.reason, host.message),
            );
        }
    }
    if let (None, Some(end)) = (was.status.finished_at, now.status.finished_at) {
        export_root(now, end, "Complete");
    }
}

/// Ends the spans that were open when the maintenance was deleted.
pub fn export_cancelled(core: &Core, was: &Maintenance, end: Timestamp) {
    if was.status.is_complete() {
        return;
    }
    for host in was.status.hosts.iter().filter(|it| it.phase.is_under_way()) {
        export_host(core, was, host, end, "Cancelled");
    }
    export_root(was, end, "Cancelled");
}

fn root(it: &Maintenance, start: Timestamp, end: Timestamp, outcome: &str) -> FinishedSpan {
    FinishedSpan {
        name: "maintenance".to_owned(),
        ids: span_in(&it.trace_id(), ""),
        parent: None,
        start: start.into(),
        end: end.into(),
        attributes: vec![
            ("decant.maintenance", it.name.to_string()),
            ("decant.reason", it.spec.reason.clone()),
            ("decant.outcome", outcome.to_owned()),
        ],
        links: Vec::new(),
        error: None,
    }
}

fn export_root(it: &Maintenance, end: Timestamp, outcome: &str) {
    if let Some(start) = it.status.started_at {
        root(it, start, end, outcome).export();
    }
}

/// A host that was left out before its turn has no span.
fn export_host(core: &Core, it: &Maintenance, host: &HostStatus, end: Timestamp, outcome: &str) {
    let Some(start) = host.started_at else { return };
    let evacuations = core.records().filter(|record| {
        record.status.maintenance.as_ref() == Some(&it.name)
            && record.spec.host == host.name
            // An earlier maintenance may have had the same name.
            && record.status.finished_at.is_none_or(|ended| ended >= start)
    });
    let is_late = host
        .emergency
        .is_some_and(|it| host.empty_at.unwrap_or(end) > it.deadline);
    let mut span = root(it, start, end, outcome);
    span.attributes.push(("decant.host", host.name.to_string()));
    FinishedSpan {
        name: "host".to_owned(),
        ids: span_in(&it.trace_id(), host.name.as_str()),
        parent: Some(span.ids.span),
        links: evacuations.map(|record| span_ids(record, None)).collect(),
        error: is_late.then(|| "it was not empty by the emergency's deadline".to_owned()),
        ..span
    }
    .export();
}
