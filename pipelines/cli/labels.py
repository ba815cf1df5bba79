"""Commands that build a data set."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Argument, Option

from pipelines import display
from pipelines.cli import options as o
from pipelines.cli.running import read_config, reporting
from pipelines.locations import absolute, locate

if TYPE_CHECKING:
    from cmi.config.data import DataConfig
    from cmi.data.layout import Layout
    from cmi.labels.output import Output

app = typer.Typer(
    help="Derive weak labels, merge and rank people's marks, and split a test set by difficulty.",
    epilog="Example: cmi labels weaken COME15K --kind scribble --out scribbled",
    no_args_is_help=True,
)
Out = Annotated[str, Option("--out", metavar="DIR", help="A new folder or s3:// URL for the result.")]
Sheet = Annotated[str | None, Option(metavar="PNG", help="Also draw a contact sheet of the result.")]
Seed = Annotated[int, Option(min=0, help="The same seed gives the same result.")]
People = Annotated[
    list[str], Argument(metavar="PEOPLE...", help="A folder for each person, or one folder that holds those.")
]


@app.command(epilog="Example: cmi labels weaken COME15K --kind scribble --out scribbled --sheet look.png")
def weaken(
    folder: o.DataFolder,
    kind: Annotated[Literal["scribble", "polygon"], Option(help="The weak label to derive.")],
    out: Out,
    seed: Seed = 0,
    sheet: Sheet = None,
    role: o.Roles = None,
    settings: o.Settings = None,
    as_json: o.Json = False,
) -> None:
    """Copy a data folder, with weak labels derived from the training masks in their place."""
    from cmi.labels import weaken as tool

    with reporting(as_json, _show) as result:
        config = read_config("paper", settings, role).data
        result |= tool.weaken(_layout(folder, config, False), kind, seed, _output(out, sheet), config) | {
            "out": out
        }


@app.command(epilog="Example: cmi labels vote masks/person1 masks/person2 masks/person3 --out merged")
def vote(people: People, out: Out, sheet: Sheet = None, as_json: o.Json = False) -> None:
    """Merge several people's masks by majority, and report how well they agree."""
    from cmi.labels import vote as tool

    with reporting(as_json, _show) as result:
        result |= tool.vote(list(map(locate, people)), _output(out, sheet)) | {"out": out}


@app.command(epilog="Example: cmi labels rank train/instances train/votes --out ranked")
def rank(
    instances: Annotated[str, Argument(metavar="INSTANCES", help="A folder of instance maps.")],
    people: People,
    out: Out,
    sheet: Sheet = None,
    as_json: o.Json = False,
) -> None:
    """Rank each image's instances by how many people marked them, with masks or scribbles."""
    from cmi.labels import rank as tool

    with reporting(as_json, _show) as result:
        result |= tool.rank(locate(instances), list(map(locate, people)), _output(out, sheet)) | {"out": out}


@app.command(epilog="Example: cmi labels split my-test-images --out divided")
def split(
    folder: o.DataFolder,
    out: Out,
    seed: Seed = 0,
    sheet: Sheet = None,
    role: o.Roles = None,
    settings: o.Settings = None,
    as_json: o.Json = False,
) -> None:
    """Divide a folder's test images into a Normal and a Difficult set, by their contrast."""
    from cmi.labels import split as tool

    with reporting(as_json, _show) as result:
        config = read_config("paper", settings, role).data
        result |= tool.split(_layout(folder, config, True), seed, _output(out, sheet), config) | {"out": out}


def _layout(folder: str, config: "DataConfig", testing: bool) -> "Layout":
    from cmi.data.discover import discover

    return discover(
        locate(folder),
        config.roles,
        testing=testing,
        roles_needed=("rgb", "mask"),
        optional=("depth", "left"),
    )


def _output(out: str, sheet: str | None) -> "Output":
    from cmi.labels.output import Output

    return Output(absolute(locate(out)), locate(sheet) if sheet else None)


def _show(result: dict[str, Any]) -> None:
    def text(value: Any) -> str:
        if isinstance(value, dict):
            return ", ".join(f"{key}: {text(inner)}" for key, inner in value.items())
        if isinstance(value, list):
            return ", ".join(value) or "none"
        return f"{value:.3f}" if isinstance(value, float) else str(value)

    display.facts({key.replace("_", " "): text(value) for key, value in result.items()})
