apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: agent-reach
spec:
  selector:
    matchLabels: {agent-reach/role: service}
  endpoints:
    - port: metrics
      scheme: https
      interval: 15s
      tlsConfig:
        # Pods are scraped by address; every service's certificate holds this name.
        serverName: agent-reach
        ca:
          configMap: {name: mesh-ca, key: ca.crt}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: etcd
spec:
  selector:
    matchLabels: {agent-reach/role: etcd}
  endpoints:
    - port: metrics
      interval: 15s
