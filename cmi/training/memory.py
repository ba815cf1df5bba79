"""Answers a GPU that is out of memory with more gradient accumulation, which keeps the batch size."""

import logging

from cmi.config import Config
from cmi.errors import Paused, UserError
from cmi.files import read_json, require_format, write_json
from cmi.recipes import with_settings
from cmi.remote import AnyPath
from cmi.training.files import ACCUMULATION, CHECKPOINT_FORMAT
from cmi.training.team import Team

logger = logging.getLogger(__name__)


def apply_stored_accumulation(config: Config, directory: AnyPath) -> Config:
    path = directory / ACCUMULATION
    if not path.exists():
        return config
    stored = read_json(path)
    require_format(path, stored["format"], CHECKPOINT_FORMAT)
    return with_settings(config, {"train.accumulation": stored["accumulation"]})


def raise_accumulation(config: Config, directory: AnyPath, team: Team) -> None:
    """Store a doubled `train.accumulation`, for this training and any later resumption of it.

    Several workers must restart together, as the others are waiting in a collective, so they raise Paused.
    """
    train = config.train
    accumulation = min(2 * train.accumulation, train.batch_size // max(2, team.size))
    if accumulation <= train.accumulation:
        raise UserError(
            f"The GPU ran out of memory with {train.images_per_pass} images in a forward pass. "
            "Lower data.size, raise model.attention_pool or model.frozen, or choose a smaller model.backbone."
        ) from None
    write_json(directory / ACCUMULATION, {"format": CHECKPOINT_FORMAT, "accumulation": accumulation})
    message = f"The GPU ran out of memory. Training continues with train.accumulation={accumulation}."
    if team.size > 1:
        raise Paused(message) from None
    logger.warning(message)
