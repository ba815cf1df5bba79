"""What a cluster's nodes can reach. A set-up that they cannot work with is refused before any is started."""

import socket
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from cmi.errors import UserError
from cmi.files import remove_folder, signatures
from cmi.model_folder import WEIGHTS, copy_model
from cmi.remote import AnyPath, get_backing_file
from pipelines.cluster import Cluster
from pipelines.environment import is_loopback
from pipelines.locations import locate
from pipelines.store import Store

_NETWORK_FILE_SYSTEMS = ("nfs", "lustre", "cifs", "smb", "ceph", "gpfs", "beegfs", "weka", "fuse.")


def has_several_nodes(cluster: Cluster) -> bool:
    return bool(cluster.address) and len(cluster.nodes) > 1


def is_shared(path: AnyPath, cluster: Cluster) -> bool:
    """Whether every node has this file or folder, as far as can be told of nodes yet to start."""
    path = get_backing_file(path)
    if not isinstance(path, Path) or not has_several_nodes(cluster):
        return True
    if len(cluster.nodes) > len(cluster.alive()) and not _is_mounted_from_a_server(path):
        return False
    return all(seen == _signature(path) for seen in cluster.on_other_nodes(partial(_signature, path)))


@contextmanager
def shared_model(model: AnyPath, store: Store, cluster: Cluster) -> Iterator[AnyPath]:
    """The model's folder, or for the length of the block a copy in the store that all nodes can read."""
    if is_shared(model / WEIGHTS, cluster):
        yield model
        return
    copy = store.root / "scratch" / uuid.uuid4().hex
    try:
        copy_model(model, copy)
        yield copy
    finally:
        remove_folder(copy)


def require_shared_store(store: Store, cluster: Cluster) -> None:
    if not has_several_nodes(cluster):
        return
    if not isinstance(store.root, Path):
        cluster.on_other_nodes(partial(_require_bucket, str(store.root)))
        return
    store.make()
    with tempfile.NamedTemporaryFile(dir=store.root, prefix=".") as token:
        if not is_shared(Path(token.name), cluster):
            raise UserError(
                f"The store {store.root} is local to one of the cluster's nodes. "
                "Give --store s3://BUCKET/FOLDER, or a folder that all of them mount."
            )


def require_shared_tracking(uri: str | None, cluster: Cluster, workers_log: bool) -> None:
    """Only the driver logs a training. A search's trials log from their own nodes."""
    server = urlsplit(uri or "")
    if not server.hostname:
        raise UserError(
            "MLflow's runs would be in a SQLite file on one of the cluster's nodes. "
            "Set MLFLOW_TRACKING_URI to a server that all of them reach."
        )
    if workers_log and is_loopback(server.hostname):
        raise UserError("MLFLOW_TRACKING_URI is on loopback, where trials on other nodes cannot reach it.")
    if workers_log and (port := server.port or {"http": 80, "https": 443}.get(server.scheme)):
        cluster.on_other_nodes(partial(_require_server, server.hostname, port))


def _signature(path: Path) -> str:
    return next(signatures(path.parent, [path.name]))


def _is_mounted_from_a_server(path: Path) -> bool:
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    return max(mounts, key=lambda mount: len(mount.mountpoint)).fstype.startswith(_NETWORK_FILE_SYSTEMS)


def _require_bucket(url: str) -> None:
    try:
        locate(url)
    except (UserError, OSError) as error:
        raise UserError(f"On the node {socket.gethostname()}, {error}") from None


def _require_server(host: str, port: int) -> None:
    try:
        socket.create_connection((host, port), timeout=5).close()
    except OSError as error:
        raise UserError(f"The node {socket.gethostname()} cannot reach MLflow at {host}: {error}") from None
