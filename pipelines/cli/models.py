"""Commands that score and use models."""

import os
import sys
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from cmi.errors import UserError
from pipelines import display
from pipelines.cli import options as o
from pipelines.cli import summaries
from pipelines.cli.running import open_workspace, read_config, reporting
from pipelines.environment import DEFAULT_STORE
from pipelines.locations import locate

if TYPE_CHECKING:
    from cmi.config.data import DataConfig

app = typer.Typer()

InputSettings = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="How the files are read: data.depth_encoding, data.rgb_bit_depth or data.foreground.",
    ),
]


def _read_data_config(settings: list[str] | None, roles: list[str] | None = None) -> "DataConfig":
    from cmi.config.data import INPUT_SETTINGS

    keys = [f"data.{name}" for name in INPUT_SETTINGS]
    for setting in settings or []:
        if setting.partition("=")[0].strip() not in keys:
            raise UserError(f"--set {setting}: this command takes only {', '.join(keys)}.")
    return read_config("paper", settings, roles).data


@app.command(epilog="Example: cmi evaluate models:/cminet@champion --data COME15K")
def evaluate(
    model: o.Model,
    data: Annotated[str, Option(metavar="DIR", help="A folder with one or more test sets.")],
    role: o.Roles = None,
    settings: InputSettings = None,
    weighted_f: o.WeightedF = False,
    drop_modality: Annotated[
        Literal["depth"] | None, Option(help="Score with constant zero depth in place of the depth maps.")
    ] = None,
    workers: o.Workers = None,
    gpus: o.Gpus = None,
    store: o.Store = DEFAULT_STORE,
    no_cache: o.NoCache = False,
    allow_stale_cache: o.AllowStaleCache = False,
    as_json: o.Json = False,
) -> None:
    """Score a model on every test set in a folder."""
    from cmi.data.discover import discover
    from cmi.model_folder import read_description
    from pipelines.stages import evaluate as stage
    from pipelines.stages.shard import shard_for_model

    with (
        reporting(as_json, summaries.run) as result,
        open_workspace(store, workers, gpus, no_cache, allow_stale_cache) as workspace,
    ):
        folder = workspace.model(model)
        data_config = _read_data_config(settings, role)
        config = read_description(folder)
        if weighted_f and config.task == "rgb_nir":
            raise UserError("--weighted-f is a score of saliency, and this model makes disparity.")
        layout = workspace.with_depth(
            discover(locate(data), data_config.roles, testing=True, roles_needed=config.roles_to_score)
        )
        shards = shard_for_model(workspace, folder, layout, data_config)
        record = stage.evaluate(
            folder,
            shards,
            "test",
            workspace.store,
            workspace.cluster,
            workspace.request,
            weighted_f,
            drop_modality,
        )
        workspace.mark("evaluate", record.cached)
        result |= {"model": model, **record.result, "stages": workspace.stages}


@app.command(epilog="Example: cmi score maps/COME-E COME15K/COME-E/GT")
def score(
    predictions: Annotated[str, Argument(metavar="PREDICTIONS", help="A folder of saliency maps.")],
    masks: Annotated[str, Argument(metavar="MASKS", help="Masks with the same names, or their whole set.")],
    settings: InputSettings = None,
    weighted_f: o.WeightedF = False,
    as_json: o.Json = False,
) -> None:
    """Score any method's saved maps."""
    from cmi.metrics.directories import score_directories

    with reporting(
        as_json, lambda scores: display.score_table({os.path.basename(predictions.rstrip("/")): scores})
    ) as result:
        result |= score_directories(
            locate(predictions), locate(masks), weighted_f, _read_data_config(settings)
        )


@app.command(epilog="Example: cmi predict models:/cminet@champion photos --out maps --overlays")
def predict(
    model: Annotated[str, Argument(metavar="MODEL", help="An MLflow URI, a model's folder or an ONNX file.")],
    images: Annotated[str, Argument(metavar="DIR", help="A folder of one or more sets, or one photo.")],
    out: Annotated[str, Option(metavar="DIR", help="Where the maps go.")],
    depth: Annotated[
        str | None, Option(metavar="PATH", help="The photo's depth map, or a folder of them.")
    ] = None,
    left: Annotated[
        str | None, Option(metavar="PATH", help="For a stereo model: the left view, or a folder of them.")
    ] = None,
    overlays: Annotated[
        bool, Option("--overlays", help="Also write each photo with the object tinted.")
    ] = False,
    cutouts: Annotated[
        bool, Option("--cutouts", help="Also write each object on a clear background.")
    ] = False,
    half: Annotated[
        bool, Option("--half", help="Compute in 16 bits: faster, with maps that differ a little at edges.")
    ] = False,
    role: o.Roles = None,
    settings: InputSettings = None,
    workers: o.Workers = None,
    gpus: o.Gpus = None,
    store: o.Store = DEFAULT_STORE,
    as_json: o.Json = False,
) -> None:
    """Write one saliency map for each photo, with its name and size."""
    from cmi.batch_prediction import CUTOUTS, OVERLAYS
    from pipelines.stages import predict as stage

    with reporting(as_json, display.facts) as result, open_workspace(store, workers, gpus) as workspace:
        path = workspace.model(model, onnx=True)
        items = stage.find_items(
            path,
            locate(images),
            {kind: locate(text) for kind, text in (("depth", depth), ("left", left)) if text},
            _read_data_config(settings, role),
            workspace,
        )
        extras = [OVERLAYS] * overlays + [CUTOUTS] * cutouts
        result |= stage.predict(path, items, locate(out), extras, half, workspace)


@app.command(epilog="Example: cmi export models:/cminet@champion --out cminet.onnx")
def export(
    model: o.Model,
    out: Annotated[str, Option(metavar="FILE", help="The file to write.")] = "cminet.onnx",
    store: o.Store = DEFAULT_STORE,
    as_json: o.Json = False,
) -> None:
    """Write a model as ONNX, with a free batch size, and check it against torch."""
    with reporting(as_json, display.facts) as result, open_workspace(store) as workspace:
        if not out.endswith(".onnx"):
            raise UserError(f"--out {out}: give a file name that ends in .onnx.")
        folder = workspace.model(model)
        from cmi.export import export_onnx

        result |= {"onnx": out, "largest_difference": export_onnx(folder, locate(out))}


@app.command(epilog="Example: cmi serve models:/cminet@champion --port 8000")
def serve(model: o.Model, port: o.Port = 8000, store: o.Store = DEFAULT_STORE) -> None:
    """Answer HTTP requests for maps, on loopback."""
    from pipelines import serving

    with reporting(False, lambda _: None), open_workspace(store) as workspace:
        serving.serve(workspace.model(model), port)


@app.command(epilog="Example: cmi report models:/cminet@champion maps/BBS-Net --data COME15K")
def report(
    methods: Annotated[
        list[str] | None,
        Argument(
            metavar="[MODEL_OR_MAPS]...",
            help="Models and folders of saved maps. Default: the latest version.",
        ),
    ] = None,
    data: Annotated[
        str | None,
        Option(metavar="DIR", help="A folder with test sets. Default: the first model's own data."),
    ] = None,
    out: Annotated[str, Option(metavar="FILE", help="The page. Tables go beside it.")] = "report.html",
    role: o.Roles = None,
    settings: InputSettings = None,
    workers: o.Workers = None,
    gpus: o.Gpus = None,
    store: o.Store = DEFAULT_STORE,
    no_cache: o.NoCache = False,
    allow_stale_cache: o.AllowStaleCache = False,
    as_json: o.Json = False,
) -> None:
    """Write one self-contained HTML page that compares models and saved maps."""
    from pipelines.stages import report as stage

    with (
        reporting(as_json, summaries.report) as result,
        open_workspace(store, workers, gpus, no_cache, allow_stale_cache) as workspace,
    ):
        result |= stage.report(
            workspace,
            methods or [],
            locate(data) if data else None,
            _read_data_config(settings, role),
            locate(out),
        )


@app.command(epilog="Example: cmi ui --port 5000")
def ui(port: o.Port = 5000, store: o.Store = DEFAULT_STORE) -> None:
    """Open MLflow's pages for this store, on loopback."""
    from pipelines.serving import listen

    with reporting(False, lambda _: None), open_workspace(store) as workspace:
        if (server := os.environ.get("MLFLOW_TRACKING_URI", "")).startswith("http"):
            display.note(f"The runs are on the server in MLFLOW_TRACKING_URI. Open {server}")
            return
        workspace.require_runs()
        with listen(port) as probe:
            port = probe.getsockname()[1]
        display.note(f"Open http://127.0.0.1:{port}. Ctrl-C stops it.")
        # As a variable, since other users can read a command line and the URI may hold a password.
        variables = {
            "MLFLOW_BACKEND_STORE_URI": workspace.tracker.uri,
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        }
        options = [
            "--host",
            "127.0.0.1",
            "--port",
            str(port),
            "--workers",
            "1",
            "--uvicorn-opts",
            "--log-level warning",
        ]
        os.execve(
            sys.executable, [sys.executable, "-m", "mlflow", "server", *options], os.environ | variables
        )
