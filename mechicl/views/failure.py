"""The figures of ``mechicl.explain`` and ``mechicl.repair``."""

import seaborn
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mechicl.analysis.failure.repairs import IWL_BUDGET, Repairs
from mechicl.analysis.failure.study import Explanation
from mechicl.analysis.intervals import Estimate

_REPAIR_STYLES = {"none": "ko", "reroute": "C0o-", "amplify": "C1.-", "bonus": "C4.-", "mask": "C7s", "retrain": "C2D"}


def plot_explanation(explanation: Explanation, stacked: bool = False) -> Figure:
    """The failure by band, what the right label's logit is made of, and what each intervention removes."""
    findings = explanation.findings
    failing = [finding for finding in findings if finding.effects]
    panels, bands = 3 if failing else 2, [finding.band for finding in findings]
    figure = Figure(figsize=(5.2, 3.4 * panels) if stacked else (4.4 * panels, 3.9), layout="constrained")
    accuracy, votes, *rest = figure.subplots(*((panels, 1) if stacked else (1, panels)))
    _lines(accuracy, bands, {"two-choice": [f.two_choice for f in findings], "full output": [f.full for f in findings]})
    accuracy.set(title="In-context accuracy", ylim=(-0.03, 1.03))
    voters = "induction heads", "MLPs", "biases"
    _lines(votes, bands, {voter: [f.right_label[voter] for f in findings] for voter in voters})
    votes.set(title="Votes for the right label", ylabel="logit")
    for ax in rest:
        shares = [[round(f.effects[name].removed.value, 2) + 0.0 for f in failing] for name in failing[0].effects]
        rows, columns = [name.replace(" and ", " and\n") for name in failing[0].effects], [f.band for f in failing]
        style = {"cmap": "RdBu_r", "vmin": -1.3, "vmax": 1.3, "annot": True, "fmt": ".2f", "cbar": False}
        seaborn.heatmap(shares, ax=ax, xticklabels=columns, yticklabels=rows, **style)
        ax.set_xticks(ax.get_xticks(), columns, rotation=30, ha="right")
        ax.tick_params(axis="y", rotation=0)
        ax.set(title="Share of the gap removed", xlabel="label rank")
    return figure


def _lines(ax: Axes, bands: list[str], series: dict[str, list[Estimate]]) -> None:
    for name, points in series.items():
        ax.plot([point.value for point in points], "o-", markersize=4, label=name)
        low, high = [point.low for point in points], [point.high for point in points]
        ax.fill_between(range(len(points)), low, high, color=ax.lines[-1].get_color(), alpha=0.2, linewidth=0)
    ax.set_xticks(range(len(bands)), bands, rotation=30, ha="right")
    ax.set_xlabel("label rank")
    ax.legend(frameon=False)
    seaborn.despine(ax=ax)


def plot_repairs(repairs: Repairs) -> Figure:
    figure = Figure(figsize=(6.4, 4.2), layout="constrained")
    ax, least = figure.subplots(), repairs.unrepaired.iwl.value - IWL_BUDGET
    ax.fill_between([least, 1.02], repairs.target, 1, color="C2", alpha=0.15, linewidth=0, label="target")
    for name, style in _REPAIR_STYLES.items():
        points = [point for point in repairs.points if point.repair == name]
        if points:
            points = [repairs.unrepaired, *points] if style.endswith("-") else points
            iwl, icl = [point.iwl.value for point in points], [point.icl.value for point in points]
            ax.plot(iwl, icl, style, label=name, zorder=3 if name == "none" else 2)
    ax.set(xlabel="IWL, ten commonest classes", ylabel="full-output ICL, mean over bands", xlim=(-0.02, 1.02))
    ax.legend(frameon=False)
    seaborn.despine(ax=ax)
    return figure
