# The decider's address as seen from this cluster. Set it.
decider: https://decant-decider.decant-system.svc:7440
# This cluster's name, as it was enrolled. Set it.
infra: extra
# When empty, the whole cluster. Otherwise nothing cluster-wide is installed, and hosts and room go unseen.
watchNamespaces: []
# Keys of taints that count as a cordon, besides KubeVirt's, Karpenter's and the cluster autoscaler's.
drainTaints: []

maintenance:
  # Lets the infra actuator cordon, taint and label hosts and evict any pod, as a HostMaintenance needs.
  enabled: false

tls:
  # The Secret decant-tls comes from `decant enrol`, and the actuator saves renewals in it.
  # Set it to false if cert-manager keeps that Secret.
  builtIn: true

replicas: 2
resources:
  requests: {cpu: 10m, memory: 150Mi}
priorityClassName: ""
nodeSelector: {}
tolerations: []
podAnnotations: {}
extraArgs: []

# Empty fields come from the pin that `make image` writes.
image:
  repository: ""
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

logFormat: json
# For every container, such as OTEL_EXPORTER_OTLP_ENDPOINT or RUST_LOG.
env: []

monitoring:
  # Needs the Prometheus operator.
  podMonitor: false
  # Labels by which your Prometheus selects its objects.
  labels: {}
