"""Commands about jobs on a cluster."""

import json
import os
import re
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from cmi.errors import UserError
from pipelines import display
from pipelines.cli import options as o
from pipelines.cli.running import read_config, reporting
from pipelines.environment import stays_here

if TYPE_CHECKING:
    from cmi.config import Config
    from pipelines.jobs.client import Jobs

submitting = typer.Typer()
app = typer.Typer(
    help="List, follow and stop the jobs on a cluster.", epilog="Example: cmi jobs list", no_args_is_help=True
)

Address = Annotated[
    str | None,
    Option(
        metavar="URL", help="The Jobs API. Default: RAY_API_SERVER_ADDRESS, RAY_ADDRESS or port 8265 here."
    ),
]
JobName = Annotated[str, Argument(metavar="JOB", help="A job's name, as `cmi jobs list` shows it.")]
_NOT_JOBS = ("submit", "jobs", "serve", "ui")


@submitting.command(
    epilog="Example: cmi submit -- run --data s3://data/COME15K --store s3://cmi/store --tune"
)
def submit(
    context: typer.Context,
    arguments: Annotated[list[str], Argument(metavar="-- ARGS...", help="What follows `cmi` in the job.")],
    wait: Annotated[bool, Option(help="Show the log, and exit as the job does.")] = True,
    address: Address = None,
    as_json: o.Json = False,
) -> None:
    """Run a cmi command on a cluster, with this machine's code. Leaving does not stop it."""
    with reporting(as_json, _show_output) as result:
        config, takes_json = _check(context, arguments)
        jobs = _connect(address)
        if stays_here(os.environ.get("MLFLOW_TRACKING_URI", "")):
            display.note("MLFLOW_TRACKING_URI has a secret or is local, so the job uses the cluster's own.")
        name = jobs.submit([*arguments, *["--json"] * (as_json and takes_json)], config)
        display.note(f"Submitted {name}.")
        result |= _follow(jobs, name, True) if wait else jobs.describe(name) | {"output": f"{name}\n"}
        if as_json and wait and takes_json and result["output"]:
            result["result"] = json.loads(result.pop("output"))
    raise typer.Exit(result["exit_code"] or 0)


@app.command("list", epilog="Example: cmi jobs list")
def list_(address: Address = None, as_json: o.Json = False) -> None:
    """Show the jobs that cmi has submitted."""
    with reporting(as_json, lambda found: _show_jobs(found["jobs"])) as result:
        result["jobs"] = _connect(address).all()


@app.command(epilog="Example: cmi jobs status cmi-0104-093000-1a2b")
def status(job: JobName, address: Address = None, as_json: o.Json = False) -> None:
    """Show one job."""
    with reporting(as_json, lambda found: _show_jobs([found])) as result:
        result |= _connect(address).describe(job)


@app.command(epilog="Example: cmi jobs logs cmi-0104-093000-1a2b --follow")
def logs(
    job: JobName,
    follow: Annotated[
        bool, Option("--follow", "-f", help="Go on until the job ends, and exit as it does.")
    ] = False,
    address: Address = None,
    as_json: o.Json = False,
) -> None:
    """Show a job's log, and its result if it has ended."""
    with reporting(as_json, _show_output) as result:
        result |= _follow(_connect(address), job, follow)
    raise typer.Exit(follow and result["exit_code"])


@app.command(epilog="Example: cmi jobs stop cmi-0104-093000-1a2b")
def stop(job: JobName, address: Address = None, as_json: o.Json = False) -> None:
    """Have a job write a checkpoint and end. Submitting the same command continues it."""
    with reporting(as_json, lambda found: _show_jobs([found])) as result:
        result |= _connect(address).stop(job)


def _connect(address: str | None) -> "Jobs":
    from pipelines.jobs.client import Jobs

    return Jobs(address)


def _check(context: typer.Context, arguments: list[str]) -> tuple["Config | None", bool]:
    """Parse the job's command here, where a mistake costs nothing. Its config, and whether it has --json."""
    if any(re.search(r"://[^/]*@", argument) for argument in arguments):
        raise UserError(
            "A URL among the arguments holds credentials, which everyone on the cluster would see."
        )
    if arguments[0] in _NOT_JOBS:
        raise UserError(f"cmi {arguments[0]} is for this machine, and cannot be submitted.")
    command: Any = context.find_root().command
    name, rest = "cmi", list(arguments)
    while rest and hasattr(command, "resolve_command"):
        word, command, rest = command.resolve_command(context, rest)
        name += f" {word}"
    given = command.make_context(name, rest).params
    config = None
    if given.get("recipe") or given.get("settings"):
        config = read_config(given.get("recipe") or "paper", given.get("settings"), given.get("role"))
    # With no recipe, the cluster's hardware decides.
    return config if given.get("recipe") else None, "as_json" in given


def _follow(jobs: "Jobs", name: str, to_the_end: bool) -> dict[str, Any]:
    try:
        output = jobs.log(name, display.note, to_the_end)
    except KeyboardInterrupt:
        display.note(f"The job goes on. See `cmi jobs logs {name} --follow`, or `cmi jobs stop {name}`.")
        raise
    job = jobs.describe(name)
    if job["error"]:
        display.note(f"Error: {job['error']}")
    return job | {"output": output}


def _show_output(job: dict[str, Any]) -> None:
    print(display.printable(job["output"]), end="")


def _show_jobs(jobs: list[dict[str, Any]]) -> None:
    for job in jobs:
        print(display.printable(f"{job['job']}  {job['status']:9}  {job['started']}  {job['command']}"))
    if not jobs:
        display.note("There are no jobs.")
