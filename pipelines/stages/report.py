"""Reports: the one that ends a run, and those of any models and saved maps."""

import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from cmi.config.data import DataConfig
from cmi.data.discover import discover
from cmi.data.problems import refuse_if_fatal
from cmi.data.shards import ShardReader
from cmi.data.survey import survey
from cmi.errors import UserError
from cmi.files import writable
from cmi.model_folder import DESCRIPTION, find_model, read_description, saliency_description
from cmi.remote import AnyPath
from pipelines.locations import locate
from pipelines.registry.versions import CHALLENGER, DATA_TAG, find_version, split_reference
from pipelines.report.methods import Diagnostics, Method, Search, load_model_predictions, score_saved_maps
from pipelines.report.samples import Samples
from pipelines.stages.evaluate import details, evaluate
from pipelines.stages.shard import shard_for_model
from pipelines.stages.train import LABELS_TAG, Trained
from pipelines.stages.tune import PICTURES, SEARCH_TAG, SUMMARY_TAG
from pipelines.store import Record
from pipelines.workspace import Workspace

_PAGE = "report.html"
_MAPS_ONLY_SIZE = 176


def report_run(workspace: Workspace, uri: str, trained: Trained, evaluation: Record) -> AnyPath:
    """Reads only the shards and the model."""
    client = trained.run.client

    def work(folder: AnyPath) -> None:
        from pipelines.report.page import write_report  # Matplotlib is slow to import.

        samples = Samples(ShardReader(trained.shards, "test") or ShardReader(trained.shards, "validation"))
        method = _describe_model(workspace, uri, trained.model, evaluation, samples, trained.run.id)
        with writable(folder) as local:
            for path in write_report([method], samples, local / _PAGE):
                client.log_artifact(trained.run.id, path, "report")

    search = client.get_run(trained.run.id).data.tags.get(SEARCH_TAG)
    searched_until = search and client.get_run(search).info.end_time
    record = workspace.store.stage(
        "report", [uri, trained.run.id, evaluation.folder.name, searched_until], work
    )
    workspace.mark("report", record.cached)
    return record.folder / _PAGE


def report(
    workspace: Workspace,
    references: Sequence[str],
    data: AnyPath | None,
    config: DataConfig,
    out: AnyPath,
) -> dict[str, Any]:
    """Each reference is a model or a folder of saved maps."""
    from pipelines.report.page import write_report

    if not out.name.endswith(".html"):
        raise UserError(f"--out {out}: give a file name that ends in .html.")
    # A model's own data may be one set that it was trained on, which is no test set.
    find = partial(discover, roles=config.roles, testing=data is not None, splits=["test"])
    if not references or data is None:
        references, data = _defaults(workspace, references, data)
    models = {one: workspace.model(one) for one in references if not _holds_maps(one)}
    needs = {reference: saliency_description(model).roles_to_score for reference, model in models.items()}
    layouts = {
        needed: workspace.with_depth(find(data, roles_needed=needed))
        for needed in dict.fromkeys(needs.values())
    }
    layout = layouts[max(layouts, key=len)] if layouts else find(data, roles_needed=("rgb", "mask"))
    refuse_if_fatal(layout.problems)
    shards = {
        one: shard_for_model(workspace, model, layouts[needs[one]], config) for one, model in models.items()
    }
    if models:
        shown = shards[max(needs, key=lambda reference: len(needs[reference]))]
    else:
        # Depth is only shown beside the maps, so a problem with it must not stop their report.
        shown = Path(workspace.enter_context(tempfile.TemporaryDirectory()))
        config = config.model_copy(update={"size": _MAPS_ONLY_SIZE})
        with_depth = find(data, roles_needed=("rgb", "mask"), optional=("depth",))
        if any(problem.fatal for problem in survey(with_depth, config, shown).problems):
            refuse_if_fatal(survey(layout, config, shown).problems)
    samples, methods = Samples(ShardReader(shown, "test")), []
    for reference in references:
        if model := models.get(reference):
            evaluation = workspace.evaluate(model, shards[reference], "test")
            run_id = None
            if not _is_folder(reference):
                run_id = yaml.safe_load((workspace.download(reference) / "MLmodel").read_bytes()).get(
                    "run_id"
                )
            model_samples = Samples(ShardReader(shards[reference], "test"))
            methods.append(_describe_model(workspace, reference, model, evaluation, model_samples, run_id))
        else:
            methods.append(score_saved_maps(reference, locate(reference), samples))
    with writable(out.parent) as local:
        page, *tables = (out.parent / path.name for path in write_report(methods, samples, local / out.name))
    metrics = {
        method.name: {name: result.scores for name, result in method.sets.items()} for method in methods
    }
    return {"report": str(page), "tables": list(map(str, tables)), "methods": metrics}


def _defaults(
    workspace: Workspace, references: Sequence[str], data: AnyPath | None
) -> tuple[Sequence[str], AnyPath]:
    """The latest version, and the data that the first model was trained from."""
    if references and not references[0].startswith("models:/"):
        raise UserError("Give --data DIR, a folder with the test sets to report on.")
    workspace.require_runs()
    name, wanted = split_reference(workspace.tracker, references[0] if references else CHALLENGER)
    version = find_version(workspace.tracker, name, wanted)
    return references or [f"models:/{name}/{version.version}"], data or locate(version.tags[DATA_TAG])


def _is_folder(reference: str) -> bool:
    return reference.startswith("s3://") or Path(reference).is_dir()


def _holds_maps(reference: str) -> bool:
    return _is_folder(reference) and not (find_model(locate(reference)) / DESCRIPTION).exists()


def _describe_model(
    workspace: Workspace, name: str, model: AnyPath, evaluation: Record, samples: Samples, run_id: str | None
) -> Method:
    config = read_description(model)
    facts = {
        "network": f"{config.model.backbone} at {config.data.size} px, K = {config.model.embedding_size}",
        "training": f"task {config.task}",
    }
    if config.train.epochs:
        facts["training"] += f", {config.train.epochs} epochs"
    if config.model.embedding_size:
        facts["training"] += f", λ = {config.loss.mi_weight:g} ({config.loss.mi_form})"
    search = None
    if run_id:
        client = workspace.tracker.client
        tags = client.get_run(run_id).data.tags
        facts |= {"MLflow run": run_id, "data digest": tags["cmi.data_digest"]}
        facts |= {"labels": tags[LABELS_TAG]} if LABELS_TAG in tags else {}
        if search_id := tags.get(SEARCH_TAG):
            with tempfile.TemporaryDirectory() as folder:
                pictures = [
                    Path(client.download_artifacts(search_id, file, folder)).read_bytes() for file in PICTURES
                ]
            search = Search(client.get_run(search_id).data.tags[SUMMARY_TAG], pictures)
    diagnostics = _compute_diagnostics(workspace, model, evaluation, samples.reader)
    return Method(
        name, details(evaluation), load_model_predictions(model, samples), facts, search, diagnostics
    )


def _compute_diagnostics(
    workspace: Workspace, model: AnyPath, evaluation: Record, reader: ShardReader
) -> dict[str, Diagnostics]:
    result, without_depth = evaluation.result, {}
    if read_description(model).second == "depth":
        runtime = workspace.store, workspace.cluster, workspace.request
        without_depth = evaluate(model, reader.folder, reader.split, *runtime, drop_modality="depth").result[
            "metrics"
        ]
    return {
        name: Diagnostics(
            result.get("sets", {}).get(name, {}).get("train_overlap_count"),
            result.get("metrics_without_overlap", {}).get(name, {}).get("s_measure"),
            without_depth.get(name, {}).get("s_measure"),
        )
        for name in result["metrics"]
    }
