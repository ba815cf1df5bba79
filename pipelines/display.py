"""What the terminal shows. Names from users are passed as text, never as markup."""

import logging
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any, cast

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

SCORE_LABELS = {
    "s_measure": "S",
    "mae": "MAE",
    "f_mean": "mean F",
    "f_max": "max F",
    "f_adaptive": "adapt. F",
    "f_weighted": "weight. F",
    "e_mean": "mean E",
    "e_max": "max E",
    "e_adaptive": "adapt. E",
    "boundary_iou": "bound. IoU",
    "stroke_accuracy": "stroke accuracy",
    "match": "match",
    "rmse": "RMSE px",
    "bad_1": "%>1 px",
    "bad_3": "%>3 px",
    "bad_5": "%>5 px",
}

_WARNINGS_SHOWN = 20

logger = logging.getLogger(__name__)


class _StandardError:
    """sys.stderr, except that a closed terminal or pipe is no error: a checkpoint may still be due."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @property
    def _stream(self) -> IO[str]:
        # While it shows a progress bar, Rich replaces sys.stderr by a proxy that writes to the console.
        return getattr(sys.stderr, "rich_proxied_file", sys.stderr)

    def write(self, text: str) -> None:
        with suppress(OSError):
            self._stream.write(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()


_errors = Console(file=cast(IO[str], _StandardError()), markup=False, highlight=False, emoji=False)


def printable(message: str) -> str:
    """Without passwords in URLs, and with control characters and broken names spelt out."""
    message = re.sub(r"://[^/\s]*@", "://***@", message)
    message = re.sub(r"(?i)([?&][\w-]*(?:password|token|secret|signature)[\w-]*=)[^&\s]+", r"\1***", message)
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in message)


def note(message: str) -> None:
    """Show `message`, and keep it in the command's log."""
    logger.info(message)
    write(message)


def write(message: str) -> None:
    _errors.print(printable(message), soft_wrap=True)


def warn(warnings: Sequence[str], where_to_see_all: str) -> None:
    for warning in warnings[:_WARNINGS_SHOWN]:
        note(f"Warning: {warning}")
    if len(warnings) > _WARNINGS_SHOWN:
        note(f"There are {len(warnings)} warnings in all. {where_to_see_all}")


@contextmanager
def progress(label: str, total: int | None = None) -> Iterator[Callable[..., None]]:
    """A bar, and a function that takes Rich's `advance`, `completed` and `total`, or a `status`."""
    columns = (
        TextColumn("{task.description:9}"),
        BarColumn(bar_width=24),
        MofNCompleteColumn(),
        TimeRemainingColumn(compact=True, elapsed_when_finished=True),
        TextColumn("{task.fields[status]}", markup=False),
    )
    with Progress(*columns, console=_errors, refresh_per_second=2) as bars:
        task = bars.add_task(label, total=total, status="")
        yield lambda **changes: bars.update(task, **changes)


def table(headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    grid = Table(box=None, padding=(0, 1, 0, 0), pad_edge=False)
    grid.add_column(Text(headers[0]))
    for header in headers[1:]:
        grid.add_column(Text(header), justify="right")
    for row in rows:
        grid.add_row(*(Text(_cell(cell)) for cell in row))
    Console(width=1000).print(grid)  # Fitting the terminal would cut numbers short.


def _cell(value: Any) -> str:
    return f"{value:.4f}" if isinstance(value, float) else "" if value is None else printable(str(value))


def score_table(metrics: Mapping[str, Mapping[str, float]]) -> None:
    """A row for each set. Headers break in two so that all scores fit 80 columns."""
    shown = [key for key in SCORE_LABELS if any(key in scores for scores in metrics.values())]
    rows: dict[str, dict[str, float]] = {}
    for name, scores in metrics.items():
        for key, value in scores.items():
            part, _, score = key.rpartition("/")  # As in `glass/rmse`.
            rows.setdefault(f"{name}: {part}" if part else name, {})[score] = value
    table(
        ["set", "images", *(SCORE_LABELS[key].replace(" ", "\n") for key in shown)],
        ([name, *map(scores.get, ("images", *shown))] for name, scores in rows.items()),
    )


def describe_labels(labels: Mapping[str, Mapping[str, int]]) -> str:
    kinds = {
        split: " and ".join(f"{count} {kind}" for kind, count in own.items()) for split, own in labels.items()
    }
    return "; ".join(f"{split}: {text}" for split, text in kinds.items() if text) or "none"


def facts(lines: Mapping[str, Any]) -> None:
    width = max(map(len, lines))
    for label, value in lines.items():
        print(printable(f"{label:{width}}  {value}"))
