"""The sets and samples of a data folder."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self, get_args

from cmi.config.data import Extra, Label, Role
from cmi.data.annotations.entries import ENTRY_SEPARATOR, AnnotationEntry
from cmi.data.annotations.label_maps import LabelMap
from cmi.data.names import Split
from cmi.data.problems import Problem
from cmi.files import digest, signatures
from cmi.remote import AnyPath

RGBD: tuple[Role, ...] = ("rgb", "depth", "mask")
LABELS: tuple[Role, ...] = get_args(Label)
EXTRAS: tuple[Role, ...] = get_args(Extra)


def is_extra(role: str) -> bool:
    """Extras travel with a sample, and no training reads them. A person's mask is `votes/NAME`."""
    return role.partition("/")[0] in EXTRAS


class Sample(NamedTuple):
    """A name, and paths within the data folder. A path is None if it is unpaired or not needed."""

    name: str
    rgb: str | None
    depth: str | None
    mask: str | None
    others: tuple[tuple[str, str], ...] = ()
    """The role and path of each further file."""
    camera: tuple[float, ...] = ()
    """Of an RGB-NIR pair: the two exposure times, and the red and blue gains."""
    group: str | None = None
    """The clip or scene that a path list or the sample's subdirectory assigns it to."""

    @classmethod
    def of(
        cls, name: str, files: Mapping[str, str], camera: tuple[float, ...] = (), group: str | None = None
    ) -> Self:
        others = tuple(sorted(file for file in files.items() if file[0] not in RGBD))
        return cls(name, files.get("rgb"), files.get("depth"), files.get("mask"), others, camera, group)

    @property
    def files(self) -> dict[str, str]:
        paths = ("rgb", self.rgb), ("depth", self.depth), ("mask", self.mask), *self.others
        return {role: path for role, path in paths if path}


@dataclass(frozen=True)
class SampleSet:
    name: str
    split: Split
    samples: list[Sample]
    roles: tuple[Role, ...] = RGBD
    """Those that each sample should have."""


@dataclass(frozen=True)
class Roots:
    """Turns a sample's paths into files. One that starts with a slash is among those that cmi has made."""

    given: AnyPath
    made: AnyPath | None = None
    label_maps: tuple[LabelMap, ...] = ()

    def __truediv__(self, path: str) -> AnyPath:
        if ENTRY_SEPARATOR in path:
            container, _, entry = path.partition(ENTRY_SEPARATOR)
            return AnnotationEntry(self.given / container, entry)
        return self.made / path[1:] if self.made and path[0] == "/" else self.given / path

    def find_label_map(self, path: str) -> LabelMap | None:
        """The label map in the nearest directory above the mask or annotation at `path`."""
        enclosing = [label_map for label_map in self.label_maps if path.startswith(label_map.prefix)]
        return max(enclosing, key=lambda label_map: len(label_map.prefix), default=None)


@dataclass(frozen=True)
class Layout:
    root: AnyPath
    sets: list[SampleSet]
    problems: list[Problem]
    roles: tuple[Role, ...] = RGBD
    """Those that were asked for."""
    made: AnyPath | None = None
    """The folder of the depth maps that were made from two views."""
    label_maps: tuple[LabelMap, ...] = ()

    @property
    def roots(self) -> Roots:
        return Roots(self.root, self.made, self.label_maps)

    @property
    def awaiting_depth(self) -> list[SampleSet]:
        """The sets that have a left view in place of the depth maps that were asked for."""
        return [found for found in self.sets if "depth" in self.roles and "depth" not in found.roles]

    @property
    def samples(self) -> Iterator[Sample]:
        return (sample for found in self.sets for sample in found.samples)

    def by_name(self) -> dict[tuple[str, str], Sample]:
        return {(found.name, sample.name): sample for found in self.sets for sample in found.samples}

    def signatures(self, paths: Iterable[str]) -> Iterator[str]:
        """A made file needs only its path, as its folder is named by all that it was made from."""
        paths = list(paths)
        files = (path.partition(ENTRY_SEPARATOR)[0] for path in paths)
        # A label map changes the meaning of a mask file without changing the file.
        suffix = digest(repr(self.label_maps)) if self.label_maps else ""
        for path, signature in zip(paths, signatures(self.root, files), strict=True):
            if self.made and path[0] == "/":
                yield str(self.roots / path)
            else:
                yield signature + path.partition(ENTRY_SEPARATOR)[2] + suffix
