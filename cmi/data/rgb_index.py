"""Finds the RGB images to which an entry of a split list or a COCO file refers."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from cmi.data import names, places
from cmi.data.candidates import Candidates
from cmi.data.folders import Parts, find_common_parts, is_annotation, is_depth_file, is_image
from cmi.data.names import Split
from cmi.data.pairing import select_best_sources

_AFFIXES = (*names.affixes("rgb"), *names.affixes("mask"), *names.affixes("depth"))


class RgbFile(NamedTuple):
    place: Parts
    path: str
    name_depth: int
    """The number of path components that identify the image within its set."""


class RgbIndex:
    """Entries come from other machines and tools, so the longest common end of the path decides."""

    def __init__(self, candidates: Candidates, testing: bool) -> None:
        self._stated_splits = places.find_stated_splits(candidates, testing, [])
        self._candidates = candidates
        self._cache: dict[tuple[object, ...], list[RgbFile]] = {}

    def find_images(self, entry: str, origin: Parts, split: Split | None) -> list[RgbFile]:
        """The best matches of `entry`, which is in a file of `split` in the directory `origin`."""
        entry = names.readable(entry).replace("\\", "/")
        if is_depth_file(entry) or is_annotation(entry):
            entry = entry.rpartition(".")[0]
        *directories, stem = [part for part in entry.split("/") if part not in ("", ".", "..")][-32:] or [""]
        for is_exact in (True, False):
            index = self._by_path if is_exact else self._by_normalized_path
            stems = [stem] if is_exact else names.get_normalized_keys(stem, _AFFIXES)
            for key in _join_suffixes(
                directories if is_exact else list(map(str.casefold, directories)), stems
            ):
                if key not in index:
                    continue
                # Without its directory, clip2/0001 would match clip1/0001.
                is_truncated = key.count("/") < len(directories)
                cache_key = (is_exact, key, is_truncated, origin, split)
                if cache_key not in self._cache:
                    files = [
                        one for one in index[key] if not is_truncated or key.count("/") + 1 >= one.name_depth
                    ]
                    self._cache[cache_key] = self._select_best(files, origin, split)
                if self._cache[cache_key]:
                    return self._cache[cache_key]
        return []

    def find_directory(self, entry: str, origin: Parts, split: Split | None) -> list[RgbFile]:
        """The images below the directory that `entry` names, such as a clip or a sample's directory."""
        name = names.readable(entry).replace("\\", "/").rstrip("/").rpartition("/")[2]
        files = self._by_directory.get(names.get_normalized_keys(name, _AFFIXES)[0], [])
        return self._select_best(files, origin, split)

    def _select_best(self, files: list[RgbFile], origin: Parts, split: Split | None) -> list[RgbFile]:
        def rank_file(file: RgbFile) -> tuple[int, ...]:
            stated = self._stated_splits.get(file.place)
            shared_depth = len(find_common_parts([origin, file.path.split("/")]))
            role_count = len(self._candidates[file.place])
            return shared_depth, stated == split, stated is None, stated == "train", role_count > 1

        if len(files) < 2:
            return files
        ranks = list(map(rank_file, files))
        best = max(ranks)
        return [file for file, rank in zip(files, ranks, strict=True) if rank == best]

    @cached_property
    def _files(self) -> list[RgbFile]:
        return [
            RgbFile(place, source.path(file), file.count("/") + 1)
            for place, sources in self._candidates.items()
            for source in select_best_sources(sources.get("rgb", []), "rgb")
            for file in filter(is_image, source.files)
        ]

    @cached_property
    def _by_path(self) -> dict[str, list[RgbFile]]:
        index = defaultdict(list)
        for file in self._files:
            *directories, stem = names.sample_name(file.path).split("/")
            # An entry may omit the role's directory, as clip/0001 does for clip/RGB/0001.jpg.
            without_roles = [name for name in directories if not names.folder_role(name)]
            for key in {*_join_suffixes(directories, [stem]), *_join_suffixes(without_roles, [stem])}:
                index[key].append(file)
        return index

    @cached_property
    def _by_normalized_path(self) -> dict[str, list[RgbFile]]:
        index = defaultdict(list)
        for file in self._files:
            *directories, stem = names.sample_name(file.path).casefold().split("/")
            for key in set(_join_suffixes(directories, names.get_normalized_keys(stem, _AFFIXES))):
                index[key].append(file)
        return index

    @cached_property
    def _by_directory(self) -> dict[str, list[RgbFile]]:
        by_name = defaultdict(list)
        for file in self._files:
            for name in set(file.path.split("/")[:-1]):
                by_name[name].append(file)
        index: dict[str, list[RgbFile]] = defaultdict(list)
        for name, files in by_name.items():
            if not names.is_plain(name) or any(
                map(str.isdigit, name)
            ):  # A header such as `image` is not one.
                index[names.get_normalized_keys(names.readable(name), _AFFIXES)[0]] += files
        return index


def is_ambiguous(matches: list[RgbFile]) -> bool:
    """Whether `matches` are several images, and not one image in several formats or sets."""
    return len({match.path.rpartition(".")[0] for match in matches[:10]}) > 1


def _join_suffixes(directories: list[str], stems: list[str]) -> Iterator[str]:
    """Every end of the path, longest first."""
    for start in range(len(directories) + 1):
        for stem in stems:
            yield "/".join((*directories[start:], stem))
