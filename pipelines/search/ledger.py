"""A search's whole state in one file, so that a restart loses and repeats nothing.

Ray Tune's own ASHA forgets its rungs on a restart, and stops a trial by killing it, which leaves
Ray Train's processes behind. Here the loop asks the ledger and returns by itself.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from cmi.files import read_json, require_format, write_json
from cmi.remote import AnyPath
from cmi.training.files import MODEL
from pipelines.locks import locked

FORMAT = 1
LEDGER = "ledger.json"
_MODEL_PATH_DEPTH = len(f"train/KEY/{MODEL}".split("/"))
State = Literal["running", "paused", "finished", "pruned", "diverged", "failed"]


@dataclass
class Trial:
    number: int
    settings: dict[str, Any]
    purpose: str
    """`baseline`, `proposal`, `repeat`, or an ablation's row."""
    state: State = "running"
    """`paused` is for a trial that the time budget stopped. A larger budget resumes it."""
    score: float | None = None
    """The best validation S at an epoch's end; for a pruned trial, the S that it was pruned at."""
    steps: int = 0
    rungs: dict[str, float] = field(default_factory=dict)
    curve: dict[str, float] = field(default_factory=dict)
    """Validation S by the share of the training done."""
    model: str | None = None
    error: str | None = None
    startup_seconds: float | None = None
    warnings: list[str] = field(default_factory=list)


def describe(trial: Trial) -> str:
    settings = ", ".join(f"{key.rpartition('.')[2]}={value}" for key, value in trial.settings.items())
    return f"{trial.purpose} {trial.number} ({settings})"


@dataclass
class Entries:
    trials: list[Trial] = field(default_factory=list)
    seconds: float = 0.0
    """Time spent so far, over all starts."""


@dataclass(frozen=True)
class Ledger:
    path: AnyPath

    def read(self) -> Entries:
        if not self.path.exists():
            return Entries()
        saved = read_json(self.path)
        require_format(self.path, saved["format"], FORMAT)
        trials = [Trial(**trial) for trial in saved["trials"]]
        for trial in trials:
            if trial.model:  # The store may have moved since.
                within_store = "/".join(trial.model.split("/")[-_MODEL_PATH_DEPTH:])
                trial.model = str(self.path.parent.parent.parent / within_store)
            if trial.state == "pruned" and trial.purpose != "proposal":
                trial.state, trial.score = "paused", None  # Older ledgers record a timeout so.
        return Entries(trials, saved["seconds"])

    @contextmanager
    def edit(self) -> Iterator[Entries]:
        with locked(self.path.parent / "ledger.lock"):
            entries = self.read()
            before = asdict(entries)
            yield entries
            if (after := asdict(entries)) != before:
                write_json(self.path, {"format": FORMAT, **after})

    def update(self, number: int, **changes: Any) -> None:
        with self.edit() as entries:
            vars(entries.trials[number]).update(changes)


@dataclass
class Asha:
    """Asynchronous successive halving, as the referee of one trial."""

    ledger: Ledger
    number: int
    rungs: Sequence[float]
    reduction: int
    seconds: float
    """The search's time budget."""
    is_out_of_time: bool = False
    """Set at a validation. The loop then writes a checkpoint and pauses."""

    def allows(self, step: int, steps: int, score: float, rung: int | None) -> bool:
        with self.ledger.edit() as entries:
            trial = entries.trials[self.number]
            trial.steps, trial.curve[f"{step / steps:.4f}"] = step, score
            beaten = False
            # The baseline is the yardstick, and a resumed trial keeps the rungs that it has passed.
            if rung is not None and str(rung) not in trial.rungs and trial.purpose != "repeat":
                trial.rungs[str(rung)] = score
                field = [other.rungs[str(rung)] for other in entries.trials if str(rung) in other.rungs]
                better = sum(other > score for other in field)
                beaten = trial.purpose == "proposal" and better >= max(1, len(field) // self.reduction)
            if step < steps and beaten:
                trial.state, trial.score = "pruned", score
            elif step < steps and trial.purpose == "proposal" and entries.seconds >= self.seconds:
                trial.state, self.is_out_of_time = "paused", True
            return trial.state != "pruned"
