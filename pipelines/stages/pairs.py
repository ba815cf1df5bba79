"""Disparity maps for one pair of files or for two folders, where the user wants them."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cmi.batch_prediction import Item
from cmi.data.folders import is_image, make_output_folder
from cmi.data.names import VIEW_WORDS
from cmi.data.pairing import by_name
from cmi.depth.maps import METHOD, MODEL_INPUT_VIEW, match_files, write_map
from cmi.depth.matching import View
from cmi.errors import UserError
from cmi.files import signatures
from cmi.machine import usable_cores
from cmi.model_folder import model_digest
from cmi.outputs import is_protected, remove_output
from cmi.remote import AnyPath
from pipelines.hardware import Placement
from pipelines.journal import Journal
from pipelines.stages.depth import PAIRS_A_TASK, Faults, on_cores
from pipelines.stages.predict import run_model
from pipelines.workspace import Workspace

_PREVIEWS = "previews"
Matcher = Callable[[AnyPath, AnyPath], np.ndarray]


def depth(
    left: AnyPath,
    right: AnyPath,
    out: AnyPath,
    model: Path | None,
    view: View | None,
    level: bool | None,
    kind: str | None,
    workspace: Workspace,
) -> dict[str, Any]:
    if left == right:
        raise UserError("LEFT and RIGHT are the same. Give each view's own file or folder.")
    if model and level:
        raise UserError("--level is for unrectified pairs, and a model takes rectified ones.")
    # A PNG is a network's input, and defaults to the map that a run computes. An array is a measurement.
    is_model_input = not model and kind != "npy" and not out.name.endswith(".npy")
    view = view or (MODEL_INPUT_VIEW if is_model_input else "left")
    level = is_model_input if level is None else level
    matcher: Matcher = partial(match_files, view=view, level=level)
    if is_image(left.name) and not (isinstance(left, Path) and left.is_dir()):
        suffix = out.name.rpartition(".")[2]
        if suffix not in ("npy", "png") or kind not in (None, suffix):
            raise UserError(
                f"--out {out}: for one pair, give a file name that ends in .{kind or 'npy or .png'}."
            )
        preview = out.parent / f"{out.name.rpartition('.')[0]}_preview.png"
        if {out, preview} & {left, right}:
            raise UserError(f"--out {out} would replace one of the views. Give another name.")
        if is_protected(out):
            raise UserError(
                f"{out} exists, and cmi did not write it or it was edited since. Give another --out."
            )
        values = (_load(model, view, Placement(1, usable_cores(), 0)) if model else matcher)(left, right)
        write_map(values, out, preview)
        return {
            "out": str(out),
            "preview": None if is_protected(preview) else str(preview),
            "view": view,
            "level": level,
            "min": float(values.min()),
            "max": float(values.max()),
        }
    if out.name.endswith((".npy", ".png")) or out in (left, right):
        raise UserError(f"--out {out}: for two folders, give a third. --format chooses npy or png.")
    method = [model_digest(model) if model else METHOD, view, level]
    journal = Journal(out, _items(left, right, view, kind or "png"), method, partial(_outputs, out))
    # Only the previews are marked as no data, so that `out` can be a set's folder of depth maps.
    make_output_folder(out / _PREVIEWS)
    if model:
        return run_model("depth", model, journal, partial(_write_by_model, out, view), workspace)
    chunks = journal.begin(PAIRS_A_TASK)
    work = partial(_write, out, matcher)
    return journal.follow(
        "depth", chunks, on_cores(work, chunks, journal.path, workspace.cluster, workspace.request.workers)
    )


def _items(left: AnyPath, right: AnyPath, view: View, kind: str) -> dict[Item, str]:
    """Named after the view that the map is of. An item's photo is the left view."""
    folders = [left, right][:: 1 if view == "left" else -1]
    pairs = by_name(folders, VIEW_WORDS)
    signed = [
        signatures(folder, [own[side] for own in pairs.values()]) for side, folder in enumerate(folders)
    ]
    items = {}
    for (name, files), *stamps in zip(pairs.items(), *signed, strict=True):
        of_left, of_right = files[:: 1 if view == "left" else -1]
        items[Item(f"{name}.{kind}", left / of_left, right / of_right)] = "".join(stamps)
    return items


def _outputs(out: AnyPath, item: Item) -> tuple[AnyPath, AnyPath]:
    return out / item.name, out / _PREVIEWS / f"{item.name.removesuffix('.png')}.png"


def _write(out: AnyPath, matcher: Matcher, items: list[Item]) -> Faults:
    faults = {}
    for item in items:
        assert item.second
        try:
            values = matcher(item.rgb, item.second)
        except UserError as error:
            faults[item.name] = str(error)
            for path in _outputs(out, item):
                remove_output(path)  # It would be of the files as they were before.
        else:
            write_map(values, *_outputs(out, item))
    return faults


def _write_by_model(
    out: AnyPath, view: View, model: AnyPath, placement: Placement, items: list[Item]
) -> Faults:
    return _write(out, _load(model, view, placement), items)


def _load(model: AnyPath, view: View, placement: Placement) -> Matcher:
    import torch

    from cmi.depth.prediction import DisparityModel
    from cmi.training.tuning import prepare_process

    prepare_process(torch.device(placement.device), placement.threads)
    return partial(DisparityModel.load(model, placement.device).predict, view=view)
