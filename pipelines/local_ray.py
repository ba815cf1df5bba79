"""A private Ray on this machine, which contacts no other host and listens on loopback."""

import os
import site
import socket
import tempfile
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ray
from ray._private import services

from cmi.machine import usable_cores
from pipelines.node_cache import cache_folder

# Images go from files to workers, never through the object store.
_OBJECT_STORE_BYTES = 256 << 20
# Ray adds up to 68 bytes to this directory's path to name a socket, and a socket's path may have 107.
_MAX_TEMPORARY_PATH_BYTES = 39


def create_temporary_home() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="cmi-ray-", dir="/tmp" if _is_tmpdir_too_long() else None)


def _is_tmpdir_too_long() -> bool:
    return len(os.fsencode(tempfile.gettempdir())) > _MAX_TEMPORARY_PATH_BYTES


def prepare_home(home: Path) -> dict[str, str]:
    """Fill the empty directory `home`, and return the variables that make Ray's processes use it."""
    # A head asks the cloud metadata addresses where it is unless this file is in its home.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    # Workers still need what the real home holds, such as AWS profiles.
    for path in Path.home().glob(".*"):
        if path.name != ".ray":
            (home / path.name).symlink_to(path)
    variables = {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        # Named outright, so that a worker's first download of a backbone also outlasts `home`.
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
        "CMI_CACHE": str(cache_folder()),
    }
    if _is_tmpdir_too_long():
        # The files stay on the disk that the user chose, under a shorter path.
        (home / "tmp").symlink_to(tempfile.gettempdir())
        variables["TMPDIR"] = str(home / "tmp")
    return variables


def start_local(home: Path, **options: Any) -> None:
    """`home` is an empty directory that lasts as long as Ray does."""
    if not ray.util.get_node_ip_address().startswith("127."):
        raise RuntimeError("Ray was imported before pipelines.environment.confine_ray().")
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    variables = prepare_home(home) | {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    # A signal to this process's whole group, as from `timeout`, must leave the workers time to save.
    apart = partial(services.ConsolePopen, start_new_session=True)
    with patch.dict(os.environ, variables), patch.object(services, "ConsolePopen", apart):
        ray.init(
            "local",
            num_cpus=usable_cores(),
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            **options,
        )
