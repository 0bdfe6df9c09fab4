# Generated from deploy/charts/decant-infra by `make generate`.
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
kind: Role
metadata:
  labels:
    app.kubernetes.io/component: actuator-infra
    app.kubernetes.io/instance: decant
    app.kubernetes.io/name: decant
    app.kubernetes.io/part-of: decant
  name: decant-system:decant-renewal
  namespace: decant-system
rules:
  - apiGroups:
    - ""
    resourceNames:
    - decant-tls
    resources:
    - secrets
    verbs:
    - patch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app.kubernetes.io/component: actuator-infra
    app.kubernetes.io/instance: decant
    app.kubernetes.io/name: decant
    app.kubernetes.io/part-of: decant
  name: decant-system:decant-renewal
  namespace: decant-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: decant-system:decant-renewal
subjects:
  - kind: ServiceAccount
    name: decant-actuator-infra
    namespace: "decant-system"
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
            - --infra=extra
            - --tls-secret=decant-system/decant-tls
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
            secretName: decant-tls
