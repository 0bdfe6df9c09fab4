//! The Kubernetes Events for an evacuation's changes. One that is only observed has none, since
//! observing changes nothing in any cluster.

use decant_core::{
    Core,
    record::{HistoryEntry, Phase, Reason, Record},
};
use decant_proto::v1::{self as pb, link_response::Message};

use super::{named, new_entries, phases};
use crate::{leader::roster::Subject, wire::outbound};

/// Each with the agent that is to write it.
pub fn of_change(core: &Core, before: Option<&Record>, record: &Record) -> Vec<(Subject, Message)> {
    let Record { id, spec, status } = record;
    let last_active = status
        .history
        .iter()
        .rfind(|step| !step.phase.is_final() && step.reason != Reason::InfraAway);
    if last_active.is_some_and(|step| matches!(step.reason, Reason::Observing | Reason::Unfenced)) {
        return Vec::new();
    }
    let entries = new_entries(before, record);
    let steps = entries.iter().filter_map(|step| of_step(record, step));
    let on_vm = steps
        .chain(disruptions(before, record))
        .map(|(reason, message, warning)| {
            let event = pb::VmEvent {
                vm: Some(outbound::vm_name(&spec.vm())),
                reason: format!("Evacuation{reason}"),
                message: format!("{id} from host {}: {message}", spec.host),
                warning,
            };
            (Subject::Infra(spec.infra.clone()), Message::Event(event))
        });
    let mut events: Vec<_> = on_vm.collect();
    if entries.iter().any(|step| step.phase == Phase::Migrated)
        && let Some(node) = core.node_of(&spec.guest, &spec.vm())
    {
        // It names no host, which is not the tenant's to know.
        let event = pb::NodeEvent {
            node: node.to_string(),
            reason: "LiveMigrated".to_owned(),
            message: "This node's VM was live-migrated to another machine. It was not restarted."
                .to_owned(),
        };
        events.push((
            Subject::Guest(spec.guest.clone()),
            Message::NodeEvent(event),
        ));
    }
    events
}

/// A reason, a message, and whether it is a warning.
type Note = (String, String, bool);

/// For each new phase and each new alert.
fn of_step(record: &Record, step: &HistoryEntry) -> Option<Note> {
    let alert = record.status.alert && step.reason == record.status.reason;
    let warning = alert || step.reason == Reason::FallingBack;
    let reason = if alert {
        "NeedsAttention".to_owned()
    } else {
        step.phase.to_string()
    };
    (warning || phases(record).any(|first| first == step))
        .then(|| (reason, step.message.clone(), warning))
}

/// For the pods that did not leave in order, once their number is final.
fn disruptions(before: Option<&Record>, record: &Record) -> Vec<Note> {
    let (Some(before), Some(drain)) = (before, &record.status.drain) else {
        return Vec::new();
    };
    let mut notes = Vec::new();
    let mut note = |how: &str, count: u32, pods| {
        if count > 0 {
            let message = format!("pods {how}: {count}; {}", named(pods));
            notes.push((
                "DisruptedPods".to_owned(),
                message.trim_end_matches([';', ' ']).to_owned(),
                true,
            ));
        }
    };
    if before.status.phase == Phase::Draining && record.status.phase != Phase::Draining {
        note(
            "deleted past what held them",
            drain.pods_forced,
            &drain.forced,
        );
    }
    if !before.stopped_vm() {
        note(
            "stopped with the VM",
            record.pods_stopped().unwrap_or(0),
            &drain.blockers,
        );
    }
    notes
}
