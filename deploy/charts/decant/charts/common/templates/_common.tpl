{{/* Templates here take a dict with `root` (the chart's context) and `component`. */}}

{{- define "decant.selector" -}}
app.kubernetes.io/name: decant
app.kubernetes.io/component: {{ .component }}
{{- end }}

{{- define "decant.labels" -}}
{{ include "decant.selector" . }}
app.kubernetes.io/part-of: decant
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
{{- end }}

{{/* Names are fixed, since a namespace holds one release. */}}
{{- define "decant.metadata" -}}
name: decant-{{ .component }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "decant.labels" . | nindent 2 }}
{{- end }}

{{/* The pinned digest holds, also in a mirror, unless the values name a tag or a digest. */}}
{{- define "decant.image" -}}
{{- $pin := .Subcharts.common.Files.Get "image.yaml" | fromYaml }}
{{- $image := .Values.image }}
{{- $digest := $image.digest | default (ternary $pin.digest "" (empty $image.tag)) }}
{{- $image.repository | default $pin.repository }}
{{- if $digest }}@{{ $digest }}{{ else }}:{{ $image.tag | default .Chart.AppVersion }}{{ end }}
{{- end }}

{{- define "decant.notes.image" -}}
{{- if hasPrefix "localhost/" (include "decant.image" .) }}
WARNING: no image is pinned, so the pods start only on hosts that already have
{{ include "decant.image" . }}. Run `make image IMAGE=REPOSITORY`, or set image.repository.
{{ end }}
{{- end }}
