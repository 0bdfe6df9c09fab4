apiVersion: v2
name: decant-infra
description: Decant's infra actuator, for a KubeVirt cluster apart from the decider's.
type: application
version: 0.1.0
appVersion: 0.1.0
keywords: [kubevirt, cluster-api, drain, live-migration]
dependencies:
  - name: common
    version: 0.1.0
