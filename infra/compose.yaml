# MLflow, with its runs in PostgreSQL and its artifacts in SeaweedFS. See docs/deployment.md.
name: cmi

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: ${S3_ACCESS_KEY:?set it in infra/.env}
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?set it in infra/.env}

x-s3-client: &s3-client
  <<: *s3-keys
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_DEFAULT_REGION: us-east-1

x-mlflow-build: &mlflow-build
  context: ..
  dockerfile: infra/Dockerfile
  target: mlflow

services:
  postgres:
    image: postgres:17.6
    restart: unless-stopped
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in infra/.env}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP, because the image's first, temporary server answers on the socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=mlflow]
      interval: 5s
      retries: 24

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    command:
      - server
      - -dir=/data
      # The master, volume server and filer ask for no keys, so they stay on the container's loopback.
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
      - -master.telemetry=false
      # Each bucket reserves several volumes, and those of the default size are 30 GB each.
      - -master.volumeSizeLimitMB=256
      - -volume.max=0
    environment: *s3-keys
    ports: ["${S3_BIND:-127.0.0.1}:8333:8333"]
    volumes: ["s3:/data"]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]
      interval: 5s
      retries: 24

  # `mlflow` is for artifacts, and `cmi` for --store.
  buckets:
    build: *mlflow-build
    command:
      - python
      - -c
      - |
        import boto3

        s3 = boto3.client("s3")
        for name in {"mlflow", "cmi"} - {bucket["Name"] for bucket in s3.list_buckets().get("Buckets", [])}:
            s3.create_bucket(Bucket=name)
    environment: *s3-client
    depends_on:
      s3: { condition: service_healthy }

  mlflow:
    build: *mlflow-build
    restart: unless-stopped
    command:
      - mlflow
      - server
      - --host=0.0.0.0
      - --port=5000
      - --backend-store-uri=postgresql+psycopg2://mlflow@postgres:5432/mlflow
      # Artifacts pass through the server, so clients need no S3 keys.
      - --serve-artifacts
      - --artifacts-destination=s3://mlflow
      - --allowed-hosts=localhost:5000,127.0.0.1:5000${MLFLOW_HOSTS:+,${MLFLOW_HOSTS}}
    environment:
      <<: *s3-client
      # Not in the URI, where it would need escaping and would show in the list of processes.
      PGPASSWORD: ${POSTGRES_PASSWORD:?set it in infra/.env}
      MLFLOW_DISABLE_TELEMETRY: "true"
      MLFLOW_MODEL_CATALOG_URI: ""
      # cmi uses none of the server's background jobs, whose processes cost memory.
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    ports: ["${MLFLOW_BIND:-127.0.0.1}:5000:5000"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:5000/health')"]
      interval: 5s
      retries: 24
    depends_on:
      postgres: { condition: service_healthy }
      buckets: { condition: service_completed_successfully }

volumes:
  postgres:
  s3:
