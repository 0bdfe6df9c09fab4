//! What the core asks of agents: one desired state for each VM, node, Machine and host.

use jiff::Timestamp;

use crate::{
    EvacuationId, GuestId, HostId, HostName, MaintenanceName, NodeName, VmId, VmiUid,
    machine::{MachineCommand, MachineId},
    view::{Cordon, Report},
};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target {
    Vm(VmId),
    Node(GuestId, NodeName),
    Machine(MachineId),
    Host(HostId),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Command {
    /// `None` for a host, and for a clean-up that no record explains.
    pub evacuation: Option<EvacuationId>,
    pub action: Action,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    Vm(VmCommand),
    Node(NodeCommand),
    Machine(MachineCommand),
    Host(HostCommand),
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

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostCommand {
    pub maintenance: MaintenanceName,
    pub intent: HostIntent,
    pub survey: Option<SurveyRequest>,
}

/// See `decant.v1.HostIntent` for what an actuator does about each. Where maintenances share a host,
/// the last in this order counts.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum HostIntent {
    Release,
    Await { steer: bool },
    Cordon,
    Signal { boot_id: String },
    Drain,
}

/// The last two fields only tell one request from another.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SurveyRequest {
    /// The hosts that are being emptied, whose VMs compete for room.
    pub beside: Vec<HostName>,
    pub hosts_out: usize,
    pub asked_at: Timestamp,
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
