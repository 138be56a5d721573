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
            - {name: PGSSLCERT, value: /run/reach/own/tls.crt}
            - {name: PGSSLKEY, value: /run/reach/own/tls.key}
