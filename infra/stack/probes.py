"""Asks a service, from the laptop, whether it is ready for work."""

import http.client
import json
import socket
import subprocess
import urllib.request
from pathlib import Path

from infra.stack.layout import ADDRESSES, AGENT_PORT, BUCKETS, JOBS_URL, MLFLOW_URL, PORTS, REGION, S3_URL
from infra.stack.services import BOOT_LABEL
from infra.stack.settings import Settings

TIMEOUT_S = 10


def listens(name: str) -> bool:
    try:
        socket.create_connection((ADDRESSES[name], PORTS[name]), TIMEOUT_S).close()
    except OSError:
        return False
    return True


def is_ready(name: str, settings: Settings, boot: str) -> bool:
    try:
        match name:
            case "s3":
                return listens(name) and _s3_takes_writes(settings)
            case "postgres":
                # The one on Debian's PATH is a wrapper that may pick another installation.
                program = Path(settings.programs["postgres"]).with_name("pg_isready")
                server = [f"--host={ADDRESSES[name]}", f"--port={PORTS[name]}", "--username=mlflow"]
                server += ["--dbname=postgres"]
                return subprocess.run([program, "--quiet", *server]).returncode == 0
            case "mlflow":
                # Unlike /health, this goes to the database.
                return bool(_get(f"{MLFLOW_URL}/api/2.0/mlflow/experiments/search?max_results=1"))
            case _:
                return _node_has_joined(name, settings.ray_token, boot)
    except (OSError, http.client.HTTPException):
        return False


def _s3_takes_writes(settings: Settings) -> bool:
    """Also makes the buckets. The gateway answers before there is a volume to write to."""
    # Imported late, so that each machine's first process stays small.
    import boto3
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError

    session = boto3.Session(settings.access_key, settings.secret_key, region_name=REGION)
    config = Config(retries={"total_max_attempts": 1}, read_timeout=TIMEOUT_S, proxies={})
    client = session.client("s3", endpoint_url=S3_URL, config=config)
    try:
        present = {bucket["Name"] for bucket in client.list_buckets().get("Buckets", [])}
        for bucket in set(BUCKETS) - present:
            client.create_bucket(Bucket=bucket)
        client.put_object(Bucket="mlflow", Key="ready", Body=bytes(4096))
        client.delete_object(Bucket="mlflow", Key="ready")
    except (BotoCoreError, ClientError):
        return False
    return True


def _node_has_joined(name: str, token: str, boot: str) -> bool:
    # The agent is what runs submitted jobs.
    _get(f"http://{ADDRESSES[name]}:{AGENT_PORT}/api/local_raylet_healthz", token)
    nodes = json.loads(_get(f"{JOBS_URL}/api/v0/nodes", token))["data"]["result"]["result"]
    # The address would not do: the head may still take this node's last life for alive.
    return any(node["state"] == "ALIVE" and node["labels"].get(BOOT_LABEL) == boot for node in nodes)


def _get(url: str, token: str | None = None) -> bytes:
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"} if token else {})
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request, timeout=TIMEOUT_S) as response:
        return response.read()
