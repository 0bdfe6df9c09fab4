//! What the core asks of agents: one desired state for each VM, node and Machine.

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
    /// The delete is refused unless another host can take the VM.
    pub needs_room: bool,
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

/// A command in force, and the agent's latest report on it.
#[derive(Clone, Debug)]
pub(crate) struct Issued {
    pub command: Command,
    pub report: Option<Report>,
    pub generation: u64,
}
