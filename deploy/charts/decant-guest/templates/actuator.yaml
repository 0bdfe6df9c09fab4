{{- $component := dict "root" . "component" "actuator-guest" }}
{{- $args := list (printf "--decider=%s" .Values.decider) (printf "--guest=%s" .Values.guest) (printf "--own-pod=%s/$(POD_NAME)" .Release.Namespace) }}
{{- if .Values.tls.builtIn }}
{{- $args = append $args (printf "--tls-secret=%s/decant-tls" .Release.Namespace) }}
{{- include "decant.rights" (merge (dict "role" "renewal" "sets" (list "renewal") "namespaces" (list .Release.Namespace)) $component) }}
{{- end }}
{{- include "decant.workload" (merge (dict "values" .Values "port" 7444 "args" $args "tlsSecret" "decant-tls" "dnsPolicy" .Values.dnsPolicy) $component) }}
{{- include "decant.rights" (merge (dict "sets" (list "drain")) $component) }}
