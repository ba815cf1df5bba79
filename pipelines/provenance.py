"""Which code is running."""

import hashlib
import json
import os
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

import cmi

_ROOT = Path(cmi.__file__).parent.parent
PACKAGES = (Path(cmi.__file__).parent, Path(__file__).parent)
# Set for a job, whose code is a copy outside any repository.
COMMIT_VARIABLE = "CMI_COMMIT"


def code_version() -> dict[str, str]:
    """The release, a digest of the source that also tells uncommitted edits apart, and the commit."""
    source = hashlib.sha256()
    for package in PACKAGES:
        for path in sorted(package.rglob("*.py")):
            source.update(path.read_bytes())
    version = {"cmi.version": cmi.__version__, "cmi.source_digest": source.hexdigest()[:32]}
    return version | ({"mlflow.source.git.commit": found} if (found := commit()) else {})


def commit() -> str | None:
    if COMMIT_VARIABLE in os.environ:
        return os.environ[COMMIT_VARIABLE]
    if (_ROOT / ".git").exists() and shutil.which("git"):
        head = subprocess.run(["git", "-C", _ROOT, "rev-parse", "HEAD"], capture_output=True, text=True)
        return head.stdout.strip() if head.returncode == 0 else None
    # pip records the commit when it installs from a git URL.
    for installed in metadata.distributions(name="cmi"):
        return json.loads(installed.read_text("direct_url.json") or "{}").get("vcs_info", {}).get("commit_id")
    return None
