//! Adds to a drain's command what no decision depends on, and the core therefore leaves out: Cluster
//! API's drain rules, and the tally so far.

use decant_core::{GuestId, machine::MachineId, record::Record};
use decant_proto::v1::{self as pb, command::Action, link_response::Message};

use super::{Leader, roster::Subject};
use crate::wire::outbound;

/// A drain of a Machine's node, as one stream was last sent it.
#[derive(Clone)]
pub struct Sent {
    guest: GuestId,
    machine: MachineId,
    command: pb::Command,
}

fn drain_of(command: &mut pb::Command) -> Option<&mut pb::NodeCommand> {
    match &mut command.action {
        Some(Action::Node(node)) if node.intent() == pb::NodeIntent::Drain => Some(node),
        _ => None,
    }
}

impl Leader {
    /// Completes `command` if it is a drain, and returns it if it has to follow the rules' changes.
    pub(super) fn complete_drain(
        &self,
        command: &mut pb::Command,
        record: &Record,
    ) -> Option<Sent> {
        let drain = drain_of(command)?;
        drain.recorded = record
            .status
            .drain
            .as_ref()
            .map(|it| outbound::progress(it).into());
        let (guest, machine) = (record.spec.guest.clone(), record.spec.machine()?);
        drain.drain_rules = self.capk.drain_rules(&guest, &machine);
        Some(Sent {
            guest,
            machine,
            command: command.clone(),
        })
    }

    /// Notes what the acting stream is about to be sent for a key.
    pub(super) fn note_drain(&mut self, subject: &Subject, key: &str, sent: Option<Sent>) {
        let Some((stream, _)) = self.agents.first(subject) else {
            return;
        };
        match sent {
            Some(sent) => self.agents.drains.insert((stream, key.to_owned()), sent),
            None => self.agents.drains.remove(&(stream, key.to_owned())),
        };
    }

    /// Sends a drain again if its rules have changed. The generation stays, being the core's.
    pub(super) fn refresh_drains(&mut self) {
        // A send may end its stream, whose other drains must not go to the replica that takes over.
        for key in self.agents.drains.keys().cloned().collect::<Vec<_>>() {
            let Some(sent) = self.agents.drains.get_mut(&key) else {
                continue;
            };
            let rules = self.capk.drain_rules(&sent.guest, &sent.machine);
            if let Some(drain) = drain_of(&mut sent.command)
                && drain.drain_rules != rules
            {
                drain.drain_rules = rules;
                let Sent { guest, command, .. } = sent.clone();
                self.send(&Subject::Guest(guest), Message::Command(command));
            }
        }
    }
}
