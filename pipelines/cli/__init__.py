"""The command line. Commands import what they need when they run, so that --help is instant."""

import gc
import logging
import signal
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import cmi
from pipelines import environment, logs
from pipelines.cli import data, depth, jobs, labels, models, registry, store, training


class _RootGroup(TyperGroup):
    """Gives every command the option --verbose, and shows log records while one runs."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._terminal = logs.create_terminal_handler()
        template = typer.Typer(add_completion=False)

        @template.command()
        def declare_option(
            verbose: bool = typer.Option(
                False,
                "--verbose",
                callback=self._set_verbose,
                expose_value=False,
                help="Show the whole log, and the traceback of any error.",
            ),
        ) -> None: ...

        _add_option(self, typer.main.get_command(template).params[0])

    def main(self, *arguments: Any, **options: Any) -> Any:
        with logs.attach_handler(self._terminal):
            return super().main(*arguments, **options)

    def _set_verbose(self, verbose: bool) -> None:
        if verbose:
            self._terminal.setLevel(logging.DEBUG)


def _add_option(command: Any, option: Any) -> None:
    command.params.append(option)
    for subcommand in getattr(command, "commands", {}).values():
        _add_option(subcommand, option)


app = typer.Typer(
    cls=_RootGroup,
    help="Shard, train, score and register CMINet, an RGB-D salient-object detector.",
    epilog="Example: cmi run --data COME15K --recipe paper",
    no_args_is_help=True,
    add_completion=False,
    # Typer's tracebacks can show local variables, and those may hold secrets.
    pretty_exceptions_enable=False,
)
for commands in (data.app, training.app, models.app, depth.app, jobs.submitting):
    app.add_typer(commands)
app.add_typer(labels.app, name="labels")
app.add_typer(registry.app, name="registry")
app.add_typer(store.app, name="store")
app.add_typer(jobs.app, name="jobs")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(cmi.__version__)
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    # These two talk to a cluster, with its token and not one made up here.
    if context.invoked_subcommand not in ("submit", "jobs"):
        environment.confine_ray()


def _terminate(number: int, frame: object) -> None:
    for stop_signal in environment.get_stop_signals():
        signal.signal(stop_signal, lambda *_: None)  # A second one must not interrupt the cleanup.
    raise KeyboardInterrupt


def main() -> None:
    environment.quieten()
    for stop_signal in environment.get_stop_signals():
        signal.signal(stop_signal, _terminate)
    # Importing torch and MLflow makes millions of lasting objects. Searching them for cycles, then
    # and at exit, took a third of a small command's time.
    gc.set_threshold(50_000)
    try:
        app(prog_name="cmi")
    finally:
        gc.freeze()
