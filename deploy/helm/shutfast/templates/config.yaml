{{- if not (or .Values.tlsSecret .Values.allowPlainHttp) }}
{{- fail "set tlsSecret, or allowPlainHttp=true behind a proxy or mesh that does TLS" }}
{{- end }}
apiVersion: v1
# The config may hold secrets.
kind: Secret
metadata:
  name: {{ .Release.Name }}-config
stringData:
  shutfast.toml: |
    backend = "kubernetes"
    image = {{ required "set sandbox.image to the image that code runs in" .Values.sandbox.image | toJson }}
    runtime = {{ .Values.sandbox.runtimeClass | toJson }}
    {{- .Values.config | nindent 4 }}

    [kubernetes]
    namespace = {{ include "shutfast.sandboxes" . | toJson }}
    guest_image = {{ required "set image to one built from deploy/Dockerfile" .Values.image | toJson }}
    pool = {{ .Values.sandbox.pool }}

    [server]
    listen = "0.0.0.0:7878"
    {{- if .Values.tlsSecret }}
    tls_certificate = "/etc/shutfast-tls/tls.crt"
    tls_key = "/etc/shutfast-tls/tls.key"
    {{- else }}
    allow_plain_http = true
    {{- end }}
