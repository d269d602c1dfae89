"""The chart of accuracies, as inline SVG, whose text keeps a readable size on any screen."""

import io
from functools import partial

import matplotlib
import seaborn
from markupsafe import Markup
from matplotlib.figure import Figure

from mechicl.studies.accuracy.result import Accuracy
from mechicl.studies.shared.colours import FULL_OUTPUT, TWO_CHOICE
from mechicl.task.layout import UNTRAINED, band_name

_PHONE_INCHES = 3.9
"""At this width, type of 10 points is over 11 pixels tall on a screen of 360."""


def accuracy_chart(bands: list[Accuracy]) -> Markup:
    """The last band, of the labels that training never shows, has no rank and so stands apart from the lines."""
    figure = Figure(figsize=(_PHONE_INCHES, 4.4), layout="constrained")
    ax = figure.subplots()
    places = range(len(bands))
    above = [band.two_choice.value for band in bands]
    below = [band.full.value for band in bands]
    for name, colour, marker, points in (
        ("prefers it of two (two-choice)", TWO_CHOICE, "o", [band.two_choice for band in bands]),
        ("answers with it (full output)", FULL_OUTPUT, "s", [band.full for band in bands]),
    ):
        values = [point.value for point in points]
        ax.plot(places[:-1], values[:-1], color=colour, marker=marker, markersize=5, label=name)
        ax.plot(places[-1], values[-1], color=colour, marker=marker, markersize=5)
        ax.vlines(places, [point.low for point in points], [point.high for point in points], color=colour, linewidth=1)
    shade = partial(ax.fill_between, color="0.86", linewidth=0, zorder=0)
    shade(places[:-1], above[:-1], below[:-1], label="the gap: selection failures")
    shade([places[-1] - 0.25, places[-1] + 0.25], above[-1], below[-1])
    names = [band_name(band.ranks or UNTRAINED) for band in bands]
    ax.set_xticks(places, names, rotation=35, ha="right", rotation_mode="anchor")
    ax.set(title="How often the right label wins", xlabel="the labels' ranks (1 is the commonest)")
    ax.set(ylabel="share of episodes", ylim=(-0.03, 1.03))
    seaborn.despine(ax=ax)
    figure.legend(loc="outside lower center", frameon=False)
    return _svg(figure)


def _svg(figure: Figure) -> Markup:
    """Matplotlib escapes the figure's text."""
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "mechicl"}):
        nothing = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text := io.StringIO(), format="svg", metadata=nothing, facecolor="white")
    return Markup("".join(text.getvalue().partition("<svg")[1:]))
