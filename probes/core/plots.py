"""From a result to a figure. Figures are made without pyplot, so they need no display and no closing."""

from typing import Any, Protocol, runtime_checkable

import numpy as np
import pandas
import seaborn
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from torch import Tensor

from probes.core.checks import ProbeError

_ORDERED = ("size", "edges kept", "layers run", "strength")
_MOST_BARS = 30
_MOST_PANELS = 20
_MOST_LINES = 150
_STRONGEST_LINES = 48
_LEAST_SHARE = 0.1
_MISSING = "0.85"


@runtime_checkable
class Cells(Protocol):
    """What is read of a ``Result``."""

    @property
    def quantity(self) -> str: ...
    @property
    def axes(self) -> dict[str, list[Any]]: ...
    @property
    def values(self) -> Tensor: ...
    @property
    def episodes(self) -> int: ...
    @property
    def baselines(self) -> dict[str, Tensor]: ...
    def select(self, **labels: Any) -> "Cells": ...
    def to_frame(self) -> pandas.DataFrame: ...


def plot_result(result: Cells) -> Figure:
    """Curves along an axis of sizes, bars for one axis, a heatmap for two, and a row of heatmaps for three."""
    names = list(result.axes)
    with seaborn.axes_style("ticks"):
        if len(names) > 2:
            return _panels(result)
        size = 6.4, 4.4
        if len(names) == 2 and names[-1] not in _ORDERED:
            size = _inches(result, names)
        elif len(names) == 1 and names[0] not in _ORDERED:
            size = 6.4, max(3.0, 1 + 0.17 * min(_MOST_BARS, len(result.values)))
        figure = Figure(figsize=size, layout="constrained")
        draw_result(figure.subplots(), result)
        return figure


def draw_result(ax: Axes, result: Cells, limit: float | None = None) -> None:
    names = list(result.axes)
    if len(names) > 2:
        raise ProbeError(f"One plot holds two axes at most: fix another first, as in result.select({names[0]}=...).")
    if names and names[-1] in _ORDERED:
        _draw_curves(ax, result)
    elif len(names) == 2:
        _draw_heatmap(ax, result, limit)
    else:
        _draw_bars(ax, result)


def literal(label: Any) -> Any:
    """Matplotlib would read text between two dollar signs as a formula."""
    return label.replace("$", r"\$") if isinstance(label, str) else label


def _centre(result: Cells) -> float:
    """The value that means no effect."""
    return float(result.baselines.get("unpatched", result.baselines.get("chance", 0)))


def _limit(result: Cells) -> float:
    """Shares get a least range, so that a layer which does next to nothing looks so. One of very many cells, such as
    a neuron, never has a large share, and would leave the map blank."""
    few = max(result.values.shape) <= _MOST_LINES and "neuron" not in result.axes
    least = _LEAST_SHARE if few and result.quantity.startswith("share") else 1e-6
    return max(float((result.values - _centre(result)).nan_to_num(0).abs().max()), least)


def _lines(result: Cells, name: str) -> list[int]:
    """The rows or columns to draw: all, or where they would be too thin to see, those with the largest effects."""
    effects = (result.values - _centre(result)).nan_to_num(0).abs().movedim(list(result.axes).index(name), 0)
    if len(effects) <= _MOST_LINES:
        return list(range(len(effects)))
    return sorted(effects.flatten(1).amax(dim=1).topk(_STRONGEST_LINES).indices.tolist())


def _tick_step(labels: list[Any]) -> int:
    """A reader can count from one number to the next, but cannot guess a name."""
    counted = all(isinstance(label, int) for label in labels) and labels == list(range(labels[0], labels[-1] + 1))
    return 5 if counted and len(labels) > 32 else 1


def _inches(result: Cells, names: list[str]) -> tuple[float, float]:
    """For a heatmap with room for every label."""
    rows, columns = (len(_lines(result, name)) for name in names)
    return max(5.0, 2.5 + min(0.6 * columns, 9.5), 2.5 + 0.11 * columns), 1.9 + max(min(0.36 * rows, 8.4), 0.11 * rows)


def _label(result: Cells) -> str:
    return result.quantity + (f" ({result.episodes:,} episodes)" if result.episodes > 1 else "")


def _draw_heatmap(ax: Axes, result: Cells, limit: float | None, lines: Cells | None = None) -> None:
    """``lines`` is a larger result of which this is a panel, and which decides the rows and columns."""
    kept = [_lines(lines or result, name) for name in result.axes]
    rows, columns = ([along[at] for at in ats] for along, ats in zip(result.axes.values(), kept, strict=True))
    frame = pandas.DataFrame(result.values[kept[0]][:, kept[1]].cpu().numpy(), index=rows, columns=columns)
    colour_bar = limit is None
    limit = limit or _limit(result)
    largest = float(result.values.nan_to_num(0).abs().max())
    decimals = 3 if largest < 0.05 else 2 if largest < 10 else 1
    annotated = len(columns) <= 17 and len(rows) <= 24 and colour_bar
    colours = {"cmap": "RdBu_r", "vmin": _centre(result) - limit, "vmax": _centre(result) + limit}
    if result.quantity.endswith("accuracy") and not result.baselines:
        colours = {"cmap": "Reds", "vmin": 0, "vmax": 1}
    if type(ax.figure.canvas) is FigureCanvasBase:
        # Without a canvas that keeps its renderer, measuring each tick label takes a whole figure's memory.
        FigureCanvasAgg(ax.get_figure(root=True))
    ax.set_facecolor(_MISSING)
    seaborn.heatmap(
        frame.rename(literal).rename(columns=literal),
        ax=ax,
        annot=frame.round(decimals).to_numpy() + 0.0 if annotated else False,
        fmt=f".{decimals}f",
        annot_kws={"size": 8},
        cbar=colour_bar,
        # Automatic ticks are measured by drawing the whole figure, which takes longer than the rest.
        xticklabels=_tick_step(columns),
        yticklabels=_tick_step(rows),
        **colours,
    )
    for axis, (name, along), shown in zip((ax.yaxis, ax.xaxis), result.axes.items(), (rows, columns), strict=True):
        axis.set_label_text(name if len(shown) == len(along) else f"{name}, the {len(shown)} of largest effect")
        axis.set_tick_params(labelsize=9 if len(shown) <= 24 else 7)
    crowded = len(columns) * max(len(str(label)) for label in columns) > 40 * _tick_step(columns)
    ax.tick_params(axis="x", rotation=90 if crowded else 0)
    ax.tick_params(axis="y", rotation=0)
    ax.set_title(_label(result), size=10)


def _panels(result: Cells) -> Figure:
    name = min(result.axes, key=lambda name: len(result.axes[name]))
    labels = result.axes[name]
    others = [other for other in result.axes if other != name]
    if len(labels) > _MOST_PANELS:
        raise ProbeError(f"This would take {len(labels)} panels: fix an axis first, as in result.select({name}=...).")
    height, width = (max(3.8, 1.4 + 0.11 * len(_lines(result, other))) for other in others)
    columns = min(4 if width < 5 else 2, len(labels))
    rows = -(-len(labels) // columns)
    figure = Figure(figsize=(width * columns + 1.5, height * rows), layout="constrained")
    for index, label in enumerate(labels):
        ax = figure.add_subplot(rows, columns, index + 1)
        _draw_heatmap(ax, result.select(**{name: label}), _limit(result), result)
        ax.set_title(literal(f"{name} {label}"), size=10)
    figure.colorbar(ax.collections[0], ax=figure.axes, label=_label(result), shrink=min(1, 1.5 / rows))
    return figure


def _draw_curves(ax: Axes, result: Cells) -> None:
    *groups, along = result.axes
    frame = result.to_frame()
    for label, curve in frame.groupby(groups[0], sort=False) if groups else [(None, frame)]:
        x = curve[along].to_numpy()
        seaborn.lineplot(x=x, y=curve["value"].to_numpy(), marker="o", markersize=4, label=literal(label), ax=ax)
        ax.fill_between(x, curve["low"], curve["high"], color=ax.lines[-1].get_color(), alpha=0.2, linewidth=0)
    ax.set(xlabel=along, ylabel=result.quantity, xscale="log" if along == "edges kept" else "linear")
    seaborn.despine(ax=ax)


def _draw_bars(ax: Axes, result: Cells) -> None:
    """Of many cells, only the largest."""
    [name] = result.axes or [""]
    frame = result.to_frame().assign(**{"": ""})
    shown = frame.loc[frame["value"].abs().nlargest(_MOST_BARS).index.sort_values()]
    seaborn.barplot(
        x=shown["value"].to_numpy(), y=shown[name].astype(str).map(literal).to_numpy(), orient="h", color="C0", ax=ax
    )
    ax.hlines(np.arange(len(shown)), shown["low"], shown["high"], color="0.15")
    ax.set(xlabel=_label(result), ylabel=name if len(shown) == len(frame) else f"{name}, the {len(shown)} largest")
    ax.tick_params(axis="y", labelsize=8)
    seaborn.despine(ax=ax)
