apiVersion: apps/v1
kind: Deployment
metadata:
  name: executor
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: executor}
  template:
    metadata:
      labels: {app.kubernetes.io/name: executor}
    spec:
      serviceAccountName: executor
      containers:
        - name: service
          command: [reach, serve, executor]
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}
          env:
            # A quarter of the memory limit, so that a flood is refused before it kills the pod.
            - {name: REACH_MAX_OPEN_BYTES, value: "536870912"}
      volumes:
        - name: own
          secret: {secretName: executor, defaultMode: 0440}
---
# For Prometheus only: callers learn each replica's address from the registry.
apiVersion: v1
kind: Service
metadata:
  name: executor
  labels: {agent-reach/role: service}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: executor}
  ports:
    - {name: metrics, port: 9090, targetPort: metrics}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: executor
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: executor}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: executor
automountServiceAccountToken: false
