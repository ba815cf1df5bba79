"""Commands that train."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pipelines.cli import options as o
from pipelines.cli import summaries
from pipelines.cli.running import default_recipe, open_workspace, read_config, reporting
from pipelines.environment import DEFAULT_STORE
from pipelines.locations import locate

if TYPE_CHECKING:
    from pipelines.workflow import Workflow

app = typer.Typer()
PROMOTION_REFUSED_EXIT_CODE = 3
Result = dict[str, Any]


def _workflow_command(example: str, show: Callable[[Result], None]) -> Callable[[Callable[..., Result]], Any]:
    """Make a function of a Workflow into a command with the options that all of these share."""

    def register(function: Callable[..., Result]) -> None:
        def command(
            data: o.TrainingData = None,
            recipe: o.Recipe = None,
            settings: o.Settings = None,
            role: o.Roles = None,
            workers: o.Workers = None,
            gpus: o.Gpus = None,
            name: o.Name = None,
            store: o.Store = DEFAULT_STORE,
            no_cache: o.NoCache = False,
            allow_stale_cache: o.AllowStaleCache = False,
            as_json: o.Json = False,
            **own: Any,
        ) -> None:
            with (
                reporting(as_json, show) as result,
                open_workspace(store, workers, gpus, no_cache, allow_stale_cache) as workspace,
            ):
                images = None if data is None else locate(data)
                config = read_config(
                    recipe or (default_recipe(workspace) if data else "demo"), settings, role
                )
                from pipelines.workflow import Workflow

                usual = ("rgb-nir" if config.task == "rgb_nir" else "cminet") + ("" if data else "-demo")
                workflow = Workflow(workspace, images, config, name or usual)
                result |= function(workflow, **own)
            if "promotion" in result and not result["promotion"]["passed"]:
                raise typer.Exit(PROMOTION_REFUSED_EXIT_CODE)

        shared, own = (list(inspect.signature(one).parameters.values()) for one in (command, function))
        vars(command)["__signature__"] = inspect.Signature(shared[:-1] + own[1:])
        command.__annotations__ = {
            parameter.name: parameter.annotation for parameter in shared[:-1] + own[1:]
        }
        app.command(function.__name__, help=function.__doc__, epilog=f"Example: {example}")(command)

    return register


@_workflow_command("cmi run --data my-images --recipe quick --set loss.mi_weight=0.3", summaries.run)
def run(
    workflow: "Workflow",
    tune: Annotated[bool, typer.Option("--tune", help="Search first, then train the best setting.")] = False,
    promote: Annotated[
        bool, typer.Option("--promote", help="Make it the champion if it passes the gate, or exit with 3.")
    ] = False,
    initial_model: o.InitialModel = None,
) -> Result:
    """Shard, train, evaluate, register and report. The same command again skips what has finished."""
    return workflow.run(tune, promote, initial_model)


@_workflow_command("cmi train --data COME15K --recipe paper --gpus 4", summaries.run)
def train(workflow: "Workflow", initial_model: o.InitialModel = None) -> Result:
    """Shard and train. The same command again continues the training."""
    return workflow.train(initial_model)


@_workflow_command("cmi tune --data my-images --set tune.trials=20 --set tune.minutes=90", summaries.tune)
def tune(workflow: "Workflow", initial_model: o.InitialModel = None) -> Result:
    """Search λ and K, or any other settings, for the best validation score."""
    return workflow.tune(initial_model)


@_workflow_command("cmi ablate --data my-images --seeds 5 --row Base --row CMINet", summaries.ablate)
def ablate(
    workflow: "Workflow",
    seeds: Annotated[int, typer.Option(min=1, help="Trainings of each row.")] = 3,
    row: Annotated[list[str] | None, typer.Option(help="Train only this row. Default: all ten.")] = None,
) -> Result:
    """Train the rows of the paper's ablation table over several seeds."""
    return workflow.ablate(row or [], seeds)
