# The mesh admits this agent after `reach apply -f documents.yaml`.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - agent.yaml
configMapGenerator:
  - name: sample-agent
    files: [agent.py]
