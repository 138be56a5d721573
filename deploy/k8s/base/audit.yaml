apiVersion: apps/v1
kind: Deployment
metadata:
  name: audit
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: audit}
  template:
    metadata:
      labels: {app.kubernetes.io/name: audit}
    spec:
      serviceAccountName: audit
      containers:
        - name: service
          command: [reach, serve, audit]
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 1Gi}
          env:
            - {name: REACH_AUDIT_KEY_FILE, value: /run/reach/own/audit.key}
      volumes:
        - name: own
          secret: {secretName: audit, defaultMode: 0440}
---
# For Prometheus only: callers learn each replica's address from the registry.
apiVersion: v1
kind: Service
metadata:
  name: audit
  labels: {agent-reach/role: service}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: audit}
  ports:
    - {name: metrics, port: 9090, targetPort: metrics}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: audit
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: audit}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: audit
automountServiceAccountToken: false
