{{/* The infra actuator and its rights. Takes `root`, `values`, `args` and `tlsSecret`. */}}
{{- define "decant.infra" }}
{{- $component := dict "root" .root "component" "actuator-infra" }}
{{- $namespaces := .values.watchNamespaces }}
{{- $args := .args }}
{{- range $namespaces }}
{{- $args = append $args (printf "--watch-namespace=%s" .) }}
{{- end }}
{{- range .values.drainTaints }}
{{- $args = append $args (printf "--drain-taint=%s" .) }}
{{- end }}
{{- $sets := ternary (list "vms" "disks" "hosts" "room") (list "vms" "disks") (empty $namespaces) }}
{{- if .root.Values.maintenance.enabled }}
{{- if $namespaces }}
{{- fail "maintenance.enabled needs an infra actuator that sees every VM: leave watchNamespaces empty" }}
{{- end }}
{{- $sets = append $sets "maintenance" }}
{{- end }}
{{- include "decant.workload" (merge (dict "values" .values "port" 7442 "args" $args "tlsSecret" .tlsSecret) $component) }}
{{- include "decant.rights" (merge (dict "sets" $sets "namespaces" $namespaces) $component) }}
{{- end }}
