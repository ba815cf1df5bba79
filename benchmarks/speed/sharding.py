"""`cmi shard` with its start-up, against a process on each core with Pillow and webdataset's ShardWriter."""

import io
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import webdataset
from PIL import Image

from benchmarks.speed.bench import Bench, Row, files, require_agreement, side_by_side
from cmi.data.shards import ShardReader
from cmi.machine import usable_cores

COUNT, SIZE = 8025, 352


def shard(bench: Bench) -> Row:
    data, found = bench.linked(COUNT), {}
    # With nothing held out, as the repeated photos would be dropped as copies of validation images.
    options = "--recipe", "paper", "--set", "data.validation_fraction=0"

    def ours() -> None:
        found.update(bench.cmi("shard", data, *options))

    row = side_by_side(COUNT, ours, lambda: _baseline(data, bench.folder), rounds=1)
    reader = ShardReader(Path(found["folder"]), "train")
    require_agreement("the count", abs(len(reader) - COUNT), 0)
    first = next(iter(webdataset.WebDataset(str(bench.folder / "plain-0-000.tar"), shardshuffle=False)))
    for member, pixels in (("rgb.jpg", reader[0].rgb), ("mask.png", reader[0].mask)):
        theirs = np.asarray(Image.open(io.BytesIO(first[member])), float)
        require_agreement("the pixels", np.abs(theirs - pixels).mean(), 5)
    return row


def _baseline(data: Path, out: Path) -> None:
    with ProcessPoolExecutor(usable_cores()) as pool:
        list(pool.map(partial(_write_shards, data, out), range(usable_cores())))


def _write_shards(data: Path, out: Path, rank: int) -> None:
    with webdataset.ShardWriter(str(out / f"plain-{rank}-%03d.tar"), maxcount=256, verbose=0) as writer:
        for number in range(rank, COUNT, usable_cores()):
            sample: dict[str, object] = {"__key__": f"{number:05d}"}
            for member, path in zip(("rgb.jpg", "depth.png", "mask.png"), files(data, number), strict=True):
                encoded = io.BytesIO()
                small = Image.open(path).resize((SIZE, SIZE), Image.Resampling.BILINEAR)
                small.save(encoded, "JPEG" if member == "rgb.jpg" else "PNG", quality=95)
                sample[member] = encoded.getvalue()
            writer.write(sample)
