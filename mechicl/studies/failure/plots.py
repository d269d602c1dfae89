"""The panels of an explanation's figure. ``findings`` end with the labels that training never shows."""

import seaborn
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase

from mechicl.studies.failure.findings import Finding
from mechicl.studies.failure.names import FLAT_BONUS, Cause
from mechicl.studies.shared.colours import FULL_OUTPUT, LOOKUP, READOUT, TWO_CHOICE
from mechicl.studies.shared.intervals import Estimate

_TESTS = {
    Cause.UNDECIDED_LOOKUP: ("make the lookup decide", LOOKUP),
    Cause.SHORT_OUTPUT_WEIGHTS: ("give all output weights one length", READOUT),
    FLAT_BONUS: ("control: a flat bonus to the context's labels", "0.7"),
}


def draw_findings(figure: FigureBase, findings: list[Finding]) -> None:
    """The failure by band, and beside it what each intervention closes."""
    failing = [finding for finding in findings if finding.effects]
    accuracy, *rest = figure.subplots(1, 2 if failing else 1, squeeze=False).flat
    _draw_accuracy(accuracy, findings)
    for ax in rest:
        _draw_effects(ax, failing)


def _draw_accuracy(ax: Axes, findings: list[Finding]) -> None:
    two_choice = [finding.two_choice for finding in findings]
    full = [finding.full for finding in findings]
    _points(ax, two_choice, "prefers it of two (two-choice)", TWO_CHOICE)
    _points(ax, full, "answers with it (full output)", FULL_OUTPUT)
    # Labels that were never trained are at chance, so there is no answer to select.
    above, below = ([each.value for each in series[:-1]] for series in (two_choice, full))
    ax.fill_between(range(len(above)), above, below, color="0.88", linewidth=0, label="the gap: the selection failure")
    ax.set(title="How often the right label wins", ylabel="share of episodes", ylim=(-0.03, 1.03))
    _name_bands(ax, findings)


def _points(ax: Axes, points: list[Estimate], name: str, colour: str) -> None:
    ax.plot([point.value for point in points], "o-", markersize=4, color=colour, label=name)
    ax.vlines(range(len(points)), [each.low for each in points], [each.high for each in points], colour, linewidth=1)


def _draw_effects(ax: Axes, failing: list[Finding]) -> None:
    width = 0.8 / len(_TESTS)
    for index, (test, (name, colour)) in enumerate(_TESTS.items()):
        shares = [finding.effects[test].removed for finding in failing]
        places = [place - 0.4 + (index + 0.5) * width for place in range(len(failing))]
        ax.bar(places, [share.value for share in shares], width, color=colour, label=name)
        ax.vlines(places, [share.low for share in shares], [share.high for share in shares], "0.2", linewidth=1)
    ax.axhline(0, color="0.4", linewidth=0.8)
    ax.set(title="What closes the gap", ylabel="share of the gap closed")
    _name_bands(ax, failing)


def _name_bands(ax: Axes, findings: list[Finding]) -> None:
    bands = [finding.band.replace(" to ", " to\n").replace("never ", "never\n") for finding in findings]
    ax.set_xticks(range(len(findings)), bands, fontsize=9)
    ax.set_xlabel("label rank (1 is the commonest)")
    ax.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, 0), borderaxespad=5)
    seaborn.despine(ax=ax)
