{{- $args := list (printf "--decider=%s" .Values.decider) (printf "--infra=%s" .Values.infra) }}
{{- if .Values.tls.builtIn }}
{{- $args = append $args (printf "--tls-secret=%s/decant-tls" .Release.Namespace) }}
{{- include "decant.rights" (dict "root" . "component" "actuator-infra" "role" "renewal" "sets" (list "renewal") "namespaces" (list .Release.Namespace)) }}
{{- end }}
{{- include "decant.infra" (dict "root" . "values" .Values "args" $args "tlsSecret" "decant-tls") }}
