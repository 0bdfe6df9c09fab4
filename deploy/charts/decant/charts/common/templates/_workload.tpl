{{/*
One program: its ServiceAccount, Deployment, PodDisruptionBudget and PodMonitor. Takes `values`
(replicas, resources and so on), `port` (gRPC; HTTP is the next), `args`, and optionally
`tlsSecret` and `dnsPolicy`.
*/}}
{{- define "decant.workload" }}
{{- $chart := .root.Values }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "decant.metadata" . | nindent 2 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "decant.metadata" . | nindent 2 }}
spec:
  replicas: {{ .values.replicas }}
  selector:
    matchLabels:
      {{- include "decant.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "decant.labels" . | nindent 8 }}
      {{- with .values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: decant-{{ .component }}
      {{- /* A Service named decant would set DECANT_* variables, which are our flags. */}}
      enableServiceLinks: false
      {{- with .dnsPolicy }}
      dnsPolicy: {{ . }}
      {{- end }}
      {{- with $chart.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ . | quote }}
        {{- end }}
      {{- end }}
      {{- range $key := list "priorityClassName" "nodeSelector" "tolerations" }}
      {{- with get $.values $key }}
      {{- toYaml (dict $key .) | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- /* The image names the user, so that OpenShift may choose another. */}}
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      {{- /*
      Only preferred: an evicted replica must find a place however few hosts are left. Only pods of
      one revision count, or a rollout would put both new ones on the host that has no old one.
      */}}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- include "decant.selector" . | nindent 14 }}
      containers:
        - name: {{ .component }}
          image: {{ include "decant.image" .root | quote }}
          imagePullPolicy: {{ $chart.image.pullPolicy }}
          command: [decant-{{ .component }}]
          args:
            {{- toYaml .args | nindent 12 }}
            {{- if .tlsSecret }}
            - --tls-dir=/etc/decant/tls
            {{- end }}
            - --log-format={{ $chart.logFormat }}
            {{- with .values.extraArgs }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            {{- with $chart.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: grpc, containerPort: {{ .port }}}
            - {name: http, containerPort: {{ add1 .port }}}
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
            {{- toYaml .values.resources | nindent 12 }}
          securityContext:
            {{- /*
            The kubelet passes on the image's user but not its group, which leaves group 0. Set for
            the whole pod, containerd would refuse a group without a user.
            */}}
            runAsGroup: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          {{- if .tlsSecret }}
          volumeMounts:
            - {name: tls, mountPath: /etc/decant/tls, readOnly: true}
      volumes:
        - name: tls
          secret:
            secretName: {{ .tlsSecret }}
          {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "decant.metadata" . | nindent 2 }}
spec:
  {{- /*
  A healthy pod may go only while currentHealthy exceeds desiredHealthy, so any floor above 0 holds
  the last one. A broken pod counts as none, and needs AlwaysAllow.
  */}}
  minAvailable: 0
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "decant.selector" . | nindent 6 }}
{{- if $chart.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "decant.metadata" . | nindent 2 }}
    {{- with $chart.monitoring.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "decant.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
{{- end }}
{{- end }}
