"""Searches settings for the best validation score. It never sees a test set."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import yaml

from cmi.config import Config
from cmi.config.workflow import Range
from cmi.data.shards import ShardReader
from cmi.errors import UserError
from cmi.files import whole_file, writable
from cmi.recipes import flatten, with_settings
from cmi.remote import AnyPath
from pipelines import display
from pipelines.search.ledger import Entries, Trial, describe
from pipelines.search.proposals import propose
from pipelines.search.study import Study, open_study
from pipelines.stages.train import InitialModel, create_training_key
from pipelines.workspace import Workspace

DEFAULT_TRIALS = 12
SEARCH_TAG = "cmi.search_run"
SUMMARY_TAG = "mlflow.note.content"
PICTURES = ("scores.png", "curves.png")
_SIGNIFICANCE_LEVEL = 0.05
_RECIPE = "best.yaml"


def extremes(config: Config) -> list[Config]:
    """The config with each choice and each range's ends, which shows that the space is usable."""
    configs = []
    for key, values in config.tune.space.items():
        if key.startswith(("task", "teacher.", "tune.", "promote.", "data.")) and key != "data.size":
            raise UserError(f"tune.space: {key} cannot be searched, as it changes how trials are judged.")
        if key == "data.size" and isinstance(values, Range):
            raise UserError("tune.space: give data.size as a list, since each size needs shards of its own.")
        try:
            tried = values.extremes() if isinstance(values, Range) else values
            configs += [with_settings(config, {key: value}) for value in tried]
        except UserError as error:
            raise UserError(f"tune.space: {error} (A range of whole numbers needs integer: true.)") from None
    return configs


def tune(
    config: Config,
    shards: Mapping[int, AnyPath],
    experiment: str,
    workspace: Workspace,
    start: InitialModel | None = None,
    for_training: bool = False,
) -> dict[str, Any]:
    """With `for_training`, the result has the settings to train as `adopted`.

    The trainings that decide on those run outside the time budget.
    """
    if not ShardReader(shards[config.data.size], "validation"):
        raise UserError("A search needs validation images. Add images, or raise data.validation_fraction.")
    search = config.tune
    short = with_settings(config, {"train.epochs": search.epochs}) if search.epochs else config
    # The budget is not among the inputs, so a larger one continues the same search.
    search_inputs = search.model_dump(mode="json", include={"space", "rungs", "reduction"})
    key = create_training_key(short, shards[config.data.size], start, search=search_inputs)
    limit = search.trials or (None if search.minutes else DEFAULT_TRIALS)
    seconds = 60 * search.minutes if search.minutes else math.inf
    baseline = {key: flatten(short.model_dump(mode="json"))[key] for key in search.space}

    def supply(entries: Entries) -> Trial | None:
        trials = entries.trials
        searched = [trial for trial in trials if trial.purpose != "repeat"]
        if not trials:
            return Trial(0, baseline, "baseline")
        has_time = entries.seconds < seconds
        if not has_time and not for_training:
            return None
        may_propose = has_time and len(searched) < (limit or math.inf)
        if may_propose and (settings := propose(search.space, trials, config.seed)):
            return Trial(len(trials), settings, "proposal")
        repeats = len(trials) - len(searched)
        leader = _best(searched)
        if repeats < search.repeats and trials[0].state == "finished" and leader is not trials[0]:
            return Trial(len(trials), baseline | {"seed": config.seed + repeats + 1}, "repeat")
        return None

    rungs = [search.reduction**-level for level in range(search.rungs, 0, -1)]
    with open_study("tune", key, short, workspace, experiment) as study:
        trials = study.complete(supply, shards, limit, rungs, seconds, start)
        result = _conclude(study, config, trials, _objective(config, shards[config.data.size]))
    if not for_training:
        return result

    winner = result["best"]
    is_better = trials[0].state == "diverged"
    if result.get("within_seed_noise") is False:
        # The best of many trials is also the luckiest, so it must repeat its lead with other seeds.
        baseline_scores = _get_seed_scores(trials)

        def supply_repeat(entries: Entries) -> Trial | None:
            count = len(entries.trials)
            settings = winner | {"seed": config.seed + count + 1}
            return Trial(count, settings, "repeat") if count < len(baseline_scores) - 1 else None

        key = create_training_key(short, shards[config.data.size], start, confirm=winner)
        with open_study("confirm", key, short, workspace, experiment) as study:
            repeats = study.complete(supply_repeat, shards, len(baseline_scores) - 1, start=start)
            study.run.client.set_terminated(study.run.id)
        scores = _get_seed_scores(repeats)
        is_better = len(scores) == len(repeats) and is_significantly_higher(scores, baseline_scores)
        result["confirmation"] = {"scores": scores, "baseline_scores": baseline_scores, "passed": is_better}
    if not is_better and winner != baseline:
        verdict = (
            "Other seeds did not confirm the winner's lead."
            if "confirmation" in result
            else result["summary"]
        )
        display.note(f"{verdict} The training keeps the recipe's values.")
    return result | {"adopted": winner if is_better else baseline}


def is_significantly_higher(scores: Sequence[float], baseline_scores: Sequence[float]) -> bool:
    """Student's one-sided test with pooled variance, which needs three scores in all."""
    from scipy.stats import ttest_ind  # Slow to import.

    return bool(ttest_ind(scores, baseline_scores, alternative="greater").pvalue < _SIGNIFICANCE_LEVEL)


def _get_seed_scores(trials: Sequence[Trial]) -> list[float]:
    """Of the finished trials that differ in nothing but their seed."""
    finished = (trial for trial in trials if trial.purpose != "proposal" and trial.state == "finished")
    return [trial.score for trial in finished if trial.score is not None]


def _objective(config: Config, shards: AnyPath) -> str:
    if config.task == "rgb_nir":
        return "match"
    on_strokes = any(kind.endswith("scribble") for kind in ShardReader(shards, "validation").labels)
    return "stroke_accuracy" if on_strokes else "s_measure"


def _best(trials: Sequence[Trial]) -> Trial | None:
    finished = [trial for trial in trials if trial.state == "finished"]
    return max(finished, key=lambda trial: trial.score or 0, default=None)


def compare_with_baseline(best: Trial, trials: Sequence[Trial]) -> dict[str, Any]:
    """The winner's lead over the starting setting, set against how much that varies by seed."""
    baseline = trials[0]
    if best is baseline:
        return {"lead": 0.0, "within_seed_noise": True, "summary": "No trial beat the starting setting."}
    if baseline.state != "finished" or best.score is None or baseline.score is None:
        return {
            "summary": f"The starting setting has no score to compare with: it ended as {baseline.state}."
        }
    seeds = _get_seed_scores(trials)
    lead = best.score - baseline.score
    said = f"The winner leads the starting setting by {lead:.4f}"
    if len(seeds) < 2:
        return {"lead": lead, "summary": f"{said}. Seed noise was not measured, so that may be chance."}
    # Two deviations of the difference between two trainings.
    noise = 2 * math.sqrt(2) * statistics.stdev(seeds)
    verdict = "within" if lead <= noise else "beyond"
    summary = f"{said}, which is {verdict} seed noise ({noise:.4f}, from {len(seeds)} seeds)."
    return {"lead": lead, "seed_noise": noise, "within_seed_noise": lead <= noise, "summary": summary}


def _conclude(study: Study, config: Config, trials: list[Trial], objective: str) -> dict[str, Any]:
    searched = [trial for trial in trials if trial.purpose != "repeat"]
    best = _best(searched)
    if best is None:
        study.run.client.set_terminated(study.run.id, "FAILED")
        raise UserError(f"No trial finished. The first one says: {trials[0].error}")
    comparison = compare_with_baseline(best, trials)
    # Written each time, because the full training's epochs are not among the search's inputs.
    recipe = yaml.safe_dump(with_settings(config, best.settings).model_dump(mode="json"), sort_keys=False)
    with whole_file(study.folder / _RECIPE) as partial:
        partial.write_text(recipe)
    if not study.run.finished:
        from pipelines.search.plots import plot_curves, plot_scores

        study.run.client.log_text(study.run.id, recipe, _RECIPE)
        with writable(study.folder) as folder:
            scores, curves = (folder / name for name in PICTURES)
            plot_scores(searched, list(config.tune.space), best, scores)
            plot_curves(trials, best, curves)
            for path in (scores, curves):
                study.run.client.log_artifact(study.run.id, path)
        study.run.log_results({f"best/val/{objective}": best.score or 0}, len(trials))
        study.run.set_tags(
            {SUMMARY_TAG: f"Best: {describe(best)}. {comparison['summary']}", "cmi.best_trial": best.number}
        )
        study.run.client.set_terminated(study.run.id)
    described = [asdict(trial) | {"pruned": trial.state == "pruned"} for trial in trials]
    return comparison | {
        "best": best.settings,
        "objective": objective,
        "score": best.score,
        "trials": [trial for trial in described if trial["purpose"] != "repeat"],
        "repeats": [trial for trial in described if trial["purpose"] == "repeat"],
        "recipe": str(study.folder / _RECIPE),
        "run_id": study.run.id,
    }
