apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: worker
spec:
  scaleTargetRef:
    name: worker-gpu
  # CPU workers take the GPU queue while no GPU worker is alive.
  minReplicaCount: 0
  maxReplicaCount: 8
  triggers:
    - type: redis
      metadata:
        address: redis.burnish.svc:6379
        listName: burnish:gpu
        listLength: "4"
      authenticationRef: {name: redis}
    - type: redis
      metadata:
        address: redis.burnish.svc:6379
        listName: burnish:gpu:urgent
        listLength: "4"
      authenticationRef: {name: redis}
