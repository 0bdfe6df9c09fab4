# Policies as release 0.1 takes them. Every later release must open them whole. Never edit this file.
apiVersion: v1
kind: List
items:
- apiVersion: decant.dev/v1alpha1
  kind: EvacuationPolicy
  metadata: {name: stored-defaults}
  spec:
    guests: ["stored/*"]
    mode: Act
    timeouts: {submission: 10m, migration: 10m, drain: 10m, return: 15m, stall: 30m}
    onDrainTimeout: Force
    maxUnavailable: 10%
    fallback: Auto
    unfenced: Observe
- apiVersion: decant.dev/v1alpha1
  kind: EvacuationPolicy
  metadata: {name: stored-everything}
  spec:
    guests: ["stored/db-*", "stored-*/postgres"]
    mode: Observe
    timeouts: {submission: 90s, migration: 1h30m, migrationPerGiB: 500ms, drain: 1.5h, return: 2d, stall: 45 minutes}
    onDrainTimeout: Hold
    maxUnavailable: 2
    fallback: Replace
    unfenced: Act
    notice: 15m
    settle: 0s
    maxHold: 1w
    restartSchedules:
    - {days: [Sat, sunday], start: "22:00", end: "4:00", timeZone: Europe/Berlin}
    - {start: "23:00", end: "24:00"}
    freezes:
    - {from: "2026-12-24", to: "2026-12-26", timeZone: America/New_York, reason: holidays}
    - {from: "2027-01-05T18:00", to: "2027-01-06T06:00:00+01:00"}
    allowVmsFrom:
    - {infra: east, namespace: stored-vms-*}
