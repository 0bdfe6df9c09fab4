{{- $monitoring := .Values.monitoring }}
{{- if $monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "decant.metadata" (dict "root" . "component" "alerts") | nindent 2 }}
    {{- with $monitoring.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  {{- .Files.Get "monitoring/alerts.yaml" | replace "docs/operate.md#" (printf "%s#" $monitoring.runbook) | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "decant.metadata" (dict "root" . "component" "dashboard") | nindent 2 }}
    grafana_dashboard: "1"
data:
  decant.json: |
    {{- .Files.Get "monitoring/dashboard.json" | nindent 4 }}
{{- end }}
