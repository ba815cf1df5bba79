"""Maps for a pair of files or for folders. The same command again makes only what is lacking."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from cmi.batch_prediction import BATCH_SIZE, EXTRAS, GPU_BATCH_SIZE, Item, write_maps
from cmi.config import Config
from cmi.config.data import DataConfig, FolderRole
from cmi.data.discover import discover, pair_folders
from cmi.data.folders import is_dataset_file, make_output_folder
from cmi.data.formats import infer_prediction_formats
from cmi.data.input_format import InputFormat, get_selectors
from cmi.data.layout import Layout, Sample, SampleSet
from cmi.data.pairing import NOUNS
from cmi.data.problems import format_problems, refuse_if_fatal
from cmi.errors import UserError
from cmi.machine import usable_cores
from cmi.model_folder import is_onnx, model_digest, read_training_format, saliency_description
from cmi.prediction import Predictor
from cmi.remote import AnyPath
from pipelines import display
from pipelines.cluster import this_node
from pipelines.fingerprint import compute_fingerprint
from pipelines.hardware import IMAGES_PER_WORKER, Placement, Request, place, place_inference, usable_gpus
from pipelines.journal import Journal
from pipelines.locations import absolute
from pipelines.sharing import is_shared, shared_model
from pipelines.workspace import Workspace

_CHUNK = 256


def find_items(
    model: Path,
    images: AnyPath,
    given: Mapping[str, AnyPath],
    data_config: DataConfig,
    workspace: Workspace,
) -> dict[Item, str]:
    """Each with a signature of its files. Several sets get a folder each. `given` is by role."""
    config = _read_config(model)
    second = config.second
    layout = _find(images, given.get(second or ""), data_config.roles, config)
    refuse_if_fatal(layout.problems)
    layout = workspace.with_depth(layout)
    formats = infer_prediction_formats(layout, data_config, read_training_format(model))
    refuse_if_fatal(formats.problems)
    for entry in format_problems([*layout.problems, *formats.problems]):
        display.note(entry)
    files = [path for sample in layout.samples for path in sample.files.values()]
    signed = dict(zip(files, layout.signatures(files), strict=True))
    items = {}
    for (set_name, name), sample in layout.by_name().items():
        path = sample.files.get(second or "")
        input_format = _narrow_format(formats.sets[set_name], path, layout)
        item = Item(
            f"{set_name}/{name}" if len(layout.sets) > 1 else name,
            layout.roots / str(sample.rgb),
            layout.roots / path if path else None,
            input_format,
        )
        items[item] = "".join(signed[file] for file in sample.files.values()) + _describe_format(input_format)
    return items


def _narrow_format(input_format: InputFormat, path: str | None, layout: Layout) -> InputFormat:
    """The set's format for one depth file, which the predictor knows by its full path."""
    if path is None:
        return replace(input_format, depth_encodings={}, depth_encoding_by_path={})
    full_path, by_path = str(layout.roots / path), input_format.depth_encoding_by_path
    encodings = {
        file_format: {get_selectors(full_path)[-1]: encoding}
        for file_format in input_format.depth_encodings
        if (encoding := input_format.find_depth_encoding(file_format, path))
    }
    return replace(
        input_format,
        depth_encodings=encodings,
        depth_encoding_by_path={full_path: by_path[path]} if path in by_path else {},
    )


def _describe_format(input_format: InputFormat) -> str:
    encodings = input_format.depth_encodings, input_format.depth_encoding_by_path
    return ascii((*encodings, input_format.forced_depth_encoding, input_format.rgb_bit_depth))


def _find(images: AnyPath, second: AnyPath | None, roles: Mapping[str, FolderRole], config: Config) -> Layout:
    role = config.second
    if not isinstance(images, Path) or not isinstance(second, Path | None):
        if second:
            raise UserError(f"--{role} is for local files. On S3, give a folder that holds RGB and {role}.")
    elif images.is_file() and not is_dataset_file(images.name):
        if role and not second:
            raise UserError(f"This model needs the {NOUNS[role]} of {images}. Give it with --{role}.")
        paths = zip(config.inputs, filter(None, (images, second)), strict=True)
        sample = Sample.of(images.stem, {kind: str(path.resolve()) for kind, path in paths})
        return Layout(Path("/"), [SampleSet("images", "test", [sample])], [])
    elif role and second:
        return pair_folders({"rgb": images, role: second})
    return discover(images, roles, roles_needed=config.inputs)


def predict(
    model: Path,
    items: Mapping[Item, str],
    out: AnyPath,
    extras: Sequence[str],
    half: bool,
    workspace: Workspace,
) -> dict[str, Any]:
    out = absolute(out)
    if half and is_onnx(model):
        raise UserError("An ONNX file computes in 32 bits. Leave out --half, or give the model itself.")
    journal = Journal(
        out,
        items,
        [model_digest(model), half, compute_fingerprint(["cmi.batch_prediction"])],
        lambda item: item.outputs(out, extras).values(),
        lambda item: item.outputs(out, EXTRAS).values(),
    )
    make_output_folder(out)
    result = run_model("predict", model, journal, partial(_predict_chunk, half, out, extras), workspace)
    without_depth = [item.name for item in items if item.second is None]
    if without_depth and _read_config(model).second == "depth":
        result["without_depth"] = without_depth
    return result


def _read_config(model: Path) -> Config:
    return saliency_description(model) if model.is_dir() else Predictor.load(model).config


def run_model(
    label: str,
    model: Path,
    journal: Journal,
    write: Callable[[AnyPath, Placement, list[Item]], dict[str, str]],
    workspace: Workspace,
) -> dict[str, Any]:
    """Have `write` do what the journal lacks, here or on Ray."""
    chunks = journal.begin(_CHUNK)
    placement, on_ray = _place(model, journal.todo, journal.path, workspace)
    with shared_model(model, workspace.store, workspace.cluster) if on_ray else nullcontext(model) as shared:
        work = partial(write, shared, placement)
        return journal.follow(
            label, chunks, workspace.cluster.map(work, chunks, placement) if on_ray else map(work, chunks)
        )


def _place(
    model: Path, todo: Sequence[Item], journal: AnyPath, workspace: Workspace
) -> tuple[Placement, bool]:
    """Where the work runs, and whether that takes Ray."""
    cluster, request = workspace.cluster, workspace.request
    if not todo or is_onnx(model):  # ONNX Runtime needs no torch, which counting GPUs would import.
        return Placement(1, usable_cores(), 0), False
    if not request.workers and not request.gpus and len(todo) <= IMAGES_PER_WORKER:
        return place(Request(1, request.gpus), [this_node()]), False
    if not (is_shared(todo[0].rgb, cluster) and is_shared(journal, cluster)):
        display.note("Warning: other nodes cannot reach the images or --out, so this one does all the work.")
        return place(Request(1), [this_node()]), False
    if not request.workers and not usable_gpus(request, cluster.nodes):
        request = Request(sum(node.cpus > 0 for node in cluster.nodes), 0)
    placement = place_inference(request, cluster.nodes, len(todo))
    if cluster.address:
        workspace.require_shared_store()
    return placement, placement.workers > 1 or cluster.address is not None


def _predict_chunk(
    half: bool, out: AnyPath, extras: Sequence[str], model: AnyPath, placement: Placement, items: list[Item]
) -> dict[str, str]:
    batch_size = GPU_BATCH_SIZE if placement.gpus else BATCH_SIZE
    return write_maps(_load(model, half, placement), items, out, extras, placement.threads, batch_size)


@lru_cache(maxsize=1)
def _load(model: AnyPath, half: bool, placement: Placement) -> Predictor:
    if not is_onnx(model):
        import torch

        from cmi.training.tuning import prepare_process

        prepare_process(torch.device(placement.device), placement.threads)
    return Predictor.load(model, placement.device, half)
