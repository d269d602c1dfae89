"""The figures of the explanation, the forecast, the repairs and the history of training."""

import textwrap

import numpy as np
import seaborn
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.patches import FancyBboxPatch

from mechicl.studies.failure.findings import Explanation
from mechicl.studies.failure.verdict import counts, sole_cause
from mechicl.studies.forecast.check import ForecastCheck
from mechicl.studies.history.snapshots import History
from mechicl.studies.repair.comparison import Repairs
from mechicl.studies.repair.rewrite import IWL_BUDGET
from mechicl.studies.shared.intervals import Estimate
from mechicl.studies.shared.keys import Factor, Method, Role, Sum, label_of

TWO_CHOICE, FULL_OUTPUT = "C0", "C1"
"""The colours of the two scorings, in every figure."""
_REPAIR_STYLES = {
    Method.NONE: "ko",
    Method.REWRITE: "C9o-",
    Method.REROUTE: "C5o-",
    Method.AMPLIFY: "C8.-",
    Method.BONUS: "C4.-",
}
_REPAIR_STYLES |= {Method.SPARING_BONUS: "C6.-", Method.MASK: "C7s", Method.RETRAIN: "C2D"}


def plot_explanation(explanation: Explanation) -> Figure:
    """Where the margin is lost; and below, the failure by band, the logits that decide it, and what each test
    removes."""
    failing = [finding for finding in explanation.findings if finding.effects]
    panels, diagram = 3 if failing else 2, bool(failing) and bool(failing[0].shortfall)
    figure = Figure(figsize=(4.4 * panels, 9.8 if diagram else 4.9), layout="constrained")
    rows_of_figure = figure.add_gridspec(1 + diagram, 1)
    if diagram:
        draw_mechanism(figure.add_subfigure(rows_of_figure[0]), explanation)
    accuracy, logits, *rest = figure.add_subfigure(rows_of_figure[-1]).subplots(1, panels)
    draw_accuracy(accuracy, explanation)
    draw_logits(logits, explanation)
    for ax in rest:
        shares = [[round(f.effects[name].removed.value, 2) + 0.0 for f in failing] for name in failing[0].effects]
        rows, columns = list(failing[0].effects), [f.band for f in failing]
        hidden = np.array([[not (counts(f.effects[name]) or name == sole_cause(f)) for f in failing] for name in rows])
        style = {"vmin": -1.3, "vmax": 1.3, "annot": True, "fmt": ".2f", "cbar": False, "annot_kws": {"size": 8}}
        seaborn.heatmap(
            shares, ax=ax, mask=~hidden, cmap=["0.95"], **style | {"annot_kws": {"size": 8, "color": "0.5"}}
        )
        style |= {"cmap": "RdBu_r", "mask": hidden}
        seaborn.heatmap(shares, ax=ax, xticklabels=columns, yticklabels=[label_of(row) for row in rows], **style)
        ax.set_xticks(ax.get_xticks(), columns, rotation=30, ha="right")
        ax.tick_params(axis="y", rotation=0)
        ax.set(title="Share of the gap closed\n(grey does not count)", xlabel="label rank")
    return figure


def draw_accuracy(ax: Axes, explanation: Explanation) -> None:
    two_choice, full = ([getattr(each, key) for each in explanation.findings] for key in ("two_choice", "full"))
    _points(ax, explanation, two_choice, "prefers it of two (two-choice)", TWO_CHOICE)
    _points(ax, explanation, full, "answers with it (full output)", FULL_OUTPUT)
    # Labels that were never trained are at chance, so there is no answer to select.
    above, below = ([each.value for each in series[:-1]] for series in (two_choice, full))
    ax.fill_between(range(len(above)), above, below, color="0.88", linewidth=0, label="the gap: the selection failure")
    ax.set(title="How often the right label wins", ylabel="share of episodes", ylim=(-0.03, 1.03))
    _key_below(ax)


def draw_logits(ax: Axes, explanation: Explanation) -> None:
    findings = explanation.findings
    _points(ax, explanation, [each.right_label[Sum.TOTAL] for each in findings], "right label", "C2")
    _points(ax, explanation, [each.factors[Factor.BEST_RIVAL] for each in findings], "best label outside", "C3")
    ax.set(title="The right label's logit, and its rival's", ylabel="mean logit")
    _key_below(ax)


def _points(ax: Axes, explanation: Explanation, points: list[Estimate], name: str, colour: str) -> None:
    """One for each band, with its interval."""
    places = range(len(points))
    ax.plot([point.value for point in points], "o-", markersize=4, color=colour, label=name)
    ax.vlines(places, [point.low for point in points], [point.high for point in points], color=colour, linewidth=1)
    ax.set_xticks(places, [each.band for each in explanation.findings], rotation=35, ha="right", rotation_mode="anchor")
    ax.set_xlabel("label rank (1 is the commonest)")
    seaborn.despine(ax=ax)


def _key_below(ax: Axes) -> None:
    ax.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.45, 0), borderaxespad=8.5)


def plot_repairs(repairs: Repairs) -> Figure:
    """ICL against IWL on the commonest classes, and against the recall that training's own episodes ask for."""
    figure = Figure(figsize=(10.5, 4.2), layout="constrained")
    common, drawn = figure.subplots(1, 2, sharey=True)
    draw_repairs(common, repairs)
    _draw_points(drawn, repairs, "non_bursty")
    drawn.set(xlabel="accuracy on non-bursty training episodes")
    figure.legend(*common.get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure


def draw_repairs(ax: Axes, repairs: Repairs) -> None:
    least, aim = repairs.unrepaired.iwl.value - IWL_BUDGET, f"half the gap, for\n{IWL_BUDGET} of IWL"
    ax.fill_between([least, 1.02], repairs.target, 1, color="0.88", linewidth=0, label=aim)
    _draw_points(ax, repairs, "iwl")
    ax.set(xlabel="IWL, ten commonest classes", ylabel="full-output ICL, mean over bands", xlim=(-0.02, 1.02))


def _draw_points(ax: Axes, repairs: Repairs, key: str) -> None:
    for name, style in _REPAIR_STYLES.items():
        points = [point for point in repairs.points if point.repair == name][:: -1 if name == Method.REWRITE else 1]
        points = [repairs.unrepaired, *points] if points and style.endswith("-") else points
        if places := [(getattr(point, key).value, point.icl.value) for point in points if getattr(point, key)]:
            ax.plot(*zip(*places, strict=True), style, label=name, zorder=3 if name == Method.NONE else 2)
    if chosen := repairs.rewritten:
        ax.plot(getattr(chosen, key).value, chosen.icl.value, "C9*", markersize=15, label="the chosen rewrite")
    seaborn.despine(ax=ax)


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


def plot_mechanism(explanation: Explanation) -> Figure:
    draw_mechanism(figure := Figure(figsize=(13.2, 4.2), layout="constrained"), explanation)
    return figure


def draw_mechanism(figure: FigureBase, explanation: Explanation) -> None:
    ax, names = figure.subplots(), [*(name for stage in _STAGES.values() for name in stage), Sum.TOTAL]
    bands = [each for each in explanation.findings[:-1] if each.band != explanation.anchor] or explanation.findings[:1]
    parts = [[round(each.shortfall[name].value, 1) + 0.0 for name in names] for each in bands]
    most = max(3.0, *(abs(part) for row in parts for part in row))
    style = {"cmap": "RdBu_r", "vmin": -most, "vmax": most, "annot": True, "fmt": ".1f", "cbar": False, "linewidths": 2}
    seaborn.heatmap(parts, ax=ax, xticklabels=False, yticklabels=[each.band for each in bands], **style)
    row, left = len(bands) / 5, 0
    for column, name in enumerate(names):
        heading = textwrap.fill(label_of(name), 10, break_long_words=False).replace("V-", "V-\n")
        ax.text(column + 0.5, -0.5 * row, heading, ha="center", va="center", fontsize=9)
    for title, stage in _STAGES.items():
        corner, width = (left + 0.12, -2.3 * row), len(stage) - 0.24
        ax.add_patch(FancyBboxPatch(corner, width, 1.2 * row, "square,pad=0", fc="0.93", ec="0.4", clip_on=False))
        ax.text(left + len(stage) / 2, -1.7 * row, title, ha="center", va="center", fontsize=9)
        if left:
            arrow = {"arrowstyle": "->", "shrinkA": 0, "shrinkB": 0}
            ax.annotate("", (left + 0.12, -1.7 * row), (left - 0.12, -1.7 * row), arrowprops=arrow)
        left += len(stage)
        ax.plot([left, left], [0, len(bands)], color="0.4", linewidth=0.8)
    ax.tick_params(axis="y", rotation=0, length=0)
    ax.set(ylim=(len(bands), -2.4 * row), ylabel="label rank")
    ax.set_xlabel(f"Logits of margin that each factor costs (red) or gains (blue), against ranks {explanation.anchor}")


def plot_forecast(check: ForecastCheck) -> Figure:
    figure = Figure(figsize=(10, 3.9), layout="constrained")
    by_rank, against = figure.subplots(1, 2, width_ratios=(1.6, 1))
    draw_forecast(by_rank, check)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    against.plot([0, 1], [0, 1], color="0.75", linewidth=1)
    against.plot(check.forecast, check.measured, "ko", markersize=4)
    title = f"Rank correlation {check.forecast_spearman}" if check.forecast_spearman else "No labels differ"
    against.set(xlabel="forecast", ylabel="measured", title=title, xlim=(-0.05, 1.05), ylim=(-0.05, 1.05))
    seaborn.despine(figure)
    return figure


def draw_forecast(ax: Axes, check: ForecastCheck) -> None:
    ax.vlines(check.ranks, check.forecast, check.measured, color="0.75", linewidth=1)
    ax.plot(check.ranks, check.measured, "o", color=FULL_OUTPUT, markersize=4, label="measured")
    ax.plot(check.ranks, check.forecast, "kx", markersize=5, label="forecast from the weights")
    ax.plot(check.ranks, np.clip(check.by_rank, 0, 1), color="0.5", label="curve fitted to rank")
    ax.set(xscale="log", xlabel="label rank", ylabel="full-output ICL of one label", ylim=(-0.05, 1.05))
    ax.xaxis.set_major_formatter("{x:,.0f}")
    seaborn.despine(ax=ax)


_CURVES: dict[str, str] = {"full": "full-output ICL", Sum.COPY: "copied logit", Factor.BEST_RIVAL: "best rival's logit"}
_CURVES |= {name: name.label for name in (Factor.ALIGNMENT, Factor.V_COMPOSITION, Factor.LABEL_SCALE)}


def plot_history(history: History) -> Figure:
    """The factors over the snapshots, if there are several; what moves the copy; and what exposure is worth."""
    curves = _CURVES if len(history.snapshots) > 1 else {}
    figure = Figure(figsize=(13, 6.2) if curves else (9, 3.6), layout="constrained")
    grid = figure.subplots(2, 4) if curves else figure.subplots(1, 2)[:, None]
    steps, (moves, exposure) = [each.step for each in history.snapshots], grid[:, -1]
    for ax, (key, title) in zip(grid[:, :-1].flat, curves.items(), strict=True):
        for band in history.snapshots[0].bands:
            ax.plot(steps, [each.bands[band][key] for each in history.snapshots], ".-")
        ax.set(title=title, xlabel="step")
    for index, each in enumerate(history.pushes):
        found, width = [each.moves[Sum.COPY][role] for role in Role], 0.8 / len(history.pushes)
        places = [place - 0.4 + (index + 0.5) * width for place in range(len(Role))]
        heights, errors = [move.value for move in found], [move.high - move.value for move in found]
        moves.bar(places, heights, width, yerr=errors, label=f"ranks {each.band}")
    moves.axhline(0, color="0.4", linewidth=0.8)
    moves.set_xticks(range(len(Role)), [role.label for role in Role])
    moves.set(title="what moves the copied logit", xlabel="the label's role in the episode", ylabel="logits")
    if history.lessons:
        exposure.plot(list(history.lessons.by_count), list(history.lessons.by_count.values()), "ko-")
        exposure.set(title="the rarer half of the labels", ylabel="copied logit")
        exposure.set_xlabel(f"times copied in training, after step {history.lessons.onset:,}")
    exposure.set_visible(history.lessons is not None)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    seaborn.despine(figure)
    return figure
