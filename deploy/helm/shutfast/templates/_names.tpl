{{- define "shutfast.sandboxes" -}}
{{ .Values.sandbox.namespace | default (printf "%s-sandboxes" .Release.Name) }}
{{- end -}}

{{- define "shutfast.labels" -}}
app.kubernetes.io/name: shutfast
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end -}}
