//! Every `fault!` of the product, with the faults of the world that bring out the harm it does.
//!
//! A test switches each on in turn, and fails unless the checker objects.

use crate::faults::Fault::{self, *};

pub struct FaultPoint {
    pub name: &'static str,
    /// Runs have only these, which makes the search short. Empty for any.
    pub faults: &'static [Fault],
}

const fn point(name: &'static str, faults: &'static [Fault]) -> FaultPoint {
    FaultPoint { name, faults }
}

pub const FAULT_POINTS: &[FaultPoint] = &[
    // The actuators' guards. Most matter only when the decider's view is behind.
    point("lift-tenants-cordon", &[NodeCordoned, LinkStalls]),
    point("sign-tenants-cordon", &[NodeCordoned]),
    point("migrate-replacement", &[VmiDeleted, LinkStalls, CallsFail]),
    point("migrate-when-not-due", &[MarkCleared, VmiDeleted]),
    point("create-vmim-again", &[VmimDeleted]),
    point("withdraw-in-post-copy", &[PostCopyBegins, Cancel]),
    point("confirm-unchecked", &[VmiDeleted]),
    point("confirm-with-delete-in-doubt", &[CallsFail, Cancel]),
    point("start-twice", &[VmiDeleted, LinkStalls]),
    point(
        "delete-after-it-left",
        &[MigratedByHand, MigrationEnds, LinkStalls],
    ),
    point(
        "delete-in-post-copy",
        &[MigratedByHand, PostCopyBegins, LinkStalls],
    ),
    point("delete-unmarked", &[MarkCleared]),
    point("delete-without-owner", &[VmOrphaned]),
    point("delete-while-stopping", &[VmStopped]),
    point("delete-without-disks", &[DisksLost]),
    point("delete-what-cannot-start", &[VolumesChange]),
    point("delete-without-room", &[RoomTaken]),
    point("confirm-without-room", &[RoomTaken]),
    point("start-stopped-vm", &[VmStopped]),
];
