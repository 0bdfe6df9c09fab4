# Every right that Decant's programs use. The charts make their Roles from these sets, and
# `decant doctor` checks them. A set that says what happens `without` it is optional.

# The decider, in its own namespace.
store:
  rules:
    - apiGroups: [decant.dev]
      resources: [evacuations]
      verbs: [get, list, watch, create, patch, delete]
    # A rule cannot limit `create` to a name.
    - apiGroups: [coordination.k8s.io]
      resources: [leases]
      verbs: [create]
    - apiGroups: [coordination.k8s.io]
      resources: [leases]
      resourceNames: [decant-decider]
      verbs: [get, list, watch, update]
    - apiGroups: [""]
      resources: [configmaps]
      verbs: [create]
    - apiGroups: [""]
      resources: [configmaps]
      resourceNames: [decant-infras]
      verbs: [get, list, watch, update]
    - apiGroups: [""]
      resources: [configmaps]
      resourceNames: [decant-revoked]
      verbs: [get, list, watch]

# The decider, in its own namespace, unless it is given a certificate.
authority:
  rules:
    - apiGroups: [""]
      resources: [secrets]
      verbs: [create]
    - apiGroups: [""]
      resources: [secrets]
      resourceNames: [decant-ca, decant-actuator-infra-tls, decant-actuator-guest-tls]
      verbs: [get, list, watch, update]

# The decider.
policies:
  rules:
    - apiGroups: [decant.dev]
      resources: [evacuationpolicies]
      verbs: [list, watch]
    - apiGroups: [decant.dev]
      resources: [evacuationpolicies/status]
      verbs: [patch]
    - apiGroups: [decant.dev]
      resources: [hostmaintenances]
      verbs: [list, watch, create, patch, delete]
    - apiGroups: [decant.dev]
      resources: [hostmaintenances/status]
      verbs: [patch]

cluster-api:
  without: CAPK's VMs are only observed, and no Machine is replaced
  rules:
    - apiGroups: [cluster.x-k8s.io]
      resources: [machines]
      verbs: [list, watch, patch, delete]
    - apiGroups: [cluster.x-k8s.io]
      resources: [clusters, machinedeployments, machinedrainrules, machinesets]
      verbs: [list, watch]
    - apiGroups: [controlplane.cluster.x-k8s.io]
      resources:
        - kubeadmcontrolplanes
        - rke2controlplanes
        - kthreescontrolplanes
        - k0scontrolplanes
        - taloscontrolplanes
      verbs: [list, watch]
    - apiGroups: [infrastructure.cluster.x-k8s.io]
      resources: [kubevirtmachines]
      verbs: [list, watch, patch]
    - apiGroups: [""]
      resources: [namespaces]
      verbs: [list, watch]
    - apiGroups: [admissionregistration.k8s.io]
      resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
      verbs: [list, watch]

# An agent that is not beside the decider saves its renewed certificate itself.
renewal:
  without: a renewed certificate is lost when the pod restarts
  rules:
    - apiGroups: [""]
      resources: [secrets]
      resourceNames: [decant-tls]
      verbs: [patch]

# The infra actuator, in the namespaces that it watches.
vms:
  rules:
    - apiGroups: [kubevirt.io]
      resources: [virtualmachineinstances]
      verbs: [get, list, watch, delete]
    - apiGroups: [kubevirt.io]
      resources: [virtualmachines]
      verbs: [get, list, watch]
    - apiGroups: [kubevirt.io]
      resources: [virtualmachineinstancemigrations]
      verbs: [get, list, watch, create, delete]
    - apiGroups: [subresources.kubevirt.io]
      resources:
        - virtualmachines/start
        - virtualmachineinstances/evacuate
        - virtualmachineinstances/evacuate/cancel
      verbs: [update]
    - apiGroups: [""]
      resources: [events]
      verbs: [create]

disks:
  without: a VM's disks are not checked before its VMI is deleted
  rules:
    - apiGroups: [""]
      resources: [persistentvolumeclaims]
      verbs: [get, list, watch]
    - apiGroups: [cdi.kubevirt.io]
      resources: [datavolumes, datasources]
      verbs: [get, list, watch]

# The infra actuator, when it watches the whole cluster.
hosts:
  without: cordons, pinned VMs or KubeVirt's migration limits go unseen
  rules:
    - apiGroups: [""]
      resources: [nodes]
      verbs: [list, watch]
    - apiGroups: [""]
      resources: [persistentvolumes]
      verbs: [get, list, watch]
    - apiGroups: [kubevirt.io]
      resources: [kubevirts]
      verbs: [list, watch]

# The infra actuator, when it watches the whole cluster. Pod affinity can select namespaces by label.
room:
  without: a VM is taken down with no check that another host has room for it
  rules:
    - apiGroups: [""]
      resources: [pods, namespaces]
      verbs: [list, watch]

# The infra actuator, with the value maintenance.enabled. It has the rest of what a drain reads above.
maintenance:
  without: no HostMaintenance can run
  rules:
    - apiGroups: [""]
      resources: [nodes]
      verbs: [patch]
    - apiGroups: [""]
      resources: [pods/eviction]
      verbs: [create]
    - apiGroups: [apps]
      resources: [daemonsets]
      verbs: [list, watch]
    - apiGroups: [policy]
      resources: [poddisruptionbudgets]
      verbs: [list, watch]
    - apiGroups: [storage.k8s.io]
      resources: [volumeattachments]
      verbs: [list, watch]

# The guest actuator with --discover, in the namespaces that hold the guests' kubeconfigs.
discover:
  rules:
    - apiGroups: [""]
      resources: [secrets]
      verbs: [get, list, watch]

# The guest actuator inside a guest.
drain:
  rules:
    - apiGroups: [""]
      resources: [nodes]
      verbs: [list, watch, patch]
    - apiGroups: [""]
      resources: [nodes/status]
      verbs: [patch]
    - apiGroups: [""]
      resources: [pods]
      verbs: [list, watch, delete]
    - apiGroups: [""]
      resources: [pods/eviction, events]
      verbs: [create]
    - apiGroups: [""]
      resources: [persistentvolumeclaims, persistentvolumes]
      verbs: [get]
    - apiGroups: [apps]
      resources: [daemonsets]
      verbs: [list, watch]
    - apiGroups: [policy]
      resources: [poddisruptionbudgets]
      verbs: [list, watch]
    - apiGroups: [storage.k8s.io]
      resources: [volumeattachments]
      verbs: [list, watch]
    - apiGroups: [""]
      resources: [namespaces]
      verbs: [list, watch]
