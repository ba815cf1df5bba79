"""Finds RGB-NIR pairs: in PittsStereo's layout, or in plain folders."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from cmi.config.data import FolderRole, Role
from cmi.data import names, places
from cmi.data.folders import Parts, is_image
from cmi.data.images import naming, read_file
from cmi.data.layout import Layout, Sample, SampleSet
from cmi.data.names import Split
from cmi.data.problems import Problem, ambiguous
from cmi.remote import AnyPath

PAIR: tuple[Role, ...] = ("rgb", "nir")
PITTS_TEST = ("20170222_0951", "20170222_1423", "20170223_1639", "20170224_0742")
_COLLECTION = re.compile(r"\d{8}_\d{4}")
# In this order, so that `left_disparity` is no photo.
_WORDS = {
    "material": "materials?",
    "keypoints": "keypoints?",
    "disparity": "disp|disparity|disparities",
    "nir": "nir|nirresize|right",
    "rgb": "rgb|rgbresize|left",
}
_SUFFIXES = {"material": (".npz",), "keypoints": (".txt",), "disparity": (".npy", ".tif", ".tiff")}
_MARK = re.compile(rf"[_\-. ]*(?<![a-z])(?:{'|'.join(_WORDS.values())})(?![a-z])[_\-. ]*", re.IGNORECASE)
_LISTS = "lists"


def discover_pairs(
    root: AnyPath,
    listing: Sequence[tuple[Parts, list[str]]],
    by_hand: Mapping[Parts, FolderRole],
    testing: bool,
    splits: Collection[Split],
) -> Layout:
    """A file's role is in its folder's name or its own. Files pair by their path without that word."""
    problems: list[Problem] = []
    found: dict[Parts, dict[str, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    cameras: dict[tuple[str, str], tuple[float, ...]] = {}
    for parts, files in listing:
        if any(by_hand.get(parts[:end]) == "ignore" for end in range(len(parts) + 1)):
            continue
        for file in files:
            path = "/".join((*parts, file))
            if parts[-1:] == (_LISTS,) and file.endswith(".txt"):
                cameras |= _read_list(root, path, problems)
            elif located := _locate(parts, file, by_hand.get(parts)):
                place, name, role = located
                if (earlier := found[place][name].setdefault(role, path)) != path:
                    problems.append(ambiguous(name, (earlier, path)))
            elif is_image(file):
                problems.append(Problem(path, "unused", "is of neither view. Name its role with --role."))

    split_of = places.resolve_splits(places.find_stated_splits(found, testing, problems), testing)
    for place in found:
        if place and _COLLECTION.fullmatch(place[-1]) and not places.stated_split(place):
            split_of[place] = "test" if place[-1] in PITTS_TEST else "train"
        elif split_of[place] == "unlabelled":  # As every training pair is.
            split_of[place] = "train"
    set_names = places.set_names(split_of, root)
    sets: dict[tuple[str, Split], list[Sample]] = defaultdict(list)
    listed = {collection for collection, _ in cameras}
    for place, samples in sorted(found.items()):
        if split_of[place] not in splits:
            continue
        collection = place[-1] if place else root.name
        # The published figures pool the four test collections.
        pooled = bool(_COLLECTION.fullmatch(collection))
        for name, paths in sorted(samples.items()):
            path, camera = min(paths.values()), cameras.get((collection, name), ())
            if collection in listed and not camera:
                problems.append(Problem(path, "unused", f"is in no file of {_LISTS}/, so it is left out."))
                continue
            for role in set(PAIR) - set(paths):
                problems.append(
                    Problem(path, "missing", f"has no {role.upper()} view. Add it or remove the pair.")
                )
            set_name = f"PittsStereo-{split_of[place]}" if pooled else set_names[place]
            sample = Sample.of(f"{collection}/{name}" if pooled else name, paths, camera)
            sets[set_name, split_of[place]].append(sample)
    if not sets:
        problems.append(places.no_set(root, splits, "directories such as rgb and nir, or left and right"))
    return Layout(root, [SampleSet(*key, samples, PAIR) for key, samples in sets.items()], problems, PAIR)


def _role(name: str) -> str | None:
    said = re.findall("[a-z]+", name.lower())
    found = [role for role, known in _WORDS.items() if any(re.fullmatch(known, word) for word in said)]
    return found[0] if found and found != ["nir", "rgb"] else None  # `rgb_nir` names a set.


def _locate(parts: Parts, file: str, given: str | None) -> tuple[Parts, str, str] | None:
    """The place of a file's set, its pair's name and its role."""
    stem, of_folder = names.sample_name(file), given or (_role(parts[-1]) if parts else None)
    role = of_folder or _role(stem)
    if role is None or not (
        is_image(file) if role in PAIR else file.lower().endswith(_SUFFIXES.get(role, ()))
    ):
        return None
    name = _MARK.sub("_", stem).strip("_")
    if of_folder:
        return (*parts[:-1], *filter(None, [names.folder_split(parts[-1])])), name or stem, role
    # A folder for each pair holds files that are named by their role alone.
    return (
        (parts, name or "pair", role) if name or not parts else (parts[:-1], names.readable(parts[-1]), role)
    )


def _read_list(root: AnyPath, path: str, problems: list[Problem]) -> dict[tuple[str, str], tuple[float, ...]]:
    """By collection and key: the two exposure times, and the red and blue gains if the line has them."""
    with naming(path):
        lines = read_file(root / path).decode("utf-8-sig", "replace").splitlines()
    cameras = {}
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            collection, key, *rest = line.split()
            values = tuple(map(float, rest))
            if len(values) not in (2, 4) or not all(0 < value < math.inf for value in values):
                raise ValueError
        except ValueError:
            message = f"needs, on line {number}: collection, key, two positive exposures and maybe two gains."
            problems.append(Problem(path, "unreadable", message))
            break
        cameras[collection, key] = (*values, 1.0, 1.0)[:4]
    return cameras
