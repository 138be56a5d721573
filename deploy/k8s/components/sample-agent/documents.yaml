# For `reach apply`, not kubectl.
issuer:
  name: cluster
  # Yours is in `kubectl get --raw /.well-known/openid-configuration`.
  issuer: https://kubernetes.default.svc.cluster.local
  audience: agent-reach
  jwks_url: https://kubernetes.default.svc/openid/v1/jwks
  algorithms: [RS256]
  identities:
    - match: system:serviceaccount:agent-reach:sample-agent
      subject: sample-agent
      provides: ["sample.*"]
