"""Reads a CSV or Parquet list of samples, as scripts and spreadsheets save it."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from cmi.data import names
from cmi.data.folders import is_annotation, is_depth_file
from cmi.data.images import MAX_FILE_BYTES, BadImage, read_file
from cmi.data.names import Split
from cmi.data.text import decode_text
from cmi.remote import AnyPath

MAX_ROWS = 2_000_000
_MAX_TITLE_ROWS = 20
_SAMPLED_ROWS = 100
_SCORE_COLUMNS = ("mae", "s_measure")  # Tables of results also name images and sets.
_HEADER_FILLER = {"path", "paths", "file", "files", "filename", "filepath", "name", "id", "map"}
_COLUMN_WORDS = {
    "split": ("split", "subset", "partition", "phase", "usage"),
    "set": ("set", "dataset"),
    "group": ("group", "clip", "video", "sequence", "scene"),
    "name": ("sample", "stem"),
    **names.ROLE_WORDS,
    "mask": (*names.ROLE_WORDS["mask"], *names.SEGMENTATION_WORDS, "ground"),
    **{role: names.SPECIAL_WORDS[role] for role in ("left", "scribble", "polygon", "instances", "ranks")},
    "nir": ("nir",),
}
_TEXT_COLUMNS = ("split", "set", "group", "name")


class Row(NamedTuple):
    number: int
    """As a spreadsheet shows it."""
    cells: dict[str, str]
    """By column: a role, `split`, `set`, `group` or `name`. Empty cells are absent."""


def read_rows(path: AnyPath, required_column: str | None = None) -> list[Row]:
    """No rows if the first ones lack `required_column`. Raises BadImage if the file cannot be parsed."""
    data = read_file(path)
    records = _read_parquet(data) if path.name.lower().endswith(".parquet") else _read_csv(decode_text(data))
    stripped = enumerate(([cell.strip() for cell in record] for record in records), 1)
    filled = ((number, record) for number, record in stripped if any(record))
    table = list(islice(filled, _SAMPLED_ROWS))
    if required_column and not any(required_column in row.cells for row in _parse_table(table)):
        return []
    table += islice(filled, MAX_ROWS)
    if len(table) > MAX_ROWS:
        raise BadImage(f"is over the limit of {MAX_ROWS:,} rows.")
    return _parse_table(table)


def _parse_table(table: list[tuple[int, list[str]]]) -> list[Row]:
    if not table:
        return []
    # Title rows have fewer column names than the header.
    head = [record for _, record in table[:_MAX_TITLE_ROWS]]
    start = max(
        range(len(head)), key=lambda index: _count_known(head[index]) * (not any(map(_is_path, head[index])))
    )
    header = head[start]
    if any(cell.lower() in _SCORE_COLUMNS for cell in header):
        return []
    follows_data = any(_is_path(cell) for record in head[: start + 1] for cell in record[:1])
    has_header = not follows_data and not any(map(_is_path, header)) and any(map(parse_header, header))
    body = [row for row in table[start + 1 :] if row[1] != header] if has_header else table
    body = [(number, record) for number, record in body if not record[0].startswith("# ")]
    columns = _find_columns(header if has_header else [], [record for _, record in body])
    rows = (
        Row(
            number, {name: record[index] for name, index in columns.items() if any(record[index : index + 1])}
        )
        for number, record in body
    )
    return [row for row in rows if row.cells]


def parse_split(text: str) -> Split | None:
    synonyms: dict[str, Split] = {"dev": "validation", "trainval": "train"}
    return synonyms.get(text.lower()) or names.folder_split(text)


def _is_path(cell: str) -> bool:
    return is_depth_file(cell) or is_annotation(cell)


def _count_known(record: list[str]) -> int:
    return sum(_is_path(cell) or bool(parse_header(cell)) for cell in record)


def parse_header(cell: str) -> str | None:
    said = set(names.words(cell[:100]))
    if not said or len(said) > 4:
        return None
    if said <= _HEADER_FILLER:
        return "name" if said <= {"name", "id"} else "rgb"
    # The later roles are the more specific: `left_image` is not RGB, and `depth_image` precedes it.
    order = (
        "left",
        "scribble",
        "polygon",
        "instances",
        "ranks",
        "nir",
        "depth",
        "mask",
        "rgb",
        *_TEXT_COLUMNS,
    )
    column = next((name for name in order if said.intersection(_COLUMN_WORDS[name])), None)
    if column in _TEXT_COLUMNS and not said <= _HEADER_FILLER.union(
        *map(_COLUMN_WORDS.__getitem__, _TEXT_COLUMNS)
    ):
        return None
    return column or ("rgb" if "right" in said else None)


def _find_columns(header: list[str], body: list[list[str]]) -> dict[str, int]:
    """The index of each column, by its header or, without one, by its values."""
    found: dict[str, list[int]] = {}
    for index in range(len(header) or max(map(len, body[:_SAMPLED_ROWS]), default=0)):
        values = list(
            islice((record[index] for record in body if any(record[index : index + 1])), _SAMPLED_ROWS)
        )
        has_paths = any(map(_is_path, values))
        column = parse_header(header[index]) if header else None
        if values and not has_paths and column in (None, "set") and all(map(_is_split_name, values)):
            column = "split"
        elif not header and has_paths:
            *directories, file = re.split(r"[/\\]", values[0])
            roles = [names.find_file_role(file), *map(names.folder_role, reversed(directories))]
            column = next(filter(None, roles), "rgb")
        elif (not header and index == 0) or (column == "rgb" and not has_paths):
            column = "name"
        elif column == "name" and has_paths:
            column = "rgb"
        # A `label` column with class names, or a `depth` column with numbers, is not a role.
        if column and (has_paths or column in _TEXT_COLUMNS):
            found.setdefault(column, []).append(index)
    if "split" in found and found.keys().isdisjoint(("rgb", "name", "group")):
        # The first column that is not pandas' unnamed index identifies the image.
        used = {index for indices in found.values() for index in indices}
        found["name"] = [index for index, cell in enumerate(header) if cell and index not in used][:1]
    for column, indices in found.items():
        if header and len(indices) > 1 and column == "name":
            indices.sort(key=lambda index: header[index].lower() == "id")
        elif header and len(indices) > 1:
            ranks = [_rank_header(header[index]) for index in indices]
            if ranks.count(max(ranks)) > 1 and column not in ("set", "group"):
                raise BadImage(
                    f"has several {column} columns ({', '.join(header[i] for i in indices)}). Keep one."
                )
            indices[0] = indices[ranks.index(max(ranks))]
    return {column: indices[0] for column, indices in found.items() if indices}


def _is_split_name(text: str) -> bool:
    return bool(parse_split(text)) and len(names.words(text)) == 1 and not any(map(str.isdigit, text))


def _rank_header(cell: str) -> tuple[bool, bool, int]:
    specific = set(names.words(cell)) - _HEADER_FILLER
    return names.is_aligned(cell), bool(specific), -len(specific)


def _read_csv(text: str) -> Iterator[list[str]]:
    first_lines = text[: 1 << 16].splitlines()[:_MAX_TITLE_ROWS]

    def score_delimiter(delimiter: str) -> tuple[int, int]:
        records = [[cell.strip(' "') for cell in line.split(delimiter)] for line in first_lines]
        return max(map(_count_known, records), default=0), sum(len(record) > 1 for record in records)

    try:
        delimiter = max(",;\t|", key=score_delimiter)
        yield from csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    except csv.Error as error:
        raise BadImage(f"is not a valid CSV file ({error}).") from None


def _read_parquet(data: bytes) -> Iterator[list[str]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        size = sum(file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups))
        if file.metadata.num_rows > MAX_ROWS or size > MAX_FILE_BYTES:
            raise BadImage(
                f"is over the limit of {MAX_ROWS:,} rows or {MAX_FILE_BYTES >> 20} MB uncompressed."
            )
        columns = [
            field.name
            for field in file.schema_arrow
            if not pa.types.is_nested(field.type) and not pa.types.is_binary(field.type)
        ]
        yield columns
        for batch in file.iter_batches(1024, columns=columns):
            for values in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                record = ["" if value is None else str(value) for value in values]
                # Dictionary encoding can repeat one long value in every row at no cost in the file.
                if (size := size + sum(map(len, record))) > 2 * MAX_FILE_BYTES:
                    raise BadImage(f"is over the limit of {MAX_FILE_BYTES >> 20} MB uncompressed.")
                yield record
    except (pa.ArrowException, OSError) as error:
        raise BadImage(f"is not a valid Parquet file ({error}).") from None
