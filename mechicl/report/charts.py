"""Figures as inline SVG, whose text keeps a readable size on any screen."""

import io
from collections.abc import Callable

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_PHONE_INCHES = 3.9
"""At this width, type of 10 points is over 11 pixels tall on a screen of 360."""


def chart(draw: Callable[[Axes], None], key_columns: int = 0) -> Markup:
    """One panel, which shrinks to a phone's width. With ``key_columns``, a key is added below it."""
    figure = Figure(figsize=(_PHONE_INCHES, 4.4), layout="constrained")
    draw(figure.subplots())
    if key_columns:
        figure.legend(loc="outside lower center", ncols=key_columns, frameon=False, columnspacing=1)
    return svg(figure)


def svg(figure: Figure, crop: bool = False) -> Markup:
    """Matplotlib escapes the figure's text."""
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "mechicl"}):
        nothing = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(
            text := io.StringIO(),
            format="svg",
            metadata=nothing,
            transparent=True,
            bbox_inches="tight" if crop else None,
        )
    return Markup("".join(text.getvalue().partition("<svg")[1:]))
