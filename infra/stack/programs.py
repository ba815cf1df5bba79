"""Finds the programs that the stack runs."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path

from infra.stack.layout import StackError

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
SOURCES = {
    **dict.fromkeys(("unshare", "nsenter", "setpriv", "setsid"), "util-linux"),
    "ip": "iproute2",
    "weed": "seaweedfs, which conda-forge has",
    **dict.fromkeys(("initdb", "postgres"), "postgresql"),
}
MODULES = ("boto3", "mlflow", "psycopg2", "ray")


def find_programs() -> dict[str, str]:
    """Absolute paths by name. Raises one error that lists all that is missing."""
    if sys.platform != "linux":
        raise StackError("the stack is made of namespaces, which only Linux has")
    # Debian keeps PostgreSQL's server off PATH, and /usr/sbin off an ordinary user's.
    debian = sorted(Path("/usr/lib/postgresql").glob("[0-9]*/bin"), key=_version, reverse=True)
    path = os.pathsep.join([os.environ.get("PATH", ""), SYSTEM_PATH, *map(str, debian)])
    found = {name: os.path.realpath(file) for name in SOURCES if (file := shutil.which(name, path=path))}
    missing = [f"{name} (install {source})" for name, source in SOURCES.items() if name not in found]
    missing += [f"{name} (install cmi[dev])" for name in MODULES if not importlib.util.find_spec(name)]
    if missing:
        raise StackError(f"not found: {'; '.join(missing)}")
    return found


def python_folders() -> list[Path]:
    """What this interpreter needs to run, with each step of the chain of links that leads to it."""
    folders = [Path(sys.prefix), Path(sys.base_prefix)]
    link = Path(sys.executable)
    while link.is_symlink():
        link = link.parent / link.readlink()
        folders.append(link.parent)
    return folders


def _version(folder: Path) -> list[int]:
    return [int(part) for part in folder.parent.name.split(".") if part.isdigit()]
