# Patches and reboots every KubeVirt host, one at a time. Applying this file begins that at once.
# Set PATCH and REBOOT for your hosts, which need sh and curl. See docs/patching.md.
apiVersion: v1
kind: Namespace
metadata:
  name: decant-patching
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: patch-and-reboot
  namespace: decant-patching
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: decant-patching:patch-and-reboot
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: decant-patching:patch-and-reboot
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: decant-patching:patch-and-reboot
subjects:
  - kind: ServiceAccount
    name: patch-and-reboot
    namespace: decant-patching
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: patch-and-reboot
  namespace: decant-patching
spec:
  selector:
    matchLabels: {app: patch-and-reboot}
  template:
    metadata:
      labels: {app: patch-and-reboot}
    spec:
      # It has a pod only on a host that Decant has emptied.
      nodeSelector:
        decant.dev/maintenance: empty
      tolerations:
        - operator: Exists
      serviceAccountName: patch-and-reboot
      hostPID: true
      hostNetwork: true
      containers:
        - name: patch
          image: docker.io/library/busybox:1.37
          securityContext:
            privileged: true
          env:
            # In a unit of its own, so that the end of this pod does not interrupt the package manager.
            - name: PATCH
              value: systemd-run --wait --pipe --setenv=DEBIAN_FRONTEND=noninteractive sh -c 'apt-get update && apt-get -y dist-upgrade'
            - name: REBOOT
              value: systemctl reboot
            - name: NODE
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          command:
            - sh
            - -euc
            - |
              host() { nsenter -t 1 -m -- /bin/sh -c 'PATH=/usr/sbin:/usr/bin:/sbin:/bin; eval "$1"' sh "$1"; }
              account=/var/run/secrets/kubernetes.io/serviceaccount
              server=$KUBERNETES_SERVICE_HOST
              case $server in *:*) server=[$server] ;; esac
              url=https://$server:$KUBERNETES_SERVICE_PORT/api/v1/nodes/$NODE
              boot=$(host 'cat /proc/sys/kernel/random/boot_id')

              # The label outlasts the reboot until Decant has seen it, and this pod starts again
              # meanwhile. The annotation then names the boot before, so that it cannot loop.
              is_due() {
                sed 's/^/Authorization: Bearer /' $account/token |
                  host "curl -gfsS -m 10 -H @- --cacert /dev/fd/3 '$url'" 3<$account/ca.crt |
                  grep -q "\"decant.dev/maintenance-boot-id\": *\"$boot\""
              }
              await_turn() {
                until is_due; do echo "boot $boot is not due"; sleep 10; done
              }

              await_turn
              host "$PATCH"
              # The maintenance may have been cancelled meanwhile, and VMs may be back.
              await_turn
              host "$REBOOT"
              while :; do sleep 60; done
---
apiVersion: decant.dev/v1alpha1
kind: HostMaintenance
metadata:
  name: patch
spec:
  reason: operating system updates
  hostSelector:
    matchExpressions:
      - {key: kubevirt.io/schedulable, operator: Exists}
  maxParallel: 1
