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
