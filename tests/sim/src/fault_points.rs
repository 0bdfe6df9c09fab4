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
    point("lift-tenants-cordon", &[NodeCordoned, LinkStalls], 2),
    point("sign-tenants-cordon", &[NodeCordoned], 1),
    point("migrate-replacement", &[VmiDeleted, LinkStalls, CallsFail], 236),
    point("migrate-when-not-due", &[MarkCleared, VmiDeleted], 25),
    point("create-vmim-again", &[VmimDeleted], 3),
    point("withdraw-in-post-copy", &[PostCopyBegins, Cancel], 69),
    point("confirm-unchecked", &[VmiDeleted], 67),
    point("confirm-with-delete-in-doubt", &[CallsFail, Cancel], 440),
    point("start-twice", &[VmiDeleted, LinkStalls], 609),
    point("delete-after-it-left", &[MigratedByHand, MigrationEnds, LinkStalls], 255),
    point("delete-in-post-copy", &[MigratedByHand, PostCopyBegins, LinkStalls], 913),
    point("delete-unmarked", &[MarkCleared], 0),
    point("delete-without-owner", &[VmOrphaned], 0),
    point("delete-while-stopping", &[VmStopped], 0),
    point("delete-without-disks", &[DisksLost], 0),
    point("delete-what-cannot-start", &[VolumesChange], 0),
    point("delete-without-room", &[RoomTaken], 2),
    point("confirm-without-room", &[RoomTaken], 67),
    point("start-stopped-vm", &[VmStopped], 460),
    // The core's engine and its views.
    point("command-before-store", &[], 0),
    point("unconfirmed-write-holds-no-slot", &[StoreFails], 191),
    point("slots-not-counted", &[], 1),
    point("host-slots-not-counted", &[], 4),
    point("held-up-takes-slot", &[QuotaFlipped], 1),
    point("long-migration-stalls", &[], 72),
    point("infra-snapshot-not-awaited", &[StreamBroken], 1),
    point("decide-on-partial-view", &[Partition], 1),
    point("admit-every-vm", &[], 57),
    point("match-by-host", &[], 1),
    point("act-unfenced", &[], 6),
    point("repeated-order-counts", &[Force], 11),
    // Its stages.
    point("give-up-early", &[], 0),
    point("give-up-in-post-copy", &[PostCopyBegins], 11),
    point("migrate-pinned", &[], 1),
    point("submission-runs-in-line", &[], 93),
    point("no-second-attempt", &[], 47),
    point("no-second-look", &[], 4),
    point("no-migration-after-drain", &[], 287),
    point("outage-counts", &[Outage], 42),
    point("any-report-is-drained", &[], 0),
    point("force-under-hold", &[PodsBlocked], 5),
    point("no-gates-after-decision", &[RoomTaken], 2),
    point("call-off-unconfirmed", &[Cancel, CallsFail], 30),
    point("delete-machine-unconfirmed", &[], 8),
    point("cluster-api-drains-again", &[MachineDeleted, PodsBlocked, Force], 28),
    point("stale-ready-is-back", &[], 80),
    point("unschedulable-is-overdue", &[RoomTaken], 0),
    point("removed-vm-frees-slot", &[VmDeleted], 545),
    point("share-a-successor", &[], 69),
    point("pool-never-whole", &[ScaledDown], 26),
    // What it counts.
    point("cordoned-is-down", &[NodeCordoned], 3),
    point("missing-nodes-not-counted", &[NodeDeleted], 5),
    point("etcd-health-ignored", &[EtcdFails], 86),
    point("etcd-role-ignored", &[NodeFails], 698),
    // What it undoes.
    point("cordon-lifted-early", &[], 2),
    point("cordon-never-lifted", &[], 0),
    point("uncordon-deleted-machine", &[MachineDeleted], 59),
    point("remediation-stays-on", &[], 13),
    point("remediation-stays-off", &[], 1),
    // Maintenances.
    point("max-parallel-ignored", &[MaintenanceStarted], 0),
    point("others-take-no-place", &[MaintenanceStarted, HostFails], 0),
    point("maintenance-pause-ignored", &[MaintenanceStarted, MaintenancePaused], 0),
    point("roll-ignores-gates", &[MaintenanceStarted], 0),
    point("host-empty-with-vms", &[MaintenanceStarted], 0),
    point("reboot-not-awaited", &[MaintenanceStarted], 0),
    point("down-host-frees-its-place", &[MaintenanceStarted, HostFails], 2228),
    point("host-never-released", &[MaintenanceStarted], 0),
    // Its gates.
    point("skip-gate-pool-paused", &[PoolsPaused], 0),
    point("skip-gate-pool-paused-at-delete", &[PoolsPaused], 0),
    point("skip-gate-no-successor", &[RoomTaken], 0),
    point("skip-gate-successor-lost", &[MachineDeleted, VmiDeleted], 0),
    point("skip-gate-observed", &[], 6),
    point("skip-gate-observed-at-delete", &[FenceFlipped, PolicyChanged], 5),
    point("skip-gate-post-copy", &[MigratedByHand, PostCopyBegins], 41),
    point("skip-gate-post-copy-at-delete", &[MigratedByHand, PostCopyBegins], 41),
    point("skip-gate-paused", &[Pause], 1),
    point("skip-gate-paused-at-delete", &[Pause], 11),
    point("skip-gate-policy-invalid", &[], 29),
    point("skip-gate-policy-invalid-at-delete", &[PolicyChanged], 191),
    point("skip-gate-not-granted", &[], 59),
    point("skip-gate-not-granted-at-delete", &[PolicyChanged], 227),
    point("skip-gate-host-not-cordoned", &[Descheduled], 0),
    point("skip-gate-breaker", &[], 4),
    point("skip-gate-vm-stopping", &[MachineDeleted], 7),
    point("skip-gate-vm-stopping-at-delete", &[MachineDeleted], 40),
    point("skip-gate-no-vm", &[VmOrphaned], 1),
    point("skip-gate-no-vm-at-delete", &[VmOrphaned], 11),
    point("skip-gate-disks", &[DisksLost], 1),
    point("skip-gate-disks-at-delete", &[DisksLost], 11),
    point("skip-gate-cannot-start", &[VolumesChange], 1),
    point("skip-gate-cannot-start-at-delete", &[VolumesChange], 2),
    point("skip-gate-room", &[RoomTaken], 1),
    point("skip-gate-room-at-delete", &[RoomTaken], 13),
    point("skip-gate-guest-view", &[AgentKilled], 2),
    point("skip-gate-infra-views", &[], 0),
    point("skip-gate-infra-views-at-delete", &[LeaderKilled], 14),
    point("skip-gate-last-member", &[], 21),
    point("skip-gate-tenant", &[], 0),
    point("skip-gate-deadlock", &[], 18),
    point("skip-gate-catching-up", &[NodeHeld], 13),
    point("skip-gate-member-away", &[], 13),
    point("skip-gate-budget", &[], 1),
    point("skip-gate-budget-at-delete", &[NodeFails, NodeCordoned], 291),
    point("skip-gate-quorum", &[NodeFails], 14),
    point("skip-gate-quorum-at-delete", &[NodeFails], 51),
    point("skip-gate-stall", &[NodeFails], 5),
    point("skip-gate-stall-at-delete", &[NodeFails], 68),
];
