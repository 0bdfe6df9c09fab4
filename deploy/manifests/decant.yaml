# Generated from deploy/charts/decant by `make generate`.
apiVersion: v1
kind: Namespace
metadata:
  name: decant-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: decant-actuator-infra
  namespace: "decant-system"
  labels:
    app.kubernetes.io/name: decant
    app.kubernetes.io/component: actuator-infra
    app.kubernetes.io/part-of: decant
    app.kubernetes.io/instance: "decant"
spec:
  minAvailable: 0
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: decant
      app.kubernetes.io/component: actuator-infra
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: decant-actuator-guest
  namespace: "decant-system"
  labels:
    app.kubernetes.io/name: decant
    app.kubernetes.io/component: actuator-guest
    app.kubernetes.io/part-of: decant
    app.kubernetes.io/instance: "decant"
spec:
  minAvailable: 0
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: decant
      app.kubernetes.io/component: actuator-guest
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: decant-decider
  namespace: "decant-system"
  labels:
    app.kubernetes.io/name: decant
    app.kubernetes.io/component: decider
    app.kubernetes.io/part-of: decant
    app.kubernetes.io/instance: "decant"
spec:
  minAvailable: 0
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: decant
      app.kubernetes.io/component: decider
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: decant-actuator-infra
  namespace: "decant-system"
  labels:
    app.kubernetes.io/name: decant
    app.kubernetes.io/component: actuator-infra
    app.kubernetes.io/part-of: decant
    app.kubernetes.io/instance: "decant"
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: decant-actuator-guest
  namespace: "decant-system"
  labels:
    app.kubernetes.io/name: decant
    app.kubernetes.io/component: actuator-guest
    app.kubernetes.io/part-of: decant
    app.kubernetes.io/instance: "decant"
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: decant-decider
  namespace: "decant-system"
  labels:
    app.kubernetes.io/name: decant
    app.kubernetes.io/component: decider
    app.kubernetes.io/part-of: decant
    app.kubernetes.io/instance: "decant"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/component: actuator-infra
    app.kubernetes.io/instance: decant
    app.kubernetes.io/name: decant
    app.kubernetes.io/part-of: decant
  name: decant-system:decant-actuator-infra
rules:
  - apiGroups:
    - kubevirt.io
    resources:
    - virtualmachineinstances
    verbs:
    - get
    - list
    - watch
    - delete
  - apiGroups:
    - kubevirt.io
    resources:
    - virtualmachines
    verbs:
    - get
    - list
    - watch
  - apiGroups:
    - kubevirt.io
    resources:
    - virtualmachineinstancemigrations
    verbs:
    - get
    - list
    - watch
    - create
    - delete
  - apiGroups:
    - subresources.kubevirt.io
    resources:
    - virtualmachines/start
    - virtualmachineinstances/evacuate
    - virtualmachineinstances/evacuate/cancel
    verbs:
    - update
  - apiGroups:
    - ""
    resources:
    - events
    verbs:
    - create
  - apiGroups:
    - ""
    resources:
    - persistentvolumeclaims
    verbs:
    - get
    - list
    - watch
  - apiGroups:
    - cdi.kubevirt.io
    resources:
    - datavolumes
    - datasources
    verbs:
    - get
    - list
    - watch
  - apiGroups:
    - ""
    resources:
    - nodes
    verbs:
    - list
    - watch
  - apiGroups:
    - ""
    resources:
    - persistentvolumes
    verbs:
    - get
    - list
    - watch
  - apiGroups:
    - kubevirt.io
    resources:
    - kubevirts
    verbs:
    - list
    - watch
  - apiGroups:
    - ""
    resources:
    - pods
    - namespaces
    verbs:
    - list
    - watch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/component: actuator-guest
    app.kubernetes.io/instance: decant
    app.kubernetes.io/name: decant
    app.kubernetes.io/part-of: decant
  name: decant-system:decant-actuator-guest
rules:
  - apiGroups:
    - ""
    resources:
    - secrets
    verbs:
    - get
    - list
    - watch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/component: decider
    app.kubernetes.io/instance: decant
    app.kubernetes.io/name: decant
    app.kubernetes.io/part-of: decant
  name: decant-system:decant-decider
rules:
  - apiGroups:
    - decant.dev
    resources:
    - evacuationpolicies
    verbs:
    - list
    - watch
  - apiGroups:
    - decant.dev
    resources:
    - evacuationpolicies/status
    verbs:
    - patch
  - apiGroups:
    - decant.dev
    resources:
    - hostmaintenances
    verbs:
    - list
    - watch
    - create
    - patch
    - delete
  - apiGroups:
    - decant.dev
    resources:
    - hostmaintenances/status
    verbs:
    - patch
  - apiGroups:
    - cluster.x-k8s.io
    resources:
    - machines
    verbs:
    - list
    - watch
    - patch
    - delete
  - apiGroups:
    - cluster.x-k8s.io
    resources:
    - clusters
    - machinedeployments
    - machinedrainrules
    - machinesets
    verbs:
    - list
    - watch
  - apiGroups:
    - controlplane.cluster.x-k8s.io
    resources:
    - kubeadmcontrolplanes
    - rke2controlplanes
    - kthreescontrolplanes
    - k0scontrolplanes
    - taloscontrolplanes
    verbs:
    - list
    - watch
  - apiGroups:
    - infrastructure.cluster.x-k8s.io
    resources:
    - kubevirtmachines
    verbs:
    - list
    - watch
    - patch
  - apiGroups:
    - ""
    resources:
    - namespaces
    verbs:
    - list
    - watch
  - apiGroups:
    - admissionregistration.k8s.io
    resources:
    - validatingadmissionpolicies
    - validatingadmissionpolicybindings
    verbs:
    - list
    - watch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    app.kubernetes.io/component: actuator-infra
    app.kubernetes.io/instance: decant
    app.kubernetes.io/name: decant
    app.kubernetes.io/part-of: decant
  name: decant-system:decant-actuator-infra
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: decant-system:decant-actuator-infra
subjects:
  - kind: ServiceAccount
    name: decant-actuator-infra
    namespace: "decant-system"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    app.kubernetes.io/component: actuator-guest
    app.kubernetes.io/instance: decant
    app.kubernetes.io/name: decant
    app.kubernetes.io/part-of: decant
  name: decant-system:decant-actuator-guest
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: decant-system:decant-actuator-guest
subjects:
  - kind: ServiceAccount
    name: decant-actuator-guest
    namespace: "decant-system"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    app.kubernetes.io/component: decider
    app.kubernetes.io/instance: decant
    app.kubernetes.io/name: decant
    app.kubernetes.io/part-of: decant
  name: decant-system:decant-decider
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: decant-system:decant-decider
subjects:
  - kind: ServiceAccount
    name: decant-decider
    namespace: "decant-system"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app.kubernetes.io/component: decider
    app.kubernetes.io/instance: decant
    app.kubernetes.io/name: decant
    app.kubernetes.io/part-of: decant
  name: decant-system:decant-decider
  namespace: decant-system
rules:
  - apiGroups:
    - decant.dev
    resources:
    - evacuations
    verbs:
    - get
    - list
    - watch
    - create
    - patch
    - delete
  - apiGroups:
    - coordination.k8s.io
    resources:
    - leases
    verbs:
    - create
  - apiGroups:
    - coordination.k8s.io
    resourceNames:
    - decant-decider
    resources:
    - leases
    verbs:
    - get
    - list
    - watch
    - update
  - apiGroups:
    - ""
    resources:
    - configmaps
    verbs:
    - create
  - apiGroups:
    - ""
    resourceNames:
    - decant-infras
    resources:
    - configmaps
    verbs:
    - get
    - list
    - watch
    - update
  - apiGroups:
    - ""
    resourceNames:
    - decant-revoked
    resources:
    - configmaps
    verbs:
    - get
    - list
    - watch
  - apiGroups:
    - ""
    resources:
    - secrets
    verbs:
    - create
  - apiGroups:
    - ""
    resourceNames:
    - decant-ca
    - decant-actuator-infra-tls
    - decant-actuator-guest-tls
    resources:
    - secrets
    verbs:
    - get
    - list
    - watch
    - update
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app.kubernetes.io/component: decider
    app.kubernetes.io/instance: decant
    app.kubernetes.io/name: decant
    app.kubernetes.io/part-of: decant
  name: decant-system:decant-decider
  namespace: decant-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: decant-system:decant-decider
subjects:
  - kind: ServiceAccount
    name: decant-decider
    namespace: "decant-system"
---
apiVersion: v1
kind: Service
metadata:
  name: decant-decider
  namespace: "decant-system"
  labels:
    app.kubernetes.io/name: decant
    app.kubernetes.io/component: decider
    app.kubernetes.io/part-of: decant
    app.kubernetes.io/instance: "decant"
spec:
  type: ClusterIP
  selector:
    app.kubernetes.io/name: decant
    app.kubernetes.io/component: decider
  ports:
    - {name: tls, port: 7440, targetPort: grpc}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: decant-actuator-infra
  namespace: "decant-system"
  labels:
    app.kubernetes.io/name: decant
    app.kubernetes.io/component: actuator-infra
    app.kubernetes.io/part-of: decant
    app.kubernetes.io/instance: "decant"
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: decant
      app.kubernetes.io/component: actuator-infra
  template:
    metadata:
      labels:
        app.kubernetes.io/name: decant
        app.kubernetes.io/component: actuator-infra
        app.kubernetes.io/part-of: decant
        app.kubernetes.io/instance: "decant"
    spec:
      serviceAccountName: decant-actuator-infra
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: decant
              app.kubernetes.io/component: actuator-infra
      containers:
        - name: actuator-infra
          image: "localhost/decant:0.1.0"
          imagePullPolicy: IfNotPresent
          command: [decant-actuator-infra]
          args:
            - --decider=https://decant-decider.decant-system.svc:7440
            - --infra=infra
            - --tls-dir=/etc/decant/tls
            - --log-format=json
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          ports:
            - {name: grpc, containerPort: 7442}
            - {name: http, containerPort: 7443}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests:
              cpu: 10m
              memory: 150Mi
          securityContext:
            runAsGroup: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: tls, mountPath: /etc/decant/tls, readOnly: true}
      volumes:
        - name: tls
          secret:
            secretName: decant-actuator-infra-tls
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: decant-actuator-guest
  namespace: "decant-system"
  labels:
    app.kubernetes.io/name: decant
    app.kubernetes.io/component: actuator-guest
    app.kubernetes.io/part-of: decant
    app.kubernetes.io/instance: "decant"
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: decant
      app.kubernetes.io/component: actuator-guest
  template:
    metadata:
      labels:
        app.kubernetes.io/name: decant
        app.kubernetes.io/component: actuator-guest
        app.kubernetes.io/part-of: decant
        app.kubernetes.io/instance: "decant"
    spec:
      serviceAccountName: decant-actuator-guest
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: decant
              app.kubernetes.io/component: actuator-guest
      containers:
        - name: actuator-guest
          image: "localhost/decant:0.1.0"
          imagePullPolicy: IfNotPresent
          command: [decant-actuator-guest]
          args:
            - --decider=https://decant-decider.decant-system.svc:7440
            - --discover
            - --tls-dir=/etc/decant/tls
            - --log-format=json
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          ports:
            - {name: grpc, containerPort: 7444}
            - {name: http, containerPort: 7445}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests:
              cpu: 10m
              memory: 64Mi
          securityContext:
            runAsGroup: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: tls, mountPath: /etc/decant/tls, readOnly: true}
      volumes:
        - name: tls
          secret:
            secretName: decant-actuator-guest-tls
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: decant-decider
  namespace: "decant-system"
  labels:
    app.kubernetes.io/name: decant
    app.kubernetes.io/component: decider
    app.kubernetes.io/part-of: decant
    app.kubernetes.io/instance: "decant"
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: decant
      app.kubernetes.io/component: decider
  template:
    metadata:
      labels:
        app.kubernetes.io/name: decant
        app.kubernetes.io/component: decider
        app.kubernetes.io/part-of: decant
        app.kubernetes.io/instance: "decant"
    spec:
      serviceAccountName: decant-decider
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: decant
              app.kubernetes.io/component: decider
      containers:
        - name: decider
          image: "localhost/decant:0.1.0"
          imagePullPolicy: IfNotPresent
          command: [decant-decider]
          args:
            - --namespace=decant-system
            - --home-infra=infra
            - --advertise=$(POD_IP):7440
            - --retention=31d
            - --retention-count=5000
            - --dns-name=decant-decider.decant-system.svc
            - --issue=decant-actuator-infra-tls=infra/infra
            - --issue=decant-actuator-guest-tls=guests/*/*
            - --log-format=json
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          ports:
            - {name: grpc, containerPort: 7440}
            - {name: http, containerPort: 7441}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests:
              cpu: 10m
              memory: 160Mi
          securityContext:
            runAsGroup: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
---
# The fence keeps CAPK from starting an eviction of its own. The decider finds it by its labels.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: decant-fence.decant-system
  labels:
    app.kubernetes.io/name: decant
    app.kubernetes.io/component: fence
    app.kubernetes.io/part-of: decant
    app.kubernetes.io/instance: "decant"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [infrastructure.cluster.x-k8s.io]
        apiVersions: ["*"]
        resources: [kubevirtmachines, kubevirtmachines/status]
        operations: [UPDATE]
      - apiGroups: [kubevirt.io]
        apiVersions: ["*"]
        resources: [virtualmachineinstances]
        operations: [DELETE]
      - apiGroups: [kubevirt.io]
        apiVersions: ["*"]
        resources: [virtualmachineinstancemigrations]
        operations: [CREATE]
  matchConditions:
    - name: capk-or-probe
      expression: "request.userInfo.username.matches('^system:serviceaccount:([^:]+:capk-manager|[^:]+:capi-provider)$') || (object != null && object.metadata.?annotations[?'decant.dev/fence-probe'].hasValue())"
  validations:
    # The decider sends this annotation in a dry run, and looks for these words in the answer.
    - expression: "!(object != null && object.metadata.?annotations[?'decant.dev/fence-probe'].hasValue())"
      message: the Decant fence is in force
      reason: Forbidden
    - expression: request.operation == 'UPDATE'
      message: Decant evacuates the VMs of this namespace, so CAPK may not migrate or delete a VMI
      reason: Forbidden
    # CAPK writes its deadline before it cordons, and stops at the error. It may still remove it.
    - expression: >-
        request.operation != 'UPDATE' ||
        ['capk.cluster.x-k8s.io/vmi-deletion-grace-time', 'capk.cluster.x-k8s.io/migration-submitted'].all(key,
          !object.metadata.?annotations[?key].hasValue() ||
          object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key])
      message: Decant evacuates the VMs of this namespace, so CAPK may not start an eviction
      reason: Forbidden
    # Cluster API copies this failure to the Machine for good. Up to v1.10 that gets it replaced.
    - expression: >-
        request.operation != 'UPDATE' ||
        !object.?status.?failureMessage.orValue('').contains('marked for eviction') ||
        oldObject.?status.?failureMessage.orValue('').contains('marked for eviction')
      message: Decant evacuates the VMs of this namespace, so an eviction is no failure of the machine
      reason: Forbidden
    # Unless the run strategy is Always or Manual, CAPK takes a finished VMI for such a failure, even
    # one that Decant has stopped to start it elsewhere. The decider keeps this annotation meanwhile.
    - expression: >-
        request.operation != 'UPDATE' ||
        !oldObject.metadata.?annotations[?'decant.dev/restarting'].hasValue() ||
        !object.?status.?failureMessage.orValue('').contains('permanent finalized state') ||
        oldObject.?status.?failureMessage.orValue('').contains('permanent finalized state')
      message: Decant is restarting this VM, so a finished VMI is no failure of the machine
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: decant-fence.decant-system
  labels:
    app.kubernetes.io/name: decant
    app.kubernetes.io/component: fence
    app.kubernetes.io/part-of: decant
    app.kubernetes.io/instance: "decant"
spec:
  policyName: decant-fence.decant-system
  validationActions: [Deny]
  matchResources:
    namespaceSelector:
      matchLabels:
        decant.dev/managed: "true"
