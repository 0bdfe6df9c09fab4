# Evacuations as release 0.2 stores them; between them they use every field that it added. Every later
# release must open them whole. Once 0.2 is released, never edit this file.
apiVersion: v1
kind: List
items:
- apiVersion: decant.dev/v1alpha1
  kind: Evacuation
  metadata: {name: retrying-1d2c3b4a59}
  spec:
    infra: infra
    host: host-1
    guest: team-a/prod
    vmi: {namespace: team-a, name: retrying, uid: 7b1f2a63-0001-4000-8000-000000000001}
    attempt: 2
  status:
    version: 2
    phase: Queued
    reason: RetryingMigration
    message: migration decant-0f6e2c1d9b8a7c65 failed, and is tried again
    startedAt: "2027-01-04T10:00:00Z"
    phaseSince: "2027-01-04T10:02:00Z"
    attempts: {ended: 2, failed: 1, secondLooks: 1, afterDrain: false, lackedRoom: true}
    retryAt: "2027-01-04T10:02:30Z"
    noticeGiven: 600
    holdGiven: 120
    policies: [stored-defaults]
    epoch: 5120
    revision: 7
- apiVersion: decant.dev/v1alpha1
  kind: Evacuation
  metadata: {name: submitted-2e3d4c5b6a}
  spec:
    infra: infra
    host: host-1
    guest: team-a/prod
    vmi: {namespace: team-a, name: submitted, uid: 7b1f2a63-0002-4000-8000-000000000002}
    attempt: 1
  status:
    version: 2
    phase: Submitted
    reason: MigrationSlot
    message: other migrations fill KubeVirt's slots
    startedAt: "2027-01-04T10:00:00Z"
    phaseSince: "2027-01-04T10:00:00Z"
    migration: decant-1122334455667788
    hostCordoned: true
    hostUnschedulable: true
    behindOthers: true
    windowExtended: true
    epoch: 5120
    revision: 2
- apiVersion: decant.dev/v1alpha1
  kind: Evacuation
  metadata: {name: drained-3f4e5d6c7b}
  spec:
    infra: infra
    host: host-2
    guest: team-b/db
    vmi: {namespace: team-b, name: drained, uid: 7b1f2a63-0003-4000-8000-000000000003}
    attempt: 1
  status:
    version: 2
    phase: Draining
    reason: MigrationRunning
    message: the node is drained, and a last migration is running
    deadline: "2027-01-04T10:20:00Z"
    startedAt: "2027-01-04T10:00:00Z"
    phaseSince: "2027-01-04T10:00:00Z"
    fallback: {cause: NotMigratable, message: "the VMI cannot migrate: DisksNotLiveMigratable", at: "2027-01-04T10:00:00Z"}
    node: {name: drained, bootId: boot-1}
    migration: decant-99aabbccddeeff00
    attempts: {ended: 1, failed: 0, secondLooks: 0, afterDrain: true, lackedRoom: false}
    lastMigration: Started
    epoch: 5120
    revision: 6
- apiVersion: decant.dev/v1alpha1
  kind: Evacuation
  metadata: {name: held-4a5f6e7d8c}
  spec:
    infra: infra
    host: host-2
    guest: team-c/web
    vmi: {namespace: team-c, name: held, uid: 7b1f2a63-0004-4000-8000-000000000004}
    attempt: 1
  status:
    version: 2
    phase: Draining
    reason: Quorum
    message: only 1 of 3 members would be up
    deadline: "2027-01-04T10:10:00Z"
    alert: true
    startedAt: "2027-01-04T10:00:00Z"
    phaseSince: "2027-01-04T10:00:00Z"
    fallback: {cause: NotMigratable, message: "the VMI cannot migrate: DisksNotLiveMigratable", at: "2027-01-04T10:00:00Z"}
    node: {name: held, bootId: boot-1, controlPlane: true}
    drain:
      podsDone: 4
      podsLeft: 0
      volumesLeft: 0
      podsLost: 0
      podsForced: 1
      forced:
      - {pod: db/db-0, pdb: db, cause: DisruptionBudget, message: needs 3 healthy pods and has 3, since: "2027-01-04T10:00:01Z"}
    drainedAt: "2027-01-04T10:09:40Z"
    deleteHeld: true
    deleteHeldSince: "2027-01-04T10:09:50Z"
    epoch: 5120
    revision: 5
- apiVersion: decant.dev/v1alpha1
  kind: Evacuation
  metadata: {name: returning-5b6a7f8e9d}
  spec:
    infra: infra
    host: host-3
    guest: team-c/web
    vmi: {namespace: team-c, name: returning, uid: 7b1f2a63-0005-4000-8000-000000000005}
    attempt: 1
    machine: returning
  status:
    version: 2
    phase: Restarting
    reason: AwaitingNode
    message: node returning is not Ready
    deadline: "2027-01-04T10:20:00Z"
    startedAt: "2027-01-04T10:00:00Z"
    phaseSince: "2027-01-04T10:05:00Z"
    fallback: {cause: NotMigratable, message: "the VMI cannot migrate: DisksNotLiveMigratable", at: "2027-01-04T10:00:00Z"}
    node: {name: returning, bootId: boot-1}
    restart:
      method: Restart
      newVmi: 7b1f2a63-0006-4000-8000-000000000006
      machine: {machineUid: 7b1f2a63-0007-4000-8000-000000000007, pool: MachineDeployment/workers, newerThan: "2026-11-01T00:00:00Z", by: workers-x7k2p}
      nodesBefore: 6
    conditions:
    - {type: Finished, status: "False", reason: Restarting, message: "", observedGeneration: 4, lastTransitionTime: "2027-01-04T10:00:00Z"}
    epoch: 5120
    revision: 4
- apiVersion: decant.dev/v1alpha1
  kind: Evacuation
  metadata: {name: surging-6c7b8a9f0e}
  spec:
    infra: infra
    host: host-3
    guest: team-d/full
    vmi: {namespace: team-d, name: surging, uid: 7b1f2a63-0008-4000-8000-000000000008}
    attempt: 1
    machine: surging
  status:
    version: 2
    phase: Draining
    reason: AwaitingSuccessor
    message: the drain begins when the Machine has a successor
    deadline: "2027-01-04T10:15:00Z"
    startedAt: "2027-01-04T10:00:00Z"
    phaseSince: "2027-01-04T10:00:00Z"
    fallback: {cause: NotMigratable, message: "the VMI cannot migrate: DisksNotLiveMigratable", at: "2027-01-04T10:00:00Z"}
    detached: {machineUid: 7b1f2a63-0009-4000-8000-000000000009, pool: MachineDeployment/workers, newerThan: "2026-11-01T00:00:00Z", by: workers-m4q8z}
    awaitingSuccessor: true
    noSuccessor: the new Machine workers-b2n6v has no VM
    epoch: 5120
    revision: 3
- apiVersion: decant.dev/v1alpha1
  kind: Evacuation
  metadata: {name: urgent-7d8e9f0a1b}
  spec:
    infra: infra
    host: host-3
    guest: team-c/web
    vmi: {namespace: team-c, name: urgent, uid: 7b1f2a63-0009-4000-8000-000000000009}
    attempt: 1
  status:
    version: 2
    phase: Draining
    reason: Evicting
    message: evicting the pods of node urgent
    deadline: "2027-01-04T10:13:30Z"
    startedAt: "2027-01-04T10:00:00Z"
    phaseSince: "2027-01-04T10:00:00Z"
    fallback: {cause: NotMigratable, message: "the VMI cannot migrate: DisksNotLiveMigratable", at: "2027-01-04T10:00:00Z"}
    node: {name: urgent, bootId: boot-1}
    nodeFoundAt: "2027-01-04T10:01:00Z"
    maintenance: fan
    emergency:
      deadline: "2027-01-04T10:15:00Z"
      overridden: [Notice, Hold, Schedule, Freeze, Windows, OnDrainTimeout, ReplaceFirst]
    epoch: 5120
    revision: 3
