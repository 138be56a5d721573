apiVersion: apps/v1
kind: Deployment
metadata:
  name: executor
spec:
  template:
    spec:
      containers:
        - name: service
          envFrom:
            - configMapRef: {name: settings}
            # Yours to create, with REACH_FILE_STORE=s3://BUCKET/PREFIX and the AWS_* variables.
            - secretRef: {name: file-store, optional: true}
          resources:
            requests: {cpu: "1", memory: 1Gi}
