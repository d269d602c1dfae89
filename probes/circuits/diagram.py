"""A circuit as boxes and arrows. ``layout.py`` places them, and Matplotlib draws them."""

import re
import sys
import textwrap
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch, Patch, PathPatch
from matplotlib.path import Path

from probes.circuits.graph import Edge, Graph
from probes.circuits.layout import INCH, Node, lay_out
from probes.core.plots import literal

_INPUTS = {"q": "#2a9d5c", "k": "#1f6fb5", "v": "#c8412f", "": "#777777"}
_STYLES: tuple[Any, ...] = ("-", (0, (5, 1.5)), (0, (0.5, 1)), (0, (4, 1.5, 1, 1.5)), (0, (2, 1)))
"""One for each group of positions. Where a graph has more groups, an arrow stands for all of them."""
_FILLS = 0, 3, 4, 5, 6, 2, 7, 1, 9, 10, 11
"""By the order of the roles, with or without members. Roles that differ only after a comma share one."""
_PALE = 0.25
_FONT = 9
_LINE = 12
_LETTER = 5.7
"""In points, which are the layout's unit."""


class _Box(NamedTuple):
    name: str
    merged: bool = False


class _Arrow(NamedTuple):
    tail: _Box
    head: _Box
    into: str
    group: int


class Diagram:
    def __init__(
        self,
        graph: Graph,
        edges: dict[Edge, float],
        roles: dict[str, str],
        role_names: list[str],
        merge: bool,
        most: int,
        stable: set[Edge] | None,
    ) -> None:
        self._roles = roles
        self._merge = merge
        self._stable: set[_Arrow] = set()
        self._marked = stable is not None
        self._role_names = role_names
        # A group keeps its style in all diagrams of a graph, if there are enough styles for that.
        every = list(graph.axes["position"])
        groups = [each for each in every if len(every) <= len(_STYLES) or any(edge.position == each for edge in edges)]
        self._groups = groups if len(every) > 1 and len(groups) <= len(_STYLES) else []
        strengths: dict[_Arrow, float] = defaultdict(float)
        self._members: dict[_Box, list[str]] = defaultdict(list)
        for edge, strength in edges.items():
            reader, _, into = edge.destination.partition(".")
            group = self._groups.index(edge.position) if self._groups else 0
            tail = (
                _Box(f"embed, {edge.position}") if edge.source == "embed" and self._groups else self._box(edge.source)
            )
            strengths[arrow := _Arrow(tail, self._box(reader), into, group)] += strength
            if stable is None or edge in stable:
                self._stable.add(arrow)
        used = {name for edge in edges for name in (edge.source, edge.destination.partition(".")[0])}
        for name in filter(used.__contains__, graph.axes["source"]):
            self._members[self._box(name)].append(name)
        self._arrows = _strongest(strengths, most)
        self._title = f"{len(edges):,} of {int(graph.exists.sum()):,} edges"
        if len(strengths) > most:
            self._title += f": {len(self._arrows)} of their {len(strengths):,} arrows, the strongest"
            parts = {box for arrow in strengths for box in arrow[:2]}
            hidden = parts - {box for arrow in self._arrows for box in arrow[:2]}
            share = 1 - sum(self._arrows.values()) / (sum(strengths.values()) or 1)
            self._title += (
                f"\nLeft out: {len(strengths) - len(self._arrows):,} arrows, with {share:.0%} of the scores, and "
                f"{len(hidden)} of {len(parts)} boxes"
            )
        self._boxes = list(dict.fromkeys(box for arrow in self._arrows for box in arrow[:2])) or [_Box("logits")]
        self._nodes = [self._node(box) for box in self._boxes]
        ends = [(self._boxes.index(arrow.tail), self._boxes.index(arrow.head)) for arrow in self._arrows]
        self._layout = lay_out(self._nodes, ends)
        self._size = self._layout.size + 8

    def _box(self, name: str) -> _Box:
        return _Box(self._roles[name], merged=True) if self._merge and name in self._roles else _Box(name)

    def _label(self, box: _Box) -> list[str]:
        return (
            textwrap.wrap(box.name, 30) + textwrap.wrap(" ".join(self._members[box]), 26) if box.merged else [box.name]
        )

    def _node(self, box: _Box) -> Node:
        """A merged box stands as low as its earliest member."""
        lines = self._label(box)
        name = self._members[box][0] if box.merged else box.name
        part = re.fullmatch(r"L(\d+)(H\d+|MLP)", name)
        depth = 2 * int(part[1]) + (part[2] == "MLP") if part else sys.maxsize if name == "logits" else -1
        return Node(max(_LETTER * max(map(len, lines)) + 14, 30), _LINE * len(lines) + 8, depth)

    def figure(self) -> Figure:
        width, height = self._size / INCH
        figure = Figure(figsize=(max(width, 6) + 0.2, height + 1.4), layout="constrained")
        self.draw(figure.add_axes((0.01, 0.95 / (height + 1.4), 0.98, height / (height + 1.4))))
        figure.set_layout_engine("none")
        return figure

    def draw(self, ax: Axes) -> None:
        room = np.array(ax.get_window_extent().size) * INCH / ax.figure.dpi
        scale = min(1.2, *(room / self._size))
        kinds = list(dict.fromkeys(role.partition(",")[0] for role in self._role_names))
        colours = {
            role: colormaps["Set3"](_FILLS[kinds.index(role.partition(",")[0]) % len(_FILLS)])
            for role in self._role_names
        }
        widest = max(self._arrows.values(), default=0) or 1
        for (arrow, strength), points in reversed(list(zip(self._arrows.items(), self._layout.curves, strict=True))):
            path = Path(points, [Path.MOVETO, *[Path.CURVE4] * (len(points) - 2), Path.LINETO])
            width = (0.6 + 2.4 * (strength / widest) ** 0.5) * scale
            style: dict[str, Any] = {
                "color": _INPUTS[arrow.into],
                "linewidth": width,
                "alpha": 1 if arrow in self._stable else _PALE,
            }
            ax.add_patch(PathPatch(path, linestyle=_STYLES[arrow.group], fill=False, **style))
            head: dict[str, Any] = {"arrowstyle": "-|>", "mutation_scale": 9 * scale, "shrinkA": 0, "shrinkB": 0}
            ax.add_patch(FancyArrowPatch(tuple(points[-2]), tuple(points[-1]), **head, **style))
        for box, node, centre in zip(self._boxes, self._nodes, self._layout.centres, strict=True):
            size = np.array([node.width, node.height])
            colour = colours.get(box.name if box.merged else self._roles.get(box.name, ""), "0.95")
            shape: dict[str, Any] = {
                "boxstyle": "round,pad=0,rounding_size=4",
                "facecolor": colour,
                "edgecolor": "0.35",
            }
            ax.add_patch(FancyBboxPatch(tuple(centre - size / 2), *size, **shape))
            ax.text(
                centre[0], centre[1], literal("\n".join(self._label(box))), ha="center", va="center", size=_FONT * scale
            )
        low, high = (self._size - 8 + np.array([[-1], [1]]) * room / scale) / 2
        ax.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]))
        ax.set_title(self._title, size=10)
        ax.set_axis_off()
        if key_entries := self._key({} if self._merge else colours):
            place: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, 0)}
            ax.legend(*zip(*key_entries, strict=True), ncols=4, frameon=False, fontsize=8, **place)

    def _key(self, colours: dict[str, Any]) -> list[tuple[Any, str]]:
        inputs = {arrow.into for arrow in self._arrows}
        roles = {self._roles.get(box.name) for box in self._boxes}
        entries = [
            *(
                (Line2D([], [], color=_INPUTS[at]), f"into {at or 'an MLP or the logits'}")
                for at in _INPUTS
                if at in inputs
            ),
            *(
                (Line2D([], [], color="k", linestyle=_STYLES[at]), f"at {name}")
                for at, name in enumerate(self._groups)
                if any(arrow.group == at for arrow in self._arrows)
            ),
            *((Patch(facecolor=colours[role], edgecolor="0.35"), role) for role in colours if role in roles),
        ]
        if self._marked:
            entries += [
                (Line2D([], [], color="k", alpha=a), text) for a, text in ((1, "stable"), (_PALE, "not stable"))
            ]
        return [(handle, literal(text)) for handle, text in entries]


def _strongest(strengths: dict[_Arrow, float], most: int) -> dict[_Arrow, float]:
    """Each arrow brings the strongest way on from it, so that a cut leaves no dead end."""
    ranked = sorted(strengths, key=lambda arrow: -strengths[arrow])
    kept: set[_Arrow] = set()
    onward = {arrow.tail: arrow for arrow in reversed(ranked) if arrow.head != arrow.tail}
    for arrow in ranked:
        path = {arrow}
        while (arrow := onward.get(arrow.head, arrow)) not in path:
            path.add(arrow)
        if len(kept | path) <= most:
            kept |= path
    return {arrow: strengths[arrow] for arrow in ranked if arrow in kept}
