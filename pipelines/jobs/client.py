"""Submits, follows, lists and stops jobs."""

import asyncio
import logging
import os
import secrets
import shlex
import shutil
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import aiohttp
import yaml
from ray.exceptions import AuthenticationError
from ray.job_submission import JobDetails, JobStatus, JobSubmissionClient

from cmi.config import Config
from cmi.errors import UserError
from pipelines.environment import SAVING_SECONDS, cluster_address, travelling_variables
from pipelines.jobs.entry import RESULT_MARK
from pipelines.provenance import COMMIT_VARIABLE, PACKAGES, commit

# Where `ray dashboard` and `kubectl port-forward` put a cluster's Jobs API.
TUNNEL = "http://127.0.0.1:8265"
_ADDRESS_VARIABLE = "RAY_API_SERVER_ADDRESS"
_COMMAND_KEY = "cmi.command"
_RECIPE = "recipe.yaml"


class Jobs:
    def __init__(self, address: str | None) -> None:
        for name in ("ray", "ray.dashboard.modules.dashboard_sdk", "ray.dashboard.modules.job.sdk"):
            logging.getLogger(name).setLevel(logging.ERROR)
        self.address = address or os.environ.get(_ADDRESS_VARIABLE) or cluster_address() or TUNNEL
        os.environ[_ADDRESS_VARIABLE] = self.address  # Ray lets the variables overrule an argument.
        with self._explained():
            self.client = _Client(self.address)

    def submit(self, arguments: Sequence[str], config: Config | None) -> str:
        """Send this machine's code, and the config whole, so that the job needs no recipe file."""
        name = f"cmi-{datetime.now(UTC):%m%d-%H%M%S}-{secrets.token_hex(2)}"
        variables = travelling_variables() | {
            COMMIT_VARIABLE: commit() or "",
            "RAY_JOB_STOP_WAIT_TIME_S": str(SAVING_SECONDS + 20),
        }
        recipe = ["--recipe", _RECIPE] if config else []
        with tempfile.TemporaryDirectory() as folder, self._explained():
            for package in PACKAGES:
                shutil.copytree(
                    package, Path(folder, package.name), ignore=shutil.ignore_patterns("__pycache__")
                )
            if config:
                Path(folder, _RECIPE).write_text(
                    yaml.safe_dump(config.model_dump(mode="json", exclude_unset=True), sort_keys=False)
                )
            return self.client.submit_job(
                submission_id=name,
                # Without exec, a shell would die of a stop request and take the command along.
                entrypoint=shlex.join(["exec", "python", "-m", "pipelines.jobs.entry", *arguments, *recipe]),
                runtime_env={"working_dir": folder, "env_vars": variables},
                metadata={_COMMAND_KEY: shlex.join(["cmi", *arguments])},
            )

    def describe(self, name: str) -> dict[str, Any]:
        with self._explained():
            return _describe(self.client.get_job_info(name))

    def all(self) -> list[dict[str, Any]]:
        """Those that cmi submitted, oldest first."""
        with self._explained():
            ours = [job for job in self.client.list_jobs() if _COMMAND_KEY in (job.metadata or {})]
        return [_describe(job) for job in sorted(ours, key=lambda job: job.start_time or 0)]

    def log(self, name: str, show: Callable[[str], None], follow: bool) -> str:
        """Show each line of the log, and return the command's standard output."""
        lines = _Lines(show)

        async def tail() -> None:
            position = 0
            async for text in self.client.tail_job_logs(name):
                lines.add(position, text)
                position += len(text)

        while follow and self.describe(name)["exit_code"] is None:
            # A proxy may cut a quiet connection. Asking for the status shows whether more is wrong.
            with suppress(RuntimeError, aiohttp.ClientError):
                asyncio.run(tail())
            time.sleep(0.5)
        with self._explained():
            lines.add(0, self.client.get_job_logs(name) + "\n")
        return "".join(lines.output)

    def stop(self, name: str) -> dict[str, Any]:
        """Returns once the job has written its checkpoints and ended."""
        with self._explained():
            self.client.stop_job(name)
        while (job := self.describe(name))["exit_code"] is None:
            time.sleep(0.5)
        return job

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except AuthenticationError:
            raise UserError(
                f"The cluster at {self.address} needs its token in ~/.ray/auth_token or RAY_AUTH_TOKEN. "
                "If it has none, set RAY_AUTH_MODE=disabled."
            ) from None
        except OSError:
            raise UserError(
                f"No Jobs API answers at {self.address}. Any job there goes on. "
                "Open a tunnel with `ray dashboard ray_cluster.yaml`, or give --address."
            ) from None
        except (RuntimeError, ValueError) as error:
            raise UserError(f"The cluster at {self.address} says: {error}") from None


class _Client(JobSubmissionClient):
    def _do_request(self, *arguments: Any, **options: Any) -> Any:
        # Ray sets no limit, and would hang on an address that drops packets.
        options.setdefault("timeout", (5, 120))
        return super()._do_request(*arguments, **options)


class _Lines:
    """A log that may arrive more than once, and in pieces of any length."""

    def __init__(self, show: Callable[[str], None]) -> None:
        self.show, self.length, self.unended = show, 0, ""
        self.output: list[str] = []

    def add(self, position: int, text: str) -> None:
        new = text[self.length - position :]
        self.length += len(new)
        *whole, self.unended = (self.unended + new).split("\n")
        for line in whole:
            if line.startswith(RESULT_MARK):
                self.output.append(f"{line[1:]}\n")
            elif line:
                self.show(line)


def _describe(job: JobDetails) -> dict[str, Any]:
    exit_codes = {
        JobStatus.SUCCEEDED: 0,
        JobStatus.STOPPED: 128 + signal.SIGINT,
        JobStatus.FAILED: job.driver_exit_code if (job.driver_exit_code or 0) > 0 else 1,
    }
    started = job.start_time and datetime.fromtimestamp(job.start_time / 1000, UTC)
    return {
        "job": job.submission_id,
        "status": job.status.value.lower(),
        "exit_code": exit_codes.get(job.status),
        "started": started and started.isoformat(timespec="seconds"),
        "command": (job.metadata or {}).get(_COMMAND_KEY, job.entrypoint),
        # A job that never ran, or lost its node, has no log to say why.
        "error": job.message if job.status == JobStatus.FAILED and job.driver_exit_code is None else None,
    }
