"""What the tools share: a folder to write, work on all cores, and a contact sheet."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, TypeVar

import numpy as np

from cmi.data.folders import make_output_folder
from cmi.data.images import encode_png
from cmi.data.layout import Roots, Sample
from cmi.data.pictures import as_tile, captioned, grid, spread_over
from cmi.errors import UserError
from cmi.files import copy_file, file_sizes, read_json, whole_file, write_json
from cmi.machine import usable_cores
from cmi.remote import AnyPath
from cmi.tables import Table

Item = TypeVar("Item")
Result = TypeVar("Result")

ORIGIN = "origin.json"
TILE = (120, 160)
_SHEET_TILES = 48


@dataclass(frozen=True)
class Output:
    folder: AnyPath
    sheet: AnyPath | None = None

    def claim(self, origin: dict[str, Any]) -> None:
        """Only the same command on the same names may write here again, so that no two results mix."""
        if self.sheet and not self.sheet.name.endswith(".png"):
            raise UserError(f"--sheet {self.sheet}: give a file name that ends in .png.")
        record = self.folder / ORIGIN
        if file_sizes(self.folder) and not (record.exists() and read_json(record) == origin):
            raise UserError(f"{self.folder} holds other files. Give a new or empty folder as --out.")
        make_output_folder(self.folder)
        write_json(record, origin)

    def write(self, path: str, data: bytes) -> None:
        with whole_file(self.folder / path, durable=False) as partial:
            partial.write_bytes(data)

    def write_table(self, path: str, table: Table) -> None:
        self.write(path, table.csv().encode("utf-8-sig"))

    def copy_sample(self, root: Roots, sample: Sample, place: str, name: str) -> None:
        for role, path in sample.files.items():
            copy_file(root / path, self.folder / f"{place}/{path_in_set(role, name, path)}")

    def draw(
        self, items: Sequence[Item], tiles: Callable[[Item], list[tuple[np.ndarray, str]]], each: int = 1
    ) -> None:
        """The contact sheet, if one is wanted. `tiles` gives `each` pictures of an item, with captions."""
        if not self.sheet or not items:
            return
        across = each * max(1, 8 // each)
        chosen = [items[index] for index in spread_over(len(items), max(6, _SHEET_TILES // each))]
        drawn = [captioned(as_tile(pixels, TILE), text) for item in chosen for pixels, text in tiles(item)]
        with whole_file(self.sheet) as partial:
            rows = [drawn[start : start + across] for start in range(0, len(drawn), across)]
            partial.write_bytes(encode_png(grid(rows)))


def path_in_set(role: str, name: str, source: str) -> str:
    """Where a file goes in a set that cmi writes."""
    return f"{folder_of(role)}/{name}{PurePosixPath(source).suffix}"


def folder_of(role: str) -> str:
    return {"rgb": "RGB", "mask": "GT"}.get(role, role)


def on_all_cores(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    with ThreadPoolExecutor(usable_cores()) as pool:
        return list(pool.map(work, items))
