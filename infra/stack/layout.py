"""The stack's names, addresses and ports."""

from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]

WORKERS = ("worker-1", "worker-2")
NODES = ("head", *WORKERS)
NAMES = ("s3", "postgres", "mlflow", *NODES)
BUCKETS = ("cmi", "mlflow")

PREFIX_LENGTH = 24
LAPTOP = "10.77.0.1"
ADDRESSES = {name: f"10.77.0.{number}" for number, name in enumerate(NAMES, start=10)}
PORTS = {"s3": 8333, "postgres": 5432, "mlflow": 5000, "head": 6379}
DASHBOARD_PORT = 8265
AGENT_PORT = 52365

S3_URL = f"http://{ADDRESSES['s3']}:{PORTS['s3']}"
MLFLOW_URL = f"http://{ADDRESSES['mlflow']}:{PORTS['mlflow']}"
JOBS_URL = f"http://{ADDRESSES['head']}:{DASHBOARD_PORT}"
REGION = "us-east-1"


class StackError(Exception):
    """A failure whose message is all that the user needs."""
