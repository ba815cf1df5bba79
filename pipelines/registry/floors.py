"""The gate's floors, kept as a tag of the registered model so that every promotion meets them."""

import json

from cmi.config.workflow import PromoteConfig
from pipelines import display
from pipelines.tracking import Tracker

_FLOORS_TAG = "cmi.promote"


def read_floors(tracker: Tracker, name: str) -> dict[str, float]:
    return json.loads(tracker.client.get_registered_model(name).tags.get(_FLOORS_TAG, "{}"))


def merge_floors(tracker: Tracker, name: str, config: PromoteConfig, dry_run: bool = False) -> PromoteConfig:
    """The stored floors with those that `config` states on top. Unless `dry_run`, they are stored so."""
    stored = read_floors(tracker, name)
    stated = config.model_dump(exclude_unset=True, exclude={"data"})
    if not dry_run and stored | stated != stored:
        tracker.client.set_registered_model_tag(name, _FLOORS_TAG, json.dumps(stored | stated))
        changes = ", ".join(
            f"promote.{key}={value:g}" + (f" (it was {stored[key]:g})" if key in stored else "")
            for key, value in stated.items()
            if stored.get(key) != value
        )
        display.note(f"Every promotion of {name} must now meet {changes}.")
    return config.model_copy(update=stored | stated)
