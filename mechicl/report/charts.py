"""Figures as inline SVG, whose text keeps a readable size on any screen."""

import io
from collections.abc import Callable

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mechicl.studies.accuracy.result import Accuracy
from mechicl.studies.shared.colours import FULL_OUTPUT, TWO_CHOICE
from mechicl.task.layout import UNTRAINED, band_name

_PHONE_INCHES = 3.9
"""At this width, type of 10 points is over 11 pixels tall on a screen of 360."""


def chart(draw: Callable[[Axes], None], key_columns: int = 0) -> Markup:
    """One panel, which shrinks to a phone's width. With ``key_columns``, a key is added below it."""
    figure = Figure(figsize=(_PHONE_INCHES, 4.4), layout="constrained")
    draw(figure.subplots())
    if key_columns:
        figure.legend(loc="outside lower center", ncols=key_columns, frameon=False, columnspacing=1)
    return svg(figure)


def draw_bands(ax: Axes, bands: list[Accuracy]) -> None:
    """The last band, of the labels that training never shows, has no rank and so stands apart from the line."""
    places = range(len(bands))
    for name, colour, marker, points in (
        ("two-choice", TWO_CHOICE, "o", [band.two_choice for band in bands]),
        ("full output", FULL_OUTPUT, "s", [band.full for band in bands]),
    ):
        values = [point.value for point in points]
        ax.plot(places[:-1], values[:-1], color=colour, marker=marker, label=name)
        ax.plot(places[-1], values[-1], color=colour, marker=marker)
        ax.vlines(places, [point.low for point in points], [point.high for point in points], color=colour)
    ax.set_xticks(places, [band_name(band.ranks or UNTRAINED) for band in bands], rotation=40, ha="right")
    ax.set(title="Accuracy by the labels' rank", xlabel="rank (1 is the commonest)", ylabel="accuracy")
    ax.set_ylim(-0.03, 1.03)
    ax.spines[["top", "right"]].set_visible(False)


def svg(figure: Figure) -> Markup:
    """Matplotlib escapes the figure's text."""
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "mechicl"}):
        nothing = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(
            text := io.StringIO(),
            format="svg",
            metadata=nothing,
            transparent=True,
        )
    return Markup("".join(text.getvalue().partition("<svg")[1:]))
