# Pauses as release 0.1 stores them. Every later release must open them whole. Never edit this file.
apiVersion: v1
kind: List
items:
- apiVersion: v1
  kind: ConfigMap
  metadata: {name: decant-infras}
  data:
    east: '{"pause":{"action":"Pause","by":"operator/night-shift","reason":"KubeVirt upgrade","at":"2026-12-01T10:00:00Z"}}'
    infra: '{"resume":{"action":"Resume","by":"operator/night-shift","reason":"no reason given","at":"2026-12-01T11:00:00Z"}}'
