apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: etcd
spec:
  replicas: 3
  serviceName: etcd
  # No member is ready without a second one.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: etcd}
  template:
    metadata:
      labels: {app.kubernetes.io/name: etcd}
    spec:
      serviceAccountName: etcd
      terminationGracePeriodSeconds: 30
      # etcd would read the ETCD_* variables of its own Service as flags.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: etcd
          # Earlier releases have faults in watches and leases.
          image: gcr.io/etcd-development/etcd:v3.6.14
          command:
            - etcd
            - --name=$(POD)
            - --data-dir=/var/lib/etcd/data
            - --listen-client-urls=https://0.0.0.0:2379
            - --listen-peer-urls=https://0.0.0.0:2380
            - --listen-metrics-urls=http://0.0.0.0:2381
            - --advertise-client-urls=https://$(POD).etcd.$(NAMESPACE).svc:2379
            - --initial-advertise-peer-urls=https://$(POD).etcd.$(NAMESPACE).svc:2380
            - --initial-cluster=etcd-0=https://etcd-0.etcd.$(NAMESPACE).svc:2380,etcd-1=https://etcd-1.etcd.$(NAMESPACE).svc:2380,etcd-2=https://etcd-2.etcd.$(NAMESPACE).svc:2380
            - --client-cert-auth
            - --trusted-ca-file=/run/etcd/ca.crt
            - --cert-file=/run/etcd/tls.crt
            - --key-file=/run/etcd/tls.key
            - --peer-client-cert-auth
            - --peer-trusted-ca-file=/run/etcd/ca.crt
            - --peer-cert-file=/run/etcd/tls.crt
            - --peer-key-file=/run/etcd/tls.key
            # Off by default, and a full etcd refuses every write.
            - --auto-compaction-mode=periodic
            - --auto-compaction-retention=1h
          env:
            - name: POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
          ports:
            - {name: client, containerPort: 2379}
            - {name: peer, containerPort: 2380}
            - {name: metrics, containerPort: 2381}
          # A restart cures neither a lost quorum nor a full disk.
          startupProbe:
            httpGet: {port: metrics, path: "/health?serializable=true&exclude=NOSPACE"}
            periodSeconds: 5
            failureThreshold: 120
          livenessProbe:
            httpGet: {port: metrics, path: "/health?serializable=true&exclude=NOSPACE"}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {port: metrics, path: /health}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/etcd}
            - {name: tls, mountPath: /run/etcd, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: etcd, defaultMode: 0440}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 8Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: etcd
  labels: {agent-reach/role: etcd}
spec:
  clusterIP: None
  # Members must find each other before any is ready.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: etcd}
  ports:
    - {name: client, port: 2379}
    - {name: peer, port: 2380}
    - {name: metrics, port: 2381}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: etcd
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: etcd}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: etcd
automountServiceAccountToken: false
