"""The only part that runs outside the namespaces: makes them and the stack's folder, and cleans up."""

import contextlib
import os
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil

from infra.stack.layout import CHECKOUT, StackError
from infra.stack.processes import children, shell_status
from infra.stack.programs import find_programs
from infra.stack.settings import Settings

NAMESPACES = ["--user", "--map-root-user", "--net", "--pid", "--mount", "--kill-child", "--mount-proc"]


def launch(command: list[str]) -> int:
    """Run `command`, or a shell if it is empty, in a new stack. Returns its status."""
    settings = Settings(find_programs())
    # The death signal ends unshare, and with it the whole stack, even if this process gets SIGKILL.
    unshare = [settings.programs["setpriv"], "--pdeathsig=KILL", settings.programs["unshare"], *NAMESPACES]
    trial = subprocess.run([*unshare, "true"], capture_output=True, text=True)
    if trial.returncode:
        raise StackError(f"this system does not let you make user namespaces: {trial.stderr.strip()}")

    with tempfile.TemporaryDirectory(prefix="cmi-stack-") as temporary:
        folder = Path(temporary).resolve()
        settings.save(folder)
        # The terminal sends Ctrl-C to the processes inside as well, and they decide.
        signal.signal(signal.SIGINT, lambda *_: None)
        inside = subprocess.Popen(
            [*unshare, settings.python, "-m", "infra.stack.laptop", str(folder), os.getcwd(), *command],
            cwd=CHECKOUT,
            env=settings.laptop_environment(folder),
        )
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: _terminate(inside))
        return shell_status(inside.wait())


def _terminate(unshare: subprocess.Popen[bytes]) -> None:
    """unshare passes no signal on, so go to its child."""
    first = children(unshare.pid)
    if not first:
        unshare.kill()
    for process in first:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()
