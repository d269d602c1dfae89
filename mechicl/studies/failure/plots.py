"""The panels of an explanation's figure. ``findings`` end with the labels that training never shows."""

import textwrap
from functools import partial

import numpy as np
import seaborn
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.patches import FancyBboxPatch

from mechicl.studies.failure.findings import Finding
from mechicl.studies.failure.names import Factor, Sum
from mechicl.studies.failure.verdict import counts, sole_cause
from mechicl.studies.shared.colours import FULL_OUTPUT, TWO_CHOICE
from mechicl.studies.shared.intervals import Estimate


def plot_findings(findings: list[Finding], reference_band: str) -> Figure:
    """Where the margin is lost. Below are the failure by band, the logits that decide it, and what each test closes."""
    failing = [finding for finding in findings if finding.effects]
    panels = 3 if failing else 2
    figure = Figure(figsize=(4.4 * panels, 9.8 if failing else 4.9), layout="constrained")
    rows = figure.add_gridspec(2 if failing else 1, 1)
    if failing:
        _draw_mechanism(figure.add_subfigure(rows[0]), findings, reference_band)
    accuracy, logits, *rest = figure.add_subfigure(rows[-1]).subplots(1, panels)
    draw_accuracy(accuracy, findings)
    draw_logits(logits, findings)
    for ax in rest:
        _draw_effects(ax, failing)
    return figure


def _draw_effects(ax: Axes, failing: list[Finding]) -> None:
    causes = list(failing[0].effects)
    bands = [each.band for each in failing]
    shares = [[round(each.effects[name].removed.value, 2) + 0.0 for each in failing] for name in causes]
    counted = np.array(
        [[counts(each.effects[name]) or name == sole_cause(each) for each in failing] for name in causes]
    )
    draw = partial(seaborn.heatmap, shares, ax=ax, vmin=-1.3, vmax=1.3, annot=True, fmt=".2f", cbar=False)
    draw(mask=counted, cmap=["0.95"], annot_kws={"size": 8, "color": "0.5"})
    draw(mask=~counted, cmap="RdBu_r", annot_kws={"size": 8}, xticklabels=bands, yticklabels=causes)
    ax.set_xticks(ax.get_xticks(), bands, rotation=30, ha="right")
    ax.tick_params(axis="y", rotation=0)
    ax.set(title="Share of the gap closed\n(grey does not count)", xlabel="label rank")


def draw_accuracy(ax: Axes, findings: list[Finding]) -> None:
    two_choice, full = ([getattr(each, key) for each in findings] for key in ("two_choice", "full"))
    _points(ax, findings, two_choice, "prefers it of two (two-choice)", TWO_CHOICE)
    _points(ax, findings, full, "answers with it (full output)", FULL_OUTPUT)
    # Labels that were never trained are at chance, so there is no answer to select.
    above, below = ([each.value for each in series[:-1]] for series in (two_choice, full))
    ax.fill_between(range(len(above)), above, below, color="0.88", linewidth=0, label="the gap: the selection failure")
    ax.set(title="How often the right label wins", ylabel="share of episodes", ylim=(-0.03, 1.03))
    _key_below(ax)


def draw_logits(ax: Axes, findings: list[Finding]) -> None:
    _points(ax, findings, [each.right_label[Sum.TOTAL] for each in findings], "right label", "C2")
    _points(ax, findings, [each.factors[Factor.BEST_RIVAL] for each in findings], "best label outside", "C3")
    ax.set(title="The right label's logit, and its rival's", ylabel="mean logit")
    _key_below(ax)


def _points(ax: Axes, findings: list[Finding], points: list[Estimate], name: str, colour: str) -> None:
    """One for each band, with its interval."""
    places = range(len(points))
    ax.plot([point.value for point in points], "o-", markersize=4, color=colour, label=name)
    ax.vlines(places, [point.low for point in points], [point.high for point in points], color=colour, linewidth=1)
    ax.set_xticks(places, [each.band for each in findings], rotation=35, ha="right", rotation_mode="anchor")
    ax.set_xlabel("label rank (1 is the commonest)")
    seaborn.despine(ax=ax)


def _key_below(ax: Axes) -> None:
    ax.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.45, 0), borderaxespad=8.5)


_STAGES = {
    "A label\nenters": (Factor.EMBEDDING_NORM,),
    "Earlier layers write it to its\nposition again, and add to it": (
        Factor.V_COMPOSITION,
        Factor.EARLIER_HEADS,
        Factor.EARLIER_MLPS,
        Factor.LABEL_SCALE,
    ),
    "Heads write its\ncopy vector": (Factor.ATTENTION, Factor.OV_GAIN),
    "Its output weights\nread that vector": (Factor.ALIGNMENT, Factor.OUTPUT_NORM, Factor.FINAL_SCALE),
    "Other terms\njoin its logit": (Factor.QUERY_MLPS, Factor.BIAS, Factor.REST),
    "It must\nbeat all": (Factor.BEST_RIVAL,),
}


def plot_mechanism(findings: list[Finding], reference_band: str) -> Figure:
    figure = Figure(figsize=(13.2, 4.2), layout="constrained")
    _draw_mechanism(figure, findings, reference_band)
    return figure


def _draw_mechanism(figure: FigureBase, findings: list[Finding], reference_band: str) -> None:
    ax = figure.subplots()
    names = [*(name for stage in _STAGES.values() for name in stage), Sum.TOTAL]
    bands = [each for each in findings[:-1] if each.band != reference_band] or findings[:1]
    parts = [[round(each.shortfall[name].value, 1) + 0.0 for name in names] for each in bands]
    most = max(3.0, *(abs(part) for row in parts for part in row))
    seaborn.heatmap(
        parts,
        ax=ax,
        xticklabels=False,
        yticklabels=[each.band for each in bands],
        cmap="RdBu_r",
        vmin=-most,
        vmax=most,
        annot=True,
        fmt=".1f",
        cbar=False,
        linewidths=2,
    )
    row = len(bands) / 5
    left = 0
    for column, name in enumerate(names):
        heading = textwrap.fill(name, 10, break_long_words=False).replace("V-", "V-\n")
        ax.text(column + 0.5, -0.5 * row, heading, ha="center", va="center", fontsize=9)
    for title, stage in _STAGES.items():
        corner = left + 0.12, -2.3 * row
        width = len(stage) - 0.24
        ax.add_patch(FancyBboxPatch(corner, width, 1.2 * row, "square,pad=0", fc="0.93", ec="0.4", clip_on=False))
        ax.text(left + len(stage) / 2, -1.7 * row, title, ha="center", va="center", fontsize=9)
        if left:
            arrow = {"arrowstyle": "->", "shrinkA": 0, "shrinkB": 0}
            ax.annotate("", (left + 0.12, -1.7 * row), (left - 0.12, -1.7 * row), arrowprops=arrow)
        left += len(stage)
        ax.plot([left, left], [0, len(bands)], color="0.4", linewidth=0.8)
    ax.tick_params(axis="y", rotation=0, length=0)
    ax.set(ylim=(len(bands), -2.4 * row), ylabel="label rank")
    ax.set_xlabel(f"Logits of margin that each factor costs (red) or gains (blue), against ranks {reference_band}")
