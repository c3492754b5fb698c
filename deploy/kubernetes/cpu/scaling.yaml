apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: worker
spec:
  scaleTargetRef:
    name: worker-cpu
  # Never none: the jobs of a lost worker are in no list until a live worker queues them again.
  minReplicaCount: 1
  maxReplicaCount: 50
  triggers:
    - type: redis
      metadata:
        address: redis.burnish.svc:6379
        listName: burnish:cpu
        listLength: "40"
      authenticationRef: {name: redis}
    - type: redis
      metadata:
        address: redis.burnish.svc:6379
        listName: burnish:cpu:urgent
        listLength: "40"
      authenticationRef: {name: redis}
