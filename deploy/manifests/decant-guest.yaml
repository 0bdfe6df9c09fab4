# Generated from deploy/charts/decant-guest by `make generate`.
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
    - nodes
    verbs:
    - list
    - watch
    - patch
  - apiGroups:
    - ""
    resources:
    - nodes/status
    verbs:
    - patch
  - apiGroups:
    - ""
    resources:
    - pods
    verbs:
    - list
    - watch
    - delete
  - apiGroups:
    - ""
    resources:
    - pods/eviction
    - events
    verbs:
    - create
  - apiGroups:
    - ""
    resources:
    - persistentvolumeclaims
    - persistentvolumes
    verbs:
    - get
  - apiGroups:
    - apps
    resources:
    - daemonsets
    verbs:
    - list
    - watch
  - apiGroups:
    - policy
    resources:
    - poddisruptionbudgets
    verbs:
    - list
    - watch
  - apiGroups:
    - storage.k8s.io
    resources:
    - volumeattachments
    verbs:
    - list
    - watch
  - apiGroups:
    - ""
    resources:
    - namespaces
    verbs:
    - list
    - watch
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
kind: Role
metadata:
  labels:
    app.kubernetes.io/component: actuator-guest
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
    app.kubernetes.io/component: actuator-guest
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
    name: decant-actuator-guest
    namespace: "decant-system"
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
      dnsPolicy: Default
      tolerations:
      - effect: NoSchedule
        key: node.kubernetes.io/unschedulable
        operator: Exists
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
            - --guest=namespace/name
            - --own-pod=decant-system/$(POD_NAME)
            - --tls-secret=decant-system/decant-tls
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
              memory: 24Mi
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
