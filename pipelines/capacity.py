"""How far an autoscaling cluster can grow. Ray offers no call for that, so its cluster file is read."""

import os
from pathlib import Path

import yaml

from cmi.errors import UserError
from pipelines.hardware import Node


def declared_nodes(with_gpus: bool = True) -> list[Node]:
    """The head and as many workers as may be started. Empty where there is no cluster file."""
    given = os.environ.get("CMI_CLUSTER_FILE")
    path = Path(given) if given else Path.home() / "ray_bootstrap_config.yaml"
    if not given and not path.exists():
        return []
    try:
        cluster = yaml.safe_load(path.read_bytes())
        head, workers = [], []
        for name, kind in cluster.get("available_node_types", {}).items():
            node = Node.of(kind.get("resources", {}))
            if name == cluster.get("head_node_type"):
                head.append(node)
            elif with_gpus or not node.gpus:
                workers += [node] * kind.get("max_workers", cluster.get("max_workers", 0))
        workers.sort(key=lambda node: (node.gpus, node.cpus), reverse=True)
        return head + workers[: cluster.get("max_workers")]
    except (yaml.YAMLError, AttributeError, TypeError, ValueError):
        raise UserError(f"{path} is not a Ray cluster file. Correct it, or CMI_CLUSTER_FILE.") from None
