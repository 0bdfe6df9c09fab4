apiVersion: v2
name: decant
description: Evacuates KubeVirt hosts without hurting the clusters on them. The decider and both actuators.
type: application
version: 0.1.0
appVersion: 0.1.0
keywords: [kubevirt, cluster-api, drain, live-migration]
dependencies:
  - name: common
    version: 0.1.0
