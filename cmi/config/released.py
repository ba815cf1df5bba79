"""The settings that stored format 1 began with. These lists never change."""

from typing import Any

from pydantic import BaseModel

_RELEASED_SETTINGS = {
    "": "seed task data model loss augment train scribble stereo rgb_nir",
    "data": "size validation_fraction duplicates roles",
    "model": "backbone depth_backbone pretrained frozen depth_frozen channels latent_dim aspp_growth "
    "attention_pool streams embedding output",
    "loss": "mi_weight mi_form spread_floor iou_weight boundary_weight output_weights",
    "augment": "flip crop rotation colour depth_dropout",
    "train": "epochs max_steps batch_size accumulation lr encoder_lr_scale weight_decay averaging schedule "
    "warmup batch_norm precision compile log_every checkpoint_minutes",
    "scribble": "smoothness_weight edge_weight coherence_weight",
    "stereo": "reach rise",
    "rgb_nir": "channels stages reach consistency_weight smoothness_weight plain_start",
}


def dump_settings(section: BaseModel, section_name: str = "") -> dict[str, Any]:
    """JSON values of a config or of its section `section_name`, without later settings at their defaults.

    Cache keys and model descriptions are made of these, so adding a setting changes neither.
    """
    released_names = _RELEASED_SETTINGS.get(section_name, "").split()
    settings = {}
    for name, json_value in section.model_dump(mode="json").items():
        value = getattr(section, name)
        if name in released_names or value != type(section).model_fields[name].default:
            settings[name] = dump_settings(value, name) if isinstance(value, BaseModel) else json_value
    return settings
