{{- $server := (include "shutfast.config" . | fromToml).server }}
{{- $port := splitList ":" $server.listen | last | int }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
spec:
  selector: {{- include "shutfast.labels" . | nindent 4 }}
  ports:
    - { name: api, port: {{ $port }} }
{{- if .Values.persistence.enabled }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ .Release.Name }}
  annotations:
    # It holds the audit log.
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.persistence.storageClass }}
  storageClassName: {{ . }}
  {{- end }}
  resources:
    requests: { storage: {{ .Values.persistence.size }} }
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
spec:
  # A state folder has one server.
  replicas: 1
  strategy: { type: Recreate }
  selector:
    matchLabels: {{- include "shutfast.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "shutfast.labels" . | nindent 8 }}
      annotations:
        checksum/config: {{ include (print $.Template.BasePath "/config.yaml") . | sha256sum }}
    spec:
      serviceAccountName: {{ .Release.Name }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: server
          image: {{ .Values.image | quote }}
          command: [shutfast, serve, --config, /etc/shutfast/shutfast.toml]
          env:
            - { name: XDG_STATE_HOME, value: /state }
            {{- range $name, $value := .Values.env }}
            - { name: {{ $name | quote }}, value: {{ $value | quote }} }
            {{- end }}
          ports:
            - { name: api, containerPort: {{ $port }} }
          readinessProbe:
            periodSeconds: 2
            httpGet: { path: /readyz, port: api, scheme: {{ if $server.tls_certificate }}HTTPS{{ else }}HTTP{{ end }} }
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: state, mountPath: /state }
            - { name: config, mountPath: /etc/shutfast, readOnly: true }
            {{- if .Values.tlsSecret }}
            - { name: tls, mountPath: /etc/shutfast-tls, readOnly: true }
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: state
          {{- if .Values.persistence.enabled }}
          persistentVolumeClaim: { claimName: {{ .Release.Name }} }
          {{- else }}
          emptyDir: {}
          {{- end }}
        - { name: config, secret: { secretName: {{ .Release.Name }}-config } }
        {{- if .Values.tlsSecret }}
        - { name: tls, secret: { secretName: {{ .Values.tlsSecret }} } }
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
