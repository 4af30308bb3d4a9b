apiVersion: v1
# The config may hold secrets.
kind: Secret
metadata:
  name: {{ .Release.Name }}-config
stringData:
  shutfast.toml: |
    {{- include "shutfast.config" . | nindent 4 }}
