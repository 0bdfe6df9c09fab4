//! All that a step may know of the world around its evacuation.

use std::{cell::Cell, sync::Arc};

use decant_guards::fault;
use jiff::{SignedDuration, Timestamp};

use super::{
    budget::DisruptionBudget,
    etcd::Quorum,
    record::{Fallback, Method, NodeRef, Order, Spec},
    state::Facts,
};
use crate::{
    EvacuationId, GuestId, HostId, MaintenanceName, NodeName, VmId,
    clock::{Clock, after},
    command::{Action, Issued, Target, VmIntent},
    machine::{Fence, Machine, MachineId},
    maintenance::{Emergency, Notice},
    model::guest::GuestView,
    policy::{FallbackMode, Mode, OnDrainTimeout, OnNoRoom, Rules},
    view::{AddressOnRestart, Migration, Node, Presence, Report, Vm, Vmi},
};

pub(crate) struct Context<'a> {
    pub id: &'a EvacuationId,
    pub spec: &'a Spec,
    pub started_at: Timestamp,
    pub vm_id: VmId,
    pub vm: Option<&'a Vm>,
    /// `None` if the host cannot be seen.
    pub host_cordoned: Option<bool>,
    /// The host counts as cordoned only because of a drain taint.
    pub host_by_taint: bool,
    pub summons: Option<Summons<'a>>,
    pub infra: Presence,
    pub pause: Option<&'a Order>,
    /// The Machine that the VM's labels name, whichever guest it is of.
    pub named_machine: Option<&'a Machine>,
    pub machine_is_in_view: bool,
    pub guest: &'a GuestView,
    /// The VM may be a node of that guest (invariant 8).
    pub granted: bool,
    pub rules: &'a Rules,
    pub agent_grace: SignedDuration,
    pub peers: &'a dyn Peers,
    pub clock: &'a Clock,
    /// Set by a step that has looked at more of the guest than its own node.
    pub interest: Cell<Option<Interest>>,
}

/// The maintenance that is at work on the host.
pub(crate) struct Summons<'a> {
    pub maintenance: &'a MaintenanceName,
    pub reason: &'a str,
    pub emergency: Option<Emergency>,
    pub notice: Option<&'a Notice>,
}

/// What an evacuation may ask about the others.
pub(crate) trait Peers {
    fn issued(&self, target: &Target) -> Option<&Issued>;
    fn budget(&self, guest: &GuestId) -> Arc<DisruptionBudget>;
    /// So many are ahead of it in that line that a change of the guest does not wake it.
    fn is_far_back(&self, cx: &Context, line: Interest) -> bool;
    /// A later evacuation of the same VM has deleted its VMI.
    fn is_superseded(&self, spec: &Spec) -> bool;
    /// The maintenance is gone or has left the host out, and no other is at work there.
    fn maintenance_has_let_go(&self, name: &MaintenanceName, host: &HostId) -> bool;
    /// How many of the guest's VMs on the host, this one included, have yet to be stopped.
    fn restarts_left(&self, spec: &Spec) -> usize;
    /// Another evacuation has taken this Machine for its successor.
    fn is_claimed(&self, machine: &MachineId, by_other_than: &EvacuationId) -> bool;
    /// Whether the circuit breaker is open, counting this failure even if it is not stored yet.
    fn breaker_stops(&self, cx: &Context, fallback: &Fallback) -> bool;
    /// When the line for this host's migration slots last moved. It is moving now while a slot
    /// holds a migration that is inside its window.
    fn line_moved_at(&self, host: &HostId, now: Timestamp) -> Option<Timestamp>;
    /// Other VMs' migrations, inside their windows, fill the slots that this VM could use.
    fn slots_are_full(&self, cx: &Context) -> bool;
    /// An unfinished VMIM of ours that no stored record names, or that one followed and gave up on.
    fn stray_migration<'a>(&self, id: &VmId, vm: &'a Vm) -> Option<&'a Migration>;
    fn unseen_infra_since(&self, rules: &Rules) -> Option<Timestamp>;
}

/// Which changes of the guest must wake an evacuation.
///
/// Ordinary nodes that wait for the budget all get the same answer, so they stand in a line of
/// which only the head is woken. That keeps the cost of a change independent of the line's length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Interest {
    Any,
    LineOfServingNodes,
    LineOfUnseenNodes,
    LineOfCordonedNodes,
    /// It holds a slot, and is woken only while the budget is exceeded or others use it.
    Holder,
}

/// How much of the guest can be seen. One that is away is never taken for an empty one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Visibility {
    Full,
    /// Its agent has until then to send a snapshot.
    Awaited(Timestamp),
    Away,
}

/// Why nothing may be done about a VM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Observed {
    ByPolicy,
    Unfenced,
}

impl Observed {
    pub fn of(spec: &Spec, rules: &Rules, machine: Option<&Machine>) -> Option<Self> {
        let fenced = spec.machine.is_none() || machine.is_some_and(|it| it.fence == Fence::InForce);
        match (rules.mode, rules.unfenced) {
            (Mode::Observe, _) => Some(Self::ByPolicy),
            (Mode::Act, Mode::Observe) if !fenced && !fault!("act-unfenced") => {
                Some(Self::Unfenced)
            }
            (Mode::Act, _) => None,
        }
    }
}

/// The evacuation's VM, while it still has the VMI that is to leave.
#[derive(Clone, Copy)]
pub(crate) struct Running<'a> {
    pub vm: &'a Vm,
    pub vmi: &'a Vmi,
}

impl Running<'_> {
    pub fn node_ref(self, (name, node): (&NodeName, &Node)) -> NodeRef {
        NodeRef {
            name: name.clone(),
            boot_id: node.boot_id.clone(),
            control_plane: self.vm.control_plane || node.control_plane || node.etcd,
            address_matched: node.shares_address(self.vmi),
        }
    }
}

impl<'a> Context<'a> {
    pub fn now(&self) -> Timestamp {
        self.clock.now
    }

    /// The end of a window that opens now.
    pub fn deadline(&self, window: SignedDuration) -> Timestamp {
        after(self.now(), window)
    }

    pub fn running(&self) -> Option<Running<'a>> {
        let vm = self.vm?;
        let vmi = vm.vmi.as_ref().filter(|vmi| vmi.uid == self.spec.vmi.uid)?;
        Some(Running { vm, vmi })
    }

    pub fn has_left(&self, vmi: &Vmi) -> bool {
        vmi.host
            .as_ref()
            .is_some_and(|host| *host != self.spec.host)
    }

    pub fn observed(&self) -> Option<Observed> {
        Observed::of(self.spec, self.rules, self.named_machine)
    }

    pub fn sees_guest(&self) -> bool {
        self.granted && self.guest.presence.synced
    }

    pub fn visibility(&self) -> Visibility {
        // After an outage of the decider's own network the infra actuator may be the first back.
        let until = after(
            self.guest.presence.since.max(self.infra.since),
            self.agent_grace,
        );
        if self.sees_guest() {
            Visibility::Full
        } else if self.granted && !self.clock.passed(until) {
            Visibility::Awaited(until)
        } else {
            Visibility::Away
        }
    }

    /// The node that the record names, if it is in view.
    pub fn node<'n>(&self, node: &'n Option<NodeRef>) -> Option<(&'n NodeName, &'a Node)> {
        let name = &node.as_ref()?.name;
        self.sees_guest()
            .then_some((name, self.guest.nodes.get(name)?))
    }

    /// The node that fits the VM now; the one that the record names while the guest cannot be seen.
    pub fn find_node(&self, facts: &Facts, running: Running) -> Option<NodeRef> {
        if !self.sees_guest() {
            return facts.node.clone();
        }
        let name = self.guest.nodes.find(&self.vm_id, running.vm)?;
        Some(running.node_ref((name, self.guest.nodes.get(name)?)))
    }

    /// The VM's Machine, if Decant may touch it.
    pub fn machine(&self) -> Option<&'a Machine> {
        self.named_machine
            .filter(|machine| self.granted && machine.guest == self.spec.guest)
    }

    /// The guest's budget, whose changes then wake this evacuation.
    pub fn budget(&self, interest: Interest) -> Arc<DisruptionBudget> {
        self.interest.update(|earlier| earlier.or(Some(interest)));
        self.peers.budget(&self.spec.guest)
    }

    /// It is of the control plane, by its labels, its Machine or its Node's roles.
    pub fn is_member(&self, vm: &Vm) -> bool {
        let node = self.guest.node_of(&self.vm_id);
        vm.control_plane
            || self.machine().is_some_and(|it| it.control_plane)
            || node.is_some_and(|(_, it)| it.control_plane || it.etcd)
    }

    /// What is left of etcd without this VM. `None` if it holds no etcd.
    pub fn quorum(&self, vm: &Vm) -> Option<Quorum> {
        let budget = self.is_member(vm).then(|| self.budget(Interest::Any))?;
        budget.etcd(self.guest).without(&self.vm_id)
    }

    /// It is a member that a restart would break, and the others could take in a successor. kubeadm
    /// writes a member's address into the manifests of etcd and the API server.
    pub fn loses_address(&self, vm: &Vm) -> bool {
        let changes = vm
            .preflight
            .iter()
            .any(|it| it.address == AddressOnRestart::Changes);
        changes
            && self.machine().is_some_and(|it| it.kubeadm)
            && self.quorum(vm).is_some_and(|it| it.all.is_majority())
    }

    /// How the node would be brought back.
    pub fn method(&self, vm: &Vm) -> Method {
        // A Machine that is being deleted has its successor already, which we could not tell apart.
        let machine = self
            .machine()
            .filter(|it| it.pool.is_some() && !it.paused && !it.deleting);
        if machine.is_none() {
            return Method::Restart;
        }
        let quorum = self.quorum(vm).map(|it| it.all);
        let wanted = match self.rules.fallback {
            FallbackMode::Auto => vm.needs_new_machine() || self.loses_address(vm),
            FallbackMode::Restart => false,
            FallbackMode::Replace => true,
        };
        // The last member's successor would have nothing to join.
        let is_last = quorum.is_some_and(|it| it.members == 1);
        if wanted && !is_last {
            Method::Replace
        } else {
            Method::Restart
        }
    }

    /// Why the VM can come back only on its own host, if that is so.
    pub fn pinned(&self, vm: &Vm) -> Option<String> {
        let pinned = vm.preflight.as_ref().and_then(|it| it.pinned.clone());
        match (pinned, self.rules.on_no_room) {
            (None, OnNoRoom::StopInPlace) => vm.lack_of_room().cloned(),
            (pinned, OnNoRoom::StopInPlace | OnNoRoom::Wait) => pinned,
        }
    }

    /// Whether the VMI is deleted when the drain window ends, drained or not.
    pub fn forces(&self, facts: &Facts) -> bool {
        facts.orders.forced
            || self.rules.on_drain_timeout == OnDrainTimeout::Force
            || self.emergency().is_some()
    }

    /// This evacuation's command for `target`, once an agent has reported on it.
    pub fn answered(&self, target: &Target) -> Option<(&'a Action, &'a Report)> {
        let Issued {
            command, report, ..
        } = self.peers.issued(target)?;
        (command.evacuation.as_ref() == Some(self.id))
            .then_some((&command.action, report.as_ref()?))
    }

    /// The report on this evacuation's command for its VM, if `is` picks that command.
    pub fn vm_report(&self, is: impl FnOnce(&VmIntent) -> bool) -> Option<&'a Report> {
        match self.answered(&Target::Vm(self.vm_id.clone()))? {
            (Action::Vm(command), report) => is(&command.intent).then_some(report),
            _ => None,
        }
    }

    /// Why this evacuation's command for its node is failing, if it is.
    pub fn node_trouble(&self, node: &Option<NodeRef>) -> Option<String> {
        let target = Target::Node(self.spec.guest.clone(), node.as_ref()?.name.clone());
        let (_, report) = self.answered(&target)?;
        report.is_failing().then(|| report.message.clone())
    }

    /// The report on this evacuation's command for its Machine, if that command is failing.
    pub fn machine_trouble(&self) -> Option<&'a Report> {
        let (_, report) = self.answered(&Target::Machine(self.spec.machine()?))?;
        report.is_failing().then_some(report)
    }
}

impl Interest {
    pub const LINES: [Self; 3] = [
        Self::LineOfServingNodes,
        Self::LineOfUnseenNodes,
        Self::LineOfCordonedNodes,
    ];
}
