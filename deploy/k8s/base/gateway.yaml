apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gateway}
    spec:
      serviceAccountName: gateway
      containers:
        - name: service
          command: [reach, serve, gateway]
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
      volumes:
        - name: own
          secret: {secretName: gateway, defaultMode: 0440}
---
apiVersion: v1
kind: Service
metadata:
  name: gateway
  labels: {agent-reach/role: service}
spec:
  selector: {app.kubernetes.io/name: gateway}
  ports:
    - {name: https, port: 443, targetPort: api}
    - {name: metrics, port: 9090, targetPort: metrics}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gateway
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: gateway}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gateway
automountServiceAccountToken: false
