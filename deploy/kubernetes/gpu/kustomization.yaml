apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
nameSuffix: -gpu
labels:
  - pairs: {app.kubernetes.io/component: gpu-worker}
    includeSelectors: true
resources:
  - ../worker
  - scaling.yaml
patches:
  - path: deployment.yaml
  # A pod that cannot use its GPU exits, instead of working on the CPU unnoticed.
  - target: {kind: Deployment}
    patch: |-
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --device}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: cuda}
