//! The words for where an evacuation stands and why. They are stored, so none may be renamed.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantArray};

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    JsonSchema,
    Display,
    EnumString,
    VariantArray,
)]
pub enum Phase {
    Queued,
    Submitted,
    Migrating,
    Waiting,
    Draining,
    Restarting,
    Migrated,
    Restarted,
    Replaced,
    Cancelled,
    Gone,
}

impl Phase {
    pub const ALL: &[Self] = Self::VARIANTS;

    pub fn is_final(self) -> bool {
        use Phase::*;
        match self {
            Queued | Submitted | Migrating | Waiting | Draining | Restarting => false,
            Migrated | Restarted | Replaced | Cancelled | Gone => true,
        }
    }

    /// It counts against its guest's budget.
    pub fn holds_slot(self) -> bool {
        matches!(self, Self::Draining | Self::Restarting)
    }

    /// It counts against KubeVirt's limits on migrations.
    pub fn is_migration(self) -> bool {
        matches!(self, Self::Submitted | Self::Migrating)
    }
}

/// What an evacuation waits for, or how it ended.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    Display,
    EnumString,
)]
pub enum Reason {
    // In any phase.
    InfraAway,
    Paused,
    PostCopy,
    NewerRelease,
    NoRoom,
    // While migrating.
    MigrationSlot,
    MigrationPending,
    MigrationRunning,
    OtherMigration,
    MigrationHeldUp,
    RetryingMigration,
    // While waiting.
    FallingBack,
    Observing,
    Unfenced,
    NotGranted,
    PolicyInvalid,
    BreakerOpen,
    HostNotCordoned,
    CheckingWayBack,
    NoVm,
    VmStopping,
    DisksMissing,
    CannotStart,
    LastMember,
    NoSuccessor,
    AwaitingGuest,
    Notice,
    Held,
    Schedule,
    Budget,
    Quorum,
    Deadlock,
    // While draining.
    AwaitingSuccessor,
    Evicting,
    PodsBlocked,
    VolumesAttached,
    GuestAway,
    NodeNotFound,
    NodeAmbiguous,
    DrainTimeout,
    HoldingRemediation,
    // While restarting.
    Deleting,
    DeleteRefused,
    CallingOff,
    AwaitingVm,
    AwaitingHost,
    AwaitingNode,
    Uncordoning,
    Settling,
    Overdue,
    // Endings.
    Migrated,
    LateSuccess,
    Recovered,
    Unverified,
    Released,
    Superseded,
    HostUncordoned,
    MaintenanceEnded,
    Operator,
    MarkCleared,
    NotOurs,
    VmRemoved,
    /// A word from a later release. No decision reads the reason, so nothing is lost.
    #[default]
    #[serde(other)]
    Unknown,
}

/// Why an evacuation gave up on migrating.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    JsonSchema,
    Display,
    EnumString,
    VariantArray,
)]
pub enum FallbackCause {
    NotMigratable,
    MigrationRefused,
    MigrationFailed,
    SubmissionTimeout,
    MigrationTimeout,
    DeadlineUnreadable,
    TakenOver,
    Forced,
}

impl FallbackCause {
    pub const ALL: &[Self] = Self::VARIANTS;

    /// The VMI could have migrated, and it did not work.
    pub fn is_failed_migration(self) -> bool {
        matches!(
            self,
            Self::MigrationRefused
                | Self::MigrationFailed
                | Self::SubmissionTimeout
                | Self::MigrationTimeout
        )
    }
}

/// How a node that cannot migrate is brought back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Method {
    #[default]
    Restart,
    Replace,
}

/// What an operator can ask for.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, Display, EnumString,
)]
pub enum OrderKind {
    Cancel,
    Force,
    ForceWithoutDrain,
    Release,
    Pause,
    Resume,
}

/// A protection of the tenant that an emergency can go past.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, Display)]
pub enum Override {
    Notice,
    Hold,
    Schedule,
    Freeze,
    Windows,
    OnDrainTimeout,
    ReplaceFirst,
}
