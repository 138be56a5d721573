apiVersion: apps/v1
kind: Deployment
metadata:
  name: registry
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: registry}
  template:
    metadata:
      labels: {app.kubernetes.io/name: registry}
    spec:
      serviceAccountName: registry
      containers:
        - name: service
          command: [reach, serve, registry]
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 1Gi}
          env:
            - name: REACH_ETCD
              value: etcd-0.etcd.$(NAMESPACE).svc:2379,etcd-1.etcd.$(NAMESPACE).svc:2379,etcd-2.etcd.$(NAMESPACE).svc:2379
            - {name: REACH_ETCD_CA_FILE, value: /run/reach/etcd/ca.crt}
            - {name: REACH_ETCD_CERT_FILE, value: /run/reach/etcd/tls.crt}
            - {name: REACH_ETCD_KEY_FILE, value: /run/reach/etcd/tls.key}
            - {name: REACH_SIGNING_KEY_FILE, value: /run/reach/own/signing.key}
            - {name: REACH_JWKS_CA_FILE, value: /run/reach/cluster/ca.crt}
            - {name: REACH_JWKS_TOKEN_FILE, value: /run/reach/cluster/token}
          volumeMounts:
            - {name: etcd, mountPath: /run/reach/etcd, readOnly: true}
            - {name: cluster, mountPath: /run/reach/cluster, readOnly: true}
      volumes:
        - name: own
          secret: {secretName: registry, defaultMode: 0440}
        - name: etcd
          secret: {secretName: etcd-client, defaultMode: 0440}
        # For reading the keys that sign service-account tokens. The account has no other right.
        - name: cluster
          projected:
            sources:
              - serviceAccountToken: {path: token}
              - configMap: {name: kube-root-ca.crt}
---
apiVersion: v1
kind: Service
metadata:
  name: registry
  labels: {agent-reach/role: service}
spec:
  selector: {app.kubernetes.io/name: registry}
  ports:
    - {name: grpc, port: 7700, targetPort: api}
    - {name: metrics, port: 9090, targetPort: metrics}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: registry
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: registry}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: registry
automountServiceAccountToken: false
