"""Pictures of a search."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pipelines.search.ledger import Trial

_SYMBOLS = {"loss.mi_weight": "λ", "model.latent_dim": "K"}


def plot_scores(trials: Sequence[Trial], keys: Sequence[str], best: Trial, path: Path) -> None:
    """The score over each searched key and, where there are two or more, over the first two together."""
    scored = [trial for trial in trials if trial.score is not None]
    finished = [trial for trial in scored if trial.state == "finished"]
    pruned = [trial for trial in scored if trial.state == "pruned"]
    panels = (
        [(key, None) for key in keys] if len(keys) < 2 else [tuple(keys[:2]), *((key, None) for key in keys)]
    )
    figure = Figure(figsize=(4.4 * len(panels), 3.8), layout="constrained")
    for axes, (across, up) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        x = _positions(axes, "x", str(across), scored)
        y = _positions(axes, "y", up, scored) if up else {trial.number: trial.score for trial in scored}

        def draw(group: Sequence[Trial], axes: Axes = axes, x: Any = x, y: Any = y, **style: Any) -> Any:
            return axes.scatter([x[t.number] for t in group], [y[t.number] for t in group], **style)

        draw(pruned, marker="x", color="grey", label="pruned, as scored then")
        dots = draw(
            finished, c=[trial.score for trial in finished], s=70, edgecolors="black", label="finished"
        )
        draw([best], s=260, facecolors="none", edgecolors="crimson", label="best")
        axes.margins(0.12)
        if up:
            figure.colorbar(dots, label="validation score")
        else:
            axes.set_ylabel("validation score")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def plot_curves(trials: Sequence[Trial], best: Trial, path: Path) -> None:
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    colours = {"baseline": "tab:blue", "repeat": "lightskyblue", "proposal": "grey", "best": "crimson"}
    labels = {
        "baseline": "starting setting",
        "repeat": "the same, other seeds",
        "proposal": "others",
        "best": "best",
    }
    for trial in trials:
        kind = "best" if trial is best else trial.purpose
        if points := sorted((100 * float(share), score) for share, score in trial.curve.items()):
            axes.plot(*zip(*points, strict=True), ".-", color=colours[kind], label=labels.pop(kind, None))
    axes.set(xlabel="share of the training done (%)", ylabel="validation score")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def _positions(axes: Axes, side: str, key: str, trials: Sequence[Trial]) -> dict[int, Any]:
    """Each trial's place along an axis, whose scale is set to suit the values."""
    values = {trial.number: trial.settings[key] for trial in trials}
    axes.set(**{f"{side}label": _SYMBOLS.get(key, key)})
    if not all(type(value) in (int, float) for value in values.values()):
        return {number: str(value).replace("$", r"\$") for number, value in values.items()}
    positive = [value for value in values.values() if value > 0]
    if positive and max(positive) > 4 * min(positive):
        getattr(axes, f"set_{side}scale")("symlog", linthresh=min(positive), linscale=0.3)
        ticks = [0] * (len(positive) < len(values))
        for value in sorted(positive):
            if not ticks or value > 1.7 * ticks[-1]:
                ticks.append(value)
        getattr(axes, f"set_{side}ticks")(ticks, [f"{tick:g}" for tick in ticks])
    return values
