# HostMaintenances as release 0.2 stores them; between them they use every field. Every later release
# must open them whole. Once 0.2 is released, never edit this file.
apiVersion: v1
kind: List
items:
- apiVersion: decant.dev/v1alpha1
  kind: HostMaintenance
  metadata: {name: kernel}
  spec:
    reason: kernel update
    hostSelector:
      matchLabels: {rack: a}
      matchExpressions: [{key: role, operator: NotIn, values: [storage]}]
    infra: infra
    maxParallel: 25%
    notBefore: "2027-01-09T22:00:00Z"
    until: Reboot
    paused: true
  status:
    version: 1
    epoch: 5120
    revision: 31
    installation: decant-system
    infra: infra
    progress: 1/3
    startedAt: "2027-01-08T09:00:00Z"
    conditions:
    - {type: Blocked, status: "True", reason: Overdue, message: "host-2: it is overdue", lastTransitionTime: "2027-01-09T23:00:00Z"}
    hosts:
    - name: host-1
      phase: Done
      reason: Recovered
      message: it and its guests have recovered
      startedAt: "2027-01-09T22:00:00Z"
      emptyAt: "2027-01-09T22:08:00Z"
      backAt: "2027-01-09T22:15:00Z"
      finishedAt: "2027-01-09T22:16:00Z"
      bootId: boot-1
      ranVms: true
    - {name: host-2, phase: Empty, reason: Overdue, message: it is overdue, alert: true, bootId: boot-7}
    - name: host-3
      phase: Pending
      reason: Paused
      message: the maintenance is paused
      earliestStart: "2027-01-10T06:00:00Z"
      notice:
        vms: [team-a/db-0]
        listedAt: "2027-01-08T09:00:00Z"
        announcedAt: "2027-01-08T09:00:01Z"
        heldSince: "2027-01-09T22:00:00Z"
- apiVersion: decant.dev/v1alpha1
  kind: HostMaintenance
  metadata: {name: fan}
  spec: {reason: a failing fan, hosts: [host-9], within: 15m, maxParallel: 1, until: Released, paused: false}
  status:
    version: 1
    epoch: 5120
    revision: 9
    progress: 1/1
    finishedAt: "2027-01-04T11:00:00Z"
    hosts:
    - name: host-9
      phase: Done
      reason: Recovered
      message: it and its guests have recovered
      emergency: {since: "2027-01-04T10:00:00Z", deadline: "2027-01-04T10:15:00Z"}
      released: {action: Release, by: operator/ops, reason: fan replaced, at: "2027-01-04T10:58:00Z"}
