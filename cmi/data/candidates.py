"""Groups the files of a listing into candidate sets, by the roles that their paths state."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

from cmi.config.data import FolderRole, Role
from cmi.data import names, places
from cmi.data.folders import Listing, Parts, is_annotation, is_array, is_depth_file, is_image
from cmi.data.layout import EXTRAS, LABELS
from cmi.data.pairing import Source, Sources
from cmi.data.problems import Problem, format_examples

Candidates = dict[Parts, Sources]
"""Sources by the place of their set, which is their path less the role."""

# Fewer single-sample sets than this are separate sets, and not one directory per sample.
_MIN_SAMPLE_DIRECTORIES = 4
_LABELME_BITMAP = re.compile(r"(.*)_mask_\d+\.png")


def find_candidates(
    listing: Listing,
    by_hand: Mapping[Parts, FolderRole],
    needed: Collection[Role],
    wanted: Collection[Role],
    problems: list[Problem],
) -> Candidates:
    """`wanted` has the `needed` roles and those that a set may have in addition."""
    listing = _drop_labelme_bitmaps(listing)
    candidates, contents, loose = _group_role_directories(listing, by_hand, wanted)
    loose_directories = {parts for parts, files in loose if any(map(is_image, files))}
    for place, sources in list(candidates.items()):
        # A role directory with no siblings, such as a lone `images`, may be a plain directory after all.
        if len(sources) == 1 and (
            (tuple(needed) == ("rgb",) and place not in loose_directories)
            or any(_has_several_roles(files, wanted) for _, files in contents[place])
        ):
            del candidates[place]
            loose += contents[place]
    _merge_single_sample_sets(candidates)
    _add_loose_directories(candidates, loose, wanted, problems)
    _share_parent_sources(candidates, needed, problems)
    for sources in candidates.values():
        _supply_missing_roles(sources, wanted)
    return candidates


def create_no_set_problem(path: str) -> Problem:
    return Problem(path, "unused", "belongs to no set, and is skipped. To use it, name its role with --role.")


def _drop_labelme_bitmaps(listing: Listing) -> Listing:
    """CVAT saves each mask shape of NAME.xml as NAME_mask_N.png, which is part of that annotation."""
    stems = {(*parts, file[:-4]) for parts, files in listing for file in files if file.endswith(".xml")}

    def is_bitmap(parts: Parts, file: str) -> bool:
        match = _LABELME_BITMAP.fullmatch(file)
        return bool(match and (*(parts[:-1] if parts[-1:] == ("Masks",) else parts), match[1]) in stems)

    if not stems:
        return listing
    return [(parts, [file for file in files if not is_bitmap(parts, file)]) for parts, files in listing]


def _group_role_directories(
    listing: Listing, by_hand: Mapping[Parts, FolderRole], wanted: Collection[Role]
) -> tuple[Candidates, dict[Parts, Listing], Listing]:
    """The candidates, the directories that make up each, and the directories that have no role."""
    children = defaultdict(list)
    for parts, _ in listing:
        if parts:
            children[parts[:-1]].append(parts[-1])
    role_parents = {parent for parent, own in children.items() if any(map(names.folder_role, own))}
    has_train_directory = any(
        any(map(_is_plain_train, parent)) and not any(map(names.folder_role, parent))
        for parent in role_parents
    )
    split_directories: dict[Parts, set[str]] = {}
    candidates: Candidates = defaultdict(lambda: defaultdict(list))
    sources: dict[Parts, Source] = {}
    contents: dict[Parts, Listing] = defaultdict(list)
    loose = []
    for parts, files in listing:
        if not files:
            continue
        given = [by_hand.get(parts[: level + 1]) for level in range(len(parts))]
        found = [(level, role) for level, role in enumerate(given) if role and role != "ignore"]
        if not (found := found or _find_directory_roles(parts, wanted, role_parents)):
            loose.append((parts, files))
            continue
        level, role = found[-1]
        directory = parts[: level + 1]
        if directory not in split_directories:
            split_directories[directory] = _find_split_subdirectories(
                directory, children[directory], has_train_directory
            )
        # The split may be in the role directory's name (train_masks) or below it (masks/train).
        end = level + 1 + any(name in split_directories[directory] for name in parts[level + 1 : level + 2])
        place = (*parts[:level], *names.find_splits(parts[level]), *parts[level + 1 : end])
        if parts[:end] not in sources:
            sources[parts[:end]] = Source(parts[:end], by_hand=any(given))
            candidates[place][role].append(sources[parts[:end]])
        prefix = "".join(f"{name}/" for name in parts[end:])
        sources[parts[:end]].files += [prefix + file for file in files]
        contents[place].append((parts, files))
    return {place: dict(own) for place, own in candidates.items()}, contents, loose


def _find_directory_roles(
    parts: Parts, wanted: Collection[Role], role_parents: Collection[Parts]
) -> list[tuple[int, Role]]:
    """Below a role's directory, as in RGB/right, a word that is not `wanted` is part of the sample names."""
    found: list[tuple[int, Role]] = []
    for level, name in enumerate(parts):
        special = names.special_role(name, (*wanted, *EXTRAS))
        if found and special and ("left" if special == "rgb" else special) not in wanted:
            special = None
        role = special or names.folder_role(name)
        if not role and parts[:level] in role_parents and names.is_segmentation_directory(name):
            role = "mask"
        if role:
            found.append((level, role))
    return found


def _is_plain_train(name: str) -> bool:
    return names.folder_split(name) == "train" and not names.find_other_words(name)


def _is_numbered_sample(name: str) -> bool:
    return name[-1].isdigit() and not names.find_other_words(name)


def _find_split_subdirectories(directory: Parts, children: list[str], has_train_directory: bool) -> set[str]:
    """The subdirectories of a role directory that are splits. In `test/RGB/train`, `train` is a class."""
    stated = {name: split for name in children if (split := names.folder_split(name))}
    if "test" in stated.values():
        return set(stated)
    is_class_directory = len(stated) < len(children) and has_train_directory
    if is_class_directory or places.stated_split(directory) in ("validation", "test"):
        return {name for name, split in stated.items() if split == "unlabelled"}
    return set(stated)


def _classify_files(files: list[str], wanted: Collection[Role]) -> dict[Role, list[str]]:
    """The images and depth arrays of a directory that holds several roles."""
    by_role: dict[Role, list[str]] = defaultdict(list)
    for with_infix in (False, True):
        by_role.clear()
        for file in filter(is_image, files):
            by_role[names.find_file_role(file, wanted, with_infix) or "rgb"].append(file)
        if len(by_role) != 1:
            break
    if arrays := list(filter(is_array, files)):
        stems = set(map(names.sample_name, by_role.get("rgb", ())))
        stated = [file for file in arrays if names.find_file_role(file, wanted, True) == "depth"]
        if stated or "depth" not in by_role:
            by_role["depth"] += stated or [file for file in arrays if names.sample_name(file) in stems]
    return {role: own for role, own in by_role.items() if own}


def _has_several_roles(files: list[str], wanted: Collection[Role]) -> bool:
    """One `face_mask.jpg` among many RGB images does not count."""
    counts = sorted(map(len, _classify_files(files, wanted).values()))
    return len(counts) > 1 and 10 * counts[-2] >= counts[-1]


def _merge_single_sample_sets(candidates: Candidates) -> None:
    """Sibling sets of one sample each, as in `SAMPLE/rgb/0.png`, are the samples of one set."""
    siblings = defaultdict(list)
    for place, sources in candidates.items():
        if place and len(sources) > 1 and not names.folder_split(place[-1]):
            siblings[place[:-1]].append(place)
    for parent, own in siblings.items():
        if len(own) < _MIN_SAMPLE_DIRECTORIES or parent in candidates:
            continue
        all_sources = [item for place in own for item in candidates[place].items()]
        if all(len(same) == 1 and sum(map(is_depth_file, same[0].files)) <= 1 for _, same in all_sources):
            for place in own:
                del candidates[place]
            for role, (source,) in all_sources:
                files = ["/".join((*source.folder[len(parent) :], file)) for file in source.files]
                _add_sample_files(candidates, parent, parent, role, files)


def _add_sample_files(
    candidates: Candidates, place: Parts, directory: Parts, role: Role, files: list[str]
) -> None:
    same_role = candidates.setdefault(place, {}).setdefault(role, [])
    if not same_role:
        same_role.append(Source(directory, per_sample=True))
    same_role[0].files += files


def _add_loose_directories(
    candidates: Candidates, loose: Listing, wanted: Collection[Role], problems: list[Problem]
) -> None:
    """Directories whose files state their roles: each is a set, part of one, or one sample."""
    classified = {parts: by_role for parts, files in loose if (by_role := _classify_files(files, wanted))}
    sample_directories = _find_sample_directories(classified, wanted)
    with_role_directories = set(candidates)
    spare_files: list[str] = []
    for parts, files in loose:
        if parts not in classified:
            continue
        by_role = classified[parts]
        if parts in sample_directories:
            # A name such as test_007 states the sample's split.
            parent, split = parts[:-1], names.find_splits(parts[-1])
            place = (*parent, *split) if (*parent, *split) not in with_role_directories else (*parent, ".")
            selected = _select_sample_files(by_role, files, wanted)
            spare = {file for role, own in by_role.items() for file in own if file not in selected[role]}
            spare_files += ["/".join((*parts, file)) for file in sorted(spare)]
            for role, own in selected.items():
                _add_sample_files(candidates, place, parent, role, [f"{parts[-1]}/{file}" for file in own])
            continue
        place = parts
        if parts in with_role_directories:
            file_count = max(len(source.files) for same in candidates[parts].values() for source in same)
            is_rgb_source = "rgb" not in candidates[parts] and 4 * len(by_role.get("rgb", ())) >= file_count
            # A stray image beside a set's role directories must not compete with them.
            place = parts if is_rgb_source or "rgb" not in by_role else (*parts, ".")
        elif parts in candidates:
            place = (*parts, ".")
        elif _is_spare_directory(parts, by_role, candidates, with_role_directories):
            problems.append(create_no_set_problem("/".join(parts)))
            continue
        sources = candidates.setdefault(place, {})
        for role, own in by_role.items():
            if role in sources:
                spare_files += ["/".join((*parts, file)) for file in own]
            else:
                sources[role] = [Source(parts, files=own)]
    if spare_files:
        message = f"has {len(spare_files):,} further images beside its samples, which are skipped"
        problems.append(Problem(".", "unused", f"{message}: {format_examples(spare_files)}."))


def _is_spare_directory(
    parts: Parts, by_role: Collection[Role], candidates: Candidates, with_role_directories: Collection[Parts]
) -> bool:
    """Whether a directory such as `gray` holds a further modality of the set beside it."""
    return (
        parts[:-1] in with_role_directories
        and "rgb" in candidates[parts[:-1]]
        and len(candidates[parts[:-1]]) > 1
        and not names.folder_split(parts[-1])
        and {"rgb", "left"}.issuperset(by_role)
    )


def _is_bare_name(file: str, role: Role) -> bool:
    """Whether the name is a role word and nothing else, as in `depth.png`."""
    return names.get_affix_keys(names.sample_name(file), names.affixes(role))[1] == ""


def _find_sample_directories(
    classified: Mapping[Parts, dict[Role, list[str]]], wanted: Collection[Role]
) -> set[Parts]:
    bare, single = set(), set()
    for parts, by_role in classified.items():
        if not parts or (names.folder_split(parts[-1]) and not _is_numbered_sample(parts[-1])):
            continue
        if sum(map(len, by_role.values())) > 32:
            continue
        if any(_is_bare_name(file, role) for role, own in by_role.items() for file in own[:4]):
            if len(by_role) > 1 or len(by_role.get("rgb", ())) <= 1:
                bare.add(parts)
        elif len(by_role) > 1 and all(len(own) == 1 for own in by_role.values()):
            single.add(parts)
    counts = Counter(parts[:-1] for parts in bare | single)
    sibling_counts = Counter(parts[:-1] for parts in classified if parts)
    parents = {parts[:-1] for parts in bare if len(classified[parts]) > 1 or "rgb" in classified[parts]}
    parents |= {
        parent for parent, count in counts.items() if count > 1 and 2 * count > sibling_counts[parent]
    }
    return {parts for parts in bare | single if parts[:-1] in parents}


def _select_sample_files(
    by_role: dict[Role, list[str]], files: list[str], wanted: Collection[Role]
) -> dict[Role, list[str]]:
    """`color.png` outranks `normals.png`, and `depth.png` outranks `depth_preview.png`."""
    selected = {
        role: [file for file in own if _is_bare_name(file, role)]
        or [file for file in own if names.find_file_role(file, wanted)]
        or own
        for role, own in by_role.items()
    }
    if not selected.keys() & set(LABELS):
        stems = set(map(names.sample_name, selected.get("rgb", ())))
        if annotations := [
            file
            for file in filter(is_annotation, files)
            if names.sample_name(file) in stems or names.find_file_role(file) == "mask"
        ]:
            selected["mask"] = annotations
    return selected


def _share_parent_sources(candidates: Candidates, needed: Collection[Role], problems: list[Problem]) -> None:
    """A split takes the roles that it lacks from its parent, as `train_masks` does `images`."""
    borrowers = defaultdict(list)
    for place, sources in candidates.items():
        parent = candidates.get(place[:-1]) if place else None
        if parent is None or not (names.folder_split(place[-1]) or place[-1] == "default"):
            continue
        if "rgb" in sources:
            can_borrow = "rgb" not in parent
        else:
            can_borrow = "rgb" in parent and any(role in needed and role not in parent for role in sources)
        if can_borrow and parent.keys() - sources.keys():
            borrowers[place[:-1]].append(place)
    for parent_place, own in borrowers.items():
        for role, same_role in candidates.pop(parent_place).items():
            takers = [place for place in own if role not in candidates.get(place, (role,))]
            for place in takers:
                candidates[place][role] = [replace(one, is_shared=len(takers) > 1) for one in same_role]
            if not takers:
                problems += [create_no_set_problem(source.path()) for source in same_role]


def _supply_missing_roles(sources: Sources, wanted: Collection[Role]) -> None:
    """Supply a role that has no directory of its own from a directory that holds it all the same."""
    if all(
        names.is_segmentation_directory(source.get_role_directory()) for source in sources.get("mask", ())
    ):
        for extra in [role for role in EXTRAS if role in sources]:
            if any(names.folder_role(source.get_role_directory()) == "mask" for source in sources[extra]):
                sources.setdefault("mask", []).extend(sources.pop(extra))
    missing = [role for role in ("depth", "mask") if role in wanted and role not in sources]
    for rgb in sources.get("rgb", ()) if missing and len(sources) > 1 else ():
        if not rgb.per_sample and _has_several_roles(rgb.files, wanted):
            for role, files in _classify_files(rgb.files, wanted).items():
                if role in missing:
                    sources.setdefault(role, []).append(Source(rgb.folder, files=files))
                    rgb.files = sorted(set(rgb.files).difference(files))
