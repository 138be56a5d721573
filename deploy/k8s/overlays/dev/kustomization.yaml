# One replica of each service, with PostgreSQL in the cluster. `reach secrets` writes secrets/.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: agent-reach
resources:
  - ../../base
  - secrets
  - postgres.yaml
  - files.yaml
components:
  - ../../components/sample-agent
  # - ../../components/monitoring
images:
  - {name: agent-reach, newTag: dev}
patches:
  - path: executor.yaml
  - path: client-certificate.yaml
    target: {kind: Deployment, name: executor|audit}
