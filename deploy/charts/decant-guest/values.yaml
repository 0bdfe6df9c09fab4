# The decider's address as seen from this cluster. Set it.
decider: https://decant-decider.decant-system.svc:7440
# This cluster's NAMESPACE/NAME on the management cluster, as it was enrolled. Set it.
guest: namespace/name

tls:
  # The Secret decant-tls comes from `decant enrol`, and the actuator saves renewals in it.
  # Set it to false if cert-manager keeps that Secret.
  builtIn: true

# In a guest with one node, the cluster's own DNS cannot return before the actuator uncordons it.
dnsPolicy: Default
replicas: 2
resources:
  requests: {cpu: 10m, memory: 24Mi}
priorityClassName: ""
nodeSelector: {}
# It has to run on the cordoned node if there is no other.
tolerations:
  - {key: node.kubernetes.io/unschedulable, operator: Exists, effect: NoSchedule}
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
