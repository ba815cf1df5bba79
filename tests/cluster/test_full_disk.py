"""Here because the stack's namespace may mount a small disk."""

import subprocess

import pytest
import torch

from cmi.errors import UserError
from cmi.training.checkpoint import Checkpoint
from cmi.training.events import Saved
from cmi.training.loop import Training
from cmi.training.saliency import SaliencyTask
from cmi.training.tasks import first_checkpoint
from tests.support import tiny_config


@pytest.fixture
def disk(tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", tmp_path], check=True)
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_full_disk_is_a_clear_error_and_the_last_checkpoint_stays(shards, disk):
    config, path, saved = tiny_config("train.checkpoint_minutes=0"), disk / "checkpoint", []
    first_checkpoint(config).save(path)

    def fill(event):
        if isinstance(event, Saved):
            saved.append(event.step)
            subprocess.run(["dd", "if=/dev/zero", f"of={disk}/filler", "bs=1M"], capture_output=True)

    with pytest.raises(UserError, match="is full"):
        Training(SaliencyTask(config, shards), path, torch.device("cpu"), fill).run()
    assert [Checkpoint.load(path).progress.step] == saved
    assert sorted(file.name for file in disk.iterdir()) == ["checkpoint", "filler"]
    (disk / "filler").unlink()
    assert Training(SaliencyTask(config, shards), path, torch.device("cpu")).run()
