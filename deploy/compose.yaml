# A whole fleet on one host: Redis, an S3 store and workers. See docs/deploying.md.
name: burnish

x-store-keys: &store-keys
  AWS_ACCESS_KEY_ID: compose-store-key
  AWS_SECRET_ACCESS_KEY: ${STORE_SECRET_KEY:?set it in deploy/.env, as docs/deploying.md shows}

x-worker: &worker
  environment:
    <<: *store-keys
    AWS_ENDPOINT_URL: http://store:8333
    AWS_REGION: us-east-1
    BURNISH_REDIS_URL: redis://:${REDIS_PASSWORD}@redis:6379/0
  depends_on:
    redis: {condition: service_healthy}
    bucket: {condition: service_completed_successfully}
  # Longer than --time-limit, so that running jobs finish when a worker is stopped.
  stop_grace_period: 1h
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  redis:
    image: redis:7.4-alpine
    command:
      - redis-server
      - --appendonly
      - "yes"
      - --maxmemory-policy
      - noeviction
      - --requirepass
      - ${REDIS_PASSWORD:?set it in deploy/.env, as docs/deploying.md shows}
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD}
    healthcheck:
      test: redis-cli ping | grep -q PONG
      interval: 5s
      start_period: 1m
    ports: ["127.0.0.1:6379:6379"]
    volumes: ["redis:/data"]
    restart: unless-stopped

  store:
    image: &seaweedfs chrislusf/seaweedfs:4.18
    entrypoint: [weed]
    # Only the S3 gateway asks for keys, so the other parts listen inside the container alone.
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.peers=none
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
    environment: *store-keys
    healthcheck:
      test: wget -q -O /dev/null http://127.0.0.1:8333/healthz
      interval: 5s
      start_period: 1m
    ports: ["127.0.0.1:8333:8333"]
    volumes: ["store:/data"]
    restart: unless-stopped

  bucket:
    image: *seaweedfs
    entrypoint: [sh, -c, "echo s3.bucket.create -name models | weed shell -master=127.0.0.1:9333"]
    network_mode: service:store
    depends_on:
      store: {condition: service_healthy}

  cpu-worker:
    <<: *worker
    image: burnish:cpu
    build: {context: .., dockerfile: deploy/Dockerfile, target: cpu}
    command: [worker, --device, cpu, --concurrency, "2", --time-limit, "3300"]
    deploy:
      replicas: 2

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    image: burnish:cuda
    build: {context: .., dockerfile: deploy/Dockerfile, target: cuda}
    command: [worker, --device, cuda, --concurrency, "2", --time-limit, "3300"]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}

volumes:
  redis:
  store:
