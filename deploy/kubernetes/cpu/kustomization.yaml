apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
nameSuffix: -cpu
labels:
  - pairs: {app.kubernetes.io/component: cpu-worker}
    includeSelectors: true
resources:
  - ../worker
  - scaling.yaml
