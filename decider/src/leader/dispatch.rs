//! Sends each of the core's commands to whoever carries it out.

use decant_core::command::{Action, Dispatch, Target};
use decant_proto::v1::{self as pb, link_response::Message};
use decant_runtime::telemetry::SpanIds;

use super::{
    Leader,
    roster::Subject,
    telemetry::{self, maintenance::host_span},
};
use crate::wire::commands;

impl Leader {
    pub(super) fn dispatch(
        &mut self,
        Dispatch {
            target,
            generation,
            command,
        }: Dispatch,
    ) {
        let record = command
            .as_ref()
            .and_then(|command| self.core.record(command.evacuation.as_ref()?));
        let traceparent = match (&target, command.as_ref().map(|it| &it.action)) {
            (Target::Host(id), Some(Action::Host(it))) => {
                host_span(&self.core, &it.maintenance, &id.name).map(SpanIds::traceparent)
            }
            _ => record.map(telemetry::spans::traceparent),
        };
        let traceparent = traceparent.unwrap_or_default();
        let (subject, key, vm) = match &target {
            Target::Vm(id) => (Subject::Infra(id.infra.clone()), id.to_string(), Some(id)),
            Target::Node(guest, node) => (Subject::Guest(guest.clone()), node.to_string(), None),
            Target::Host(id) => (Subject::Infra(id.infra.clone()), id.name.to_string(), None),
            Target::Machine(id) => {
                let command = command.and_then(|command| match command.action {
                    Action::Machine(command) => Some(command),
                    _ => None,
                });
                return self
                    .capk
                    .command(id.clone(), generation, command, traceparent);
            }
        };
        let mut command = pb::Command {
            evacuation: record
                .map(|record| record.id.to_string())
                .unwrap_or_default(),
            action: command.and_then(|command| commands::action(command.action, vm, &key)),
            key,
            generation,
            traceparent,
        };
        let drain = record.and_then(|record| self.complete_drain(&mut command, record));
        self.note_drain(&subject, &command.key, drain);
        self.send(&subject, Message::Command(command));
    }
}
