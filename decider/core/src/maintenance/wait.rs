//! What a host of a maintenance can wait for (invariant 10), and the word, message and alert of each.

use jiff::Timestamp;

use super::HostStatus;
use crate::{
    GuestId, HostName, InfraName, MaintenanceName, VmId, clock::show, evacuation::outlook::Gate,
    record::Order,
};

#[derive(Clone, Debug)]
pub(crate) enum Wait {
    InfraAway(InfraName),
    Invalid(String),
    NotFound,
    Unsupported,
    Refused(String),

    Paused,
    InfraPaused(Order),
    NotBefore(Timestamp),
    HostDown,
    InAnother(MaintenanceName),
    Surveying,
    /// A VM on it would stand at this gate, and these other gates lie ahead.
    Gate(VmId, Gate, Vec<String>),
    MaxParallel {
        out: usize,
        places: usize,
        others: Vec<HostName>,
        stuck: bool,
    },
    Competing {
        guest: GuestId,
        with: HostName,
    },
    AwaitingDoneHosts,
    InLine,

    Cordoning,
    VmsLeft {
        count: usize,
        vm: VmId,
        state: String,
        alert: bool,
    },
    PodsLeft(String),
    DeadlineAtRisk {
        deadline: Timestamp,
        cause: String,
    },

    AwaitingReboot,
    AwaitingRelease,
    AwaitingReady,
    AwaitingKubeVirt,
    Uncordoning,
    AwaitingGuest {
        vm: VmId,
        state: String,
        alert: bool,
    },
    Overdue(Box<Wait>),
}

impl Wait {
    /// Its word, its message and whether it needs a person.
    #[rustfmt::skip]
    pub fn show(&self) -> (String, String, bool) {
        macro_rules! wait {
            ($reason:expr, $alert:expr, $($text:tt)+) => { ($reason.to_string(), format!($($text)+), $alert) };
        }
        match self {
            Self::InfraAway(infra) => wait!("InfraAway", true, "the actuator of infra cluster {infra} is away"),
            Self::Invalid(problem) => wait!("Invalid", true, "{problem}"),
            Self::NotFound => wait!("HostNotFound", true, "its Node has been deleted"),
            Self::Unsupported => wait!("Unsupported", true, "no boot ID of it is reported: upgrade the infra actuator"),
            Self::Refused(cause) => wait!("Refused", true, "the infra actuator cannot act on it: {cause}"),

            Self::Paused => wait!("Paused", false, "the maintenance is paused"),
            Self::InfraPaused(Order { by, reason, .. }) => wait!("Paused", false, "{by} paused this infra cluster: {reason}"),
            Self::NotBefore(time) => wait!("NotBefore", false, "no host starts before {}", show(*time)),
            Self::HostDown => wait!("HostDown", true, "it is not Ready, so its pods cannot be evicted"),
            Self::InAnother(name) => wait!("OtherMaintenance", false, "maintenance {name} is at work on it"),
            Self::Surveying => wait!("Surveying", false, "the infra actuator is checking that its VMs can leave"),
            Self::Gate(vm, gate, more) => wait!(gate.reason, gate.blocks(), "{vm}: {}{}", gate.message,
                if more.is_empty() { String::new() } else { format!("; also ahead: {}", more.join(", ")) }),
            Self::MaxParallel { out, places, others, stuck } => wait!("MaxParallel", *stuck,
                "hosts out of service: {out}, and maxParallel is {places}{}", not_ours(others)),
            Self::Competing { guest, with } =>
                wait!("Competing", false, "it and {with} would compete for the budget or quorum of {guest}"),
            Self::AwaitingDoneHosts =>
                wait!("AwaitingDoneHosts", false, "its VMs would have to move twice until another host is done"),
            Self::InLine => wait!("InLine", false, "hosts that cost less go first"),

            Self::Cordoning => wait!("Evicting", false, "cordoning it and evicting its pods"),
            Self::VmsLeft { count, vm, state, alert } => wait!("VmsLeft", *alert, "VMs left: {count}; {vm}: {state}"),
            Self::PodsLeft(state) => wait!("PodsLeft", false, "{state}"),
            Self::DeadlineAtRisk { deadline, cause } =>
                wait!("DeadlineAtRisk", true, "it will not be empty by {} as things stand: {cause}", show(*deadline)),

            Self::AwaitingReboot => wait!("AwaitingReboot", false, "it is empty, and awaits a new boot"),
            Self::AwaitingRelease => wait!("AwaitingRelease", false, "it is empty, until `decant maintenance done` names it"),
            Self::AwaitingReady => wait!("AwaitingReady", false, "its Node is not Ready"),
            Self::AwaitingKubeVirt => wait!("AwaitingKubeVirt", false, "virt-handler has not made it schedulable for VMs again"),
            Self::Uncordoning => wait!("Uncordoning", false, "it is back; lifting the cordon"),
            Self::AwaitingGuest { vm, state, alert } => wait!("AwaitingGuest", *alert, "{vm} is not back: {state}"),
            Self::Overdue(inner) => wait!("Overdue", true, "it is overdue, and keeps its place: {}", inner.show().1),
        }
    }
}

fn not_ours(hosts: &[HostName]) -> String {
    match hosts {
        [] => String::new(),
        [one] => format!("; {one} is down, cordoned or in another maintenance"),
        [one, rest @ ..] => format!(
            "; {one} and {} more are down, cordoned or in another maintenance",
            rest.len()
        ),
    }
}

impl HostStatus {
    pub(super) fn say(&mut self, wait: &Wait) {
        (self.reason, self.message, self.alert) = wait.show();
    }
}
