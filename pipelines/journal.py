"""Writes a file or a few for each of many items. The same command again makes only what is lacking."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cmi.batch_prediction import Item
from cmi.data.images import encode_png
from cmi.errors import UserError
from cmi.files import digest, local_copy, read_json, require_format, write_json
from cmi.outputs import adopt_output, is_protected
from cmi.remote import AnyPath
from pipelines import display

FORMAT = 2
_FILE = ".cmi-predictions"
_SECONDS = 10

ListOutputs = Callable[[Item], Iterable[AnyPath]]


class Journal:
    def __init__(
        self,
        out: AnyPath,
        items: Mapping[Item, str],
        method: Any,
        outputs: ListOutputs,
        possible_outputs: ListOutputs | None = None,
    ) -> None:
        """Each item comes with a signature of its files. `method` is all else that its outputs depend on.

        `possible_outputs` adds those that an earlier command with other options may have written.
        Outputs must be written with `cmi.outputs.write_output`.
        """
        self.out, self.path = out, out / _FILE
        self._stamps = {item.name: digest([method, signature]) for item, signature in items.items()}
        exists, possible_outputs = _existence(out), possible_outputs or outputs
        self._written = self._read_stamps(possible_outputs, exists)
        counts = Counter(item.name for item in items)
        for item in items:
            paths = list(outputs(item))
            if counts[item.name] > 1:
                raise UserError(
                    f"Several photos, {item.rgb} among them, would be written as {paths[0].name}."
                )
            if len(items) > 1 and (out / item.name).parent == item.rgb.parent:
                raise UserError(f"{out} holds the photos. Give another folder as --out.")
            if item.name not in self._written and (
                taken := list(filter(is_protected, filter(exists, paths)))
            ):
                raise UserError(f"{taken[0]} exists and cmi did not write it. Give another folder as --out.")
        self.todo = [
            item
            for item in items
            if self._written.get(item.name) != self._stamps[item.name] or not all(map(exists, outputs(item)))
        ]
        self._kept = [
            path
            for item in self.todo
            for path in possible_outputs(item)
            if exists(path) and is_protected(path)
        ]
        self._kept_count = len({next(iter(outputs(item))) for item in self.todo}.intersection(self._kept))

    def begin(self, per_chunk: int) -> list[list[Item]]:
        self._written |= {item.name: "" for item in self.todo}  # These files are ours, though not yet right.
        self._save()
        return [self.todo[start : start + per_chunk] for start in range(0, len(self.todo), per_chunk)]

    def follow(
        self, label: str, chunks: Sequence[list[Item]], results: Iterable[dict[str, str]]
    ) -> dict[str, Any]:
        """A chunk's result says what was wrong with each item that failed. Those are listed at the end."""
        faults: dict[str, str] = {}
        noted = time.monotonic()
        with display.progress(label, len(self.todo)) as update:
            for chunk, failed in zip(chunks, results, strict=True):
                self._written |= {
                    item.name: self._stamps[item.name] for item in chunk if item.name not in failed
                }
                faults |= failed
                update(advance=len(chunk))
                if chunk is chunks[-1] or time.monotonic() > noted + _SECONDS:
                    self._save()
                    noted = time.monotonic()
        display.warn(
            [f"{path} was edited, so it is kept. Delete it to have it written again." for path in self._kept],
            "--json lists the files under `kept`.",
        )
        count = len(self._stamps)
        if faults:
            listed = "\n".join(f"  {fault}" for fault in sorted(faults.values()))
            raise UserError(
                f"{count - len(faults)} of {count} maps are in {self.out}. The rest failed:\n{listed}"
            )
        result = {"images": count, "written": len(self.todo) - self._kept_count, "out": str(self.out)}
        return result | ({"kept": list(map(str, self._kept))} if self._kept else {})

    def _save(self) -> None:
        write_json(self.path, {"format": FORMAT, "stamps": self._written})

    def _read_stamps(self, outputs: ListOutputs, exists: Callable[[AnyPath], bool]) -> dict[str, str]:
        journal = read_json(self.path) if self.path.exists() else {}
        if isinstance(journal.get("format"), int):
            require_format(self.path, journal["format"], FORMAT)
            return journal["stamps"]
        # Format 1 is the stamps alone, and its files have no receipts.
        for name in journal:
            for path in filter(exists, outputs(Item(name, self.out, None))):
                if self._looks_unedited(path):
                    adopt_output(path)
        return journal

    def _looks_unedited(self, path: AnyPath) -> bool:
        """No newer than the journal and, if a PNG, byte for byte as cmi encodes its pixels."""
        if isinstance(path, Path) and path.stat().st_mtime > Path(str(self.path)).stat().st_mtime:
            return False
        if not path.name.endswith(".png"):
            return isinstance(path, Path)
        try:
            with local_copy(path) as local, Image.open(local) as image:
                is_plain = image.mode in ("L", "I;16", "RGB", "RGBA")
                return is_plain and encode_png(np.asarray(image)) == local.read_bytes()
        except OSError:
            return False


def _existence(out: AnyPath) -> Callable[[AnyPath], bool]:
    """Tells whether a file in `out` exists. A remote folder is listed once for that."""
    if isinstance(out, Path):
        return lambda path: path.exists()
    return {out / file.path for file in out.files()}.__contains__
