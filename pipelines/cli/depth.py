"""The command that makes depth from two views."""

from typing import Annotated, Literal

import typer
from typer import Argument, Option

from pipelines import display
from pipelines.cli import options as o
from pipelines.cli.running import open_workspace, reporting
from pipelines.environment import DEFAULT_STORE
from pipelines.locations import absolute, locate

app = typer.Typer()


@app.command(epilog="Example: cmi depth train/left train/right --out train/depth")
def depth(
    left: Annotated[str, Argument(metavar="LEFT", help="The left view, or a folder of them.")],
    right: Annotated[str, Argument(metavar="RIGHT", help="The right view, or a folder of them.")],
    out: Annotated[str, Option(metavar="PATH", help="A .npy or .png file for one pair, or a folder.")],
    view: Annotated[
        Literal["left", "right"] | None,
        Option(help="The view that the map is of. By default right for PNG, as in a run, and left for npy."),
    ] = None,
    kind: Annotated[
        Literal["png", "npy"] | None,
        Option("--format", help="For folders: nearness in 16 bits, which is the default, or pixels."),
    ] = None,
    level: Annotated[
        bool | None,
        Option(
            "--level/--no-level",
            help="Take out the slope that a rotation between the cameras adds. By default for PNG only.",
        ),
    ] = None,
    model: Annotated[
        str | None, Option("--model", metavar="MODEL", help="An RGB-NIR model. LEFT is then RGB, RIGHT NIR.")
    ] = None,
    workers: o.Workers = None,
    gpus: o.Gpus = None,
    store: o.Store = DEFAULT_STORE,
    as_json: o.Json = False,
) -> None:
    """Make a dense disparity map from two views, with a colour preview. Colour pairs need no calibration."""
    from pipelines.stages import pairs

    with reporting(as_json, display.facts) as result, open_workspace(store, workers, gpus) as workspace:
        first, second, target = (absolute(locate(text)) for text in (left, right, out))
        folder = workspace.model(model) if model else None
        result |= pairs.depth(first, second, target, folder, view, level, kind, workspace)
