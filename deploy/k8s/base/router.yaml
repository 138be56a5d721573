apiVersion: apps/v1
kind: Deployment
metadata:
  name: router
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: router}
  template:
    metadata:
      labels: {app.kubernetes.io/name: router}
    spec:
      serviceAccountName: router
      containers:
        - name: service
          command: [reach, serve, router]
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 2Gi}
          env:
            - {name: REACH_SEARCH_CACHE_DIR, value: /var/cache/reach}
            - {name: HF_HOME, value: /var/cache/reach/huggingface}
          volumeMounts:
            - {name: cache, mountPath: /var/cache/reach}
      volumes:
        - name: own
          secret: {secretName: router, defaultMode: 0440}
        - name: cache
          emptyDir: {sizeLimit: 2Gi}
---
# For Prometheus only: callers learn each replica's address from the registry.
apiVersion: v1
kind: Service
metadata:
  name: router
  labels: {agent-reach/role: service}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: router}
  ports:
    - {name: metrics, port: 9090, targetPort: metrics}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: router
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: router}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: router
automountServiceAccountToken: false
