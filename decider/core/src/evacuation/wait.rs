//! What an evacuation can wait for (invariant 10), and the word, message and alert of each wait.

use jiff::Timestamp;

use super::{
    context::Observed,
    record::{Blocker, Order, Reason},
};
use crate::{GuestId, InfraName, NodeName, VmId, clock::show};

#[derive(Clone, Debug)]
pub(crate) enum Wait {
    InfraAway(InfraName),
    Paused(Order),
    PostCopy,
    PostCopyInWindow,
    PostCopyPastWindow,
    NoRoom(String),

    MigrationSlot,
    MigrationPending(String),
    MigrationNotCreated {
        name: String,
        cause: String,
    },
    MigrationRunning(String),
    OtherMigrationPending(String),
    OtherMigrationRunning(String),
    BehindOthers(String),
    MigrationHeldUp {
        name: String,
        cause: String,
    },
    Retrying {
        failed: u32,
        allowed: u32,
    },
    /// It goes back to the queue, for this reason.
    MigratingAgain(String),

    FallingBack(String),
    Suspended(Box<Wait>),
    ObservedFromHere(Observed),
    Observed {
        why: Observed,
        would: String,
    },
    NotGranted {
        vm: VmId,
        guest: GuestId,
    },
    PolicyInvalid(String),
    BreakerOpen,
    HostNotCordoned {
        host_is_seen: bool,
    },
    CheckingPreflight,
    NoVm,
    VmStopping,
    DisksMissing(String),
    CannotStart(String),
    MachineDeleting {
        state: String,
        overdue: bool,
    },
    LastMember {
        members: usize,
        harm: String,
    },
    AwaitingGuest(Timestamp),
    AwaitingInfras(Timestamp),
    Notice {
        until: Timestamp,
        shown: NoticeShown,
    },
    Held(Timestamp),
    Schedule(Timestamp),
    Freeze {
        until: Timestamp,
        reason: Option<String>,
    },

    InLine(Option<Timestamp>),
    CatchingUp(VmId),
    MemberAway(VmId),
    OneAtATime(VmId),
    Budget {
        down: usize,
        size: usize,
        limit: usize,
        holder: VmId,
    },
    OthersDown {
        down: usize,
        size: usize,
        limit: usize,
    },
    Quorum {
        up: usize,
        members: usize,
    },
    QuorumUnseen,
    /// A tenant can bring the inner wait about, so it ends then.
    Stalling(Box<Wait>, Timestamp),
    /// The `stall` time has ended the inner wait, and this VM is the one that is down.
    Stalled(Box<Wait>, VmId),
    Deadlock {
        holder: VmId,
        by_budget: bool,
    },

    Detaching(Option<String>),
    AwaitingSuccessor(String),
    NoSuccessor(String),
    SuccessorLost(String),
    DrainBegun,
    Evicting(NodeName),
    DrainFailing {
        node: NodeName,
        cause: String,
    },
    PodsBlocked {
        node: NodeName,
        blocker: Box<Blocker>,
        left: u32,
    },
    VolumesAttached {
        node: NodeName,
        volumes: u32,
    },
    GuestAway,
    NodeNotFound,
    NodeAmbiguous {
        count: usize,
        such_as: [NodeName; 2],
    },
    DrainTimeout(Box<Wait>),
    HoldingRemediation(Option<String>),
    Unplugging,
    DrainResumed(String),
    /// The drain window has ended, and the inner wait keeps the VMI from being deleted.
    HeldAtDelete(Box<Wait>),
    LastMigration(Box<Wait>),

    Deleting(String),
    DeleteRefused {
        what: &'static str,
        cause: String,
    },
    CallingOff(String),
    AwaitingVm(String),
    AwaitingHost,
    Unschedulable(String),
    AwaitingNode(String),
    Uncordoning(Option<String>),
    HeldAfterRestart(Timestamp),
    Settling,
    Overdue(Box<Wait>),
}

/// Whether the tenant can be said to know of the restart (invariant 12).
#[derive(Clone, Debug)]
pub(crate) enum NoticeShown {
    Yes,
    /// The history keeps a wait's first words, which must not read as if the tenant was never told.
    NotYet,
    No(String),
}

/// A wait as people see it.
pub(crate) struct Shown {
    pub reason: Reason,
    pub message: String,
    /// It will not end without a person.
    pub alert: bool,
}

const POST_COPY: &str = "a migration is in post-copy, where stopping it would destroy the VM";

/// Someone else's words on why nothing moves, to follow our own.
pub(super) fn because(cause: &Option<impl std::fmt::Display>) -> String {
    cause
        .as_ref()
        .map_or(String::new(), |cause| format!(": {cause}"))
}

pub(super) fn held_by(hooks: &[String]) -> String {
    match hooks {
        [] => String::new(),
        _ => format!(", which waits for the hooks {}", hooks.join(", ")),
    }
}

impl Wait {
    /// When a wait at a gate ends by itself.
    pub fn until(&self) -> Option<Timestamp> {
        match *self {
            Self::AwaitingGuest(until)
            | Self::AwaitingInfras(until)
            | Self::Notice { until, .. }
            | Self::Held(until)
            | Self::Schedule(until)
            | Self::Freeze { until, .. }
            | Self::Stalling(_, until) => Some(until),
            Self::InLine(until) => until,
            _ => None,
        }
    }

    pub fn message(&self) -> String {
        self.show().message
    }

    #[rustfmt::skip]
    pub fn show(&self) -> Shown {
        use Reason as R;
        macro_rules! wait {
            ($reason:expr, $($text:tt)+) => { Shown { reason: $reason, message: format!($($text)+), alert: false } };
        }
        macro_rules! alert {
            ($($wait:tt)+) => { Shown { alert: true, ..wait!($($wait)+) } };
        }
        match self {
            Self::InfraAway(infra) => alert!(R::InfraAway, "the actuator of infra cluster {infra} is away"),
            Self::Paused(Order { by, reason, .. }) => wait!(R::Paused, "{by} paused this infra cluster: {reason}"),
            Self::PostCopy => alert!(R::PostCopy, "{POST_COPY}"),
            Self::PostCopyInWindow => wait!(R::PostCopy, "{POST_COPY}"),
            Self::PostCopyPastWindow => alert!(R::PostCopy, "{POST_COPY}; its window has run out"),
            Self::NoRoom(lack) => alert!(R::NoRoom, "the VM keeps running for lack of room: {lack}"),

            Self::MigrationSlot => wait!(R::MigrationSlot, "waiting for one of KubeVirt's migration slots"),
            Self::MigrationPending(name) => wait!(R::MigrationPending, "migration {name} has not started"),
            Self::MigrationNotCreated { name, cause } =>
                wait!(R::MigrationPending, "migration {name} could not be created yet: {cause}"),
            Self::MigrationRunning(name) => wait!(R::MigrationRunning, "migration {name} is running"),
            Self::OtherMigrationPending(name) => wait!(R::OtherMigration, "someone else's migration {name} has not started"),
            Self::OtherMigrationRunning(name) => wait!(R::OtherMigration, "following someone else's migration {name}"),
            Self::BehindOthers(name) => wait!(R::MigrationSlot, "migration {name} waits behind others that fill KubeVirt's slots"),
            Self::MigrationHeldUp { name, cause } => wait!(R::MigrationHeldUp, "KubeVirt holds migration {name} up: {cause}"),
            Self::Retrying { failed: 0, .. } => wait!(R::RetryingMigration, "pausing before the next migration"),
            Self::Retrying { failed, allowed } =>
                wait!(R::RetryingMigration, "pausing before the next migration; {failed} of {allowed} attempts have failed"),
            Self::MigratingAgain(why) => wait!(R::RetryingMigration, "{why}; trying again"),

            Self::FallingBack(cause) => wait!(R::FallingBack, "{cause}"),
            Self::Suspended(why) => wait!(why.show().reason, "the drain is suspended: {}", why.message()),
            Self::ObservedFromHere(Observed::ByPolicy) => wait!(R::Observing, "it is only observed from here on"),
            Self::ObservedFromHere(Observed::Unfenced) => wait!(R::Unfenced, "it is only observed from here on"),
            Self::Observed { why: Observed::ByPolicy, would } => wait!(R::Observing, "only observed, as the policy says: {would}"),
            Self::Observed { why: Observed::Unfenced, would } =>
                alert!(R::Unfenced, "only observed, since CAPK is not seen to be fenced off from this VM: {would}"),
            Self::NotGranted { vm: VmId { infra, namespace, .. }, guest } =>
                alert!(R::NotGranted, "no policy lets VMs in namespace {namespace} of infra cluster {infra} be nodes of {guest}"),
            Self::PolicyInvalid(problem) => alert!(R::PolicyInvalid, "{problem}"),
            Self::BreakerOpen => alert!(R::BreakerOpen,
                "too many migrations have failed in a row in this infra cluster, which points at KubeVirt and not at the VMs"),
            Self::HostNotCordoned { host_is_seen } => wait!(R::HostNotCordoned,
                "the mark is the descheduler's, or older than Decant's view: the VM is restarted only once its host is cordoned{}",
                if *host_is_seen { "" } else { "; the infra actuator cannot see this host" }),
            Self::CheckingPreflight => wait!(R::CheckingWayBack, "the infra actuator is checking that the VM would come back"),
            Self::NoVm => alert!(R::NoVm, "no VirtualMachine owns the VMI, so nothing would bring it back"),
            Self::VmStopping => wait!(R::VmStopping, "someone else is stopping or deleting the VM"),
            Self::DisksMissing(problem) => alert!(R::DisksMissing, "the VM would not come back: {problem}"),
            Self::CannotStart(cause) => alert!(R::CannotStart, "the VM would not come back: {cause}"),
            Self::MachineDeleting { state, overdue } =>
                Shown { alert: *overdue, ..wait!(R::VmStopping, "someone else is deleting the Machine{state}") },
            Self::LastMember { members: 1, harm } => alert!(R::LastMember, "it is the cluster's only etcd member, and {harm}"),
            Self::LastMember { members, harm } =>
                alert!(R::LastMember, "it is one of only {members} etcd members, which have no majority without it, and {harm}"),
            Self::AwaitingGuest(_) => wait!(R::AwaitingGuest, "waiting a little for the guest's agent to send its view"),
            Self::AwaitingInfras(_) =>
                wait!(R::AwaitingGuest, "waiting a little for the other infra clusters that may hold the guest's VMs"),
            Self::Notice { shown: NoticeShown::Yes, .. } => wait!(R::Notice, "the notice period is running, and the node shows the notice"),
            Self::Notice { shown: NoticeShown::NotYet, .. } => wait!(R::Notice, "the notice period has begun, and the notice is on its way to the node"),
            Self::Notice { shown: NoticeShown::No(why), .. } => wait!(R::Notice, "the notice period is running, and the tenant has not been told: {why}"),
            Self::Held(_) => wait!(R::Held, "the tenant holds the node with decant.dev/hold"),
            Self::Schedule(until) => wait!(R::Schedule, "the restart schedule allows no drain before {}", show(*until)),
            Self::Freeze { until, reason: None } => wait!(R::Schedule, "a freeze allows no drain before {}", show(*until)),
            Self::Freeze { until, reason: Some(reason) } =>
                wait!(R::Schedule, "a freeze ({reason}) allows no drain before {}", show(*until)),

            Self::InLine(_) => wait!(R::Budget, "other nodes of the guest are ahead of it in the line for the budget"),
            Self::CatchingUp(vm) => wait!(R::Held, "the tenant's hold on the restarted node of {vm} delays the next restart"),
            Self::MemberAway(vm) => wait!(R::Quorum, "control-plane members go one at a time, and {vm} is not back"),
            Self::OneAtATime(vm) => wait!(R::Budget, "without a view of their nodes, VMs go one at a time, and {vm} is not back"),
            Self::Budget { down, size, limit, holder } =>
                wait!(R::Budget, "{down} of {size} nodes are down, and the budget is {limit}; {holder} is not back"),
            Self::OthersDown { down, size, limit } =>
                wait!(R::Budget, "{down} of {size} nodes are down or cordoned, not by Decant, and the budget is {limit}"),
            Self::Quorum { up, members } =>
                alert!(R::Quorum, "only {up} of the {members} control-plane members would be up, which is no majority"),
            Self::QuorumUnseen => alert!(R::Quorum, "the guest's agent is away, so the control plane's health is unknown"),
            Self::Stalling(inner, _) => Shown { alert: false, ..inner.show() },
            Self::Stalled(inner, vm) =>
                wait!(inner.show().reason, "{}; going on one at a time, and {vm} is not back", inner.message()),
            Self::Deadlock { holder, by_budget } => alert!(R::Deadlock,
                "{holder} is pinned to this host and keeps its slot until the host is uncordoned, which waits for this VM: {} ends it",
                if *by_budget { "only force or a larger budget" } else { "only force" }),

            Self::Detaching(trouble) => wait!(R::AwaitingSuccessor, "detaching the Machine from its pool, so that a successor is made first{}",
                because(trouble)),
            Self::AwaitingSuccessor(state) => wait!(R::AwaitingSuccessor, "the drain begins when the Machine has a successor: {state}"),
            Self::NoSuccessor(cause) => alert!(R::NoSuccessor, "no successor was Ready in time, so the Machine stays in its pool: {cause}"),
            Self::SuccessorLost(state) => alert!(R::NoSuccessor, "the Machine's successor no longer serves: {state}"),
            Self::DrainBegun => wait!(R::Evicting, "draining the node"),
            Self::Evicting(node) => wait!(R::Evicting, "evicting the pods of node {node}"),
            Self::DrainFailing { node, cause } => wait!(R::Evicting, "the drain of node {node} is failing: {cause}"),
            Self::PodsBlocked { node, blocker, left } => wait!(R::PodsBlocked, "pod {} is blocked by {}; {left} left on node {node}", blocker.pod,
                match (blocker.pdb.as_str(), blocker.message.as_str()) {
                    ("", "") => blocker.cause.clone(),
                    ("", words) => format!("{} ({words})", blocker.cause),
                    (pdb, _) => format!("PodDisruptionBudget {pdb}"),
                }),
            Self::VolumesAttached { node, volumes } => wait!(R::VolumesAttached, "volumes still attached to node {node}: {volumes}"),
            Self::GuestAway => wait!(R::GuestAway, "the guest's agent is away, so its node cannot be drained"),
            Self::NodeNotFound => wait!(R::NodeNotFound, "no node of the guest fits the VM"),
            Self::NodeAmbiguous { count, such_as: [one, other] } =>
                wait!(R::NodeAmbiguous, "{count} nodes fit the VM, such as {one} and {other}"),
            Self::DrainTimeout(inner) =>
                alert!(R::DrainTimeout, "the drain window has run out, and the policy is Hold: {}", inner.message()),
            Self::HoldingRemediation(trouble) => wait!(R::HoldingRemediation,
                "the node is drained; its Machine is being marked to skip remediation{}",
                because(trouble)),
            Self::Unplugging =>
                wait!(R::VolumesAttached, "the node is drained; the VM may migrate once KubeVirt has detached its hotplugged volumes"),
            Self::DrainResumed(cause) => wait!(R::Evicting, "the last try at migrating is over: {cause}"),
            Self::HeldAtDelete(inner) => alert!(inner.show().reason, "the drain window has ended, and the VM keeps running: {}", inner.message()),
            Self::LastMigration(inner) => Shown { message: format!("trying to migrate the drained VM: {}", inner.message()), ..inner.show() },

            Self::Deleting(state) => wait!(R::Deleting, "{state}"),
            Self::DeleteRefused { what, cause } => alert!(R::DeleteRefused, "the {what} was not deleted: {cause}"),
            Self::CallingOff(cause) => wait!(R::CallingOff, "withdrawing the delete: {cause}"),
            Self::AwaitingVm(state) => wait!(R::AwaitingVm, "{state}"),
            Self::AwaitingHost => wait!(R::AwaitingHost, "the VM is pinned to its host, and comes back once that is uncordoned"),
            Self::Unschedulable(lack) => alert!(R::NoRoom, "no host has room for the new VMI: {lack}"),
            Self::AwaitingNode(state) => wait!(R::AwaitingNode, "{state}"),
            Self::Uncordoning(None) => wait!(R::Uncordoning, "the node is back; lifting the cordon"),
            Self::Uncordoning(Some(cause)) => wait!(R::Uncordoning, "the node is back, and its cordon could not be lifted yet: {cause}"),
            Self::HeldAfterRestart(end) => wait!(R::Held,
                "the tenant holds the restarted node, which delays the guest's next restart until {} at most", show(*end)),
            Self::Settling => wait!(R::Settling, "the node is back, and must stay Ready for the settle time"),
            Self::Overdue(inner) => alert!(R::Overdue, "the return window has run out: {}", inner.message()),
        }
    }
}
