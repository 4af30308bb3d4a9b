apiVersion: v1
kind: Namespace
metadata:
  name: {{ include "shutfast.sandboxes" . }}
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: shutfast-deny-all
  namespace: {{ include "shutfast.sandboxes" . }}
spec:
  podSelector:
    matchLabels:
      shutfast/network: shut
  policyTypes: [Ingress, Egress]
---
# All that the server may do, and only here.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: shutfast
  namespace: {{ include "shutfast.sandboxes" . }}
rules:
  - { apiGroups: [""], resources: [pods], verbs: [create, get, list, watch, delete] }
  - { apiGroups: [""], resources: [pods/exec], verbs: [get, create] }
  - { apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: shutfast
  namespace: {{ include "shutfast.sandboxes" . }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: shutfast }
subjects:
  - { kind: ServiceAccount, name: {{ .Release.Name }}, namespace: {{ .Release.Namespace }} }
