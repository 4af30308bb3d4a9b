{{/* The server's whole config, as TOML: `config`, then `server`, then what the chart's other values stand for. */}}
{{- define "shutfast.config" -}}
{{- $config := fromToml .Values.config }}
{{- if hasKey $config "Error" }}
{{- fail (printf "config is not valid TOML: %s" $config.Error) }}
{{- end }}

{{- $server := $config.server | default dict }}
{{- range $key, $value := .Values.server }}
{{- /* Helm reads every number in a values file as a float. */}}
{{- $_ := set $server $key (ternary (int64 $value) $value (kindIs "float64" $value)) }}
{{- end }}
{{- $_ := set $server "listen" ($server.listen | default "0.0.0.0:7878") }}
{{- if .Values.tlsSecret }}
{{- $_ := set $server "tls_certificate" ($server.tls_certificate | default "/etc/shutfast-tls/tls.crt") }}
{{- $_ := set $server "tls_key" ($server.tls_key | default "/etc/shutfast-tls/tls.key") }}
{{- else if .Values.allowPlainHttp }}
{{- $_ := set $server "allow_plain_http" true }}
{{- end }}
{{- if not (or $server.tls_certificate $server.allow_plain_http) }}
{{- fail "set tlsSecret, or allowPlainHttp=true behind a proxy or mesh that does TLS" }}
{{- end }}

{{- $kubernetes := $config.kubernetes | default dict }}
{{- range $key, $value := dict "namespace" "sandbox.namespace" "guest_image" "image" "pool" "sandbox.pool" }}
{{- if hasKey $kubernetes $key }}
{{- fail (printf "config sets kubernetes.%s: set the chart's value %s instead" $key $value) }}
{{- end }}
{{- end }}
{{- $_ := set $kubernetes "namespace" (include "shutfast.sandboxes" .) }}
{{- $_ := set $kubernetes "guest_image" (required "set image to one built from deploy/Dockerfile" .Values.image) }}
{{- $_ := set $kubernetes "pool" (int64 .Values.sandbox.pool) }}

{{- range $key := list "backend" "image" "runtime" }}
{{- if hasKey $config $key }}
{{- fail (printf "config sets %s, which the chart writes: use the values under sandbox, or a profile" $key) }}
{{- end }}
{{- end }}
{{- $_ := set $config "backend" "kubernetes" }}
{{- $_ := set $config "image" (required "set sandbox.image to the image that code runs in" .Values.sandbox.image) }}
{{- $_ := set $config "runtime" .Values.sandbox.runtimeClass }}
{{- $_ := set $config "server" $server }}
{{- $_ := set $config "kubernetes" $kubernetes }}
{{- toToml $config }}
{{- end -}}
