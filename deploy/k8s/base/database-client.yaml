# Merged into the executor and the audit service.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: database-client
spec:
  template:
    spec:
      containers:
        - name: service
          env:
            - name: REACH_DATABASE
              valueFrom: {secretKeyRef: {name: database, key: url}}
            - {name: PGSSLMODE, value: verify-full}
            - {name: PGSSLROOTCERT, value: /run/reach/database/ca.crt}
          volumeMounts:
            - {name: database, mountPath: /run/reach/database, readOnly: true}
      volumes:
        - name: database
          secret:
            secretName: database
            items: [{key: ca.crt, path: ca.crt}]
