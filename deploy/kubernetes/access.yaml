# Whoever can create pods in a namespace can read its Secrets through them, so the cluster gets its own.
apiVersion: v1
kind: Namespace
metadata:
  name: actors
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: head
  namespace: actors
---
# Nodes run your code, and need nothing from the API.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: node
  namespace: actors
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: autoscaler
  namespace: actors
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, list, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: autoscaler
  namespace: actors
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: autoscaler
subjects:
  - kind: ServiceAccount
    name: head
    namespace: actors
