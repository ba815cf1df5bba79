"""What the names of folders and files say about role and split, and pairing by name."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cache, lru_cache
from typing import Any, Literal, cast, get_args

from cmi.config.data import Role

Split = Literal["unlabelled", "train", "validation", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)

# In this order, so that `depth_images` is depth and `mask_imgs` a mask.
ROLE_WORDS: dict[Role, tuple[str, ...]] = {
    "depth": ("depth", "depths", "depthmap", "depthmaps", "disparity", "disp"),
    "mask": (
        *("gt", "gts", "mask", "masks", "groundtruth", "truth"),
        *("label", "labels", "annotation", "annotations", "segmask", "segmasks"),
    ),
    "rgb": (
        *("rgb", "rgbs", "img", "imgs", "image", "images", "jpegimages"),
        *("photo", "photos", "color", "colour", "ori", "im", "ims"),
    ),
}
# These count only where the role is wanted: to a run on depth maps, `imgs_left` is a folder of photos.
SPECIAL_WORDS: dict[Role, tuple[str, ...]] = {
    "left": ("left",),
    "scribble": ("scribble", "scribbles"),
    "polygon": ("polygon", "polygons", "labelme"),
    "instances": ("instance", "instances"),
    "ranks": ("rank", "ranks", "ranking"),
    "votes": ("vote", "votes", "annotator", "annotators", "person", "rater", "raters"),
}
# These mean a mask only in a name that says nothing else, and rank below the words above.
SEGMENTATION_WORDS = ("seg", "segs", "segmentation", "segmentations", "ann", "anns", "anno")
ALIGNED_WORDS = ("aligned", "registered")
DERIVED = "derived"
VIEW_WORDS = ("left", "right", "l", "r", "rgb", "nir", "rgbresize", "nirresize")
PREDICTION_WORDS = ("pred", "prediction", "sal", "saliency")
_SPLIT_WORDS: dict[Split, tuple[str, ...]] = {
    "unlabelled": ("unlabelled", "unlabeled"),
    "train": ("train", "training", "trainset", "trainingset", "traindata", "tr"),
    "validation": ("val", "valid", "validation", "valset"),
    "test": ("test", "testing", "testset", "testingset", "testdata", "te"),
}
# COME15K labels the right view, so `imgs_right` is plain and `imgs_left` is not.
_FILLER = {"right", "ground", "map", "maps", "data", "set", "dataset", "datasets"}
_PLAIN_WORDS = _FILLER.union(*ROLE_WORDS.values(), *_SPLIT_WORDS.values())
_SPECIAL_FILLER = {DERIVED, "view", "views", "level", "json", "per"}
_SPLIT_FILLER = {
    "extra",
    "additional",
    "more",
    "new",
    "aug",
    "augmented",
    "part",
    "split",
    "for",
    "rgbd",
    "d",
}
_SUFFIX = r"(?:^|(?<=/)|[_\-. ]+|(?<=\d))(?:{})$"
_PREFIX = r"(?:^|(?<=/))(?:{})(?:[_\-. ]+|(?=\d))(?=[^/]*$)"
_INFIX = r"(?<=[_\-. ])(?:{})[_\-. ]*(?=\d[^/]*$)"
_ALIGNED_DEPTH = tuple(
    pattern
    for word in ALIGNED_WORDS
    for pattern in (f"{word}[_-]?depth(?:_to_colou?r)?", f"depth[_-]?{word}")
)
# Label Studio's prefix and Roboflow's suffix, which the user's depth files do not have.
_EXPORT_HASH = re.compile(
    r"(?:^|(?<=/))(?!(?:19|20)\d{6})[0-9a-f]{8}(?:-|__)(?=[^/]+$)|_[a-z]+\.rf\.[0-9a-f]+$"
)
_ZERO_PADDING = re.compile(r"(?<!\d)(?<!\d\.)0+(?=\d)")


def words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]{2,}s?(?![a-z])|[A-Z]?[a-z]+|[A-Z]", name)]


@lru_cache(maxsize=4096)
def folder_role(name: str) -> Role | None:
    found = {*words(name), name.lower()}
    if re.search(r"rgb[-_ ]?d(?![a-z])", name, re.IGNORECASE) and "depth" not in found:
        return None  # `RGB-D` names a data set.
    if name == "ImageSets":
        return None  # Pascal VOC's split lists.
    return next((role for role, known in ROLE_WORDS.items() if found.intersection(known)), None)


def special_role(name: str, wanted: Collection[Role]) -> Role | None:
    """The wanted role that a folder's name states, if it says nothing else. `right` holds the photos."""
    said = set(words(name))
    rest = said - _PLAIN_WORDS - _SPECIAL_FILLER
    if not rest and "right" in said and not folder_role(name):
        return "rgb"
    found = (role for role in wanted if rest and rest.issubset(SPECIAL_WORDS.get(role, ())))
    return next((role for role in found if role != "left" or folder_role(name) in ("rgb", None)), None)


def is_segmentation_directory(name: str) -> bool:
    """Whether `name` is like `seg`, or Pascal VOC's `SegmentationClass` and `SegmentationObject`."""
    rest = set(words(name)) - _PLAIN_WORDS - {"class", "object"}
    return bool(rest) and rest.issubset(SEGMENTATION_WORDS)


def is_aligned(name: str) -> bool:
    """Whether `name` states that the depth is registered to the RGB camera."""
    found = set(words(name))
    return not found.isdisjoint(ALIGNED_WORDS) and found.isdisjoint(("not", "non", "un"))


def affixes(role: Any) -> tuple[str, ...]:
    """The words that may mark a file's name as having this role."""
    if role in ROLE_WORDS:
        return (*_get_file_words(role), "right")
    return (*SPECIAL_WORDS[role], *ROLE_WORDS["rgb" if role == "left" else "mask"])


@lru_cache(maxsize=4096)
def find_splits(name: str) -> tuple[Split, ...]:
    """The split that `name` mentions, followed by `unlabelled` if it does. `train_test` mentions none."""
    said = set(words(name))
    found = [split for split, known in _SPLIT_WORDS.items() if said.intersection(known)]
    if "unlabelled" in found:
        return (*(split for split in found if split in ("validation", "test")), "unlabelled")
    return tuple(found) if len(found) == 1 else ()


def folder_split(name: str) -> Split | None:
    return next(iter(find_splits(name)), None)


def find_other_words(name: str) -> list[str]:
    """The words of `name` that are neither a role, a split nor filler: `station` in `train_station`."""
    return [word for word in words(name) if word not in _PLAIN_WORDS and word not in _SPLIT_FILLER]


def ends_with_split(name: str) -> bool:
    return any(map(folder_split, words(name)[-1:]))


def is_plain(name: str) -> bool:
    """Whether a folder's name says nothing beyond role and split, unlike `gt_edges`."""
    return _PLAIN_WORDS.issuperset(words(name))


def find_file_role(name: str, wanted: Collection[Role] = (), with_infix: bool = False) -> Role | None:
    """The role that a file's name states. A suffix outranks a prefix, which outranks an infix."""
    stem = name.rpartition(".")[0]
    for pattern in _compile_role_patterns(tuple(wanted))[: 3 if with_infix else 2]:
        if match := pattern.search(stem):
            return cast(Role, match.lastgroup)
    return None


def readable(name: str) -> str:
    """Valid Unicode in one normal form, since macOS and Linux spell accents differently."""
    if name.isascii():
        return name
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def sample_name(file: str) -> str:
    return readable(file.rpartition(".")[0])


def get_affix_keys(name: str, affixes: tuple[str, ...]) -> list[str]:
    """`name` in lower case, then also without a role affix."""
    name = name.casefold()
    suffix, prefix, _ = _compile_affix_patterns(affixes)
    bare = suffix.sub("", name)
    return [name, prefix.sub("", name) if bare == name else bare]


def get_normalized_keys(name: str, affixes: tuple[str, ...]) -> list[str]:
    """Like `get_affix_keys`, also without zero padding, an export tool's hash or a role infix."""
    keys = get_affix_keys(name, affixes)
    if (unhashed := _EXPORT_HASH.sub("", keys[0])) != keys[0]:
        keys += get_affix_keys(unhashed, affixes)
    keys.append(_compile_affix_patterns(affixes)[2].sub("", keys[0]))
    return [_ZERO_PADDING.sub("", key) for key in dict.fromkeys(keys)]


class NameIndex:
    """Finds the files that go with a name, allowing for letter case, role affixes and zero padding."""

    def __init__(self, files: Iterable[str], affixes: Iterable[str]) -> None:
        self._exact: dict[str, list[str]] = defaultdict(list)
        self._affixes = tuple(affixes)
        self._by_key_function: dict[Any, dict[str, list[str]]] = {}
        for file in files:
            self._exact[sample_name(file)].append(file)

    def find(self, name: str, affixes: Iterable[str]) -> list[str]:
        """The closest matches of `name`, which may carry one of `affixes`. Several are ambiguous."""
        if name in self._exact:
            return self._exact[name]
        affixes = tuple(affixes)
        for get_keys in (get_affix_keys, get_normalized_keys):
            if get_keys not in self._by_key_function:
                index = self._by_key_function[get_keys] = defaultdict(list)
                for own_name, files in self._exact.items():
                    for key in set(get_keys(own_name, self._affixes)):
                        index[key] += files
            for key in get_keys(name, affixes):
                if matches := self._by_key_function[get_keys].get(key):
                    return matches
        return []


def _get_file_words(role: Role) -> tuple[str, ...]:
    """Regular expressions for the role's words in a file's name."""
    additional: dict[Role, tuple[str, ...]] = {"depth": _ALIGNED_DEPTH, "mask": SEGMENTATION_WORDS[:4]}
    return (*additional.get(role, ()), *ROLE_WORDS[role])


@cache
def _compile_affix_patterns(affixes: tuple[str, ...]) -> list[re.Pattern[str]]:
    return [re.compile(pattern.format("|".join(affixes))) for pattern in (_SUFFIX, _PREFIX, _INFIX)]


@cache
def _compile_role_patterns(wanted: tuple[Role, ...]) -> list[re.Pattern[str]]:
    known = {role: SPECIAL_WORDS[role] for role in wanted if role in SPECIAL_WORDS}
    known |= {role: _get_file_words(role) for role in ROLE_WORDS}
    groups = "|".join(f"(?P<{role}>{'|'.join(own)})" for role, own in known.items())
    return [re.compile(pattern.format(groups), re.IGNORECASE) for pattern in (_SUFFIX, _PREFIX, _INFIX)]
