"""RGB-NIR pairs, read from shards."""

import io
import json
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np

from cmi.data.shards import ShardReader, decode
from cmi.depth.files import MATERIALS, material_shape


class Pair(NamedTuple):
    rgb: np.ndarray
    nir: np.ndarray
    camera: np.ndarray
    """The two exposure times, and the red and blue gains."""
    materials: np.ndarray
    """2 × 8 × h × w in 8 bits, or empty where no pair of the split has any."""


class Truth(NamedTuple):
    """The pixels of a left view whose disparity is known."""

    shape: tuple[int, int]
    rows: np.ndarray
    columns: np.ndarray
    disparity: np.ndarray
    """In pixels at that shape."""
    materials: np.ndarray


class PairReader(ShardReader):
    def __getitem__(self, index: int) -> Pair:
        members = self.members(index)
        rgb, camera = decode(members["rgb"], cv2.IMREAD_COLOR_RGB), json.loads(members["camera"])["camera"]
        materials = self._materials(members, rgb.shape) if self._has_materials else np.zeros(0, np.uint8)
        return Pair(rgb, decode(members["nir"]), np.array(camera, np.float32), materials)

    def truth(self, index: int) -> Truth | None:
        members = self.members(index)
        if "keypoints" in members:
            x, y, share, kinds = np.load(io.BytesIO(members["keypoints"])).T
            height, width = json.loads(members["camera"])["shape"]
            # PittsStereo counts rows and columns from one.
            rows, columns = (
                (np.rint(at * n) - 1).clip(0, n - 1).astype(int) for at, n in ((y, height), (x, width))
            )
            return Truth((height, width), rows, columns, share * width, kinds.astype(int))
        if "disparity" not in members:
            return None
        dense = np.load(io.BytesIO(members["disparity"]))
        rows, columns = np.nonzero(np.isfinite(dense))
        likeliest = self._materials(members, decode(members["nir"]).shape)[0].argmax(axis=0).astype(np.uint8)
        kinds = cv2.resize(likeliest, dense.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        return Truth(dense.shape, rows, columns, dense[rows, columns], kinds[rows, columns])

    @cached_property
    def _has_materials(self) -> bool:
        return any('"material"' in others for others in self.column("others"))

    @staticmethod
    def _materials(members: dict[str, bytes], shape: tuple[int, ...]) -> np.ndarray:
        maps = np.zeros((2, len(MATERIALS), *material_shape(shape)), np.uint8)
        maps[:, MATERIALS.index("common")] = 255
        return decode(members["material"]).reshape(maps.shape) if "material" in members else maps
