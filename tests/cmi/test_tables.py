import csv
import io

from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from cmi.tables import Table

NAMES = st.text("ab =+-@|\\`*_[]()<>&\"',;#%~$\n\t", min_size=1)


@given(NAMES)
def test_a_name_is_no_formula(name):
    [_, [cell, number]] = csv.reader(io.StringIO(Table(["name", "x"], [[name, -0.5]]).csv(), newline=""))
    assert cell in (name, f"'{name}")
    assert not cell.lstrip().startswith(tuple("=+-@"))
    assert float(number) == -0.5


@given(NAMES)
def test_a_name_is_plain_text_in_markdown(name):
    tokens = (
        MarkdownIt().enable(["table", "strikethrough"]).parse(Table(["name", "x"], [[name, 1]]).markdown())
    )
    cells = [token.children for token in tokens if token.type == "inline"]
    assert all(part.type == "text" for cell in cells for part in cell)
    assert ["".join(part.content for part in cell) for cell in cells] == [
        "name",
        "x",
        " ".join(name.split()),
        "1",
    ]


def test_a_name_is_no_latex_command():
    row = Table(["name", "x"], [[r"[a_b] \input{x} 5% & $y$", 0.5]]).latex().splitlines()[4]
    assert row == r"{[}a\_b] \textbackslash{}input\{x\} 5\% \& \$y\$ & 0.5000 \\"
