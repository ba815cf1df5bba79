"""Trains the rows of the paper's Table 4 over several seeds."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from cmi.config import Config
from cmi.data.shards import ShardReader
from cmi.errors import UserError
from cmi.files import writable
from cmi.metrics.results import HEADLINE
from cmi.remote import AnyPath
from cmi.tables import Table
from pipelines import display
from pipelines.locations import locate
from pipelines.search.ledger import Entries, Trial
from pipelines.search.study import open_study
from pipelines.stages.train import create_training_key
from pipelines.workspace import Workspace

ROWS: dict[str, dict[str, Any]] = {
    "Base": {"model.embedding": "none"},
    "K3": {"model.latent_dim": 3},
    "K32": {"model.latent_dim": 32},
    "SS": {"model.embedding": "linear"},
    "W0": {"loss.mi_weight": 0},
    "W1": {"loss.mi_weight": 1},
    "P_f": {"model.output": "fused"},
    "S_rgb": {"model.streams": "rgb"},
    "S_rgbd": {"model.streams": "joined"},
    "CMINet": {},
}


def choose_rows(names: Sequence[str]) -> list[str]:
    if unknown := set(names) - set(ROWS):
        raise UserError(f"--row {min(unknown)}: the rows are {', '.join(ROWS)}.")
    return [row for row in ROWS if row in names or not names]


def ablate(
    config: Config,
    shards: AnyPath,
    rows: Sequence[str],
    seeds: int,
    experiment: str,
    workspace: Workspace,
) -> dict[str, Any]:
    has_tests = len(ShardReader(shards, "test")) > 0
    if not has_tests and not ShardReader(shards, "validation"):
        raise UserError("There is nothing to score on. Add a test set, or raise data.validation_fraction.")
    # Seed by seed, so that an interrupted ablation has whole tables first.
    wanted = [(row, ROWS[row] | {"seed": config.seed + offset}) for offset in range(seeds) for row in rows]

    def supply(entries: Entries) -> Trial | None:
        begun = [(trial.purpose, trial.settings) for trial in entries.trials]
        return next((Trial(len(begun), s, row) for row, s in wanted if (row, s) not in begun), None)

    with open_study("ablate", create_training_key(config, shards), config, workspace, experiment) as study:
        everything = study.complete(supply, {config.data.size: shards}, len(wanted))
        trials = [trial for trial in everything if (trial.purpose, trial.settings) in wanted]
        if failed := [trial for trial in trials if trial.state == "failed"]:
            study.run.client.set_terminated(study.run.id, "FAILED")
            raise UserError(
                f"{failed[0].purpose} failed, and the same command tries again: {failed[0].error}"
            )

        values: dict[str, Any] = {row: defaultdict(lambda: defaultdict(list)) for row in rows}
        for trial in trials:
            if trial.model is None:
                display.note(f"Warning: {trial.purpose} diverged with seed {trial.settings['seed']}.")
                continue
            split: Any = "test" if has_tests else "validation"
            record = workspace.evaluate(locate(trial.model), shards, split)
            for set_name, scores in record.result["metrics"].items():
                for score in HEADLINE:
                    values[trial.purpose][set_name][score].append(scores[score])
        result = {
            row: {
                name: {score: _spread(found) for score, found in by_score.items()}
                for name, by_score in sets.items()
            }
            for row, sets in values.items()
        }
        with writable(study.folder) as folder:
            paths = as_table(result).save(folder / "ablation")
            for path in paths:
                study.run.client.log_artifact(study.run.id, path)
        study.run.client.set_terminated(study.run.id)
        tables = [str(study.folder / path.name) for path in paths]
        return {"rows": result, "tables": tables, "run_id": study.run.id}


def as_table(rows: dict[str, Any]) -> Table:
    def cell(spread: dict[str, Any]) -> str:
        return f"{spread['mean']:.4f}" + ("" if spread["std"] is None else f" ± {spread['std']:.4f}")

    lines = [
        [name, row, len(scores["mae"]["values"]), *(cell(scores[score]) for score in HEADLINE)]
        for row, sets in rows.items()
        for name, scores in sets.items()
    ]
    lines += [["diverged", row, 0, *[""] * len(HEADLINE)] for row, sets in rows.items() if not sets]
    return Table(
        ["set", "row", "seeds", "S", "mean F", "mean E", "MAE"], sorted(lines, key=lambda line: line[0])
    )


def _spread(values: list[float]) -> dict[str, Any]:
    deviation = statistics.stdev(values) if len(values) > 1 else None
    return {"mean": statistics.fmean(values), "std": deviation, "values": values}
