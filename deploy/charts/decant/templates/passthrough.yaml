{{- /* An agent's identity is its client certificate, so TLS must reach the decider unopened. */}}
{{- $component := dict "root" . "component" "decider" }}
{{- with .Values.decider.passthrough }}
{{- if .host }}
{{- $annotations := deepCopy .annotations }}
{{- if eq .kind "Ingress" }}
{{- $_ := merge $annotations (dict "nginx.ingress.kubernetes.io/ssl-passthrough" "true") }}
{{- end }}
apiVersion: {{ get (dict "Ingress" "networking.k8s.io/v1" "Route" "route.openshift.io/v1" "TLSRoute" "gateway.networking.k8s.io/v1alpha2") .kind }}
kind: {{ .kind }}
metadata:
  {{- include "decant.metadata" $component | nindent 2 }}
  annotations:
    {{- toYaml $annotations | nindent 4 }}
spec:
  {{- if eq .kind "Ingress" }}
  {{- with .ingressClassName }}
  ingressClassName: {{ . | quote }}
  {{- end }}
  rules:
    - host: {{ .host | quote }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: decant-decider, port: {name: tls}}
  {{- else if eq .kind "Route" }}
  host: {{ .host | quote }}
  to: {kind: Service, name: decant-decider}
  port: {targetPort: tls}
  tls: {termination: passthrough}
  {{- else }}
  {{- if not .parentRefs }}
  {{- fail "a TLSRoute needs decider.passthrough.parentRefs: a Gateway with a listener in Passthrough mode" }}
  {{- end }}
  parentRefs:
    {{- toYaml .parentRefs | nindent 4 }}
  hostnames: [{{ .host | quote }}]
  rules:
    - backendRefs:
        - {name: decant-decider, port: 7440}
  {{- end }}
{{- end }}
{{- end }}
