"""Stops, starts and inspects the stack's machines, from any process on the laptop."""

import contextlib
import json
import os
import secrets
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil
from filelock import FileLock

from infra.stack.layout import ADDRESSES, NAMES, NODES, WORKERS, StackError
from infra.stack.mounts import HOME, WORK
from infra.stack.network import namespace_file
from infra.stack.probes import is_ready, listens
from infra.stack.processes import birth, children, detach, pid_namespace
from infra.stack.settings import Settings

ENVIRONMENT_FILE = HOME / ".environment"
NEEDS = {"mlflow": "postgres", **dict.fromkeys(WORKERS, "head")}
START_TIMEOUT_S = 240
LOG_TAIL_LINES = 25


class Life(NamedTuple):
    """One run of a machine. `pid` is the unshare that waits for the machine's first process."""

    pid: int
    birth: str | None
    boot: str


class Stack:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.settings = Settings.load(folder)

    @classmethod
    def current(cls) -> "Stack":
        """The stack that this process runs in."""
        folder = os.environ.get("CMI_STACK")
        # The namespaces are mounted only inside. Anywhere else, the recorded pids are other processes'.
        if not folder or not _is_mounted(namespace_file(Path(folder), "head")):
            raise StackError("not inside a stack; `python -m infra.stack` starts one")
        return cls(Path(folder))

    def address(self, name: str) -> str:
        return ADDRESSES[_known(name)]

    def log(self, name: str) -> Path:
        """The output of all its lives. Ray's own logs are under `path(name, "/tmp/ray")`."""
        return self._file(name, "log")

    def running(self, name: str) -> bool:
        return self._life(name) is not None

    def path(self, name: str, path: str | Path) -> Path:
        """A machine's file as the laptop can read it. Those under /tmp last until a node starts again."""
        inside = WORK / path
        if inside.is_relative_to("/tmp"):
            return self.folder / _known(name) / inside.relative_to("/")
        return Path(f"/proc/{self._first_pid(name)}/root") / inside.relative_to("/")

    def processes(self, name: str) -> list[psutil.Process]:
        """All of a machine's processes, with the laptop's pids. Empty when it is stopped."""
        spaces = {pid_namespace(first.pid) for first in self._first(name)} - {None}
        return [process for process in psutil.process_iter() if pid_namespace(process.pid) in spaces]

    def enter(self, name: str) -> list[str]:
        """A prefix that runs a command on a machine, in its working directory and environment."""
        spaces = ["--mount", "--net", "--pid", "--uts", "--ipc", "--wd"]
        nsenter = [self.settings.programs["nsenter"], f"--target={self._first_pid(name)}", *spaces]
        # The variables come from a file, which keeps the secrets off the command line.
        return [*nsenter, "/usr/bin/env", "-i", "/bin/sh", "-c", f'. {ENVIRONMENT_FILE}; exec "$@"', "sh"]

    def stop(self, name: str) -> None:
        """Kill a machine without warning. Returns when all its processes are gone."""
        with FileLock(self._file(name, "lock")):
            while self.running(name):
                for first in self._first(name):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        first.kill()
                time.sleep(0.05)

    def start(self, name: str) -> None:
        """Start a machine unless it runs. Returns when it is ready. Services keep their data, nodes none."""
        names = [name]
        if name == "head" and not self.running(name):
            # A new head is a new cluster, which the old one's workers cannot join.
            names += filter(self.running, WORKERS)
            for worker in names[1:]:
                self.stop(worker)
        self._start_together(names)

    def start_all(self) -> None:
        """Start whatever is stopped."""
        if not self.running("head"):
            for worker in WORKERS:
                self.stop(worker)
        self._start_together(sorted(NAMES, key=lambda name: name in NEEDS))

    def _start_together(self, names: list[str]) -> None:
        for name in names:
            self._launch(name)
        for name in names:
            self._wait(name, self._ready)

    def _launch(self, name: str) -> None:
        if need := NEEDS.get(name):
            if not self.running(need):
                raise self._failure(need, f"is not running, and {name} needs it")
            self._wait(need, listens)
        with FileLock(self._file(name, "lock")):
            if self.running(name):
                return
            if name in NODES and (self.folder / name).exists():
                shutil.rmtree(self.folder / name)
            programs, boot = self.settings.programs, secrets.token_hex(8)
            command = [programs["nsenter"], f"--net={namespace_file(self.folder, name)}", programs["unshare"]]
            command += ["--pid", "--mount", "--uts", "--ipc", "--kill-child", "--mount-proc"]
            command += [self.settings.python, "-m", "infra.stack.machine", str(self.folder), name, boot]
            pid = detach(programs["setsid"], command, {"LANG": "C.UTF-8"}, self.log(name))
            draft = self._file(name, "draft")
            draft.write_text(json.dumps(Life(pid, birth(pid), boot)))
            draft.replace(self._file(name, "life"))

    def _ready(self, name: str) -> bool:
        life = self._life(name)
        return life is not None and is_ready(name, self.settings, life.boot)

    def _wait(self, name: str, condition: Callable[[str], bool]) -> None:
        deadline = time.monotonic() + START_TIMEOUT_S
        while not condition(name):
            if not self.running(name):
                raise self._failure(name, "ended before it was ready")
            if time.monotonic() > deadline:
                raise self._failure(name, f"was not ready after {START_TIMEOUT_S} s")
            time.sleep(0.25)

    def _failure(self, name: str, what: str) -> StackError:
        tail = self.log(name).read_text(errors="replace").splitlines()[-LOG_TAIL_LINES:]
        return StackError("\n    ".join([f"{name} {what}. The end of its log:", *tail]))

    def _file(self, name: str, kind: str) -> Path:
        return self.folder / f"{_known(name)}.{kind}"

    def _life(self, name: str) -> Life | None:
        file = self._file(name, "life")
        if not file.exists():
            return None
        life = Life(*json.loads(file.read_text()))
        return life if life.birth and birth(life.pid) == life.birth else None

    def _first(self, name: str) -> list[psutil.Process]:
        life = self._life(name)
        return children(life.pid) if life else []

    def _first_pid(self, name: str) -> int:
        if not (first := self._first(name)):
            raise StackError(f"{name} is not running")
        return first[0].pid


def _known(name: str) -> str:
    if name not in NAMES:
        raise StackError(f"no machine is called {name!r}; the names are {', '.join(NAMES)}")
    return name


def _is_mounted(namespace: Path) -> bool:
    return namespace.exists() and namespace.stat().st_dev == os.stat("/proc/self/ns/net").st_dev
