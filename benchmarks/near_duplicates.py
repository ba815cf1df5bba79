"""Recall of the duplicate search on edited copies of real images, and its CPU time as the references grow.

python benchmarks/near_duplicates.py DIRECTORY_OF_IMAGES OTHER_DIRECTORY_OF_IMAGES
"""

import sys
import time
from pathlib import Path

import cv2
import numpy as np

from cmi.data.fingerprints import compute_fingerprint, make_thumbnail, parse_fingerprints
from cmi.data.images import decode_photo
from cmi.data.near_duplicates import DuplicateFinder, ImageCollection
from cmi.data.preprocess import resize

SIZE, COPY_COUNT, QUERY_COUNT = 168, 200, 2000
REFERENCE_COUNTS = (2200, 7800, 78_000)
RANDOM = np.random.default_rng(0)


def load_images(directory: str, count: int) -> list[np.ndarray]:
    paths = sorted(Path(directory).iterdir())
    return [decode_photo(path.read_bytes()).pixels for path in paths[:: max(1, len(paths) // count)][:count]]


def crop_randomly(rgb: np.ndarray, scale: float) -> np.ndarray:
    height, width = (round(side * scale) for side in rgb.shape[:2])
    top, left = RANDOM.integers(rgb.shape[0] - height + 1), RANDOM.integers(rgb.shape[1] - width + 1)
    return rgb[top : top + height, left : left + width]


def make_distractor(images: list[np.ndarray]) -> np.ndarray:
    """A blend of two rotated images, which resembles no real one."""
    layers = []
    for index in RANDOM.integers(len(images), size=2):
        matrix = cv2.getRotationMatrix2D(RANDOM.uniform(16, 48, 2).tolist(), RANDOM.uniform(-40, 40), 1.3)
        layers.append(cv2.warpAffine(images[index], matrix, (64, 64), borderMode=cv2.BORDER_REFLECT))
    return layers[0] // 2 + layers[1] // 2


def collect(images: list[np.ndarray], distractors: bytes = b"") -> ImageCollection:
    data = b"".join(compute_fingerprint(make_thumbnail(rgb)) for rgb in images) + distractors
    return ImageCollection(
        parse_fingerprints(data), lambda index: resize(images[index], SIZE) if index < len(images) else None
    )


def main() -> None:
    originals = load_images(sys.argv[1], COPY_COUNT)
    others = [resize(rgb, 64) for rgb in load_images(sys.argv[2], 1000)]
    distractors = [
        compute_fingerprint(make_thumbnail(make_distractor(others)))
        for _ in range(max(REFERENCE_COUNTS) + QUERY_COUNT)
    ]
    copies = {
        f"crop to {scale:.0%}": [crop_randomly(rgb, scale) for rgb in originals] for scale in (0.9, 0.8)
    }
    copies["half size, mirrored"] = [cv2.resize(rgb[:, ::-1], None, fx=0.5, fy=0.5) for rgb in originals]
    for count in REFERENCE_COUNTS:
        references = collect(originals, b"".join(distractors[: count - len(originals)]))
        finder = DuplicateFinder(references, range(count))
        for label, images in copies.items():
            matches = finder.find_duplicates(collect(images), range(len(images)))
            recall = sum(query == reference for query, reference in matches.items()) / len(images)
            print(f"{count:6} references, {label}: {recall:.0%} found")
        started = time.process_time()
        finder.find_duplicates(collect([], b"".join(distractors[-QUERY_COUNT:])), range(QUERY_COUNT))
        print(
            f"{count:6} references: {(time.process_time() - started) / QUERY_COUNT * 1000:.2f} ms per query"
        )


if __name__ == "__main__":
    main()
