"""The account as a diagram of roles, with a model's own heads in it."""

from dataclasses import dataclass

from matplotlib.colors import to_rgba
from matplotlib.figure import FigureBase
from matplotlib.patches import FancyBboxPatch

from mechicl.studies.failure.names import Cause
from mechicl.studies.shared.colours import LOOKUP, READOUT
from mechicl.studies.shared.heads import place_of
from mechicl.text import listed

_HALF_WIDTH = 0.43
_HALF_HEIGHT = 0.39
_FEW_HEADS = 2
_COLOURS: dict[str | None, str] = {Cause.UNDECIDED_LOOKUP: LOOKUP, Cause.SHORT_OUTPUT_WEIGHTS: READOUT}


@dataclass(frozen=True)
class Box:
    """One role. ``reads`` names the boxes that lead to it, and ``failure`` is what can go wrong there."""

    title: str
    text: str
    column: int
    row: float
    reads: tuple[str, ...] = ()
    failure: Cause | None = None


def boxes(previous_token: list[str], same_class: list[str], induction: list[str], has_mlps: bool) -> list[Box]:
    images = "Context's images"
    query = "Query's image"
    labels = "Context's labels"
    ties = f"ties each label to\nthe image before it\n{_where(previous_token)}"
    compares = f"relate each image to\nthose that look alike\n{_where(same_class)}"
    copies = f"attends by both, and\ncopies the labels' values\n{_where(induction)}"
    found = [
        Box(images, "", 0, 0),
        Box(query, "", 0, 1),
        Box(labels, "", 0, 2),
        Box("Previous token", ties, 1, 0, (images,)),
        Box("Same class", compares, 1, 1, (images, query)),
        Box("Label's code", "its embedding becomes\na key and a value", 1, 2, (labels,)),
        Box("Match", "Does the query look like\nthe label's images here?", 2, 0.25, ("Previous token", "Same class")),
        Box("Memory", "Does it look like the\nlabel's class in training?", 2, 1.75, ("Same class", "Label's code")),
        Box("Lookup", copies, 3, 1, ("Match", "Memory"), Cause.UNDECIDED_LOOKUP),
    ]
    if has_mlps:
        found.append(Box("Late MLPs", "add to the label\nthat was copied", 4, 1, ("Lookup",)))
    last = found[-1]
    scores = "score every label against\nwhat was copied"
    return [*found, Box("Output weights", scores, last.column + 1, 1, (last.title,), Cause.SHORT_OUTPUT_WEIGHTS)]


def _where(heads: list[str]) -> str:
    if not heads:
        return "(no head found)"
    if len(heads) <= _FEW_HEADS:
        return f"({listed(heads)})"
    layers = sorted({place_of(head)[0] for head in heads})
    span = f"layer {layers[0]}" if len(layers) == 1 else f"layers {layers[0]} to {layers[-1]}"
    return f"({len(heads)} heads, {span})"


def draw_diagram(figure: FigureBase, roles: list[Box], failures: dict[Cause, list[str]]) -> None:
    """``failures`` has the bands whose answer is lost at each step."""
    ax = figure.subplots()
    ax.set(xlim=(-0.5, roles[-1].column + 0.5), ylim=(2.45, -0.45))
    ax.set_axis_off()
    by_title = {box.title: box for box in roles}
    for box in roles:
        bands = failures.get(box.failure) if box.failure else None
        colour = _COLOURS[box.failure] if bands else "0.5"
        corner = box.column - _HALF_WIDTH, box.row - _HALF_HEIGHT
        size = 2 * _HALF_WIDTH, 2 * _HALF_HEIGHT
        ax.add_patch(FancyBboxPatch(corner, *size, "square,pad=0", fc=to_rgba(colour, 0.12), ec=colour))
        ax.text(box.column, box.row - (0.25 if box.text else 0), box.title, ha="center", va="center", weight="bold")
        ax.text(box.column, box.row + 0.1, box.text, ha="center", va="center", fontsize=8.5)
        if bands:
            note = "\n".join([f"{box.failure}:", *(f"ranks {band}" for band in bands)])
            ax.text(box.column, box.row + 0.47, note, ha="center", va="top", fontsize=9, color=colour, weight="bold")
        for source in map(by_title.__getitem__, box.reads):
            start = source.column + _HALF_WIDTH, source.row
            end = box.column - _HALF_WIDTH, box.row
            ax.annotate("", end, start, arrowprops={"arrowstyle": "->", "color": "0.3", "shrinkA": 0, "shrinkB": 0})
