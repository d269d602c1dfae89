"""The figure of the study of conflicts."""

from collections.abc import Sequence
from typing import Any

import seaborn
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mechicl.studies.conflict.presence import Presence
from mechicl.studies.conflict.rivals import Rivals
from mechicl.studies.shared.intervals import Estimate

_MEMORY = "C3"
_CONTEXT = "C0"


def plot_conflict(stages: list[str], presence: list[Presence], rivals: list[Rivals]) -> Figure:
    """Who wins, where, and who the rivals are."""
    figure = Figure(figsize=(13, 4.2), layout="constrained")
    outcomes, lens, winners = figure.subplots(1, 3)
    bands = [each.band for each in presence]
    for name, colour in (("memory", _MEMORY), ("context", _CONTEXT), ("neither", "0.5")):
        _line(outcomes, bands, [getattr(each.outcomes, name) for each in presence], color=colour, label=name)
    _finish(outcomes, "Who wins a conflict", "class rank", "share of conflicts")
    for name, colour in (("memory", _MEMORY), ("context", _CONTEXT)):
        _line(lens, stages, getattr(presence[0], name), color=colour, label=name)
    _finish(lens, f"The two pulls, class ranks {bands[0]}", "logit lens after", "logits for its own answer")
    bands = [each.band for each in rivals]
    for name, label, colour in (("memory", "memory's guess", _MEMORY), ("neighbour", "right label's neighbour", "C2")):
        _line(winners, bands, [getattr(each, name) for each in rivals], color=colour, label=label)
        winners.plot([getattr(each, f"{name}_control").value for each in rivals], ":", color=colour)
    _finish(winners, "Rivals in ICL (dotted: control)", "label rank", "share of outside winners")
    for ax in (outcomes, winners):
        ax.set_ylim(-0.03, 1.03)
    return figure


def _line(ax: Axes, names: Sequence[str], points: Sequence[Estimate], **style: Any) -> None:
    ax.plot([point.value for point in points], "o-", markersize=4, **style)
    low = [point.low for point in points]
    high = [point.high for point in points]
    ax.fill_between(range(len(points)), low, high, color=style["color"], alpha=0.15, linewidth=0)
    every = 1 + len(names) // 14
    slant: dict[str, Any] = {"rotation": 30, "ha": "right"} if any(len(name) > 5 for name in names) else {}
    ax.set_xticks(range(0, len(names), every), names[::every], **slant)


def _finish(ax: Axes, title: str, xlabel: str, ylabel: str) -> None:
    ax.set(title=title, xlabel=xlabel, ylabel=ylabel)
    ax.legend(frameon=False)
    seaborn.despine(ax=ax)
