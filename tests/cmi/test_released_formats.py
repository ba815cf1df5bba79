import numpy as np
import pyarrow.parquet as pq

from cmi.config import Config
from cmi.data.shards import MANIFEST, ShardReader
from cmi.files import digest

RELEASED_QUICK_RECIPE = {
    "data": {"size": 168, "validation_fraction": 0.1, "duplicates": "drop"},
    "model": {
        "backbone": "vit_small_patch14_dinov2.lvd142m",
        "depth_backbone": "convnext_atto.d2_in1k",
        "frozen": 0.5,
        "aspp_growth": 16,
        "attention_pool": 8,
    },
    "loss": {"iou_weight": 1.0, "boundary_weight": 5.0},
    "train": {
        "epochs": 3,
        "batch_size": 8,
        "lr": 0.002,
        "encoder_lr_scale": 0.02,
        "schedule": "cosine",
        "warmup": 0.05,
    },
}


def test_a_training_keeps_the_name_that_its_checkpoint_is_stored_under():
    unused = {"teacher": {"confidence": 0.6}, "stereo": {"reach": 0.2}}
    settings = Config.model_validate(RELEASED_QUICK_RECIPE | unused).of_the_model()
    assert digest(settings) == "16438ab9f9e954ba8f071e485a96747d"
    assert Config.model_validate(settings).of_the_model() == settings


def test_a_later_setting_is_stored_once_it_differs_from_its_default():
    assert "groups" not in Config().of_the_model()["data"]
    settings = Config.model_validate({"data": {"groups": "^clip"}}).of_the_model()
    assert Config.model_validate(settings).data.groups == "^clip"


def test_a_manifest_needs_only_the_columns_of_photo_depth_and_mask(shards, tmp_path):
    (tmp_path / "train-00000.tar").symlink_to(shards / "train-00000.tar")
    pq.write_table(
        pq.read_table(shards / MANIFEST).drop_columns(["labels", "others", "folder"]), tmp_path / MANIFEST
    )
    narrow, wide = ShardReader(tmp_path, "train"), ShardReader(shards, "train")
    assert narrow.labels == {"mask": len(wide)}
    assert all(map(np.array_equal, narrow[3], wide[3]))
