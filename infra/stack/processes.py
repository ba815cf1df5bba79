"""Starts, recognises and reaps processes."""

import os
import subprocess
from pathlib import Path

import psutil

from infra.stack.layout import CHECKOUT


def detach(setsid: str, command: list[str], environment: dict[str, str], log: Path) -> int:
    """Start a command that neither the caller's death nor its terminal's Ctrl-C reaches. Returns its pid."""
    with log.open("ab") as output:
        pid = subprocess.check_output(
            [setsid, "--fork", "/bin/sh", "-c", 'echo $$; exec "$@" >&2', "sh", *command],
            stdin=subprocess.DEVNULL,
            stderr=output,
            env=environment,
            cwd=CHECKOUT,
        )
    return int(pid)


def birth(pid: int) -> str | None:
    """Tells a live process from a later one with its pid. psutil's create_time moves with the clock."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return None if fields[0] in "ZX" else fields[19]


def children(pid: int) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children()
    except psutil.NoSuchProcess:
        return []


def pid_namespace(pid: int) -> str | None:
    try:
        return os.readlink(f"/proc/{pid}/ns/pid")
    except OSError:
        return None


def reap_until(child: subprocess.Popen[bytes]) -> int:
    """Do a first process's duty to orphans until `child` ends. Returns its status as a shell would."""
    while True:
        pid, status = os.wait()
        if pid == child.pid:
            child.returncode = os.waitstatus_to_exitcode(status)
            return shell_status(child.returncode)


def shell_status(returncode: int) -> int:
    return returncode if returncode >= 0 else 128 - returncode
