"""The shard format: webdataset tar files and a Parquet manifest that gives random access to them."""

import hashlib
import io
import json
import os
import tarfile
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cmi.data.duplicates import THUMBNAIL_BYTES
from cmi.data.layout import EXTRAS
from cmi.data.members import MODEL_LABELLED, Encoded
from cmi.data.names import Split
from cmi.errors import UserError
from cmi.files import digest, file_digest, local_copy, require_format, whole_file
from cmi.memory import count_pixels
from cmi.remote import AnyPath, Contents

FORMAT = 1
MANIFEST = "manifest.parquet"
THUMBNAILS, FINGERPRINTS = "thumbnails", "fingerprints"
ROLES = ("rgb", "depth", "mask")
_SPAN = ("offset", "size", "crc32")
# Null for a photo with depth and a mask, and a manifest may lack them.
_OPTIONAL = ("labels", "others", "folder")
SCHEMA = pa.schema(
    [(name, pa.string()) for name in ("key", "name", "set", "split", "shard", "source_digest")]
    + [(f"{role}_{fact}", pa.int64()) for role in ROLES for fact in _SPAN]
    + [("shard_size", pa.int64()), ("shard_sha256", pa.dictionary(pa.int32(), pa.string()))]
    + [(name, pa.string()) for name in _OPTIONAL],
    metadata={"cmi.format": str(FORMAT)},
)
_VALID = "valid"
_STROKE_ROLES = ("scribble", MODEL_LABELLED)
_LABEL_ROLES = (*_STROKE_ROLES, "mask", "polygon")
# By a scribble's classes: unknown, object and background.
_VALUE_AND_KNOWN = np.array([[128, 0], [255, 255], [0, 255]], np.uint8)


def write_shard(folder: AnyPath, shard: str, samples: Iterable[Encoded]) -> pa.Table:
    """Write a tar file and return its rows of the manifest."""
    with whole_file(folder / shard) as partial:
        with tarfile.open(partial, "w", format=tarfile.USTAR_FORMAT) as tar:
            rows = [_add_sample(tar, sample) for sample in samples]
        whole = {"shard": shard, "shard_size": partial.stat().st_size, "shard_sha256": file_digest(partial)}
    return pa.Table.from_pylist([row | whole for row in rows], SCHEMA)


def _add_sample(tar: tarfile.TarFile, sample: Encoded) -> dict[str, Any]:
    # webdataset cuts a key at its first dot, so the user's name cannot be the key.
    key = digest([sample.facts["set"], sample.facts["name"]])
    row: dict[str, Any] = {"key": key} | sample.facts
    _add(tar, f"{key}.json", json.dumps(row | {"format": FORMAT}).encode())
    others = {}
    for member, data in sample.members.items():
        role = member.partition(".")[0]
        span = _add(tar, f"{key}.{member}", data), len(data), zlib.crc32(data)
        if role in ROLES:
            row |= {f"{role}_{fact}": value for fact, value in zip(_SPAN, span, strict=True)}
        else:
            others[role] = span
    return row | {"source_digest": sample.source_digest, "others": json.dumps(others) if others else None}


def _add(tar: tarfile.TarFile, name: str, data: bytes) -> int:
    """Append a member with no time or owner, and return where its data starts."""
    member = tarfile.TarInfo(name)
    member.size = len(data)
    offset = tar.offset + tarfile.BLOCKSIZE
    tar.addfile(member, io.BytesIO(data))
    return offset


def filter_shard(directory: AnyPath, shard: str, rows: pa.Table, names: Collection[str]) -> pa.Table:
    """Rewrite a shard with only the samples of these names, without decoding, and return its new rows."""
    if not names:
        (directory / shard).unlink()
        return SCHEMA.empty_table()

    def read_samples(tar: tarfile.TarFile) -> Iterator[Encoded]:
        by_key = groupby(tar, lambda member: member.name.partition(".")[0])
        for row, (_, entries) in zip(rows.to_pylist(), by_key, strict=True):
            if row["name"] in names:
                members = {
                    entry.name.partition(".")[2]: file.read()
                    for entry in entries
                    if (file := tar.extractfile(entry))
                }
                facts = json.loads(members.pop("json"))
                del facts["key"], facts["format"]
                yield Encoded(facts, members, row["source_digest"])

    with local_copy(directory / shard) as source, tarfile.open(source) as tar:
        return write_shard(directory, shard, read_samples(tar))


def write_fingerprints(directory: AnyPath, split: Split, fingerprints: Iterable[bytes]) -> None:
    """End to end, in the manifest's order."""
    with whole_file(directory / f"{split}.{FINGERPRINTS}") as partial, partial.open("wb") as file:
        file.writelines(fingerprints)


def read_fingerprints(directory: AnyPath, split: Split) -> bytes | None:
    """None for shards of release 00eb45c."""
    path = directory / f"{split}.{FINGERPRINTS}"
    return path.read_bytes() if path.exists() else None


def write_thumbnails(folder: AnyPath, split: Split, thumbnails: Iterable[bytes]) -> None:
    """End to end, in the manifest's order. Apart from it, because training has no use for them."""
    with whole_file(folder / f"{split}.{THUMBNAILS}") as partial, partial.open("wb") as file:
        file.writelines(thumbnails)


def read_thumbnails(folder: AnyPath, split: Split) -> list[bytes]:
    data = (folder / f"{split}.{THUMBNAILS}").read_bytes()
    return [data[start : start + THUMBNAIL_BYTES] for start in range(0, len(data), THUMBNAIL_BYTES)]


def write_manifest(folder: AnyPath, tables: Iterable[pa.Table]) -> None:
    with whole_file(folder / MANIFEST) as partial:
        pq.write_table(pa.concat_tables(tables), partial, row_group_size=16_384)


def read_manifest(folder: AnyPath) -> pa.Table:
    try:
        manifest = pq.read_table(pa.BufferReader((folder / MANIFEST).read_bytes()))
    except pa.ArrowInvalid:
        raise UserError(f"{folder / MANIFEST} is damaged. Delete it and run again.") from None
    require_format(folder / MANIFEST, int(manifest.schema.metadata[b"cmi.format"]), FORMAT)
    return pa.concat_tables([SCHEMA.empty_table(), manifest], promote_options="default")


class Example(NamedTuple):
    rgb: np.ndarray
    second: np.ndarray
    """The left view, or depth: in 16 bits for scoring, and in 8 for training, which sees no more."""
    mask: np.ndarray
    """Where some pixels of a split have no label, a second channel is 255 on those that do."""


class ShardReader:
    """The samples of one split, in any order, each checked against its checksum."""

    def __init__(self, folder: AnyPath, split: Split) -> None:
        self.folder, self.split = folder, split
        self.rows = read_manifest(folder).filter(pc.field("split") == split).combine_chunks()

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        members = self.members(index)
        rgb, second = decode_inputs(members)
        mask = decode_label(members) if members.keys() & _LABEL_ROLES else np.zeros(rgb.shape[:2], np.uint8)
        if mask.ndim == 2 and self._has_gaps:
            mask = np.dstack([mask, np.full_like(mask, 255)])
        return Example(rgb, second, mask)

    @cached_property
    def labels(self) -> dict[str, int]:
        """How many samples have each kind of label."""
        return dict(Counter(kind or "mask" for kind in self.column("labels")))

    @cached_property
    def _has_gaps(self) -> bool:
        has_void = pc.any(pc.match_substring(self.rows["others"], f'"{_VALID}"')).as_py()
        return bool(has_void) or MODEL_LABELLED in self.labels

    def members(self, index: int) -> dict[str, bytes]:
        """A sample's files by role, less the extras."""
        row = self.row(index)
        # A row may be of another stage's shard, in a folder within the same store.
        path = (self.folder.parent.parent / row["folder"] if row["folder"] else self.folder) / row["shard"]
        members = _read(path, row) or _read(path, row, again=True)
        if members is None:
            raise UserError(f"{path} is damaged at {row['name']}. Delete it and run again.")
        return members

    def row(self, index: int) -> dict[str, Any]:
        return self.rows.slice(index, 1).to_pylist()[0]

    def column(self, name: str) -> list[str]:
        return self.rows[name].to_pylist()

    def compute_content_digest(self) -> str:
        """Also covers the encoded members, which depend on how the source files were read."""
        columns = [*(f"{role}_crc32" for role in ROLES), "others", "labels"]
        return digest([self.digest(), *map(self.column, columns)])

    def digest(self) -> str:
        """Names the samples by their names and their source files' contents, wherever those lie."""
        total = hashlib.sha256()
        for key, source in zip(self.column("key"), self.column("source_digest"), strict=True):
            total.update(f"{key}{source}".encode())
        return total.hexdigest()[:32]


def decode_inputs(members: dict[str, bytes]) -> tuple[np.ndarray, np.ndarray]:
    """The RGB image, and the left view or depth. A sample without either has constant zero depth."""
    rgb = decode(members["rgb"], cv2.IMREAD_COLOR_RGB)
    if "left" in members:
        return rgb, decode(members["left"], cv2.IMREAD_COLOR_RGB)
    return rgb, decode(members["depth"]) if "depth" in members else np.zeros(rgb.shape[:2], np.uint8)


def decode_label(members: dict[str, bytes]) -> np.ndarray:
    """The mask, with a second channel if some of its pixels are unknown."""
    role = _get_label_role(members)
    label = decode(members[role])
    if _VALID in members:
        return np.dstack([label, decode(members[_VALID])])
    return _VALUE_AND_KNOWN.take(label, axis=0) if role in _STROKE_ROLES else label


def count_label_pixels(members: dict[str, bytes]) -> int:
    return count_pixels(members[_get_label_role(members)])


def _get_label_role(members: dict[str, bytes]) -> str:
    return next(role for role in _LABEL_ROLES if role in members)


def decode(data: bytes, flags: int = cv2.IMREAD_UNCHANGED) -> np.ndarray:
    return np.asarray(cv2.imdecode(np.frombuffer(data, np.uint8), flags))


def _read(path: AnyPath, row: dict[str, Any], again: bool = False) -> dict[str, bytes] | None:
    """In one read. None if a member fails its checksum."""
    spans = {role: [row[f"{role}_{fact}"] for fact in _SPAN] for role in ROLES if row[f"{role}_size"]}
    if row["others"]:
        spans |= {
            role: span for role, span in json.loads(row["others"]).items() if not role.startswith(EXTRAS)
        }
    first, last = min(spans.values())[0], sum(max(spans.values())[:2])
    if isinstance(path, Path):
        with path.open("rb", buffering=0) as file:
            data = os.pread(file.fileno(), last - first, first)
    else:
        data = path.read_part(first, last - first, Contents(row["shard_size"], row["shard_sha256"]), again)
    members = {role: data[start - first : start - first + size] for role, (start, size, _) in spans.items()}
    return members if all(zlib.crc32(members[role]) == crc for role, (*_, crc) in spans.items()) else None
