"""Each command's result as people read it."""

from typing import Any

from cmi.data.problems import Problem, format_examples, format_problems
from cmi.metrics.objective import label
from pipelines import display


def check(result: dict[str, Any]) -> None:
    _sets(result)
    for name, facts in result["sets"].items():
        if reason := facts.get("depth_encoding_reason"):
            print(display.printable(f"Depth of {name} is read as {facts['depth_encoding']}: {reason}."))
    for entry in format_problems(
        Problem(one["path"], one["kind"], one["message"]) for one in result["problems"]
    ):
        print(display.printable(entry))
    if "preview" in result:
        print(display.printable(f"The contact sheet is {result['preview']}."))
    if result["task"] != "full":
        print(f"The task is {result['task']}.")
    if result["depth_to_make"]:
        print(
            display.printable(f"Depth will be made from two views for {', '.join(result['depth_to_make'])}.")
        )
    errors = sum(problem["fatal"] for problem in result["problems"])
    print(f"Errors: {errors}. Warnings: {len(result['problems']) - errors}.")
    if not errors and not any(found["train"] for found in result["sets"].values()):
        print("There is nothing to train on here, only sets to evaluate on.")


def shard(result: dict[str, Any]) -> None:
    _sets(result)
    display.facts({"shards": result["folder"], "stages": _stages(result)})


def run(result: dict[str, Any]) -> None:
    if "tune" in result:
        tune(result["tune"])
        print()
    validation = {"validation": result["validation"]} if result.get("validation") else {}
    if scores := validation | result["metrics"]:
        display.score_table(scores | _label_scores_without_overlap(result))
    for sentence in _describe_overlap(result):
        print(display.printable(sentence))
    _print_set_notes(result.get("sets", {}))
    facts = {
        "model": result["model"],
        "MLflow run": result.get("run_id"),
        "labels": result.get("labels") and display.describe_labels(result["labels"]),
        "report": result.get("report"),
        "embedding": ", ".join(f"{name} {value:.3f}" for name, value in result["embedding"].items()),
        "stages": _stages(result),
    }
    display.facts({label: value for label, value in facts.items() if value})
    if "promotion" in result:
        print()
        promotion(result["promotion"])


def tune(result: dict[str, Any]) -> None:
    keys = list(result["best"])
    rows = [
        [
            trial["number"],
            *(str(trial["settings"][key]) for key in keys),
            trial["state"],
            trial["steps"],
            trial["score"],
        ]
        for trial in result["trials"]
    ]
    display.table(["trial", *keys, "state", "steps", f"validation {label(result['objective'])}"], rows)
    best = ", ".join(f"{key}={value}" for key, value in result["best"].items())
    display.facts({"best": best, "verdict": result["summary"], "recipe": result["recipe"]})


def ablate(result: dict[str, Any]) -> None:
    from pipelines.stages.ablate import as_table

    table = as_table(result["rows"])
    display.table(table.headers, table.rows)
    display.facts({"tables": ", ".join(result["tables"]), "stages": _stages(result)})


def report(result: dict[str, Any]) -> None:
    display.facts({"report": result["report"], "tables": ", ".join(result["tables"])})


def registry(result: dict[str, Any]) -> None:
    if not result["models"]:
        print("No model is registered yet. cmi run registers one.")
    for name, model in result["models"].items():
        rows = [
            [
                one["uri"],
                " ".join(one["aliases"]),
                one["validation_score"],
                label(one["objective"]),
                one["created"][:10],
                one["run_id"],
            ]
            for one in model["versions"]
        ]
        display.table([name, "aliases", "validation", "", "made", "run"], rows)
        if floors := model.get("floors"):
            print(f"Floors: {', '.join(f'{key}={value}' for key, value in floors.items())}.")
        for move in model["history"]:
            change = f"{move['action']} {move['previous'] or 'none'} -> {move['version'] or 'none'}"
            print(
                display.printable(f"{move['when']} {move['who']}: {change}. {move['reason'] or ''}".rstrip())
            )


def promotion(result: dict[str, Any]) -> None:
    evidence, version = result["evidence"], f"Version {result['version']} of {result['name']}"
    if evidence is None:
        print(f"{version} is the champion already.")
        return
    numbers = {"candidate": result["version"], "champion": result["previous"]}
    scores = {
        f"{side} {numbers[side]}": evidence[side] | {"images": evidence["images"]}
        for side in numbers
        if side in evidence
    }
    if scores:
        display.score_table(scores)
    if source := evidence.get("images_from"):
        print(display.printable(f"Compared on {source}."))
    if left_out := evidence.get("left_out_as_trained_on"):
        print(f"Validation images left out because a model was trained on them: {left_out}.")
    if "gain" in evidence and not evidence["objections"]:
        low, high = evidence["gain_interval"]
        print(f"Its gain is {evidence['gain']:+.4f}, with a 95% interval of {low:+.4f} to {high:+.4f}.")
    for objection in evidence["objections"]:
        print(objection)
    verdict = (
        "the champion" + (", by force" if evidence["objections"] else "") if result["passed"] else "refused"
    )
    print(f"{version} {'would be' if result['dry_run'] else 'is'} {verdict}.")


def rollback(result: dict[str, Any]) -> None:
    verb = "would be" if result["dry_run"] else "is"
    print(
        f"Version {result['version']} of {result['name']} {verb} the champion again, "
        f"in place of {result['previous']}."
    )


def _sets(result: dict[str, Any]) -> None:
    counts = ["samples", "train", "validation", "test"]
    counts += ["unlabelled"] * any("unlabelled" in found for found in result["sets"].values())
    details = {"train_overlap_count": "seen in training", "depth_encoding": "depth"}
    details = {
        key: header for key, header in details.items() if any(key in one for one in result["sets"].values())
    }
    rows = [
        [name, *(found.get(count, 0) for count in counts), *map(found.get, details)]
        for name, found in result["sets"].items()
    ]
    if rows:
        display.table(["set", *counts, *details.values()], rows)


def _label_scores_without_overlap(result: dict[str, Any]) -> dict[str, Any]:
    return {
        f"{name}, unseen": scores
        for name, scores in result.get("metrics_without_overlap", {}).items()
        if result["sets"][name]["train_overlap_count"]
    }


def _describe_overlap(result: dict[str, Any]) -> list[str]:
    """A sentence for each scored set whose scores are no clean test of the model."""
    counts = {name: facts["train_overlap_count"] for name, facts in result.get("sets", {}).items()}
    if None in counts.values():
        return [
            "This model has no fingerprints of its training images, so their overlap with these is unknown."
        ]
    return [
        f"{count} of the {result['metrics'][name]['images']} images of {name} are near-duplicates of "
        "the model's training or validation images. "
        + (
            f"The row '{name}, unseen' scores the others."
            if name in result["metrics_without_overlap"]
            else "These are scores on its training data, not test scores."
        )
        for name, count in counts.items()
        if count
    ]


def _print_set_notes(sets: dict[str, Any]) -> None:
    for name, facts in sets.items():
        if missing := facts["without_depth"]:
            print(
                display.printable(
                    f"Scored with zero depth in {name}, having none: {format_examples(missing)}."
                )
            )


def _stages(result: dict[str, Any]) -> str:
    return ", ".join(f"{name} {state}" for name, state in result["stages"].items())
