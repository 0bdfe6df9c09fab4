decider:
  service:
    # LoadBalancer or NodePort lets agents in other clusters connect.
    type: ClusterIP
    annotations: {}
    loadBalancerSourceRanges: []
  # Or set a host, to reach the decider through a proxy that passes TLS through.
  passthrough:
    host: ""
    # Ingress (ingress-nginx), Route (OpenShift) or TLSRoute (Gateway API).
    kind: Ingress
    ingressClassName: ""
    parentRefs: []
    annotations: {}
  # More names for its certificate. Only grpcurl and the like check them.
  dnsNames: []
  # How long finished Evacuations are kept for `decant report`, and how many at most.
  retention: 31d
  retentionCount: 5000
  replicas: 2
  resources:
    requests: {cpu: 10m, memory: 160Mi}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  podAnnotations: {}
  extraArgs: []

infra:
  # Turn it off where this cluster has no KubeVirt.
  enabled: true
  # The home infra cluster, whose VMs belong to the guests of their own namespace without a grant.
  name: infra
  # When empty, the whole cluster. Otherwise it gets a Role in each, and cannot see hosts or room.
  watchNamespaces: []
  # Keys of taints that count as a cordon, besides KubeVirt's, Karpenter's and the cluster autoscaler's.
  drainTaints: []
  replicas: 2
  resources:
    requests: {cpu: 10m, memory: 150Mi}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  podAnnotations: {}
  extraArgs: []

# Serves every guest whose kubeconfig is in a Secret here.
guest:
  enabled: true
  # When empty, it may read the Secrets of every namespace.
  discoverNamespaces: []
  replicas: 2
  resources:
    requests: {cpu: 10m, memory: 64Mi}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  podAnnotations: {}
  extraArgs: []

# Keeps CAPK from evicting in namespaces labelled decant.dev/managed=true. Needs Kubernetes 1.30.
fence:
  enabled: true
  # CAPK's accounts as NAMESPACE/NAME, where NAMESPACE may be "*". The second is HyperShift's.
  serviceAccounts: ["*/capk-manager", "*/capi-provider"]

clusterApi:
  # The decider's rights on Machines, and to see the fence.
  enabled: true

maintenance:
  # Lets the infra actuator cordon, taint and label hosts and evict any pod, as a HostMaintenance needs.
  enabled: false

crds:
  enabled: true

tls:
  # When false, you provide the Secrets decant-decider-tls, decant-actuator-infra-tls and
  # decant-actuator-guest-tls, from cert-manager for example.
  builtIn: true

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
  # A PrometheusRule with the alerts.
  rules: false
  # Where the alerts link to: the URL of your copy of this page.
  runbook: docs/operate.md
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard: false
