"""Which stored results a command accepts."""

import shutil
from dataclasses import replace

import pytest

from cmi.files import digest, read_json, write_json
from pipelines.fingerprint import compute_fingerprint
from pipelines.provenance import PACKAGES
from pipelines.stages.train import TRAINING_MODULES, create_training_key
from pipelines.store import CacheKey, Store
from tests.support import tiny_config

STATEMENT = "\nEDITED = 1\n"
STAGE_MODULES = {
    "shard": ["pipelines.stages.shard"],
    "train": TRAINING_MODULES,
    "report": ["pipelines.stages.report"],
}


@pytest.fixture(scope="module")
def package_copies(tmp_path_factory):
    """By name, each under a parent of its own, as on a Ray cluster."""
    return {
        package.name: shutil.copytree(package, tmp_path_factory.mktemp("source") / package.name)
        for package in PACKAGES
    }


@pytest.mark.parametrize(
    ("path", "addition", "expected_stages"),
    [
        ("cmi/losses/mi.py", STATEMENT, {"train"}),
        ("cmi/models/blocks.py", STATEMENT, {"train"}),
        ("cmi/data/preprocess.py", STATEMENT, {"shard", "train"}),
        ("cmi/losses/mi.py", '\n\n# A comment.\n"""A docstring."""\n', set()),
        ("pipelines/cli/training.py", STATEMENT, set()),
        ("pipelines/report/page.py", STATEMENT, {"report"}),
        ("pipelines/report/page.html", "<hr>", {"report"}),
        ("cmi/gate.py", STATEMENT, set()),
        ("cmi/__init__.py", '\n__version__ = "9"\n', set()),
    ],
)
def test_an_edit_invalidates_the_stages_that_it_can_change(path, addition, expected_stages, package_copies):
    source = package_copies[path.partition("/")[0]].parent / path
    original = source.read_text()
    source.write_text(original + addition)
    changed_stages = {
        stage
        for stage, modules in STAGE_MODULES.items()
        if compute_fingerprint(modules, list(package_copies.values())) != compute_fingerprint(modules)
    }
    source.write_text(original)
    # The report imports the model's code, and is cheap to write again.
    assert changed_stages - ({"report"} if "train" in expected_stages else set()) == expected_stages


def read_steps(directory):
    return read_json(directory / "steps") if (directory / "steps").exists() else 0


def run_stage(root, code, stop_at=None, **policy):
    """A resumable stage whose result is the code that finished it and the step that it resumed from."""

    def work(directory):
        first_step = read_steps(directory)
        write_json(directory / "steps", stop_at or 100)
        if stop_at:
            raise KeyboardInterrupt
        return [code, first_step]

    return Store(str(root), **policy).stage("train", CacheKey("inputs", code, ["released"], read_steps), work)


def test_a_result_of_other_code_is_reported_kept_and_accepted_on_request(tmp_path, capsys):
    old = run_stage(tmp_path, "old")
    assert run_stage(tmp_path, "new", allow_stale_cache=True) == replace(old, cached=True)
    capsys.readouterr()
    new = run_stage(tmp_path, "new")
    assert (new.cached, new.result) == (False, ["new", 0])
    assert "add --allow-stale-cache" in capsys.readouterr().err
    assert run_stage(tmp_path, "new", allow_stale_cache=True) == replace(new, cached=True)
    assert run_stage(tmp_path, "old") == replace(old, cached=True)
    assert capsys.readouterr().err == ""


def test_the_most_advanced_checkpoint_of_other_code_is_resumed_on_request_and_stays_stale(tmp_path, capsys):
    for code, step in (("old", 90), ("new", 5)):
        with pytest.raises(KeyboardInterrupt):
            run_stage(tmp_path, code, stop_at=step)
    assert "holds 90 steps" in capsys.readouterr().err
    assert run_stage(tmp_path, "new", allow_stale_cache=True).result == ["new", 90]
    assert run_stage(tmp_path, "new").result == ["new", 5]


def test_no_cache_ignores_results_and_deletes_none(tmp_path):
    first, second = run_stage(tmp_path, "code"), run_stage(tmp_path, "code", no_cache=True)
    assert (second.cached, second.result, read_steps(first.folder)) == (False, ["code", 0], 100)
    assert first.folder != second.folder == run_stage(tmp_path, "code").folder


def test_a_directory_without_an_index_counts_as_other_code(tmp_path):
    write_json(tmp_path / "train" / digest("released")[:20] / "steps", 40)
    assert run_stage(tmp_path, "new", allow_stale_cache=True).result == ["new", 40]
    assert run_stage(tmp_path, "new").result == ["new", 0]


def test_how_a_step_is_executed_is_outside_the_key(shards):
    key = create_training_key(tiny_config(), shards)
    assert create_training_key(tiny_config("train.compile=true", "train.cuda_graph=false"), shards) == key
    assert create_training_key(tiny_config("train.lr=0.5"), shards).inputs != key.inputs
    released_settings = tiny_config("data.duplicates=drop").of_the_model()
    del released_settings["train"]["log_every"], released_settings["train"]["checkpoint_minutes"]
    assert key.inputs | {"config": released_settings} in key.released_inputs
