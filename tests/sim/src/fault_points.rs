//! Every `fault!` of the product, with the faults of the world that bring out the harm it does.
//!
//! A test switches each on in turn, and fails unless the checker objects.

use crate::{
    check::Violation,
    faults::Fault::{self, *},
    sim::{Setup, run},
};

pub struct FaultPoint {
    pub name: &'static str,
    /// Runs have only these and drains of hosts, which makes the search short.
    pub faults: &'static [Fault],
    /// Where the search starts. A stale one only costs time: `--fault-points` prints the present ones.
    seed: u64,
}

impl FaultPoint {
    pub fn setup(&self) -> Setup<'static> {
        Setup {
            inject: Some(self.name),
            faults: Some(self.faults),
            ..Setup::default()
        }
    }

    /// The first of so many seeds that breaks a rule with the fault, and none without it.
    pub fn catch(&self, runs: u64) -> Option<(u64, Violation)> {
        let sound = Setup {
            inject: None,
            ..self.setup()
        };
        (self.seed..self.seed.saturating_add(runs)).find_map(|seed| {
            let violation = run(seed, self.setup()).violation?;
            run(seed, sound)
                .violation
                .is_none()
                .then_some((seed, violation))
        })
    }
}

const fn point(name: &'static str, faults: &'static [Fault], seed: u64) -> FaultPoint {
    FaultPoint { name, faults, seed }
}

#[rustfmt::skip]
pub const FAULT_POINTS: &[FaultPoint] = &[
    // The actuators' guards. Most matter only when the decider's view is behind.
    point("lift-tenants-cordon", &[NodeCordoned, LinkStalls], 176),
    point("sign-tenants-cordon", &[NodeCordoned], 2),
    point("migrate-replacement", &[VmiDeleted, LinkStalls, CallsFail], 1713),
    point("migrate-when-not-due", &[MarkCleared, VmiDeleted], 30),
    point("create-vmim-again", &[VmimDeleted], 6),
    point("withdraw-in-post-copy", &[PostCopyBegins, Cancel], 128),
    point("confirm-unchecked", &[VmiDeleted], 86),
    point("confirm-with-delete-in-doubt", &[CallsFail, Cancel], 440),
    point("start-twice", &[VmiDeleted, LinkStalls], 906),
    point("delete-after-it-left", &[MigratedByHand, MigrationEnds, LinkStalls], 377),
    point("delete-in-post-copy", &[MigratedByHand, PostCopyBegins, LinkStalls], 1071),
    point("delete-unmarked", &[MarkCleared], 28),
    point("delete-without-owner", &[VmOrphaned], 35),
    point("delete-while-stopping", &[VmStopped], 144),
    point("delete-without-disks", &[DisksLost], 11),
    point("delete-what-cannot-start", &[VolumesChange], 11),
    point("delete-without-room", &[RoomTaken], 95),
    point("confirm-without-room", &[RoomTaken], 113),
    point("start-stopped-vm", &[VmStopped], 552),
    // The core's engine and its views.
    point("command-before-store", &[], 0),
    point("unconfirmed-write-holds-no-slot", &[StoreFails], 260),
    point("slots-not-counted", &[], 5),
    point("host-slots-not-counted", &[], 4),
    point("held-up-takes-slot", &[QuotaFlipped], 11),
    point("long-migration-stalls", &[], 293),
    point("infra-snapshot-not-awaited", &[StreamBroken], 5),
    point("decide-on-partial-view", &[Partition], 2),
    point("admit-every-vm", &[], 62),
    point("match-by-host", &[], 3),
    point("act-unfenced", &[], 16),
    point("repeated-order-counts", &[Force], 11),
    // Its stages.
    point("give-up-early", &[], 0),
    point("give-up-in-post-copy", &[PostCopyBegins], 14),
    point("migrate-pinned", &[], 4),
    point("submission-runs-in-line", &[], 94),
    point("no-second-attempt", &[], 52),
    point("no-second-look", &[], 6),
    point("no-migration-after-drain", &[], 668),
    point("outage-counts", &[Outage], 55),
    point("any-report-is-drained", &[], 0),
    point("force-under-hold", &[PodsBlocked], 7),
    point("no-gates-after-decision", &[RoomTaken], 95),
    point("call-off-unconfirmed", &[Cancel, CallsFail], 113),
    point("delete-machine-unconfirmed", &[], 8),
    point("cluster-api-drains-again", &[MachineDeleted, PodsBlocked, Force], 96),
    point("stale-ready-is-back", &[], 98),
    point("unschedulable-is-overdue", &[RoomTaken], 0),
    point("removed-vm-frees-slot", &[VmDeleted], 685),
    point("share-a-successor", &[], 149),
    point("pool-never-whole", &[ScaledDown], 38),
    // What it counts.
    point("cordoned-is-down", &[NodeCordoned], 7),
    point("missing-nodes-not-counted", &[NodeDeleted], 8),
    point("etcd-health-ignored", &[EtcdFails], 173),
    point("etcd-role-ignored", &[NodeFails], 1013),
    // What it undoes.
    point("cordon-lifted-early", &[], 2),
    point("cordon-never-lifted", &[], 0),
    point("uncordon-deleted-machine", &[MachineDeleted], 71),
    point("remediation-stays-on", &[], 18),
    point("remediation-stays-off", &[], 1),
    // Maintenances.
    point("max-parallel-ignored", &[MaintenanceStarted], 2),
    point("others-take-no-place", &[MaintenanceStarted, HostFails], 2),
    point("maintenance-pause-ignored", &[MaintenanceStarted, MaintenancePaused], 0),
    point("roll-ignores-gates", &[MaintenanceStarted], 4),
    point("host-empty-with-vms", &[MaintenanceStarted], 322),
    point("reboot-not-awaited", &[MaintenanceStarted], 2),
    point("down-host-frees-its-place", &[MaintenanceStarted, HostReleased], 14),
    point("host-never-released", &[MaintenanceStarted], 2),
    // Its gates.
    point("skip-gate-pool-paused", &[PoolsPaused], 5),
    point("skip-gate-pool-paused-at-delete", &[PoolsPaused], 5),
    point("skip-gate-no-successor", &[RoomTaken], 16),
    point("skip-gate-successor-lost", &[SuccessorStopped], 207),
    point("skip-gate-observed", &[], 16),
    point("skip-gate-observed-at-delete", &[FenceFlipped, PolicyChanged], 5),
    point("skip-gate-post-copy", &[MigratedByHand, PostCopyBegins], 61),
    point("skip-gate-post-copy-at-delete", &[MigratedByHand, PostCopyBegins], 61),
    point("skip-gate-paused", &[Pause], 2),
    point("skip-gate-paused-at-delete", &[Pause], 11),
    point("skip-gate-policy-invalid", &[], 29),
    point("skip-gate-policy-invalid-at-delete", &[PolicyChanged], 245),
    point("skip-gate-not-granted", &[], 62),
    point("skip-gate-not-granted-at-delete", &[PolicyChanged], 296),
    point("skip-gate-host-not-cordoned", &[Descheduled], 2),
    point("skip-gate-breaker", &[], 45),
    point("skip-gate-vm-stopping", &[MachineDeleted], 7),
    point("skip-gate-vm-stopping-at-delete", &[MachineDeleted], 59),
    point("skip-gate-no-vm", &[VmOrphaned], 2),
    point("skip-gate-no-vm-at-delete", &[VmOrphaned], 11),
    point("skip-gate-disks", &[DisksLost], 2),
    point("skip-gate-disks-at-delete", &[DisksLost], 13),
    point("skip-gate-cannot-start", &[VolumesChange], 2),
    point("skip-gate-cannot-start-at-delete", &[VolumesChange], 2),
    point("skip-gate-room", &[RoomTaken], 2),
    point("skip-gate-room-at-delete", &[RoomTaken], 17),
    point("skip-gate-guest-view", &[AgentKilled], 2),
    point("skip-gate-infra-views", &[], 2),
    point("skip-gate-infra-views-at-delete", &[LeaderKilled], 15),
    point("skip-gate-last-member", &[], 21),
    point("skip-gate-tenant", &[], 0),
    point("skip-gate-deadlock", &[], 51),
    point("skip-gate-catching-up", &[NodeHeld], 17),
    point("skip-gate-member-away", &[], 24),
    point("skip-gate-budget", &[], 1),
    point("skip-gate-budget-at-delete", &[NodeFails, NodeCordoned], 392),
    point("skip-gate-quorum", &[NodeFails], 18),
    point("skip-gate-quorum-at-delete", &[NodeFails], 173),
    point("skip-gate-stall", &[NodeFails], 8),
    point("skip-gate-stall-at-delete", &[NodeFails], 332),
];
