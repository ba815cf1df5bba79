"""Pairs the files of one set by their names."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

from cmi.config.data import Role
from cmi.data import names
from cmi.data.annotations.entries import EMPTY_ENTRY, ENTRY_SEPARATOR
from cmi.data.folders import Parts, images_under, is_annotation, is_array, is_image
from cmi.data.layout import LABELS, Sample, is_extra
from cmi.data.name_matching import match_names
from cmi.data.problems import Problem, ambiguous, format_examples, refuse_if_fatal
from cmi.remote import AnyPath

NOUNS: dict[str, str] = {
    "rgb": "photo",
    "depth": "depth map",
    "left": "left view",
    "nir": "NIR view",
    "mask": "mask",
    "polygon": "polygon",
    "scribble": "scribble",
    "instances": "instance map",
    "ranks": "rank map",
}
NO_DEPTH_REMEDY = "For RGB alone, train with --set model.streams=rgb."
# Above this fraction of leftovers on both sides, the cause is the file names and not dropped frames.
_MAX_UNPAIRED_FRACTION = 0.2
_VARIANT_SEPARATOR = re.compile(r"[_\-. ]+(?=[A-Za-z(])")
_CONVERTED_SUFFIXES = (".heic", ".heif", ".avif", ".gif")


@dataclass
class Source:
    """Files that may supply one role of one set."""

    folder: Parts
    by_hand: bool = False
    files: list[str] = field(default_factory=list)
    per_sample: bool = False
    """Whether each file is in a directory of its sample, which gives the sample its name."""
    is_shared: bool = False
    """Whether several sets take their files from this source."""
    is_vector: bool = False
    """Whether the labels are annotation files and not images."""
    entries: dict[str, str] | None = None
    """In place of `files`: the path of each COCO entry, by the path of its RGB image."""

    def path(self, file: str = "") -> str:
        return "/".join(filter(None, (*self.folder, file))) or "."

    def get_role_directory(self) -> str:
        """The name of the directory that states the role: `masks` for `masks/train`."""
        *_, parent, name = ("", "", *self.folder)
        return parent if parent and names.folder_split(name) and not names.folder_role(name) else name

    def get_names(self) -> dict[str, str]:
        """The sample name that each file implies."""
        if self.per_sample:
            return {file: names.readable(file.partition("/")[0]) for file in self.files}
        return {file: names.sample_name(file) for file in self.files}


Sources = dict[Role, list[Source]]


@dataclass
class _Pairing:
    """The result of matching the RGB images with the files of one other role."""

    partners: dict[str, str]
    """The partner's path, by RGB file."""
    ambiguous: Collection[str] = ()
    orphans: Sequence[str] = ()
    """The other role's files that no RGB image matches."""


def pair(
    place: Parts,
    sources: Sources,
    roles: tuple[Role, ...],
    problems: list[Problem],
    extras: tuple[Role, ...] = (),
    members: Collection[str] | None = None,
) -> list[Sample]:
    """The samples of one set. `members`, if given, has the paths of the RGB images that belong to it.

    Unpaired files are skipped, unless they suggest a pairing fault. Then they stay, so that they are checked.
    """
    chosen: dict[str, Source | None] = {
        role: _choose(place, role, sources.get(role, []), problems) for role in roles
    }
    rgb = chosen.pop("rgb")
    if rgb is None:
        return []
    if not rgb.files:
        problems.append(Problem(rgb.path(), "missing", "holds no images. Add some or remove the set."))
    doubts: list[Problem] = []
    for extra in extras:
        if extra == "votes":
            chosen |= {f"votes/{name}": own for name, own in people(sources.get(extra, []))}
        elif extra in sources:
            chosen[extra] = _choose(place, extra, sources[extra], doubts)
    rgb_names = rgb.get_names()
    files = {file: {"rgb": rgb.path(file)} for file in rgb.files}
    if members is not None:
        files = {file: paths for file, paths in files.items() if paths["rgb"] in members}
    # The first source decides the membership of shared RGB images, and the labels which are skipped.
    ordered = sorted(
        ((role, source) for role, source in chosen.items() if source),
        key=lambda item: (is_extra(item[0]), rgb.is_shared and item[1].is_shared, item[0] not in LABELS),
    )
    strays = []
    for role, source in ordered:
        faults = doubts if is_extra(role) else problems
        affixes = names.affixes("rgb"), names.affixes(role.partition("/")[0])
        pairing = _match(rgb, rgb_names, source, affixes, faults, role)
        if rgb.is_shared and role == ordered[0][0]:
            files = {file: paths for file, paths in files.items() if file in pairing.partners}
        for file in files.keys() & pairing.partners.keys():
            files[file][role] = pairing.partners[file]
        orphans = _resolve_leftovers(rgb, rgb_names, role, source, pairing, files, faults)
        if not is_extra(role):
            strays += [Sample.of(names.sample_name(file), {role: source.path(file)}) for file in orphans]
    problems += [doubt.excused() for doubt in doubts]
    directories = {file: rgb_names[file].rpartition("/")[0] for file in files}
    has_groups = len(set(directories.values())) > 1
    paired = (
        Sample.of(rgb_names[file], paths, group=(directories[file] or None) if has_groups else None)
        for file, paths in files.items()
    )
    return strays + sorted(paired, key=lambda sample: sample.name)


def by_name(folders: Sequence[AnyPath], affixes: Sequence[str]) -> dict[str, list[str]]:
    """The file within each folder for each name in the first. Every image must have its partners."""
    first, *others = [Source((str(folder),), files=images_under(folder)) for folder in folders]
    problems: list[Problem] = []
    first_names = first.get_names()
    found = {file: [file] for file in first.files}
    for other in others:
        pairing = _match(first, first_names, other, (tuple(affixes),) * 2, problems)
        unmatched = [file for file in first.files if file not in pairing.partners]
        for own, files, absent in ((first, unmatched, other), (other, pairing.orphans, first)):
            message = f"has no image in {absent.path()}. Add it or remove the image."
            problems += [
                Problem(own.path(f), "missing", message) for f in files if f not in pairing.ambiguous
            ]
        for file, partner in pairing.partners.items():
            found[file].append(partner.removeprefix(f"{other.path()}/"))
    refuse_if_fatal(problems)
    return {first_names[file]: files for file, files in found.items()}


def create_no_depth_problem(rgb_path: str) -> Problem:
    return Problem(rgb_path, "no_depth", "has no depth map, so the network gets constant depth for it.")


def _match(
    rgb: Source,
    rgb_names: dict[str, str],
    source: Source,
    affixes: tuple[tuple[str, ...], ...],
    problems: list[Problem],
    role: str | None = None,
) -> _Pairing:
    if source.entries is not None:
        entries = ((file, source.entries.get(rgb.path(file))) for file in rgb.files)
        return _Pairing({file: entry for file, entry in entries if entry})
    matches = match_names(rgb_names, source.get_names(), affixes[0], affixes[1], role)
    partners, ambiguous_files, claims = {}, set(), defaultdict(list)
    for file, candidates in matches.items():
        for candidate in candidates:
            claims[candidate].append(file)
        if len(candidates) == 1:
            partners[file] = source.path(candidates[0])
        else:
            ambiguous_files.add(file)
            problems.append(ambiguous(rgb.path(file), map(source.path, candidates)))
    for file, rivals in claims.items():
        if len(rivals) > 1:
            problems.append(ambiguous(source.path(file), map(rgb.path, rivals)))
    return _Pairing(partners, ambiguous_files, [file for file in source.files if file not in claims])


def _resolve_leftovers(
    rgb: Source,
    rgb_names: dict[str, str],
    role: str,
    source: Source,
    pairing: _Pairing,
    files: dict[str, dict[str, str]],
    problems: list[Problem],
) -> Sequence[str]:
    """Report unpaired files, and remove skipped RGB images from `files`. Returns the orphans of a fault."""
    noun = NOUNS.get(role, "mask")
    unmatched = [file for file, paths in files.items() if role not in paths and file not in pairing.ambiguous]
    orphans = () if source.is_shared else pairing.orphans
    if not unmatched and not orphans:
        return ()
    if not source.files and source.entries is None and role == "depth":
        problems.append(Problem(source.path(), "missing", f"holds no depth maps. {NO_DEPTH_REMEDY}"))
        return ()
    if orphans:
        orphans = _skip_variants(source, source.get_names(), orphans, "RGB image", problems)
    if role in LABELS:
        remaining = _skip_variants(rgb, rgb_names, unmatched, noun, problems)
        for file in set(unmatched).difference(remaining):
            del files[file]
        unmatched = remaining
        is_fault = bool(unmatched) and (bool(orphans) or len(unmatched) == len(files))
    elif role == "depth":
        is_fault = min(len(unmatched), len(orphans)) > _MAX_UNPAIRED_FRACTION * len(files)
    else:
        is_fault = bool(unmatched)

    no_partner, no_rgb = f"has no {noun} in {source.path()}", f"has no RGB image in {rgb.path()}"
    if is_fault or not (pairing.partners or pairing.ambiguous):
        hint = "Give the files of a sample the same name, or pair them in a CSV list."
        remedy = hint if orphans and unmatched else "Add it or remove the file."
        problems += [Problem(rgb.path(file), "missing", f"{no_partner}. {remedy}") for file in unmatched]
        problems += [Problem(source.path(file), "missing", f"{no_rgb}. {remedy}") for file in orphans]
        return orphans
    problems += [Problem(source.path(file), "unused", f"{no_rgb}, and is skipped.") for file in orphans]
    is_yolo = source.is_vector and any(file.lower().endswith(".txt") for file in source.files[:1])
    for file in unmatched:
        if role == "depth":
            problems.append(create_no_depth_problem(rgb.path(file)))
        elif is_yolo and 2 * len(unmatched) <= len(rgb.files):
            files[file][role] = f"{source.path()}{ENTRY_SEPARATOR}{EMPTY_ENTRY}"
            message = f"has no YOLO file in {source.path()}, which in that format means no objects."
            problems.append(Problem(rgb.path(file), "suspect", message))
        else:
            del files[file]
            problems.append(Problem(rgb.path(file), "unused", f"{no_partner}, and is skipped."))
    return ()


def _skip_variants(
    source: Source, sample_names: dict[str, str], unpaired: Sequence[str], noun: str, problems: list[Problem]
) -> list[str]:
    """`unpaired` without the files that extend another file's name, as `NAME_hidden0` does."""
    known = set(sample_names.values())
    variants: list[str] = []
    others: list[str] = []
    for file in unpaired:
        name = sample_names[file]
        is_variant = any(name[: match.start()] in known for match in _VARIANT_SEPARATOR.finditer(name))
        (variants if is_variant else others).append(file)
    if variants:
        message = f"has {len(variants):,} variants of other files with no {noun}, which are skipped"
        problems.append(Problem(source.path(), "unused", f"{message}: {format_examples(variants)}."))
    return others


def people(sources: list[Source]) -> Iterator[tuple[str, Source]]:
    """Each person's images. Several folders are a person each, and so are the subfolders of a single one."""
    if len(sources) == 1 and all("/" in file for file in filter(is_image, sources[0].files)):
        by_person: dict[str, Source] = {}
        for file in filter(is_image, sources[0].files):
            person, _, rest = file.partition("/")
            by_person.setdefault(person, Source((*sources[0].folder, person))).files.append(rest)
        sources = list(by_person.values())
    short = [source.folder[-1] for source in sources]
    for name, source in zip(short, sources, strict=True):
        images = Source(source.folder, files=list(filter(is_image, source.files)))
        yield names.readable(name if short.count(name) == 1 else source.path()), images


def select_best_sources(sources: list[Source], role: Role) -> list[Source]:
    """The sources whose names state `role` most plainly. Several are ambiguous."""
    if len(sources) < 2:
        return sources
    ranks = [_rank_source(source, role) for source in sources]
    best_rank = max(ranks)
    return [source for source, rank in zip(sources, ranks, strict=True) if rank == best_rank]


def _choose(place: Parts, role: Role, sources: list[Source], problems: list[Problem]) -> Source | None:
    """The one source of a role, with only the files that can be read."""
    where = "/".join(place) or "."
    if not sources:
        message = f"has no {NOUNS[role]}s. Name their directory with --role DIR={role}, or use DIR=ignore."
        if role in ("polygon", "scribble"):
            message += " `cmi labels weaken` derives them from masks."
        problems.append(
            Problem(where, "missing", f"{message} {NO_DEPTH_REMEDY}" if role == "depth" else message)
        )
        return None
    best = select_best_sources(sources, role)
    if len(best) > 1:
        paths = format_examples([source.path() for source in best])
        message = f"has several directories of {NOUNS[role]}s ({paths}). Choose with --role DIR={role}."
        problems.append(Problem(where, "ambiguous", message))
        return None
    chosen = best[0]
    problems += [
        Problem(source.path(), "unused", f"is passed over for {chosen.path()}. --role changes that.")
        for source in sources
        if source is not chosen
    ]
    readable = []
    for file in chosen.files:
        if _is_readable(file, role, chosen):
            readable.append(file)
        else:
            problems.append(Problem(chosen.path(file), "unused", "is not an image of a kind that cmi reads."))
    return _drop_alternatives(replace(chosen, files=readable), role, problems)


def _is_readable(file: str, role: Role, source: Source) -> bool:
    is_vector = (source.is_vector or role == "polygon") and is_annotation(file)
    return is_image(file) or is_vector or (role == "depth" and is_array(file))


def _rank_source(source: Source, role: Role) -> tuple[bool, ...]:
    name = source.get_role_directory()
    if source.by_hand:
        return (True,)
    is_plain = bool(name) and names.is_plain(name)
    return (
        False,
        any(_is_readable(file, role, source) for file in source.files),
        role == "depth" and names.is_aligned(name),
        is_plain and bool(names.folder_role(name)),
        is_plain,
        not names.is_segmentation_directory(name),
        role == "mask" and names.is_segmentation_directory(name) and "object" not in names.words(name),
    )


def _drop_alternatives(source: Source, role: Role, problems: list[Problem]) -> Source:
    """Keep one form of each file: aligned depth, arrays over their previews, and a JPEG over its HEIC."""
    all_names = "\n".join(source.files).lower()
    dropped: dict[str, str] = {}
    if role == "depth" and any(word in all_names for word in names.ALIGNED_WORDS):
        aligned = {file for file in source.files if names.is_aligned(file)}
        if 4 * len(aligned) >= len(source.files):
            dropped = {file: "aligned depth" for file in source.files if file not in aligned}
    if len({file[file.rfind(".") :] for file in source.files}) > 1:
        by_name = defaultdict(list)
        for file, name in source.get_names().items():
            if file not in dropped:
                by_name[name].append(file)
        for files in (files for files in by_name.values() if len(files) > 1):
            best = max(files, key=_rank_format)
            dropped |= {file: source.path(best) for file in files if _rank_format(file) < _rank_format(best)}
    problems += [
        Problem(source.path(file), "unused", f"is passed over for {by}.") for file, by in dropped.items()
    ]
    return replace(source, files=[file for file in source.files if file not in dropped])


def _rank_format(file: str) -> tuple[bool, ...]:
    return is_array(file), is_image(file), not file.lower().endswith(_CONVERTED_SUFFIXES)
