"""The task that a data folder's labels call for."""

from collections.abc import Collection, Iterator

from cmi.config import Config
from cmi.data.annotations.entries import ENTRY_SEPARATOR
from cmi.data.discover import discover
from cmi.data.layout import Layout, Sample
from cmi.data.names import SPLITS, Split
from cmi.recipes import WEAK_TASKS, with_settings
from cmi.remote import AnyPath


def find_data(root: AnyPath, config: Config, splits: Collection[Split] = SPLITS) -> tuple[Config, Layout]:
    """Unless a task was set, training sets with no masks and one kind of weak label make that the task."""

    def attempt(config: Config) -> tuple[Config, Layout]:
        return config, discover(root, config.data.roles, roles_needed=config.roles_needed, splits=splits)

    as_set = attempt(config)
    masks = (sample.mask for sample in _training(as_set[1]) if sample.mask)
    if "task" in config.model_fields_set or not all(map(_is_labelme, masks)):
        return as_set
    weak = {task: attempt(with_settings(config, {"task": task})) for task in WEAK_TASKS}
    fitting = [found for task, found in weak.items() if any(task in one.files for one in _training(found[1]))]
    return fitting[0] if len(fitting) == 1 else as_set


def _is_labelme(path: str) -> bool:
    return path.lower().endswith(".json") and ENTRY_SEPARATOR not in path


def _training(layout: Layout) -> Iterator[Sample]:
    return (sample for found in layout.sets if found.split == "train" for sample in found.samples)
