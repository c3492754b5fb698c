# Redis, and workers that KEDA scales on the backlog. See docs/deploying.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: burnish
resources:
  - redis.yaml
  - cpu
  - gpu
images:
  # Where you pushed the tags `cpu` and `cuda`.
  - name: burnish
    newName: registry.example.com/burnish
