"""What is wrong with a user's data, gathered so that it can all be reported at once."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from cmi.errors import UserError

Kind = Literal["missing", "ambiguous", "unreadable", "unused", "duplicate", "suspect", "no_depth"]

EXAMPLE_COUNT = 3
# Numbers and paths: the parts of a message that differ between files with the same cause.
_VARIABLE_TOKEN = re.compile(r"(?<!\S)\S*?(?:[\d/]|\.\w)\S*")


@dataclass(frozen=True, order=True)
class Problem:
    path: str
    kind: Kind
    message: str
    """Continues a sentence that starts with the path."""

    @property
    def fatal(self) -> bool:
        return self.kind in ("missing", "ambiguous", "unreadable")

    def excused(self) -> "Problem":
        """The same about a file that no training needs."""
        return Problem(self.path, "unused", self.message)

    def __str__(self) -> str:
        return f"{self.path} {self.message}"


def ambiguous(path: str, matches: Iterable[str]) -> Problem:
    return Problem(path, "ambiguous", f"matches {format_examples(list(matches))}. Keep one.")


def format_examples(items: Sequence[str]) -> str:
    """The first few items and a count of the rest."""
    shown = list(items[:EXAMPLE_COUNT])
    if len(items) > EXAMPLE_COUNT:
        shown.append(f"{len(items) - EXAMPLE_COUNT:,} more")
    return " and ".join(filter(None, (", ".join(shown[:-1]), *shown[-1:])))


def format_problems(problems: Iterable[Problem], with_level: bool = True) -> list[str]:
    """One entry per cause, errors last: the first problem in full, then examples and a count."""
    by_cause: dict[tuple[bool, Kind, str], list[Problem]] = defaultdict(list)
    for problem in sorted(set(problems)):
        by_cause[problem.fatal, problem.kind, _VARIABLE_TOKEN.sub("#", problem.message)].append(problem)
    entries = []
    for first, *others in sorted(by_cause.values(), key=lambda group: group[0].fatal):
        entry = f"{'Error' if first.fatal else 'Warning'}: {first}" if with_level else str(first)
        if others:
            examples = format_examples([problem.path for problem in others])
            entry += f"\n    Same cause: {examples} ({len(others) + 1:,} in all)."
        entries.append(entry)
    return entries


def refuse_if_fatal(problems: Iterable[Problem]) -> None:
    if fatal := {problem for problem in problems if problem.fatal}:
        count = "1 problem" if len(fatal) == 1 else f"{len(fatal):,} problems"
        entries = format_problems(fatal, with_level=False)
        raise UserError(f"The data has {count}:\n" + "\n".join(f"  {entry}" for entry in entries))
