# Nothing but DNS, unless a policy below allows it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: default
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
  egress:
    # To any address, because a node-local cache is not a pod.
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: services
spec:
  podSelector:
    matchLabels: {agent-reach/role: service}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector: {matchLabels: {agent-reach/role: service}}
      ports: [{port: 7700}, {port: 9090}]
    - from:
        - namespaceSelector: {matchLabels: {agent-reach/monitoring: "true"}}
      ports: [{port: 9090}]
  egress:
    - to:
        - podSelector: {matchLabels: {agent-reach/role: service}}
      ports: [{port: 7700}, {port: 9090}]
    # An OTLP collector.
    - to:
        - namespaceSelector: {matchLabels: {agent-reach/monitoring: "true"}}
      ports: [{port: 4317}, {port: 4318}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: from-agents
spec:
  podSelector:
    matchExpressions:
      - {key: app.kubernetes.io/name, operator: In, values: [registry, executor, gateway]}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {matchLabels: {agent-reach/role: agent}}
        - namespaceSelector: {matchLabels: {agent-reach/agents: "true"}}
      ports: [{port: 7700}]
---
# Agents that run in this namespace.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: agents
spec:
  podSelector:
    matchLabels: {agent-reach/role: agent}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector: {matchLabels: {app.kubernetes.io/name: executor}}
  egress:
    - to:
        - podSelector: {matchLabels: {agent-reach/role: service}}
      ports: [{port: 7700}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: registry
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: registry}
  policyTypes: [Egress]
  egress:
    - to:
        - podSelector: {matchLabels: {app.kubernetes.io/name: etcd}}
      ports: [{port: 2379}]
    # Issuers' keys, the API server's among them. Its address and port differ between clusters.
    - ports: [{port: 443}, {port: 6443}, {port: 8443}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: router
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: router}
  policyTypes: [Egress]
  egress:
    # The search model, or an embedding API.
    - ports: [{port: 443}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: executor
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: executor}
  policyTypes: [Egress]
  egress:
    # Agents' endpoints.
    - to:
        - podSelector: {matchLabels: {agent-reach/role: agent}}
        - namespaceSelector: {matchLabels: {agent-reach/agents: "true"}}
    # S3, and endpoints outside the cluster.
    - ports: [{port: 443}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: database-clients
spec:
  podSelector:
    matchExpressions:
      - {key: app.kubernetes.io/name, operator: In, values: [executor, audit]}
  policyTypes: [Egress]
  egress:
    - ports: [{port: 5432}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: etcd
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: etcd}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector: {matchLabels: {app.kubernetes.io/name: registry}}
      ports: [{port: 2379}]
    - from:
        - podSelector: {matchLabels: {app.kubernetes.io/name: etcd}}
      ports: [{port: 2380}]
    - from:
        - namespaceSelector: {matchLabels: {agent-reach/monitoring: "true"}}
      ports: [{port: 2381}]
  egress:
    - to:
        - podSelector: {matchLabels: {app.kubernetes.io/name: etcd}}
      ports: [{port: 2380}]
