"""A trial cluster on one Linux machine: S3, PostgreSQL, MLflow and three Ray nodes, with no route out."""

from infra.stack.control import Stack
from infra.stack.layout import NAMES, NODES, WORKERS, StackError
from infra.stack.mounts import HOME, WORK

__all__ = ["HOME", "NAMES", "NODES", "WORK", "WORKERS", "Stack", "StackError"]
