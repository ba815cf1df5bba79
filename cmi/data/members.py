"""What a shard holds of a sample."""

import json
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from cmi.data.images import encode_png
from cmi.data.inspection import Decoded
from cmi.data.layout import LABELS, is_extra
from cmi.data.names import DERIVED, words
from cmi.data.preprocess import resize, resize_strokes
from cmi.data.split import Chunk
from cmi.depth.files import pair_members

MODEL_LABELLED = "model-labelled"
_JPEG = (
    *(cv2.IMWRITE_JPEG_QUALITY, 95),
    *(cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444),
)
# A mask decodes five times faster so than with OpenCV's defaults.
_QUICK_PNG = (
    *(cv2.IMWRITE_PNG_COMPRESSION, 1, cv2.IMWRITE_PNG_STRATEGY, cv2.IMWRITE_PNG_STRATEGY_DEFAULT),
    *(cv2.IMWRITE_PNG_FILTER, cv2.IMWRITE_PNG_FILTER_NONE),
)


@dataclass(frozen=True)
class Encoded:
    facts: dict[str, Any]
    """`name`, `set` and `split`, and `labels` unless those are masks."""
    members: dict[str, bytes]
    source_digest: str


def encode(decoded: Decoded, chunk: Chunk, size: int) -> Encoded:
    facts = {"name": decoded.sample.name, "set": chunk.set_name, "split": chunk.split}
    for role, path in decoded.sample.files.items():
        if role in LABELS and role != "mask":
            derived = DERIVED in words(path.rpartition("/")[0])
            facts["labels"] = f"{DERIVED} {role}" if derived else role
    if "nir" in decoded.parts:
        members = pair_members(decoded.photo, decoded.shape, decoded.parts, decoded.sample.camera, size)
    else:
        members = (_to_train_on if chunk.split in ("train", "unlabelled") else _to_score_on)(decoded, size)
    return Encoded(facts, members | _extras(decoded.parts), decoded.source_digest)


def encode_label(label: np.ndarray) -> bytes:
    return cv2.imencode(".png", label, _QUICK_PNG)[1].tobytes()


def _to_train_on(decoded: Decoded, size: int) -> dict[str, bytes]:
    def jpeg(photo: np.ndarray) -> bytes:
        return cv2.imencode(".jpg", cv2.cvtColor(resize(photo, size), cv2.COLOR_RGB2BGR), _JPEG)[1].tobytes()

    members, parts = {"rgb.jpg": jpeg(decoded.photo)}, decoded.parts
    for role in parts.keys() & LABELS:
        label = (resize_strokes if role == "scribble" else resize)(parts[role], size)
        if "valid" in parts:
            # Void pixels are left out of the averages, or they would count as background.
            coverage = resize(parts["valid"], size)
            label = cv2.divide(label, coverage, scale=255)
            members["valid.png"] = encode_label(cv2.threshold(coverage, 127, 255, cv2.THRESH_BINARY)[1])
        members[f"{role}.png"] = encode_label(label)
    if "depth" in parts:
        # Uncompressed, since a PNG of depth takes longer to decode than the photo does.
        narrow = cv2.convertScaleAbs(decoded.normalise_depth(size), alpha=1 / 257)
        members["depth.pgm"] = cv2.imencode(".pgm", narrow)[1].tobytes()
    if "left" in parts:
        members["left.jpg"] = jpeg(parts["left"])
    return members


def _to_score_on(decoded: Decoded, size: int) -> dict[str, bytes]:
    """Lossless, so that a score from shards is the score of the maps that users get from files."""
    parts = decoded.parts
    pixels = {"rgb": resize(decoded.photo, size)} | {
        role: parts[role] for role in (*LABELS, "valid") if role in parts
    }
    if "depth" in parts:
        pixels["depth"] = decoded.normalise_depth(size)
    if "left" in parts:
        pixels["left"] = resize(parts["left"], size)
    return {f"{role}.png": encode_png(values) for role, values in pixels.items()}


def _extras(parts: dict[str, np.ndarray]) -> dict[str, bytes]:
    """At their own size. People are numbered, since a member's name cannot hold every character."""
    people = [role for role in parts if role.startswith("votes/")]
    members = {
        f"votes{people.index(role)}.png" if role in people else f"{role}.png": encode_png(pixels)
        for role, pixels in parts.items()
        if is_extra(role)
    }
    if people:
        members["votes_by.json"] = json.dumps([role.partition("/")[2] for role in people]).encode()
    return members
