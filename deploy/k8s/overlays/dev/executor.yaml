apiVersion: apps/v1
kind: Deployment
metadata:
  name: executor
spec:
  # The volume attaches to one node, so the old pod must go before the new one starts.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    spec:
      containers:
        - name: service
          env:
            - {name: REACH_FILE_STORE, value: /var/lib/reach/files}
          volumeMounts:
            - {name: files, mountPath: /var/lib/reach}
      volumes:
        - name: files
          persistentVolumeClaim: {claimName: files}
