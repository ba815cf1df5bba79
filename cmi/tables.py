"""A table as CSV, Markdown and LaTeX. Whatever a cell holds stays text in each."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cmi.files import whole_file

_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    # At the start of a row, these two would be read as arguments of the \\ before them.
    "[": "{[}",
    "*": "{*}",
}


@dataclass(frozen=True)
class Table:
    headers: Sequence[str]
    rows: Sequence[Sequence[Any]]

    def csv(self) -> str:
        def defuse(cell: Any) -> Any:
            is_formula = isinstance(cell, str) and cell.lstrip()[:1] in tuple("=+-@")
            return f"'{cell}" if is_formula else cell

        text = io.StringIO()
        csv.writer(text).writerows([map(defuse, row) for row in (self.headers, *self.rows)])
        return text.getvalue()

    def markdown(self) -> str:
        lines = [[re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", cell) for cell in row] for row in self.text()]
        lines.insert(1, ["---"] * len(self.headers))
        return "".join(f"| {' | '.join(line)} |\n" for line in lines)

    def latex(self) -> str:
        escapes = str.maketrans(_LATEX)
        head, *body = (" & ".join(cell.translate(escapes) for cell in row) + r" \\" for row in self.text())
        begin = rf"\begin{{tabular}}{{{'l' * len(self.headers)}}}"
        return "\n".join([begin, r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}", ""])

    def text(self) -> list[list[str]]:
        """Headers and rows, each cell on one line."""
        return [
            [f"{cell:.4f}" if isinstance(cell, float) else " ".join(str(cell).split()) for cell in row]
            for row in (self.headers, *self.rows)
        ]

    def save(self, stem: Path) -> list[Path]:
        # The byte order mark makes Excel read the CSV as UTF-8.
        texts = {"csv": "\ufeff" + self.csv(), "md": self.markdown(), "tex": self.latex()}
        paths = [stem.with_name(f"{stem.name}.{suffix}") for suffix in texts]
        for path, text in zip(paths, texts.values(), strict=True):
            with whole_file(path) as partial:
                partial.write_bytes(text.encode())
        return paths
