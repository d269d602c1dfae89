"""Where a diagram's boxes and arrows go, in points, by the layered method of Sugiyama et al. (1981).

Boxes stand in rows by depth. An arrow gets a narrow lane in each row that it passes, so it never crosses a box. Each
row is then sorted by where its neighbours are, and pulled as near to them as its widths allow.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from sklearn.isotonic import isotonic_regression

INCH = 72
_BETWEEN_ROWS = 36
_BOX_MARGIN = 6.0
_LANE = 6.0
_TIP = 5
_SWEEPS = 24
_UP = np.array([0.0, 1.0])


class Node(NamedTuple):
    """``depth`` orders the nodes from the bottom up."""

    width: float
    height: float
    depth: int


class Layout(NamedTuple):
    """Each curve is the points of cubic Béziers, laid end to end, and then the tip of its arrow."""

    size: np.ndarray
    centres: list[np.ndarray]
    curves: list[list[np.ndarray]]


@dataclass(eq=False)
class _Slot:
    """A box or a lane in a row."""

    row: int
    width: float
    x: float = 0.0
    neighbours: list["_Slot"] = field(default_factory=list)


def lay_out(nodes: list[Node], arrows: list[tuple[int, int]]) -> Layout:
    """An arrow leaves the top of its tail and enters the bottom of its head, even where that is no higher."""
    depths = sorted({node.depth for node in nodes})
    boxes = [_Slot(depths.index(node.depth), node.width + 2 * _BOX_MARGIN) for node in nodes]
    routes = [_route(boxes[tail], boxes[head]) for tail, head in arrows]
    slots = boxes + [lane for route in routes for lane in route[1:-1]]
    _arrange([[slot for slot in slots if slot.row == row] for row in range(len(depths))])

    heights = np.array([max(node.height for node in nodes if node.depth == depth) for depth in depths], dtype=float)
    levels = np.cumsum(heights + _BETWEEN_ROWS) - heights / 2
    centres = [np.array([box.x, levels[box.row]]) for box in boxes]
    exits = _ports(nodes, [tail for tail, _ in arrows], [route[1].x for route in routes])
    entries = _ports(nodes, [head for _, head in arrows], [route[-2].x for route in routes])
    curves = []
    for (tail, head), route, exit, entry in zip(arrows, routes, exits, entries, strict=True):
        start = centres[tail] + (exit, nodes[tail].height / 2)
        tip = centres[head] + (entry, -nodes[head].height / 2)
        heading = 1 if route[-1].row > route[0].row else -1
        stops = [(start, 1), (np.array([start[0], levels[route[0].row] + heights[route[0].row] / 2]), 1)]
        for lane in route[1:-1]:
            for side in (-heading, heading):
                stops.append((np.array([lane.x, levels[lane.row] + side * heights[lane.row] / 2]), heading))
        stops.append((np.array([tip[0], levels[route[-1].row] - heights[route[-1].row] / 2 - _TIP]), 1))
        stops.append((tip - _TIP * _UP, 1))
        curves.append([*_through(stops), tip])

    halves = np.array([(node.width, node.height) for node in nodes]) / 2
    points = np.concatenate([centres - halves, centres + halves, *curves])
    low = points.min(axis=0)
    shifted = [[point - low for point in curve] for curve in curves]
    return Layout(points.max(axis=0) - low, [centre - low for centre in centres], shifted)


def _route(tail: _Slot, head: _Slot) -> list[_Slot]:
    rows = range(tail.row + 1, head.row) if head.row > tail.row else range(tail.row, head.row - 1, -1)
    route = [tail, *(_Slot(row, _LANE) for row in rows), head]
    for one, other in pairwise(route):
        one.neighbours.append(other)
        other.neighbours.append(one)
    return route


def _arrange(rows: list[list[_Slot]]) -> None:
    """Early sweeps heed only the rows that they come from, which untangles the arrows. Later ones straighten them."""
    for sweep in range(_SWEEPS):
        heading = 1 if sweep % 2 else -1
        for row in rows[::heading]:
            aims = {}
            for slot in row:
                behind = [other for other in slot.neighbours if (slot.row - other.row) * heading > 0]
                heeded = behind if sweep < _SWEEPS // 3 else slot.neighbours
                aims[slot] = np.mean([other.x for other in heeded or [slot]])
            row.sort(key=aims.__getitem__)
            widths = np.array([slot.width for slot in row], dtype=float)
            packed = np.cumsum(widths) - widths / 2
            # Slots do not overlap as long as their shifts from the packed places never fall along the row.
            weights = [max(1, len(slot.neighbours)) for slot in row]
            shifts = isotonic_regression(np.array([aims[slot] for slot in row]) - packed, sample_weight=weights)
            for slot, x in zip(row, packed + shifts, strict=True):
                slot.x = x


def _ports(nodes: list[Node], owners: list[int], towards: list[float]) -> list[float]:
    """Each arrow's offset along its box's edge, in the order of where the arrows lead."""
    sharing = defaultdict(list)
    for arrow in sorted(range(len(owners)), key=towards.__getitem__):
        sharing[owners[arrow]].append(arrow)
    offsets = []
    for arrow, owner in enumerate(owners):
        spacing = min(1.5 * _LANE, (nodes[owner].width - _LANE) / len(sharing[owner]))
        offsets.append(spacing * (sharing[owner].index(arrow) - (len(sharing[owner]) - 1) / 2))
    return offsets


def _through(stops: list[tuple[np.ndarray, int]]) -> list[np.ndarray]:
    """Béziers that pass each point upright, heading up (1) or down (-1)."""
    points = [stops[0][0]]
    for (start, leaving), (end, arriving) in pairwise(stops):
        reach = abs(end[1] - start[1]) / 2 if leaving == arriving else _BETWEEN_ROWS / 2
        points += [start + leaving * reach * _UP, end - arriving * reach * _UP, end]
    return points
