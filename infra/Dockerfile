# From the repository's root: docker build -f infra/Dockerfile -t cmi:local .
FROM python:3.11.13-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1
RUN useradd --create-home --uid 1000 cmi
COPY requirements.lock /src/
WORKDIR /home/cmi

# The tracking server for compose.yaml, without gigabytes of torch and CUDA.
FROM base AS mlflow
RUN pip install --constraint /src/requirements.lock mlflow boto3 psycopg2-binary
USER 1000:1000
CMD ["mlflow", "server"]

FROM base AS cmi
# torch.compile needs g++, and KubeRay's probes need wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ wget \
    && rm -rf /var/lib/apt/lists/*
# No virtual environment: KubeRay may start Ray in a login shell, which resets PATH.
RUN pip install --no-deps -r /src/requirements.lock
COPY pyproject.toml README.md /src/
COPY cmi /src/cmi
COPY pipelines /src/pipelines
RUN pip install --no-deps --no-build-isolation /src
# torch's wheels bring CUDA. The driver comes from the host, and some clusters mount it at this path.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64 RAY_USAGE_STATS_ENABLED=0
# A number, because Kubernetes cannot check runAsNonRoot against a name.
USER 1000:1000
CMD ["cmi", "--help"]
