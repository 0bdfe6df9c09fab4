# Evacuations as release 0.1 stores them; between them they use every field. Every later release
# must open them whole. Never edit this file: a release that adds fields adds a folder.
apiVersion: v1
kind: List
items:
- apiVersion: decant.dev/v1alpha1
  kind: Evacuation
  metadata: {name: migrating-5c1f0a9e77}
  spec:
    infra: infra
    host: host-1
    guest: team-a/prod
    vmi: {namespace: team-a, name: migrating, uid: 6a0e1f52-0001-4000-8000-000000000001}
    attempt: 2
  status:
    phase: Migrating
    reason: OtherMigration
    message: following someone else's migration by-hand
    deadline: "2026-12-01T10:10:05.25Z"
    startedAt: "2026-12-01T10:00:00.123456789Z"
    phaseSince: "2026-12-01T10:00:05.25Z"
    hostCordoned: true
    migration: decant-0f6e2c1d9b8a7c65
    followed: by-hand
    history:
    - {at: "2026-12-01T10:00:00.123456789Z", phase: Queued, reason: MigrationSlot, message: waiting for one of KubeVirt's migration slots}
    - {at: "2026-12-01T10:00:01Z", phase: Submitted, reason: MigrationPending, message: migration decant-0f6e2c1d9b8a7c65 has not started}
    - {at: "2026-12-01T10:00:05.25Z", phase: Migrating, reason: OtherMigration, message: following someone else's migration by-hand}
    epoch: 4711
    revision: 3
- apiVersion: decant.dev/v1alpha1
  kind: Evacuation
  metadata: {name: waiting-0b7d3e5a11}
  spec:
    infra: east
    host: host-2
    guest: team-a/prod
    vmi: {namespace: team-a-vms, name: waiting, uid: 6a0e1f52-0002-4000-8000-000000000002}
    attempt: 1
    machine: waiting
  status:
    phase: Waiting
    reason: Held
    message: the tenant holds the node with decant.dev/hold
    deadline: "2026-12-01T10:30:00Z"
    startedAt: "2026-12-01T10:00:00Z"
    phaseSince: "2026-12-01T10:00:00Z"
    hostCordoned: true
    needsCordon: true
    fallback: {cause: TakenOver, message: CAPK had begun to drain the node, at: "2026-12-01T10:00:00Z"}
    node: {name: waiting, bootId: boot-1}
    announcedAt: "2026-12-01T10:00:00Z"
    earliestStart: "2026-12-01T10:15:00Z"
    restartBy: "2026-12-01T10:40:00Z"
    heldSince: "2026-12-01T10:00:00Z"
    stalledSince: "2026-12-01T10:00:00Z"
    takenOver: true
    inheritedDeadline: "2026-12-01T10:08:00Z"
    inheritedCordon: Adopted
    epoch: 4711
    revision: 2
- apiVersion: decant.dev/v1alpha1
  kind: Evacuation
  metadata: {name: draining-9e41c07b3d}
  spec:
    infra: infra
    host: host-1
    guest: team-b/db
    vmi: {namespace: team-b, name: draining, uid: 6a0e1f52-0003-4000-8000-000000000003}
    attempt: 1
  status:
    phase: Draining
    reason: DrainTimeout
    message: "the drain window has run out, and the policy is Hold: pod db/db-0 is blocked by PodDisruptionBudget db; 1 left on node draining"
    deadline: "2026-12-01T10:10:00Z"
    alert: true
    startedAt: "2026-12-01T10:00:00Z"
    phaseSince: "2026-12-01T10:00:00Z"
    fallback: {cause: NotMigratable, message: "the VMI cannot migrate: DisksNotLiveMigratable", at: "2026-12-01T10:00:00Z"}
    node: {name: draining, bootId: boot-1, controlPlane: true, addressMatched: true}
    drain:
      podsDone: 12
      podsLeft: 1
      volumesLeft: 2
      blockers:
      - {pod: db/db-0, pdb: db, cause: DisruptionBudget, message: needs 3 healthy pods and has 3, since: "2026-12-01T10:00:01Z"}
      podsLost: 1
      lost:
      - {pod: default/scratch, cause: EmptyDir}
    pinned: true
    warning: "a control plane of 1 cannot keep a majority: it is unavailable during the restart"
    epoch: 4711
    revision: 5
- apiVersion: decant.dev/v1alpha1
  kind: Evacuation
  metadata: {name: restarting-77aa02c4f0}
  spec:
    infra: infra
    host: host-1
    guest: team-c/web
    vmi: {namespace: team-c, name: restarting, uid: 6a0e1f52-0004-4000-8000-000000000004}
    attempt: 1
  status:
    phase: Restarting
    reason: Held
    message: the tenant holds the restarted node
    deadline: "2026-12-01T11:10:00Z"
    startedAt: "2026-12-01T10:00:00Z"
    phaseSince: "2026-12-01T10:20:00Z"
    fallback: {cause: MigrationTimeout, message: the migration did not end within its window, at: "2026-12-01T10:10:00Z"}
    restart:
      method: Restart
      controlPlane: true
      overdue: true
      newVmi: 6a0e1f52-0005-4000-8000-000000000005
      backAt: "2026-12-01T10:40:00Z"
      steadySince: "2026-12-01T10:40:00Z"
      catchingUp: true
    orders:
    - {action: ForceWithoutDrain, by: operator/night-shift, reason: failing power supply, at: "2026-12-01T10:20:00Z"}
    epoch: 4711
    revision: 9
- apiVersion: decant.dev/v1alpha1
  kind: Evacuation
  metadata: {name: replaced-c3d2e1f0a9}
  spec:
    infra: infra
    host: host-3
    guest: team-c/web
    vmi: {namespace: team-c, name: replaced, uid: 6a0e1f52-0006-4000-8000-000000000006}
    attempt: 1
    machine: replaced
  status:
    phase: Replaced
    reason: Recovered
    message: the node is back, Ready and schedulable
    startedAt: "2026-12-01T09:00:00Z"
    phaseSince: "2026-12-01T09:05:00Z"
    finishedAt: "2026-12-01T09:05:00Z"
    fallback: {cause: MigrationFailed, message: migration decant-1122334455667788 failed, at: "2026-12-01T09:01:00Z"}
    restart:
      method: Replace
      replacement: {machineUid: 6a0e1f52-0007-4000-8000-000000000007, pool: workers, newerThan: "2026-11-01T00:00:00Z", by: workers-x7k2p}
    epoch: 4711
    revision: 8
- apiVersion: decant.dev/v1alpha1
  kind: Evacuation
  metadata: {name: cancelled-4f5e6d7c8b}
  spec:
    infra: infra
    host: host-4
    guest: team-c/web
    vmi: {namespace: team-c, name: cancelled, uid: 6a0e1f52-0008-4000-8000-000000000008}
    attempt: 1
  status:
    phase: Cancelled
    reason: HostUncordoned
    message: the host was uncordoned
    startedAt: "2026-12-01T08:00:00Z"
    phaseSince: "2026-12-01T08:02:00Z"
    finishedAt: "2026-12-01T08:02:00Z"
    restart: {method: Restart, callingOff: true}
    leftMark: {mark: host-4, hostWasSchedulable: true}
    epoch: 4711
    revision: 4
