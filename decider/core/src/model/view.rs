//! What agents tell the core. `decant.v1` describes each field; this is its typed form.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

pub use super::{
    eviction::{EvictionStrategy, Unhandled},
    host::{Host, HostMark, Survey},
};
use crate::{
    EvacuationId, GuestId, HostName, NodeName, VmId, VmiUid, machine::MachineId,
    record::DrainProgress,
};

/// A snapshot of an infra cluster, or changes to one.
#[derive(Clone, Debug, Default)]
pub struct InfraUpdate {
    pub limits: Option<MigrationLimits>,
    /// `None` removes a host.
    pub hosts: Vec<(HostName, Option<Host>)>,
    pub vms: Vec<(VmId, Option<Vm>)>,
}

/// A snapshot of a guest, or changes to one. `None` removes a node.
pub type GuestUpdate = Vec<(NodeName, Option<Node>)>;

/// Whether a view is complete, and since when that has been so or not.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Presence {
    pub synced: bool,
    pub since: Timestamp,
    /// When it was last seen to end being complete. Before that, Decant could act on it.
    pub lost_at: Timestamp,
}

impl Presence {
    pub fn set(&mut self, synced: bool, now: Timestamp) {
        // An agent that keeps connecting without ever completing a snapshot stays away.
        if synced != self.synced {
            // Nothing could be done in a moment between two absences, so they are one.
            let was_a_moment = now.duration_since(self.since) < jiff::SignedDuration::from_secs(2);
            let lost_at = if synced || was_a_moment {
                self.lost_at
            } else {
                now
            };
            *self = Self {
                synced,
                since: now,
                lost_at,
            };
        }
    }
}

/// How many migrations KubeVirt runs at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MigrationLimits {
    pub per_cluster: usize,
    pub per_host: usize,
}

impl Default for MigrationLimits {
    fn default() -> Self {
        Self {
            per_cluster: 5,
            per_host: 2,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Vm {
    /// `None` if the VM is not Decant's.
    pub guest: Option<GuestId>,
    /// Its labels name a guest, whatever its eviction strategy.
    pub names_guest: bool,
    pub eviction_strategy: EvictionStrategy,
    /// What KubeVirt says of why it is not up.
    pub trouble: Option<Box<str>>,
    pub control_plane: bool,
    pub node_name: Option<NodeName>,
    pub hostname: String,
    pub firmware_uuid: String,
    pub capk_machine: Option<Arc<str>>,
    pub owner: Owner,
    /// Its VirtualMachine is being deleted, and not merely halted.
    pub deleted: bool,
    pub vmi: Option<Vmi>,
    pub migrations: Vec<Migration>,
    pub preflight: Option<Box<Preflight>>,
}

impl Vm {
    pub fn machine(&self) -> Option<MachineId> {
        Some(MachineId {
            namespace: self.guest.as_ref()?.namespace.clone(),
            name: self.capk_machine.clone()?,
        })
    }

    /// It has a VMI that is ready and is not on its way out.
    pub fn is_up(&self) -> bool {
        self.vmi
            .as_ref()
            .is_some_and(|vmi| vmi.ready && vmi.is_live())
    }

    /// It is up, with another VMI than `old`.
    pub(crate) fn runs_another_than(&self, old: &VmiUid) -> bool {
        self.is_up() && self.vmi.as_ref().is_some_and(|vmi| vmi.uid != *old)
    }

    pub fn needs_new_machine(&self) -> bool {
        let preflight = self.preflight.as_ref();
        preflight.is_some_and(|it| it.needs_new_machine.is_some())
    }

    /// What the other hosts lack to take it, by the actuator's count or by the scheduler's word.
    pub(crate) fn lack_of_room(&self) -> Option<&String> {
        let counted = self.preflight.as_ref().and_then(|it| it.room.lack());
        counted.or_else(|| {
            self.unfinished_migrations()
                .find_map(|it| it.unschedulable.as_ref())
        })
    }

    pub(crate) fn started_migration(&self) -> Option<&Migration> {
        let mut migrations = self.migrations.iter();
        migrations.find(|it| it.state == MigrationState::Started)
    }

    pub(crate) fn has_unfinished_migration(&self) -> bool {
        self.unfinished_migrations().next().is_some()
    }

    pub fn migration(&self, name: &str) -> Option<&Migration> {
        self.migrations
            .iter()
            .find(|migration| migration.name == name)
    }

    pub fn unfinished_migrations(&self) -> impl Iterator<Item = &Migration> {
        self.migrations
            .iter()
            .filter(|migration| migration.is_unfinished())
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Owner {
    /// A bare VMI.
    #[default]
    None,
    Active,
    Stopping,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Vmi {
    pub uid: VmiUid,
    pub host: Option<HostName>,
    pub mark: Option<HostName>,
    pub descheduled: bool,
    pub ready: bool,
    pub terminating: bool,
    pub finished: bool,
    /// Why it cannot migrate.
    pub not_migratable: Option<String>,
    pub migrating: bool,
    pub post_copy: bool,
    pub memory_bytes: u64,
    /// How long KubeVirt gives a migration of it. 0 if the actuator does not say.
    pub migration_timeout_seconds: u64,
    /// It cannot migrate only because of volumes that a drain detaches.
    pub hotplug_blocks_migration: bool,
    /// The scheduler's words, while its pod has no host.
    pub unschedulable: Option<String>,
    pub addresses: Vec<String>,
}

impl Vmi {
    /// KubeVirt's own timeout. An actuator of 0.1 does not report it; the default is 150 s a GiB.
    pub(crate) fn migration_timeout(&self) -> SignedDuration {
        let seconds = match self.migration_timeout_seconds {
            0 => self.memory_bytes.div_ceil(1 << 30).saturating_mul(150),
            seconds => seconds,
        };
        SignedDuration::from_secs(seconds.try_into().unwrap_or(i64::MAX))
    }

    pub fn is_live(&self) -> bool {
        !self.terminating && !self.finished
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Migration {
    pub name: String,
    pub state: MigrationState,
    pub withdrawn: bool,
    pub message: String,
    pub ended: Option<Timestamp>,
    /// The quota or backup that keeps it pending.
    pub held_up: Option<String>,
    /// It has a target pod, and so one of KubeVirt's slots.
    pub has_target: bool,
    /// The scheduler's words, while that pod has no host.
    pub unschedulable: Option<String>,
}

impl Migration {
    pub fn is_unfinished(&self) -> bool {
        matches!(
            self.state,
            MigrationState::Pending | MigrationState::Started
        )
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MigrationState {
    #[default]
    Pending,
    /// It has reached the VMI.
    Started,
    Succeeded,
    Failed,
}

/// Whether a VM would come back. Each text gives the cause.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Preflight {
    pub pinned: Option<String>,
    pub no_other_host: Option<String>,
    pub needs_new_machine: Option<String>,
    pub disk_problems: Vec<DiskProblem>,
    pub room: Room,
    pub cannot_start: Option<String>,
    pub wipes_disk: Option<String>,
    pub address: AddressOnRestart,
}

/// Whether a host that is not being drained can take the VM.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Room {
    Fits,
    /// What is lacking.
    None(String),
    /// Why, if the actuator says.
    Unchecked(String),
}

impl Room {
    pub fn lack(&self) -> Option<&String> {
        match self {
            Self::None(lack) => Some(lack),
            Self::Fits | Self::Unchecked(_) => None,
        }
    }
}

impl Default for Room {
    fn default() -> Self {
        Self::Unchecked(String::new())
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum AddressOnRestart {
    #[default]
    Uncertain,
    Kept,
    Changes,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DiskProblem {
    pub message: String,
    /// A restart would meet it too; a replacement always does.
    pub on_restart: bool,
    pub plan_only: bool,
}

/// A guest's Node. A tenant can write all of it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Node {
    pub provider_id: String,
    pub instance_id: String,
    pub system_uuid: String,
    pub hostname: String,
    pub ready: bool,
    pub boot_id: String,
    pub addresses: Vec<String>,
    pub control_plane: bool,
    pub etcd: bool,
    pub cordoned: bool,
    pub cordon: Option<Cordon>,
    pub held: bool,
    /// The tenant has said, with `decant.dev/ready`, that its restart may begin now.
    pub restart_allowed: bool,
    /// What its Ready condition says while that is not true.
    pub trouble: Option<Box<str>>,
    pub announced: bool,
}

impl Node {
    pub(crate) fn shares_address(&self, vmi: &Vmi) -> bool {
        self.addresses.iter().any(|it| vmi.addresses.contains(it))
    }
}

/// The signature on a cordon of ours.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cordon {
    pub evacuation: EvacuationId,
    pub vmi: VmiUid,
    pub boot_id: String,
}

/// How a command is going.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report {
    pub outcome: Outcome,
    pub message: String,
    pub drain: Option<DrainProgress>,
}

impl Report {
    pub(crate) fn is_done(&self) -> bool {
        self.outcome == Outcome::Done
    }

    pub(crate) fn is_failing(&self) -> bool {
        matches!(self.outcome, Outcome::Retrying | Outcome::Refused)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Outcome {
    #[default]
    Working,
    Done,
    Retrying,
    Refused,
}
