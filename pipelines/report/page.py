"""Writes the page, and its tables in three more formats beside it."""

from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

import cmi
from cmi.data.names import readable
from cmi.data.pairing import NOUNS
from cmi.files import whole_file
from cmi.metrics.embedding import embedding_statistics
from cmi.metrics.results import HEADLINE, bootstrap_interval
from cmi.tables import Table
from pipelines.report import figures
from pipelines.report.groups import GROUPS, by_group, find_groups
from pipelines.report.methods import Method
from pipelines.report.samples import Key, Samples

EXAMPLES = 3
LABELS = ("S", "mean F", "mean E", "MAE")
# From Zhang et al., ICCV 2021, in the order of LABELS.
PUBLISHED = {
    "COME-E": {"CMINet": (0.915, 0.893, 0.941, 0.033), "BBS-Net": (0.902, 0.879, 0.923, 0.039)},
    "COME-H": {"CMINet": (0.867, 0.852, 0.893, 0.064), "BBS-Net": (0.853, 0.834, 0.876, 0.071)},
}


def write_report(methods: Sequence[Method], samples: Samples, out: Path) -> list[Path]:
    """Returns the files written, the page first."""
    coloured = list(zip(methods, cycle(figures.COLOURS)))
    groups, second_role = find_groups(samples), samples.get_second_role()
    sets = [_section(name, coloured, samples, groups) for name in methods[0].sets]
    template = jinja2.Environment(autoescape=True).from_string(
        Path(__file__).with_name("page.html").read_text()
    )
    page = template.render(
        methods=coloured,
        sets=sets,
        labels=LABELS,
        shown=[NOUNS[second_role]] if second_role else [],
        groups=GROUPS,
        version=cmi.__version__,
        uri=figures.data_uri,
    )
    with whole_file(out) as partial:
        partial.write_bytes(readable(page).encode())
    tables = {"scores": _table(sets), "groups": _group_table(sets)}
    return [
        out,
        *(path for name, table in tables.items() for path in table.save(out.with_name(f"{out.stem}-{name}"))),
    ]


def _section(
    name: str, coloured: list[tuple[Method, str]], samples: Samples, groups: dict[Key, tuple[str, str]]
) -> dict[str, Any]:
    with_second = samples.get_second_role() is not None
    rows = []
    for method, colour in coloured:
        result = method.sets[name]
        ranked = np.argsort(result.by_image["s_measure"], kind="stable")
        count = min(EXAMPLES, (len(ranked) + 1) // 2)
        examples: dict[str, list[tuple[str, float, str]]] = {"Best": [], "Worst": []}
        for heading, indices in (("Best", ranked[::-1][:count]), ("Worst", ranked[:count])):
            for index in indices:
                key = result.images[index][0], result.images[index][1]
                strip = figures.draw_strip(samples.read_example(key), method.predict(key), with_second)
                examples[heading].append((key[1], result.by_image["s_measure"][index], strip))
        row = {
            "name": method.name,
            "colour": colour,
            "scores": result.scores,
            "headline": [(result.scores[key], *bootstrap_interval(result.by_image[key])) for key in HEADLINE],
            "examples": examples,
            "diagnostics": method.diagnostics.get(name),
            "groups": by_group(result, groups),
        }
        if result.embeddings:
            values = np.array(result.embeddings)
            row |= {"embeddings": figures.embeddings(values), "statistics": embedding_statistics(values)}
        rows.append(row)
    return {
        "name": name,
        "rows": rows,
        "published": PUBLISHED.get(name.upper().replace("_", "-"), {}),
        "curves": figures.curves({colour: method.sets[name] for method, colour in coloured}),
    }


def _group_table(sets: list[dict[str, Any]]) -> Table:
    lines = [
        [section["name"], readable(row["name"]), group, *figures]
        for section in sets
        for row in section["rows"]
        for group, figures in row["groups"].items()
    ]
    return Table(["set", "method", "group", "images", *LABELS], lines)


def _table(sets: list[dict[str, Any]]) -> Table:
    headers = [f"{label}{part}" for label in LABELS for part in ("", " low", " high")]
    lines = []
    for section in sets:
        for row in section["rows"]:
            numbers = [number for triple in row["headline"] for number in triple]
            lines.append([section["name"], readable(row["name"]), row["scores"]["images"], *numbers])
        for method, scores in section["published"].items():
            lines.append(
                [section["name"], f"{method} (published)", "", *(c for s in scores for c in (s, "", ""))]
            )
    return Table(["set", "method", "images", *headers], lines)
