"""Supplies the sets that have no mask images with labels from annotation files."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from cmi.data import names
from cmi.data.annotations.entries import format_entry_path, load_coco_index
from cmi.data.annotations.label_maps import LABEL_MAP_FILES, VOC_CLASSES, LabelMap, read_label_map
from cmi.data.annotations.yolo import parse_yolo
from cmi.data.candidates import Candidates
from cmi.data.folders import Listing, Parts, is_annotation, is_image
from cmi.data.images import BadImage, read_file
from cmi.data.name_matching import match_names
from cmi.data.pairing import Source, Sources
from cmi.data.problems import Problem, ambiguous, format_examples
from cmi.data.rgb_index import RgbIndex, is_ambiguous
from cmi.data.split_lists import SplitList
from cmi.data.text import decode_text
from cmi.remote import AnyPath

# More JSON files than these are per-image files, and reading each of them would be slow.
_MAX_COCO_FILES_PER_DIRECTORY = 32
_MAX_COCO_FILES = 1000


def has_mask_images(sources: Sources) -> bool:
    return any(is_image(file) for source in sources.get("mask", ()) for file in source.files)


def add_image_annotations(
    root: AnyPath, listing: Listing, candidates: Candidates, needs_polygons: bool
) -> None:
    """Per-image files: in a label directory, beside the RGB images, or in a directory without images."""
    by_directory = {parts: own for parts, files in listing if (own := list(filter(is_annotation, files)))}
    text_directories: dict[Parts, list[Source]] = defaultdict(list)
    for parts, files in listing:
        if parts and parts in by_directory and not any(map(is_image, files)):
            is_derived = names.DERIVED in names.words(parts[-1])  # Weakened masks must not serve as masks.
            text_directories[parts[:-1]] += [] if is_derived else [Source(parts, files=by_directory[parts])]
    for place, sources in candidates.items():
        if "rgb" not in sources or not by_directory or (has_mask_images(sources) and not needs_polygons):
            continue
        rgb_names = {
            source.path(file): name
            for source in sources["rgb"]
            for file, name in source.get_names().items()
            if is_image(file)
        }
        adjacent = [
            replace(rgb, files=sorted({*filter(is_annotation, rgb.files), *by_directory.get(rgb.folder, ())}))
            for rgb in sources["rgb"]
        ]
        label_directories = [] if has_mask_images(sources) else sources.get("mask", [])
        for source in [*label_directories, *adjacent, *text_directories[place]]:
            if files := _find_annotation_files(root, source, rgb_names, source in label_directories):
                for rgb in sources["rgb"]:
                    if rgb.folder == source.folder:
                        rgb.files = [file for file in rgb.files if not is_annotation(file)]
                _add_labels(sources, replace(source, files=files, is_vector=True))
                break


def add_coco_annotations(
    root: AnyPath, listing: Listing, candidates: Candidates, index: RgbIndex, problems: list[Problem]
) -> list[SplitList]:
    """Returns the splits that the COCO files' names state."""
    unlabelled = {
        place
        for place, sources in candidates.items()
        if "rgb" in sources and not has_mask_images(sources) and not _has_vector_labels(sources)
    }
    entries: dict[Parts, dict[str, str]] = defaultdict(dict)
    directories: dict[Parts, Parts] = {}
    split_lists, doubts = [], []
    for parts, file in list(_find_json_files(listing))[:_MAX_COCO_FILES] if unlabelled else ():
        path = "/".join((*parts, file))
        try:
            coco = load_coco_index(root / path, reload=True)
        except BadImage as error:
            doubts.append(Problem(path, "unused", str(error)))
            continue
        if coco is None:
            continue
        if not coco.has_segmentation:
            doubts.append(
                Problem(path, "unused", "has no segmentation. Export polygons or masks, not boxes.")
            )
            continue
        split = names.folder_split(file.rpartition(".")[0])
        listed, absent = SplitList(path, split or "train", []), []
        for image_index, file_name in enumerate(coco.file_names):
            matches = index.find_images(file_name, parts, split)
            entry = format_entry_path(path, image_index, file_name)
            if not matches:
                absent.append(file_name)
            elif is_ambiguous(matches):
                problems.append(ambiguous(entry, (match.path for match in matches[:10])))
                continue
            for match in matches:
                if match.place in unlabelled:
                    directories[match.place] = parts
                    listed.images.append(match)
                    if (earlier := entries[match.place].setdefault(match.path, entry)) != entry:
                        problems.append(ambiguous(match.path, (earlier, entry)))
        if absent:
            message = f"lists {len(absent):,} images that were not found, and are skipped"
            problems.append(Problem(path, "unused", f"{message}: {format_examples(absent)}."))
        if split:
            split_lists.append(listed)
    for place, own in entries.items():
        _add_labels(candidates[place], Source(directories[place], is_vector=True, entries=own))
    for place in unlabelled - entries.keys():
        # A directory with a COCO file for other sets, or with none that is usable, holds no masks.
        if all(file.endswith(".json") for one in candidates[place].get("mask", ()) for file in one.files):
            candidates[place].pop("mask", None)
        problems += doubts
    return split_lists


def find_label_maps(root: AnyPath, listing: Listing, problems: list[Problem]) -> tuple[LabelMap, ...]:
    label_maps: dict[str, LabelMap] = {}
    for parts, files in listing:
        if parts[-1:] == ("SegmentationClass",):
            prefix = "".join(f"{name}/" for name in parts[:-1])
            if not any(prefix.startswith(other) for other in label_maps):
                label_maps[prefix] = LabelMap(prefix, dict(enumerate(VOC_CLASSES)))
        for file in sorted(set(LABEL_MAP_FILES).intersection(files), key=LABEL_MAP_FILES.index):
            prefix = "".join(f"{name}/" for name in parts)
            try:
                if (label_map := read_label_map(root / (prefix + file), prefix)).names:
                    label_maps[prefix] = label_map
                    break
            except BadImage as error:
                problems.append(Problem(prefix + file, "unused", str(error)))
    return tuple(label_maps.values())


def _has_vector_labels(sources: Sources) -> bool:
    return any(source.is_vector for source in sources.get("mask", ()))


def _add_labels(sources: Sources, labels: Source) -> None:
    """Annotations serve as polygons, and as masks if there are no mask images."""
    sources.setdefault("polygon", [labels])
    if not has_mask_images(sources):
        sources["mask"] = [labels]


def _find_json_files(listing: Listing) -> Iterator[tuple[Parts, str]]:
    for parts, files in sorted(listing, key=lambda item: len(item[0])):
        json_files = [file for file in files if file.lower().endswith(".json")]
        if len(json_files) <= _MAX_COCO_FILES_PER_DIRECTORY:
            yield from ((parts, file) for file in json_files)


def _find_annotation_files(
    root: AnyPath, source: Source, rgb_names: dict[str, str], is_label_directory: bool
) -> list[str]:
    """The files of the one annotation format whose names match RGB images."""
    for suffix in (".json", ".txt", ".xml"):
        files = [
            file
            for file in source.files
            if file.lower().endswith(suffix) and os.path.basename(file) not in LABEL_MAP_FILES
        ]
        own_names = replace(source, files=files).get_names()
        matches = match_names(rgb_names, own_names, names.affixes("rgb"), names.affixes("polygon"), "mask")
        examples = [source.path(own[0]) for own in list(matches.values())[:5]]
        if examples and (is_label_directory or any(_may_be_annotation(root, path) for path in examples)):
            matched = {file for own in matches.values() for file in own}
            # Beside the images, the other text files are lists and notes.
            return files if is_label_directory else [file for file in files if file in matched]
    return []


def _may_be_annotation(root: AnyPath, path: str) -> bool:
    """False for the camera poses and metadata that recordings keep in files of the same suffixes."""
    try:
        data = read_file(root / path)
        if path.lower().endswith(".txt"):
            return bool(parse_yolo(data, (1, 1), None).regions) and "." not in decode_text(data).split()[0]
    except BadImage:
        return False
    return not data or any(key in decode_text(data) for key in ('"shapes"', '"annotations"', "<annotation"))
