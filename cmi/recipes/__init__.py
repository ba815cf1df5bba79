"""Configs from named recipes, YAML files and KEY=VALUE settings."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from cmi.config import Config, Task, TaskSettings
from cmi.errors import UserError
from cmi.yaml_files import parse_yaml

BUILT_IN = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}
MAX_RECIPE_BYTES = 1 << 16
WEAK_TASKS = ("scribble", "polygon")


def config_fields(section: type[BaseModel] = Config, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every setting, by its dotted key."""
    for name, field in section.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from config_fields(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


KEYS = [key for key, _ in config_fields()]
SECTIONS = {key.partition(".")[0] for key in KEYS if "." in key}


def load_config(recipe: str, settings: Iterable[str] = ()) -> Config:
    """The config of a recipe's name or file, with KEY=VALUE settings on top."""
    values: dict[str, Any] = {}
    for setting in settings:
        key, equals, text = setting.partition("=")
        if not equals:
            raise UserError(f"--set {setting}: write KEY=VALUE, as in train.epochs=10.")
        values |= flatten({key.strip(): parse_yaml(text, f"--set {key}")})
    task = values.get("task") or _read_recipe(recipe).get("task")
    config = _validate(_read_recipe(recipe, str(task)) | values)
    if task is None:  # The data's labels may still select one.
        by_task = {name: _read_recipe(recipe, name) | values for name in WEAK_TASKS}
        config._task_settings = TaskSettings(by_task)
    return config


def with_settings(config: Config, settings: Mapping[str, Any]) -> Config:
    """`config` with `settings` on top. A task that was not set brings the recipe's values for that task."""
    by_task = config._task_settings.by_task
    if settings.get("task") in by_task:
        return _validate({**by_task[settings["task"]], **settings})
    changed = _validate(flatten(config.model_dump(mode="json", exclude_unset=True)) | dict(settings))
    if "task" not in settings:
        changed._task_settings = TaskSettings({task: {**own, **settings} for task, own in by_task.items()})
    return changed


def _validate(values: Mapping[str, Any]) -> Config:
    nested: dict[str, Any] = {}
    for key, value in values.items():
        if key not in KEYS:
            raise UserError(f"Unknown setting {key}. Did you mean {_nearest_key(key)}?")
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    try:
        return Config.model_validate(nested)
    except ValidationError as error:
        lines = [f"{'.'.join(map(str, fault['loc'][:2]))}: {fault['msg']}" for fault in error.errors()]
        raise UserError("Invalid setting " + "\n".join(lines)) from None


def flatten(nested: Mapping[str, Any], source: str = "The settings") -> dict[str, Any]:
    """Settings by dotted key. `source` names them in the error for a duplicate key."""
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        entries = {str(key): value}
        if key in SECTIONS and isinstance(value, dict | None):
            entries = {f"{key}.{name}": inner for name, inner in (value or {}).items()}
        if duplicates := entries.keys() & flat.keys():
            raise UserError(f"{source}: {min(duplicates)} is given twice, dotted and nested. Keep one.")
        flat |= entries
    return flat


def _read_recipe(recipe: str, task: str = "") -> dict[str, Any]:
    """Settings under `tasks: TASK:` apply to that task alone, on top of their file's others."""
    path = BUILT_IN.get(recipe, Path(recipe).expanduser())
    if not path.is_file():
        raise UserError(f"No recipe {recipe}. Give one of {', '.join(BUILT_IN)}, or a YAML file.")
    if path.stat().st_size > MAX_RECIPE_BYTES:
        raise UserError(f"{path} is larger than a recipe may be ({MAX_RECIPE_BYTES} bytes).")
    values = parse_yaml(path.read_bytes(), str(path))
    if not isinstance(values, dict):
        raise UserError(f"{path} holds no settings. Write lines such as 'seed: 1'.")
    by_task = values.pop("tasks", None) or {}
    if not isinstance(by_task, dict) or not all(
        name in get_args(Task) and isinstance(own, dict) for name, own in by_task.items()
    ):
        raise UserError(f"{path}: under tasks, give settings for any of {', '.join(get_args(Task))}.")
    by_task = {name: flatten(own, f"{path}, tasks.{name}") for name, own in by_task.items()}
    values = flatten(values, str(path)) | by_task.get(task, {})
    if "extends" not in values:
        return values
    base = values.pop("extends")
    if not isinstance(base, str) or base not in BUILT_IN:
        raise UserError(f"{path}: extends must be one of {', '.join(BUILT_IN)}.")
    return _read_recipe(base, task) | values


def _nearest_key(key: str) -> str:
    same_name = [known for known in KEYS if known.rpartition(".")[2] == key.rpartition(".")[2]]
    return (same_name or difflib.get_close_matches(key, KEYS, n=1, cutoff=0))[0]
