apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: postgres
spec:
  serviceName: postgres
  selector:
    matchLabels: {app.kubernetes.io/name: postgres}
  template:
    metadata:
      labels: {app.kubernetes.io/name: postgres}
    spec:
      serviceAccountName: postgres
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        # The image's own user: initdb needs one that has a name.
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: postgres
          image: postgres:17
          command:
            - sh
            - -ec
            - |
              if [ ! -d "$PGDATA" ]; then
                rm -rf "$PGDATA.new"
                initdb -D "$PGDATA.new" -U reach -E UTF8 --auth=scram-sha-256 --pwfile=/run/postgres/password
                mv "$PGDATA.new" "$PGDATA"
              fi
              # Mounting the volume opens it to the group, which PostgreSQL refuses.
              chmod 700 "$PGDATA"
              echo 'hostssl all all all scram-sha-256 clientcert=verify-ca' > "$PGDATA/pg_hba.conf"
              exec postgres -h 0.0.0.0 -k '' -c ssl=on -c ssl_ca_file=/run/postgres/ca.crt \
                -c ssl_cert_file=/run/postgres/tls.crt -c ssl_key_file=/run/postgres/tls.key
          env:
            - {name: PGDATA, value: /var/lib/postgresql/data/reach}
            - {name: PGPORT, value: "5432"}
          ports:
            - {name: sql, containerPort: 5432}
          startupProbe:
            tcpSocket: {port: sql}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            tcpSocket: {port: sql}
          readinessProbe:
            tcpSocket: {port: sql}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/postgresql/data}
            - {name: secrets, mountPath: /run/postgres, readOnly: true}
      volumes:
        - name: secrets
          secret: {secretName: postgres, defaultMode: 0440}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: postgres
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: postgres}
  ports:
    - {name: sql, port: 5432}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: postgres
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: postgres}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchExpressions:
              - {key: app.kubernetes.io/name, operator: In, values: [executor, audit]}
      ports: [{port: 5432}]
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: postgres
automountServiceAccountToken: false
