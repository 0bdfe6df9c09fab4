{{/*
Grants `sets` of rights.yaml to the component: in each of `namespaces`, or cluster-wide if there
are none. `role` tells this grant from the component's others.
*/}}
{{- define "decant.rights" }}
{{- $sets := .root.Subcharts.common.Files.Get "rights.yaml" | fromYaml }}
{{- $rules := list }}
{{- range .sets }}
{{- $rules = concat $rules (get $sets .).rules }}
{{- end }}
{{- $name := printf "%s:decant-%s" .root.Release.Namespace (.role | default .component) }}
{{- range $namespace := .namespaces | default (list "") }}
{{- $kind := ternary "ClusterRole" "Role" (empty $namespace) }}
{{- $metadata := dict "name" $name "labels" (include "decant.labels" $ | fromYaml) }}
{{- if $namespace }}
{{- $_ := set $metadata "namespace" $namespace }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  {{- toYaml $metadata | nindent 2 }}
rules:
  {{- toYaml $rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- toYaml $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ $name }}
subjects:
  - kind: ServiceAccount
    name: decant-{{ $.component }}
    namespace: {{ $.root.Release.Namespace | quote }}
{{- end }}
{{- end }}
