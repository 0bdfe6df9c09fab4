{{- $decider := printf "--decider=https://decant-decider.%s.svc:7440" .Release.Namespace }}
{{- if .Values.infra.enabled }}
{{- $args := list $decider (printf "--infra=%s" .Values.infra.name) }}
{{- include "decant.infra" (dict "root" . "values" .Values.infra "args" $args "tlsSecret" "decant-actuator-infra-tls") }}
{{- end }}
{{- if .Values.guest.enabled }}
{{- $component := dict "root" . "component" "actuator-guest" }}
{{- $args := list $decider "--discover" }}
{{- range .Values.guest.discoverNamespaces }}
{{- $args = append $args (printf "--discover-namespace=%s" .) }}
{{- end }}
{{- include "decant.workload" (merge (dict "values" .Values.guest "port" 7444 "args" $args "tlsSecret" "decant-actuator-guest-tls") $component) }}
{{- include "decant.rights" (merge (dict "sets" (list "discover") "namespaces" .Values.guest.discoverNamespaces) $component) }}
{{- end }}
