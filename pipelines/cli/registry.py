"""Commands about versions and the champion."""

from typing import Annotated

import typer
from typer import Argument, Option

from pipelines.cli import options as o
from pipelines.cli import summaries
from pipelines.cli.running import open_workspace, read_config, reporting
from pipelines.environment import DEFAULT_STORE

app = typer.Typer(
    help="List versions, and move the champion.",
    epilog="Example: cmi registry promote 3",
    no_args_is_help=True,
)

Name = Annotated[str | None, Option(help="The registered model. Default: cminet, or the only one there is.")]
DryRun = Annotated[bool, Option("--dry-run", help="Show the decision and change nothing.")]
Reason = Annotated[str | None, Option(help="Why, for the history.")]


@app.command("list", epilog="Example: cmi registry list --name cminet")
def list_(
    name: Annotated[str | None, Option(help="Show only this registered model.")] = None,
    store: o.Store = DEFAULT_STORE,
    as_json: o.Json = False,
) -> None:
    """Show versions, aliases and every move of the champion."""
    from pipelines.registry import promotion

    with reporting(as_json, summaries.registry) as result, open_workspace(store) as workspace:
        workspace.require_runs()
        result |= promotion.overview(workspace, name)


@app.command(epilog="Example: cmi registry promote 3 --set promote.min_s_measure=0.85")
def promote(
    version: Annotated[str, Argument(help="A version's number, an alias or a models:/ URI.")] = "challenger",
    name: Name = None,
    dry_run: DryRun = False,
    force: Annotated[bool, Option("--force", help="Overrule the gate. Needs --reason.")] = False,
    reason: Reason = None,
    data: Annotated[
        str | None,
        Option(metavar="DIR", help="Compare on this dataset. Default: the champion's validation images."),
    ] = None,
    recipe: Annotated[
        str, Option(metavar="NAME_OR_YAML", help="Where the promote settings come from.")
    ] = "paper",
    settings: o.Settings = None,
    store: o.Store = DEFAULT_STORE,
    as_json: o.Json = False,
) -> None:
    """Make a version the champion if it passes the gate. Exits with 1 if it does not."""
    from pipelines.registry import promotion, versions

    with reporting(as_json, summaries.promotion) as result, open_workspace(store) as workspace:
        config = read_config(recipe, settings).promote
        config = config.model_copy(update={"data": data or config.data})
        workspace.require_runs()
        name, version = versions.split_reference(workspace.tracker, version, name)
        result |= promotion.promote(
            workspace, name, version, config, dry_run=dry_run, force=force, reason=reason
        )
    if not result["passed"]:
        raise typer.Exit(1)


@app.command(epilog='Example: cmi registry rollback --reason "misses glass objects"')
def rollback(
    name: Name = None,
    dry_run: DryRun = False,
    reason: Reason = None,
    store: o.Store = DEFAULT_STORE,
    as_json: o.Json = False,
) -> None:
    """Give the title back to the champion before this one."""
    from pipelines.registry import promotion, versions

    with reporting(as_json, summaries.rollback) as result, open_workspace(store) as workspace:
        workspace.require_runs()
        result |= promotion.rollback(
            workspace, versions.choose_model(workspace.tracker, name), reason, dry_run
        )
