# Evacuations as release 0.2 stores them; between them they use every field that it added. Every later
# release must open them whole. Once 0.2 is released, never edit this file.
apiVersion: v1
kind: List
items:
- apiVersion: decant.dev/v1alpha1
  kind: Evacuation
  metadata: {name: queued-1d2c3b4a59}
  spec:
    infra: infra
    host: host-1
    guest: team-a/prod
    vmi: {namespace: team-a, name: queued, uid: 7b1f2a63-0001-4000-8000-000000000001}
    attempt: 1
  status:
    version: 2
    phase: Queued
    reason: MigrationSlot
    message: waiting for one of KubeVirt's migration slots
    startedAt: "2027-01-04T10:00:00Z"
    phaseSince: "2027-01-04T10:00:00Z"
    policies: [stored-defaults]
    epoch: 5120
    revision: 1
