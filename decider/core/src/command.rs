//! What the core asks of agents: one desired state for each VM, node and Machine.

use std::collections::BTreeMap;

use jiff::Timestamp;

use crate::{
    EvacuationId, GuestId, HostName, NodeName, VmId, VmiUid,
    machine::{MachineCommand, MachineId},
    view::{Cordon, Report},
};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target {
    Vm(VmId),
    Node(GuestId, NodeName),
    Machine(MachineId),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Command {
    /// `None` for a clean-up that no record explains.
    pub evacuation: Option<EvacuationId>,
    pub action: Action,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    Vm(VmCommand),
    Node(NodeCommand),
    Machine(MachineCommand),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VmCommand {
    pub intent: VmIntent,
    pub vmi: VmiUid,
    pub host: HostName,
    /// The name of our VMIM.
    pub migration: Option<String>,
}

/// See `decant.v1.VmIntent` for what an actuator does about each.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum VmIntent {
    Migrate,
    ClearMark { mark: HostName },
    Withdraw,
    Confirm,
    Restart { forced: bool },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeCommand {
    pub intent: NodeIntent,
    /// What the tenant is told; `None` removes the condition.
    pub notice: Option<String>,
}

/// See `decant.v1.NodeIntent` for what an actuator does about each.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NodeIntent {
    Announce,
    Release,
    Adopt(Cordon),
    Cordon(Cordon),
    Drain(Cordon, DrainWindow),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DrainWindow {
    pub start: Timestamp,
    pub deadline: Timestamp,
    pub force: bool,
}

/// A change of command, to be sent in order. `None` withdraws the target's command.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dispatch {
    pub target: Target,
    pub generation: u64,
    pub command: Option<Command>,
}

/// The commands in force. A report is kept only while the command that it answers stands, so a
/// late "drained" can never count for a later drain.
#[derive(Clone, Debug, Default)]
pub(crate) struct Commands {
    issued: BTreeMap<Target, Issued>,
    generation: u64,
    outbox: Vec<Dispatch>,
}

#[derive(Clone, Debug)]
pub(crate) struct Issued {
    pub command: Command,
    pub report: Option<Report>,
    generation: u64,
}

impl Commands {
    pub fn get(&self, target: &Target) -> Option<&Issued> {
        self.issued.get(target)
    }

    pub fn set(&mut self, target: Target, command: Option<Command>) {
        if self.get(&target).map(|issued| &issued.command) == command.as_ref() {
            return;
        }
        self.generation += 1;
        let generation = self.generation;
        match command.clone() {
            Some(command) => self.issued.insert(
                target.clone(),
                Issued {
                    command,
                    report: None,
                    generation,
                },
            ),
            None => self.issued.remove(&target),
        };
        self.outbox.push(Dispatch {
            target,
            generation,
            command,
        });
    }

    /// Returns whether the report answers the command in force.
    pub fn report(&mut self, target: &Target, generation: u64, report: Report) -> bool {
        let issued = self
            .issued
            .get_mut(target)
            .filter(|issued| issued.generation == generation);
        issued.map(|issued| issued.report = Some(report)).is_some()
    }

    pub fn targets(&self) -> impl Iterator<Item = &Target> {
        self.issued.keys()
    }

    /// The nodes of one guest that have a command.
    pub fn nodes(&self, guest: &GuestId) -> Vec<NodeName> {
        self.issued
            .range(Target::Node(guest.clone(), NodeName::default())..)
            .map_while(|(target, _)| match target {
                Target::Node(of, node) if of == guest => Some(node.clone()),
                _ => None,
            })
            .collect()
    }

    pub fn take_dispatches(&mut self) -> Vec<Dispatch> {
        std::mem::take(&mut self.outbox)
    }
}
