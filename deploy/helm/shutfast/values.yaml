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
tlsSecret: ""
allowPlainHttp: false

# More TOML for the server: limits, gate, profiles and tenants. The chart writes [server] and [kubernetes].
config: ""

# Tokens, results and the audit log. Without persistence they go with the server's pod.
persistence:
  enabled: true
  size: 10Gi
  storageClass: ""

env: {}
resources:
  requests: { cpu: 100m, memory: 128Mi }
  limits: { memory: 2Gi }
