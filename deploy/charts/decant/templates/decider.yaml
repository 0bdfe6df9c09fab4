{{- $component := dict "root" . "component" "decider" }}
{{- $decider := .Values.decider }}
{{- $args := list (printf "--namespace=%s" .Release.Namespace) (printf "--home-infra=%s" .Values.infra.name) "--advertise=$(POD_IP):7440" }}
{{- /* `helm upgrade --reuse-values` from 0.1 has neither value. */}}
{{- with $decider.retention }}
{{- $args = append $args (printf "--retention=%s" .) }}
{{- end }}
{{- if hasKey $decider "retentionCount" }}
{{- $args = append $args (printf "--retention-count=%d" (int $decider.retentionCount)) }}
{{- end }}
{{- $sets := list "store" }}
{{- $tlsSecret := "decant-decider-tls" }}
{{- if .Values.tls.builtIn }}
{{- $sets = append $sets "authority" }}
{{- $tlsSecret = "" }}
{{- range concat (list (printf "decant-decider.%s.svc" .Release.Namespace) $decider.passthrough.host) $decider.dnsNames | compact | uniq }}
{{- $args = append $args (printf "--dns-name=%s" .) }}
{{- end }}
{{- if .Values.infra.enabled }}
{{- $args = append $args (printf "--issue=decant-actuator-infra-tls=infra/%s" .Values.infra.name) }}
{{- end }}
{{- if .Values.guest.enabled }}
{{- $args = append $args "--issue=decant-actuator-guest-tls=guests/*/*" }}
{{- end }}
{{- end }}
{{- include "decant.workload" (merge (dict "values" $decider "port" 7440 "args" $args "tlsSecret" $tlsSecret) $component) }}
{{- include "decant.rights" (merge (dict "sets" $sets "namespaces" (list .Release.Namespace)) $component) }}
{{- $sets = ternary (list "policies" "cluster-api") (list "policies") .Values.clusterApi.enabled }}
{{- include "decant.rights" (merge (dict "sets" $sets) $component) }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "decant.metadata" $component | nindent 2 }}
  {{- with $decider.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $decider.service.type }}
  {{- with $decider.service.loadBalancerSourceRanges }}
  loadBalancerSourceRanges:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  selector:
    {{- include "decant.selector" $component | nindent 4 }}
  ports:
    - {name: tls, port: 7440, targetPort: grpc}
