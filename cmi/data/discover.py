"""Finds the sets in a directory, an archive or a path list, and the roles of their files."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from cmi.config.data import FolderRole, Role
from cmi.data import places
from cmi.data.annotation_sources import add_coco_annotations, add_image_annotations, find_label_maps
from cmi.data.archives import open_archive
from cmi.data.candidates import Candidates, create_no_set_problem, find_candidates
from cmi.data.folders import (
    ARCHIVE_SUFFIXES,
    OUTPUT_MARKER,
    Listing,
    Parts,
    files_under,
    find_common_parts,
    is_dataset_file,
    is_depth_file,
    is_image,
    walk,
)
from cmi.data.images import naming
from cmi.data.layout import EXTRAS, LABELS, RGBD, Layout, SampleSet
from cmi.data.list_files import Row, read_rows
from cmi.data.names import SPLITS, Split
from cmi.data.pairing import NO_DEPTH_REMEDY, Source, Sources, pair
from cmi.data.path_lists import find_path_lists, read_listed_sets, select_samples
from cmi.data.problems import Problem, ambiguous, format_examples
from cmi.data.rgb_index import RgbIndex
from cmi.data.split_lists import SplitList, Subset, divide_sets, find_list_files, read_split_lists
from cmi.depth.layout import discover_pairs
from cmi.errors import UserError
from cmi.remote import AnyPath


@dataclass(frozen=True)
class _Request:
    """The sets and roles that the caller asks for."""

    testing: bool
    splits: Collection[Split]
    needed: tuple[Role, ...]
    optional: tuple[Role, ...]

    @property
    def inputs(self) -> tuple[Role, ...]:
        return tuple(role for role in self.needed if role not in LABELS)

    @property
    def needs_labels(self) -> bool:
        return self.inputs != self.needed

    def select_roles(
        self, split: Split, available: Collection[str], validates_on_masks: bool
    ) -> tuple[tuple[Role, ...], tuple[Role, ...]]:
        """The roles that each sample of a set must have, and the extras that it may have."""
        roles = self.needed
        is_scored = split == "test" or (split == "validation" and validates_on_masks)
        if split == "unlabelled":
            roles = self.inputs
        elif self.needs_labels and "mask" not in roles and not self.testing and is_scored:
            roles = (*self.inputs, "mask")
        if "depth" not in available and "left" in available:
            roles = tuple("left" if role == "depth" else role for role in roles)
        roles += tuple(role for role in self.optional if role in available and role not in roles)
        # Instances, ranks and people's masks give the full mask away, so a weak run leaves them too.
        return roles, EXTRAS if "mask" in roles else ()


def discover(
    root: AnyPath,
    roles: Mapping[str, FolderRole] | None = None,
    *,
    testing: bool = False,
    splits: Collection[Split] = SPLITS,
    roles_needed: tuple[Role, ...] = RGBD,
    optional: tuple[Role, ...] = (),
) -> Layout:
    """The sets of some splits under `root`. With `testing`, only those to score a model on.

    A set has the `optional` roles if it has a folder for them. One that lacks the depth maps that are
    needed may have left views instead, from which they can be made.
    """
    request = _Request(testing, ["test"] if testing else splits, roles_needed, optional)
    if isinstance(root, Path):
        root = root.expanduser().resolve()
    if is_dataset_file(root.name) and (root.is_file() if isinstance(root, Path) else root.exists()):
        if not root.name.lower().endswith(ARCHIVE_SUFFIXES):
            return _discover_in_list_file(root, request)
        root = open_archive(root)
    problems: list[Problem] = []
    listing, by_hand = _list_files(root, roles or {}, problems)
    label_maps = find_label_maps(root, listing, problems) if request.needs_labels else ()
    if not by_hand and (tables := find_path_lists(root, listing, roles_needed, problems)):
        layout = _discover_in_lists(root, tables, request)
    elif "nir" in roles_needed:
        layout = _discover_pairs(root, listing, by_hand, request)
    else:
        layout = _discover_by_names(root, listing, by_hand, request)
        if "depth" in roles_needed and any(problem.fatal for problem in layout.problems):
            with_views = _discover_by_names(root, listing, by_hand, request, "left")
            layout = with_views if with_views.awaiting_depth else layout
    return replace(layout, problems=list(dict.fromkeys(problems + layout.problems)), label_maps=label_maps)


def pair_folders(folders: Mapping[Role, Path]) -> Layout:
    """One set from a folder for each role, wherever those lie."""
    problems: list[Problem] = []
    sources = {
        role: [Source(folder.resolve().parts[1:], True, files_under(folder))]
        for role, folder in folders.items()
    }
    found = SampleSet("images", "test", pair((), sources, tuple(folders), problems), tuple(folders))
    return Layout(Path("/"), [found], problems, found.roles)


def _list_files(
    root: AnyPath, roles: Mapping[str, FolderRole], problems: list[Problem]
) -> tuple[Listing, dict[Parts, FolderRole]]:
    """The files that are not ignored, and the roles that the user gave, by directory."""
    given = {folder.strip("/"): role for folder, role in roles.items()}
    seen = set()

    def get_role(parts: Parts) -> FolderRole | None:
        keys = [key for key in ("/".join(parts), *parts[-1:]) if key in given] if given else []
        seen.update(keys)
        return given[keys[0]] if keys else None

    outputs: list[Parts] = []
    listing, by_hand = [], {}
    for parts, files in walk(root, outputs, lambda parts: bool(get_role(parts))):
        role = get_role(parts)
        if any(get_role(parts[:end]) == "ignore" for end in range(1, len(parts) + 1)):
            continue
        if role:
            by_hand[parts] = role
        if "ignore" in given.values():
            files = [file for file in files if get_role((*parts, file)) != "ignore"]
        listing.append((parts, files))
        message = (
            "is an archive inside the data directory, and is skipped. Give it as the data, or extract it."
        )
        archives = (file for file in files if file.lower().endswith(ARCHIVE_SUFFIXES))
        problems += [Problem("/".join((*parts, file)), "unused", message) for file in archives]
    if unseen := given.keys() - seen:
        raise UserError(f"{root} has no folder {', '.join(sorted(unseen))}. Correct --role or data.roles.")
    message = f"is skipped, since cmi wrote it. To use it as data, delete its {OUTPUT_MARKER} file."
    problems += [Problem("/".join(parts), "unused", message) for parts in outputs]
    return listing, by_hand


def _discover_in_list_file(path: AnyPath, request: _Request) -> Layout:
    with naming(str(path)):
        rows = read_rows(path)
    if not any("rgb" in row.cells for row in rows):
        raise UserError(f"{path} has no column of RGB paths. Name its columns rgb, depth, mask and split.")
    layout = _discover_in_lists(path.parent, {path.name: rows}, request)
    if not request.needs_labels:
        return layout
    listing = [next(walk(path.parent))]
    return replace(layout, label_maps=find_label_maps(path.parent, listing, layout.problems))


def _discover_in_lists(root: AnyPath, tables: Mapping[str, list[Row]], request: _Request) -> Layout:
    problems: list[Problem] = []
    listed = read_listed_sets(root, tables, problems)
    split_of = places.resolve_splits({place: one.split for place, one in listed.items()}, request.testing)
    set_names = places.set_names(split_of, root)
    validates_on_masks = all("mask" in listed[one].roles for one in listed if split_of[one] == "validation")
    found = []
    for place, one in sorted(listed.items()):
        if (split := split_of[place]) in request.splits:
            roles, extras = request.select_roles(split, one.roles, validates_on_masks)
            found.append(
                SampleSet(set_names[place], split, select_samples(one, roles, extras, problems), roles)
            )
    if not found:
        kind = " or ".join(request.splits)
        problems.append(Problem(" and ".join(tables), "missing", f"has no rows whose split is {kind}."))
    return Layout(root, found, problems, request.needed)


def _discover_pairs(
    root: AnyPath, listing: Listing, by_hand: Mapping[Parts, FolderRole], request: _Request
) -> Layout:
    """RGB-NIR pairs, divided by the split lists if there are any."""
    layout = discover_pairs(root, listing, by_hand, request.testing, request.splits)
    if not any(find_list_files(listing)):
        return layout
    whole = discover_pairs(root, listing, by_hand, False, SPLITS)
    by_place: dict[Parts, SampleSet] = {(one.name,): one for one in whole.sets}
    images = {place: [sample.rgb for sample in one.samples if sample.rgb] for place, one in by_place.items()}
    sets: Candidates = {}
    for place, paths in images.items():
        directory = find_common_parts(path.split("/")[:-1] for path in paths)
        sets[place] = {
            "rgb": [Source(directory, files=[path.split("/", len(directory))[-1] for path in paths])]
        }
    split_lists = read_split_lists(root, listing, RgbIndex(sets, False), whole.problems)
    if not split_lists:
        return layout
    stated = {place: one.split for place, one in by_place.items()}
    divided = divide_sets(split_lists, stated, images, whole.problems)
    found = [one for place, one in by_place.items() if place not in divided]
    for subsets in divided.values():
        for place, split, members in subsets:
            one = by_place[place]
            name = one.name if split == one.split else f"{one.name}-{split}"
            found.append(
                SampleSet(name, split, [s for s in one.samples if s.rgb in (members or ())], one.roles)
            )
    found = [one for one in found if one.split in request.splits]
    return (
        replace(whole, sets=found)
        if found
        else replace(layout, sets=[], problems=[places.no_set(root, request.splits, "its own split list")])
    )


def _discover_by_names(
    root: AnyPath, listing: Listing, by_hand: Mapping[Parts, FolderRole], request: _Request, *also: Role
) -> Layout:
    problems: list[Problem] = []
    candidates = find_candidates(
        listing, by_hand, request.needed, (*request.needed, *request.optional, *also), problems
    )
    # Prediction needs neither labels nor splits, and a dataset of images alone has no files that state them.
    reads_text = (request.needs_labels or request.optional) and any(
        not all(map(is_image, files)) for _, files in listing
    )
    split_lists = []
    if reads_text:
        add_image_annotations(root, listing, candidates, "polygon" in request.needed)
        split_lists += add_coco_annotations(
            root, listing, candidates, RgbIndex(candidates, request.testing), problems
        )
    sets = _select_sets(candidates, request, problems)
    if reads_text:
        split_lists += read_split_lists(root, listing, RgbIndex(sets, request.testing), problems)
    subsets = _assign_splits(sets, split_lists, request, problems)
    set_names = places.set_names({key: subset.split for key, subset in subsets.items()}, root)
    groups = {path: group for split_list in split_lists for path, group in split_list.groups.items()}
    validates_on_masks = all(
        any(not (source.is_vector and "polygon" in request.needed) for source in sets[place].get("mask", ()))
        for place, split, _ in subsets.values()
        if split == "validation"
    )
    found = []
    for key, (place, split, members) in sorted(subsets.items()):
        if split in request.splits:
            roles, extras = request.select_roles(split, sets[place], validates_on_masks)
            samples = pair(place, sets[place], roles, problems, extras, members)
            if groups:
                samples = [one._replace(group=groups.get(str(one.rgb), one.group)) for one in samples]
            found.append(SampleSet(set_names[key], split, samples, roles))
    _check_shared_sources(sets, found, len(found) == len(subsets), problems)
    if not found:
        problem = places.no_set(root, request.splits, "directories such as RGB, depth and GT")
        roles_found = {role for sources in candidates.values() for role in sources}
        if "depth" in request.needed and "rgb" in roles_found and "depth" not in roles_found:
            problem = replace(problem, message=f"{problem.message} It has no depth maps. {NO_DEPTH_REMEDY}")
        problems.append(problem)
    return Layout(root, found, problems, request.needed)


def _select_sets(candidates: Candidates, request: _Request, problems: list[Problem]) -> Candidates:
    def is_set(place: Parts, sources: Sources) -> bool:
        # Files of a single role make no set, unless RGB images are all that is needed.
        return len(sources) > 1 or tuple(sources) == (
            request.inputs if places.is_unlabelled(place) else request.needed
        )

    sets = {}
    for place, sources in candidates.items():
        is_held_out = places.is_unlabelled(place) and places.stated_split(place) != "unlabelled"
        if is_held_out and request.needs_labels and "mask" not in sources:
            message = "is skipped: it is held out from training, and has no masks to score against."
            problems.append(Problem("/".join(place), "unused", message))
        elif is_set(place, sources):
            sets[place] = sources
        else:
            problems += [
                create_no_set_problem(source.path())
                for same_role in sources.values()
                for source in same_role
                if any(map(is_depth_file, source.files))
            ]
    return sets


def _assign_splits(
    sets: Candidates, split_lists: list[SplitList], request: _Request, problems: list[Problem]
) -> dict[Parts, Subset]:
    """Each set or part of one, by the place that names it."""
    stated = places.find_stated_splits(sets, request.testing, problems)
    images = {
        place: [rgb.path(file) for rgb in sources.get("rgb", ()) for file in filter(is_image, rgb.files)]
        for place, sources in (sets.items() if split_lists else ())
    }
    divided = divide_sets(split_lists, stated, images, problems)
    subsets = {}
    for place, own in divided.items():
        for subset in own:
            key = place if len(own) == 1 or subset.split == stated[place] else (*place, subset.split)
            subsets[(*place, f"{subset.split}-list") if key != place and key in sets else key] = subset
    stated = {place: split for place, split in stated.items() if place not in divided}
    split_of = places.resolve_splits(
        stated | {key: one.split for key, one in subsets.items()}, request.testing
    )
    return subsets | {place: Subset(place, split_of[place], None) for place in stated}


def _check_shared_sources(
    sets: Candidates, found: list[SampleSet], has_all_sets: bool, problems: list[Problem]
) -> None:
    """A file of a directory that several sets share must belong to one sample."""
    shared = {
        (role, source.path()): source
        for sources in sets.values()
        for role, (source, *others) in sources.items()
        if source.is_shared and not others and any(role in one.roles for one in found)
    }
    owners = defaultdict(list)
    for one in found if shared else ():
        for sample in one.samples:
            for path in sample.files.values():
                owners[path].append(f"{one.name}/{sample.name}")
    for source in shared.values():
        paths = [source.path(file) for file in source.files]
        problems += [ambiguous(path, owners[path]) for path in paths if len(owners[path]) > 1]
        if has_all_sets and (unused := [path for path in paths if not owners[path]]):
            message = f"has {len(unused):,} files of no sample, which are skipped: {format_examples(unused)}."
            problems.append(Problem(source.path(), "unused", message))
