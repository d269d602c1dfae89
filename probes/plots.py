"""From a result to a figure. Figures are made without pyplot, so they need no display and no closing."""

from typing import Any, Protocol, runtime_checkable

import numpy as np
import pandas
import seaborn
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from probes.checks import ProbeError

_ORDERED = ("size", "edges kept", "layers run")
_MOST_BARS = 30
_MOST_PANELS = 20
_LEAST_SHARE = 0.1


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
            rows, columns = result.values.shape
            size = min(12, 2.5 + 0.6 * columns), min(10, 1.6 + 0.36 * rows)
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


def _plain(label: Any) -> Any:
    """Matplotlib would read text between two dollar signs as a formula."""
    return label.replace("$", r"\$") if isinstance(label, str) else label


def _centre(result: Cells) -> float:
    """The value that means no effect."""
    return float(result.baselines.get("unpatched", 0))


def _limit(result: Cells) -> float:
    """Shares get a least range, so that a layer which does next to nothing looks so."""
    least = _LEAST_SHARE if result.quantity.startswith("share") else 1e-6
    return max(float((result.values - _centre(result)).nan_to_num(0).abs().max()), least)


def _label(result: Cells) -> str:
    return result.quantity + (f" ({result.episodes:,} episodes)" if result.episodes else "")


def _draw_heatmap(ax: Axes, result: Cells, limit: float | None) -> None:
    (row_name, rows), (column_name, columns) = result.axes.items()
    frame = (
        pandas.DataFrame(result.values.cpu().numpy(), index=rows, columns=columns).rename(_plain).rename(columns=_plain)
    )
    colour_bar, limit = limit is None, limit or _limit(result)
    largest = float(result.values.nan_to_num(0).abs().max())
    decimals = 3 if largest < 0.05 else 2 if largest < 10 else 1
    annotated = len(columns) <= 17 and len(rows) <= 24 and colour_bar
    seaborn.heatmap(
        frame,
        ax=ax,
        cmap="RdBu_r",
        vmin=_centre(result) - limit,
        vmax=_centre(result) + limit,
        annot=frame.round(decimals) + 0.0 if annotated else False,
        fmt=f".{decimals}f",
        annot_kws={"size": 8},
        cbar=colour_bar,
        # Automatic ticks are measured by drawing the whole figure, which takes longer than the rest.
        xticklabels=-(-len(columns) // 24),
        yticklabels=-(-len(rows) // 32),
    )
    ax.set(xlabel=column_name, ylabel=row_name)
    ax.set_title(_label(result), size=10)
    ax.tick_params(axis="y", rotation=0)


def _panels(result: Cells) -> Figure:
    name = min(result.axes, key=lambda name: len(result.axes[name]))
    labels = result.axes[name]
    if len(labels) > _MOST_PANELS:
        raise ProbeError(f"This would take {len(labels)} panels: fix an axis first, as in result.select({name}=...).")
    rows, columns = -(-len(labels) // 4), min(4, len(labels))
    figure = Figure(figsize=(4 * columns + 1, 3.8 * rows), layout="constrained")
    for index, label in enumerate(labels):
        ax = figure.add_subplot(rows, columns, index + 1)
        _draw_heatmap(ax, result.select(**{name: label}), _limit(result))
        ax.set_title(_plain(f"{name} {label}"), size=10)
    figure.colorbar(ax.collections[0], ax=figure.axes, label=_label(result))
    return figure


def _draw_curves(ax: Axes, result: Cells) -> None:
    *groups, along = result.axes
    frame = result.to_frame()
    for label, curve in frame.groupby(groups[0], sort=False) if groups else [(None, frame)]:
        x = curve[along].to_numpy()
        seaborn.lineplot(x=x, y=curve["value"].to_numpy(), marker="o", markersize=4, label=_plain(label), ax=ax)
        ax.fill_between(x, curve["low"], curve["high"], color=ax.lines[-1].get_color(), alpha=0.2, linewidth=0)
    ax.set(xlabel=along, ylabel=result.quantity, xscale="log" if along == "edges kept" else "linear")
    seaborn.despine(ax=ax)


def _draw_bars(ax: Axes, result: Cells) -> None:
    """Of many cells, only the largest."""
    [name] = result.axes or [""]
    frame = result.to_frame().assign(**{"": ""})
    shown = frame.loc[frame["value"].abs().nlargest(_MOST_BARS).index.sort_values()]
    seaborn.barplot(
        x=shown["value"].to_numpy(), y=shown[name].astype(str).map(_plain).to_numpy(), orient="h", color="C0", ax=ax
    )
    ax.hlines(np.arange(len(shown)), shown["low"], shown["high"], color="0.15")
    ax.set(xlabel=_label(result), ylabel=name if len(shown) == len(frame) else f"{name}, the {len(shown)} largest")
    ax.tick_params(axis="y", labelsize=8)
    seaborn.despine(ax=ax)
