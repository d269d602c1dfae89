"""The figure of the study of conflicts."""

from collections.abc import Sequence
from typing import Any

import seaborn
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase

from mechicl.studies.conflict.dial import Dial
from mechicl.studies.conflict.study import ConflictStudy
from mechicl.studies.conflict.tables import trial_name
from mechicl.studies.shared.intervals import Estimate

_MEMORY, _CONTEXT = "C3", "C0"


def plot_conflict(study: ConflictStudy) -> Figure:
    """Who wins, where, and who the rivals are; and below, what a dial can do."""
    figure = Figure(figsize=(13, 8 if study.dial else 4.2), layout="constrained")
    top, *bottom = figure.subfigures(2 if study.dial else 1, 1, squeeze=False)[:, 0]
    outcomes, lens, rivals = top.subplots(1, 3)
    bands = [each.band for each in study.presence]
    for name, colour in (("memory", _MEMORY), ("context", _CONTEXT), ("neither", "0.5")):
        _line(outcomes, bands, [getattr(each.outcomes, name) for each in study.presence], color=colour, label=name)
    _finish(outcomes, "Who wins a conflict", "class rank", "share of conflicts")
    for name, colour in (("memory", _MEMORY), ("context", _CONTEXT)):
        _line(lens, study.stages, getattr(study.presence[0], name), color=colour, label=name)
    _finish(lens, f"The two pulls, class ranks {bands[0]}", "logit lens after", "logits for its own answer")
    bands = [each.band for each in study.rivals]
    for name, label, colour in (("memory", "memory's guess", _MEMORY), ("neighbour", "right label's neighbour", "C2")):
        _line(rivals, bands, [getattr(each, name) for each in study.rivals], color=colour, label=label)
        rivals.plot([getattr(each, f"{name}_control").value for each in study.rivals], ":", color=colour)
    _finish(rivals, "Rivals in ICL (dotted: control)", "label rank", "share of outside winners")
    for ax in (outcomes, rivals):
        ax.set_ylim(-0.03, 1.03)
    if study.dial:
        _draw_dial(bottom[0], study.dial)
    return figure


def _draw_dial(figure: FigureBase, dial: Dial) -> None:
    steering, subspaces = figure.subplots(1, 2, sharey=True)
    for trial, colour in zip(dial.trials, ("0.5", "C1", "C4"), strict=False):
        for ax, settings in ((steering, trial.steering), (subspaces, trial.subspaces)):
            sizes = [f"{each.size:g}" for each in settings]
            _line(ax, sizes, [each.context for each in settings], color=colour, label=trial_name(trial))
            ax.plot([each.random.value for each in settings], ":", color=colour)
            ax.axhline(trial.bonus.value, linestyle="--", linewidth=0.8, color=colour)
    _finish(steering, "One vector (dotted: random; dashed: flat bonus)", "strength", "context's share of conflicts")
    _finish(subspaces, "A learned subspace", "rank", "")
    steering.set_ylim(-0.03, 1.03)


def _line(ax: Axes, names: Sequence[str], points: Sequence[Estimate], **style: Any) -> None:
    ax.plot([point.value for point in points], "o-", markersize=4, **style)
    low, high = [point.low for point in points], [point.high for point in points]
    ax.fill_between(range(len(points)), low, high, color=style["color"], alpha=0.15, linewidth=0)
    every = 1 + len(names) // 14
    slant: dict[str, Any] = {"rotation": 30, "ha": "right"} if any(len(name) > 5 for name in names) else {}
    ax.set_xticks(range(0, len(names), every), names[::every], **slant)


def _finish(ax: Axes, title: str, xlabel: str, ylabel: str) -> None:
    ax.set(title=title, xlabel=xlabel, ylabel=ylabel)
    ax.legend(frameon=False)
    seaborn.despine(ax=ax)
