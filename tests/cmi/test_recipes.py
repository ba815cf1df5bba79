from pathlib import Path

import pytest
import yaml

from cmi.config import Config
from cmi.errors import UserError
from cmi.recipes import BUILT_IN, config_fields, load_config


def nest_aliases(template):
    levels = (f"a{i}: &a{i} " + template.format(", ".join([f"*a{i - 1}"] * 9)) for i in range(1, 30))
    return "\n".join(["a0: &a0 {x: 1}", *levels])


def test_a_plain_alias_is_allowed(tmp_path):
    (tmp_path / "mine.yaml").write_text("tasks:\n  scribble: &weak {seed: 5}\n  polygon: *weak\n")
    assert load_config(str(tmp_path / "mine.yaml"), ["task=polygon"]).seed == 5


def test_the_paper_recipe_is_the_papers():
    config = load_config("paper")
    assert config == Config()
    assert (config.data.size, config.model.channels, config.model.latent_dim) == (352, 32, 6)
    assert (config.train.batch_size, config.train.lr, config.train.epochs) == (5, 5e-5, 100)
    assert (config.loss.mi_weight, config.loss.output_weights) == (0.1, (1, 0.8, 0.6, 0.4))


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_saved_config_is_a_recipe(name, tmp_path):
    config = load_config(name, ["data.roles={a.b: depth}"])
    (tmp_path / "saved.yaml").write_text(yaml.safe_dump(config.model_dump(mode="json")))
    assert load_config(str(tmp_path / "saved.yaml")) == config


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_extends_a_recipe_and_settings_win(encoding, tmp_path):
    text = "extends: quick\r\nseed: 3\r\nloss:\r\ntrain:\r\n  lr: 1e-4\r\n  compile: off\r\n"
    (tmp_path / "mine.yaml").write_bytes(text.encode(encoding))
    config = load_config(str(tmp_path / "mine.yaml"), ["seed=4"])
    assert config == load_config("quick", ["seed=4", "train.lr=0.0001", "train.compile=false"])


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.epoch=3", "Did you mean train.epochs"),
        ("lr=3", "Did you mean train.lr"),
        ("train.epochs", "KEY=VALUE"),
        ("train.epochs=0", "train.epochs: .* greater than or equal to 1"),
        ("train.lr=.nan", "train.lr"),
        ("train.lr=[", "not valid YAML"),
        ("train.accumulation=3", "two images in each pass"),
    ],
)
def test_a_bad_setting_is_named(setting, message):
    with pytest.raises(UserError, match=message):
        load_config("paper", [setting])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  lr: 0.1\ntrain:\n  epochs: 1", "train is given twice"),
        ("train.lr: 0.1\ntrain: {lr: 0.2}", "train.lr is given twice"),
        ("tasks:\n  scribble:\n    train: {lr: 0.2}\n    train.lr: 0.1", "tasks.scribble: train.lr is given"),
        (nest_aliases("[{}]"), "nested aliases"),
        (nest_aliases("{{<<: [{}]}}"), "nested aliases"),
        ("seed: &a [*a]", "alias refers to the node that contains it"),
        ("", "holds no settings"),
        ("extends: slow", "extends must be"),
        ("extends:\nseed: 1", "extends must be"),
        ("seed: " + "[" * 5000, "not valid YAML"),
        ("#" * 100_000, "larger than"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_refused(text, message, tmp_path):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config(str(tmp_path / "bad.yaml"))


def test_the_manual_has_every_setting():
    manual = (Path(__file__).parents[2] / "docs" / "settings.md").read_text()
    for key, field in config_fields():
        assert f"| `{key}` |" in manual
        assert field.description in manual
