"""Model-labelled copies of unlabelled samples, from a teacher's confident predictions."""

import hashlib
from collections.abc import Iterator

import numpy as np

from cmi.data.members import MODEL_LABELLED, Encoded, encode_label
from cmi.data.shards import Example, ShardReader
from cmi.evaluation import BATCH_SIZE, predict
from cmi.labels.scribbles import BACKGROUND, OBJECT
from cmi.models.cminet import CMINet

_SUFFIXES = {"rgb": "jpg", "left": "jpg", "depth": "pgm"}


def confident(probabilities: np.ndarray, confidence: float) -> np.ndarray | None:
    """Classes as in a scribble. None if the teacher is unsure of more than it takes for the object."""
    on, off = probabilities >= confidence, probabilities < 1 - confidence
    return (OBJECT * on + BACKGROUND * off).astype(np.uint8) if on.sum() > (~on & ~off).sum() else None


def model_labelled(
    teacher: CMINet, shards: ShardReader, indices: range, confidence: float
) -> Iterator[Encoded]:
    for start in range(0, len(indices), BATCH_SIZE):
        batch = indices[start : start + BATCH_SIZE]
        examples = [shards[index] for index in batch]
        views = [np.stack(predict(teacher, examples, half=True)[0])]
        if not teacher.stereo:
            # Where the teacher sees a mirror image differently, it is not sure.
            mirrored = [Example(*(part[:, ::-1] for part in example)) for example in examples]
            views.append(np.stack(predict(teacher, mirrored, half=True)[0])[..., ::-1])
        for index, probabilities in zip(batch, np.mean(views, axis=0) / 255, strict=True):
            if (classes := confident(probabilities, confidence)) is not None:
                row, label = shards.row(index), encode_label(classes)
                members = {f"{role}.{_SUFFIXES[role]}": data for role, data in shards.members(index).items()}
                facts = {"name": row["name"], "set": row["set"], "split": "train", "labels": MODEL_LABELLED}
                source = hashlib.sha256(row["source_digest"].encode() + label).hexdigest()[:32]
                yield Encoded(facts, members | {f"{MODEL_LABELLED}.png": label}, source)
