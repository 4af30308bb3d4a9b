# Required: an image built from deploy/Dockerfile.
image: ""

sandbox:
  # Required: the image that code runs in, such as one built from deploy/analysis.Dockerfile.
  image: ""
  # Made by this chart, with restricted Pod Security. RELEASE-sandboxes unless given.
  namespace: ""
  # Such as gvisor or kata.
  runtimeClass: ""
  pool: 2

# Give one of these: a kubernetes.io/tls Secret, or consent to tokens crossing the cluster in the clear.
# The server takes up a renewed Secret by itself.
tlsSecret: ""
allowPlainHttp: false

# Any key of [server], such as sandbox_ttl: 2h. These take precedence over the same keys in `config`.
server: {}

# More TOML for the server: limits, gate, profiles, tenants, and further keys of [server] and [kubernetes].
config: ""

# For files that the config names, such as server.webhook_secret_file. They are written as in a pod's spec.
extraVolumes: []
extraVolumeMounts: []

# Tokens, results and the audit log. Without persistence they go with the server's pod.
persistence:
  enabled: true
  size: 10Gi
  storageClass: ""

env: {}
resources:
  requests: { cpu: 100m, memory: 128Mi }
  limits: { memory: 2Gi }
