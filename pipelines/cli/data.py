"""Commands about data."""

from typing import Annotated

import typer

from cmi.errors import UserError
from pipelines.cli import options as o
from pipelines.cli import summaries
from pipelines.cli.running import default_recipe, open_workspace, read_config, reporting
from pipelines.environment import DEFAULT_STORE
from pipelines.locations import locate

app = typer.Typer()


@app.command(epilog="Example: cmi check COME15K --preview samples.png")
def check(
    folder: o.DataFolder,
    role: o.Roles = None,
    recipe: o.Recipe = None,
    settings: o.Settings = None,
    preview: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write a PNG of samples as the network will get them.")
    ] = None,
    as_json: o.Json = False,
) -> None:
    """Find the sets in a folder and report every problem with them."""
    from cmi.data.supervision import find_data
    from pipelines.cluster import Cluster
    from pipelines.stages import shard

    with reporting(as_json, summaries.check) as result, Cluster() as cluster:
        if preview and not preview.lower().endswith(".png"):
            raise UserError(f"--preview {preview}: give a file name that ends in .png.")
        config = read_config(recipe or "quick", settings, role)
        config, layout = find_data(locate(folder), config)
        result |= shard.check(layout, config.data, cluster, locate(preview) if preview else None) | {
            "task": config.task
        }
    if any(problem["fatal"] for problem in result["problems"]):
        raise typer.Exit(1)


@app.command(epilog="Example: cmi shard COME15K --recipe paper")
def shard(
    folder: o.DataFolder,
    role: o.Roles = None,
    recipe: o.Recipe = None,
    settings: o.Settings = None,
    store: o.Store = DEFAULT_STORE,
    no_cache: o.NoCache = False,
    allow_stale_cache: o.AllowStaleCache = False,
    as_json: o.Json = False,
) -> None:
    """Write a folder's sets as webdataset shards with a manifest."""
    from cmi.data.supervision import find_data

    with (
        reporting(as_json, summaries.shard) as result,
        open_workspace(store, None, None, no_cache, allow_stale_cache) as workspace,
    ):
        config = read_config(recipe or default_recipe(workspace), settings, role)
        config, layout = find_data(locate(folder), config)
        record = workspace.shard(workspace.with_depth(layout), config.data)
        result |= record.result | {"folder": str(record.folder), "stages": workspace.stages}
        for found in result["sets"].values():
            found["shards"] = [str(record.folder / file) for file in found["shards"]]
