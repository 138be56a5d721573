# Replicas of every service, with PostgreSQL and S3 outside. `reach secrets` writes secrets/.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: agent-reach
resources:
  - ../../base
  - secrets
# components:
#   - ../../components/monitoring
#   - ../../components/sample-agent
images:
  - {name: agent-reach, newName: registry.example.com/agent-reach, newTag: 0.1.0}
replicas:
  - {name: registry, count: 3}
  - {name: executor, count: 3}
  - {name: router, count: 2}
  - {name: audit, count: 2}
  - {name: gateway, count: 2}
patches:
  - path: executor.yaml
  - path: etcd.yaml
