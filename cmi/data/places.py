"""A set's split and name, from its place in the data folder."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from cmi.data import names
from cmi.data.folders import Parts, find_common_parts
from cmi.data.names import Split
from cmi.data.problems import Problem
from cmi.remote import AnyPath

_PRECEDENCE: tuple[Split, ...] = ("test", "validation", "unlabelled", "train")


def no_set(root: AnyPath, splits: Collection[Split], example: str) -> Problem:
    kind = "test " if "train" not in splits else "training " if "test" not in splits else ""
    message = f"holds no {kind}set. A set has {example}; give other directories a role with --role DIR=ROLE."
    return Problem(str(root), "missing", message)


def stated_split(place: Parts) -> Split | None:
    """The most held-out split in `place`, so that nothing below `test` is ever trained on."""
    found = {split for name in place for split in names.find_splits(name)}
    return next((split for split in _PRECEDENCE if split in found), None)


def is_unlabelled(place: Parts) -> bool:
    return any("unlabelled" in names.find_splits(name) for name in place)


def find_stated_splits(
    places: Collection[Parts], testing: bool, problems: list[Problem]
) -> dict[Parts, Split | None]:
    """Like `stated_split`, ignoring split words that the other places show to mean something else."""
    wrapper_depth = _count_wrapper_levels(places)
    all_names = {name for place in places for name in place[wrapper_depth:] if names.folder_split(name)}
    splits_by_subject = defaultdict(set)
    for name in all_names:
        splits_by_subject[tuple(names.find_other_words(name))].add(names.folder_split(name))
    doubtful = {
        name
        for name in all_names
        if _is_doubtful(name) and len(splits_by_subject[tuple(names.find_other_words(name))]) == 1
    }

    def get_split(place: Parts, ignored: Collection[str]) -> Split | None:
        return stated_split(tuple(name for name in place[wrapper_depth:] if name not in ignored))

    if not any(get_split(place, doubtful) == "train" for place in places):
        # No other directory can be the training set.
        doubtful = {
            name
            for name in doubtful
            if names.folder_split(name) != "train" or (testing and not names.ends_with_split(name))
        }
    stated = {place: get_split(place, doubtful) for place in places}
    for place, split in stated.items():
        if split is None and (word := get_split(place, ())) and not testing:
            message = (
                f"is not a {word} set, since its name has other words. To make it one, move it into {word}/."
            )
            problems.append(Problem("/".join(place), "suspect", message))
    return stated


def resolve_splits(stated: Mapping[Parts, Split | None], testing: bool) -> dict[Parts, Split]:
    """A set that states no split is a test set, unless it is the only one that could be trained on."""
    unstated = [place for place, split in stated.items() if not split]
    if not testing and len(unstated) == 1 and "train" not in stated.values():
        stated = {
            **stated,
            unstated[0]: "test" if unstated[0][-1:] in [("COME-E",), ("COME-H",)] else "train",
        }
    return {place: split or "test" for place, split in stated.items()}


def _is_doubtful(name: str) -> bool:
    """Whether the split word may be part of a subject, as in `train_station`, unlike `DUTS-TR`."""
    split = names.folder_split(name)
    if split not in ("train", "validation") or not (others := names.find_other_words(name)):
        return False
    has_acronym = any(len(word) > 1 and word.upper() in name for word in others)
    if names.ends_with_split(name):
        return split == "train" and not has_acronym
    return not has_acronym or name.isupper()


def _count_wrapper_levels(places: Collection[Parts]) -> int:
    """The depth of a directory such as `test_data` that holds the whole dataset, its test set included."""
    depth = 0
    for level, name in enumerate(find_common_parts(places)):
        if names.folder_split(name) == "test" and name.lower() != "test":
            inner = {names.folder_split(inner) for place in places for inner in place[level + 1 :]}
            is_subject = names.find_other_words(name) and not names.ends_with_split(name)
            if "train" in inner and ("test" in inner or (is_subject and "validation" in inner)):
                depth = level + 1
    return depth


def set_names(splits: dict[Parts, Split], root: AnyPath) -> dict[Parts, str]:
    short = {
        place: place[-1] if place else "train" if split == "train" else root.name
        for place, split in splits.items()
    }
    counts = Counter(short.values())
    return {
        place: names.readable(name if counts[name] == 1 else "/".join(place) or ".")
        for place, name in short.items()
    }
