{{- /* Templates rather than crds/, which Helm never upgrades. Uninstalling keeps them and their objects. */}}
{{- if .Values.crds.enabled }}
{{- $files := .Files.Glob "definitions/*.yaml" }}
{{- if not $files }}
{{- fail "this copy of the chart lacks definitions/, which holds the CRDs; copy the whole chart" }}
{{- end }}
{{- range $path, $_ := $files }}
{{- $crd := $.Files.Get $path | fromYaml }}
{{- $_ := merge $crd.metadata (dict "annotations" (dict "helm.sh/resource-policy" "keep")) }}
---
{{ toYaml $crd }}
{{- end }}
{{- end }}
