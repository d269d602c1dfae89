"""The figures of ``mechicl.sweep``."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
import seaborn
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from mechicl.sweeps.dynamics import ICL_APPEARS
from mechicl.sweeps.published import CLAMP_LOSS, published
from mechicl.sweeps.tables import Tables
from mechicl.sweeps.views.bands import draw_cure

# By column: the title, and the value at chance.
_CURVES = {
    "icl_rare_two_choice": ("ICL, two-choice (100 rarest labels)", 0.5),
    "icl_rare_full": ("ICL, full output (100 rarest labels)", 0),
    "icl_01_two_choice": ("ICL, two-choice (two rarest labels)", 0.5),
    "icl_trained_two_choice": ("ICL on trained classes (middle labels)", 0.5),
    "iwl_common_full": ("IWL, ten commonest classes", 0),
    "iwl_rare_full": ("IWL, other classes", 0),
    "flipped_two_choice": ("flipped labels: 1 is context, 0 weights", 0.5),
    "label_only_full": ("label in context, no matching image", 0.5),
    "previous_token": ("previous-token score, best head", 0),
    "induction": ("induction score, best head", 0),
    "heads_share": ("heads' share of the right logit", 0),
    "mlps_share": ("MLPs' share of the right logit", 0),
}
_BANDS = {
    "icl_band_two_choice": "two-choice",
    "icl_band_full": "full output",
    "icl_band_outside": "answers outside the context",
}
_DASHES = ("-", "--", ":", "-.")
_BY_BAND = "cure", "cure-paper", "cure-scale", "cure-12l"
_SEARCHED = ("learning_rate", "warmup_steps")


@dataclass(frozen=True)
class _Line:
    """The runs that share a colour and a dash."""

    label: str
    runs: pd.DataFrame
    style: dict[str, Any]


def plot_study(tables: Tables, study: str, title: str) -> Figure:
    """Lines are means over seeds, and bands reach from the lowest seed to the highest. A search shows every run."""
    tables = tables.of(study)
    search = study == "architecture"
    lines = _lines(tables.runs, _SEARCHED if search else ())
    with seaborn.axes_style("ticks"):
        figure = Figure(figsize=(13, 4.2 if study in ("ranks", "clamps", *_BY_BAND) else 8.6), layout="constrained")
        if study in _BY_BAND:
            draw_cure(figure, tables)
            lines = []
        elif study == "ranks":
            _draw_bands(figure, tables.bands, lines)
        elif study == "clamps":
            _draw_onsets(figure, tables.curves, lines)
        else:
            _draw_curves(figure, tables.curves, lines, search)
    handles = [Line2D([], [], label=line.label, **line.style) for line in lines if line.label]
    if any(published(run) for _, run in tables.runs.iterrows()):
        handles.append(Line2D([], [], color="0.3", marker="<", linestyle="", label="published, at 500,000 steps"))
    if handles:
        figure.legend(handles=handles, loc="outside lower center", ncols=min(len(handles), 3), frameon=False)
    seeds = tables.runs.seed.nunique()
    figure.suptitle(f"{study}, {title} ({f'mean and range of {seeds} seeds' if seeds > 1 else 'one seed'})")
    seaborn.despine(figure)
    return figure


def _lines(runs: pd.DataFrame, pooled: tuple[str, ...]) -> list[_Line]:
    """With several axes, one that is crossed with the rest and has few values picks the dash."""
    names = [part.partition("=")[0] for part in runs.condition.iloc[0].split() if "=" in part]
    names = [name for name in names if name in runs and name not in pooled]
    crossed = [name for name in ("p_bursty", "layers", "supports", *names[-1:]) if name in names]
    dashed = [name for name in crossed[:1] if len(names) > 1 and runs[name].nunique() <= len(_DASHES)]
    if dashed and len(runs.drop_duplicates(names)) == len(runs.drop_duplicates([n for n in names if n not in dashed])):
        dashed = []

    def named(chosen: list[str]) -> list[str]:
        texts = (", ".join(f"{name} {run[name]}" for name in chosen) for _, run in runs.iterrows())
        # Matplotlib would read a path with two dollar signs as a formula.
        return [text.replace("$", r"\$") for text in texts]

    runs = runs.assign(label=named(names), hue=named([n for n in names if n not in dashed]), dash=named(dashed))
    hues = list(runs.hue.unique())
    dashes = list(runs.dash.unique())
    palette = seaborn.color_palette("colorblind" if len(hues) <= 10 else "husl", len(hues))
    lines = []
    for (label, hue, dash), rows in runs.groupby(["label", "hue", "dash"], sort=False):
        style = {"color": palette[hues.index(hue)], "linestyle": _DASHES[dashes.index(dash)]}
        lines.append(_Line(label, rows, style))
    return lines


def _draw_curves(figure: Figure, curves: pd.DataFrame, lines: list[_Line], every_run: bool) -> None:
    axes = figure.subplots(3, 4, sharex=True)
    for ax, (column, (title, chance)) in zip(axes.flat, _CURVES.items(), strict=True):
        ax.set_title(title, size=10)
        ax.set(ylim=(-0.05, 1.05), xlabel="step" if ax in axes[-1] else None)
        ax.xaxis.set_major_formatter(EngFormatter(sep=""))
        ax.axhline(chance, color="0.85", linewidth=1, zorder=0)
        for index, line in enumerate(lines):
            rows = curves[curves.run.isin(line.runs.run)] if column in curves else curves[:0].assign(**{column: []})
            if every_run:
                for _, run in rows.groupby("run"):
                    ax.plot(run.step, run[column], linewidth=1, alpha=0.7, **line.style)
            else:
                _draw_spread(ax, rows[rows.status == "finished"], "step", column, line)
            if (value := published(line.runs.iloc[0]).get(column)) is not None:
                # Side by side past the curves' end, since many of them are equal.
                place = 1.01 + 0.12 * index / len(lines)
                beside = ax.get_yaxis_transform()
                ax.plot(place, value, "<", color=line.style["color"], transform=beside, clip_on=False, scalex=False)


def _draw_onsets(figure: Figure, curves: pd.DataFrame, lines: list[_Line]) -> None:
    finished = curves[curves.status == "finished"]
    panels = {
        "loss": ("training loss", CLAMP_LOSS),
        "icl_rare_two_choice": ("ICL on held-out classes, two-choice", ICL_APPEARS),
        "previous_token": (_CURVES["previous_token"][0], 0),
    }
    for ax, (column, (title, level)) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        ax.axhline(level, color="0.85", linewidth=1, zorder=0)
        for line in lines if column in curves else ():
            _draw_spread(ax, finished[finished.run.isin(line.runs.run)], "step", column, line)
        ax.set(xscale="log", xlabel="step", yscale="log" if column == "loss" else "linear")
        ax.set_title(title, size=10)


def _draw_bands(figure: Figure, bands: pd.DataFrame, lines: list[_Line]) -> None:
    bands = bands.assign(middle=(bands.first_rank + bands.last_rank) / 2)
    for ax, (column, title) in zip(figure.subplots(1, 3), _BANDS.items(), strict=True):
        for line in lines:
            _draw_spread(ax, bands[bands.run.isin(line.runs.run)], "middle", column, line)
        ax.set(xscale="log", xlabel="rank of the two labels (middle of the band)", ylim=(-0.05, 1.05))
        ax.set_title(f"ICL, {title}", size=10)


def _draw_spread(ax: Axes, rows: pd.DataFrame, x: str, y: str, line: _Line) -> None:
    if len(spread := rows.groupby(x)[y].agg(["mean", "min", "max"]).dropna()):
        ax.plot(spread.index, spread["mean"], marker=".", markersize=3, **line.style)
        ax.fill_between(spread.index, spread["min"], spread["max"], color=line.style["color"], alpha=0.15, linewidth=0)
