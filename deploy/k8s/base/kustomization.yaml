# An overlay adds the namespace, the secrets and the database.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - etcd.yaml
  - registry.yaml
  - router.yaml
  - executor.yaml
  - audit.yaml
  - gateway.yaml
  - network.yaml
patches:
  - path: every-service.yaml
    target: {kind: Deployment}
  - path: database-client.yaml
    target: {kind: Deployment, name: executor|audit}
configMapGenerator:
  - name: settings
    literals:
      - REACH_HOST=0.0.0.0
      - REACH_PORT=7700
      - REACH_METRICS_PORT=9090
      - REACH_MUTUAL_TLS=true
      - REACH_CA_FILE=/run/reach/own/ca.crt
      - REACH_CERT_FILE=/run/reach/own/tls.crt
      - REACH_KEY_FILE=/run/reach/own/tls.key
      - REACH_TOKEN_FILE=/run/reach/own/token
