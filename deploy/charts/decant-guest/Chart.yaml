apiVersion: v2
name: decant-guest
description: Decant's guest actuator, for a guest whose kubeconfig the management cluster lacks.
type: application
version: 0.1.0
appVersion: 0.1.0
keywords: [kubevirt, cluster-api, drain, live-migration]
dependencies:
  - name: common
    version: 0.1.0
