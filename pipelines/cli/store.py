"""Commands about the store's disk space."""

from typing import Annotated, Any

import typer
from rich.filesize import decimal as format_size
from typer import Option

from pipelines import display
from pipelines.cli import options as o
from pipelines.cli.running import reporting
from pipelines.environment import DEFAULT_STORE

app = typer.Typer(
    help="Show and free the store's disk space.", epilog="Example: cmi store prune", no_args_is_help=True
)


@app.command("list", epilog="Example: cmi store list --store .cmi")
def list_entries(store: o.Store = DEFAULT_STORE, as_json: o.Json = False) -> None:
    """Show the size of each part of the store, and why `cmi store prune` would keep it."""
    from pipelines.disk_usage import list_store
    from pipelines.store import Store

    with reporting(as_json, _show_listing) as result:
        result |= list_store(Store(store))


@app.command(epilog="Example: cmi store prune --yes")
def prune(
    yes: Annotated[bool, Option("--yes", help="Remove it. Without this, nothing is removed.")] = False,
    trainings: Annotated[
        bool, Option("--trainings", help="Also the trainings and searches that no version comes from.")
    ] = False,
    store: o.Store = DEFAULT_STORE,
    as_json: o.Json = False,
) -> None:
    """Show, or remove, what can be made again and no registered version or running command needs."""
    from pipelines.disk_usage import prune_store
    from pipelines.store import Store

    with reporting(as_json, _show_pruning) as result:
        result |= prune_store(Store(store), trainings, dry_run=not yes)


def _show_listing(result: dict[str, Any]) -> None:
    rows = [[one["path"], format_size(one["size_bytes"]), one["kept_because"]] for one in result["entries"]]
    display.table(["path", "size", "kept because"], rows)
    print(
        f"The store takes {format_size(result['size_bytes'])}, "
        f"of which `cmi store prune` frees {format_size(result['prunable_bytes'])}."
    )


def _show_pruning(result: dict[str, Any]) -> None:
    if not result["entries"]:
        print("There is nothing to remove. `cmi store list` says why each part is kept.")
        return
    display.table(
        ["path", "size"], [[one["path"], format_size(one["size_bytes"])] for one in result["entries"]]
    )
    size = format_size(result["size_bytes"])
    print(f"This would free {size}. Add --yes to remove it." if result["dry_run"] else f"Freed {size}.")
