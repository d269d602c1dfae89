"""A circuit's diagram, beside its faithfulness curve, and its tables."""

import re
from typing import Literal

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch, Patch

from mechicl.analysis.circuits import CircuitStudy
from mechicl.views.text import interval, print_table, print_text

_MOST_EDGES, _MOST_ROWS = 60, 30
_ROLE_COLOURS = {"induction": "#f4b6ae", "previous-token": "#b3d4f0", "same-class": "#c7e5b8", "other": "#e8e8e8"}
_INPUT_COLOURS = {"q": "#2a9d5c", "k": "#1f6fb5", "v": "#c8412f", "MLP or logits": "#666666"}
_POSITION_STYLES: dict[str, Literal[":", "--", "-"]] = {"image": ":", "label": "--", "query": "-"}


def plot_circuit(study: CircuitStudy) -> Figure:
    figure = Figure(figsize=(12, 6.5), layout="constrained")
    grid = figure.add_gridspec(2, 2, width_ratios=(2.3, 1))
    _draw_graph(figure.add_subplot(grid[:, 0]), study)
    _draw_key(figure.add_subplot(grid[1, 1]))
    study.curve.draw(curve := figure.add_subplot(grid[0, 1]))
    for name, marker in (("circuit", "*"), ("random", "x"), ("removed", "s")):
        value = float(study.faithfulness.select(circuit=name).values)
        curve.plot(len(study.edges), value, marker, color="k", fillstyle="none", markersize=9, label=name)
    curve.set(ylabel="faithfulness on fresh episodes", xlabel="strongest edges kept")
    curve.legend(frameon=False, fontsize=8)
    return figure


def _depth(node: str) -> float:
    if match := re.match(r"L(\d+)(MLP)?", node):
        return int(match[1]) + (0.5 if match[2] else 0)
    return float("inf") if node == "logits" else -1


def _draw_graph(ax: Axes, study: CircuitStudy) -> None:
    """One row for each sublayer, from the embeddings up. The embedding is drawn once for each kind of position."""
    edges = sorted(study.edges, key=lambda edge: -abs(study.edges[edge]))[:_MOST_EDGES]
    ends = {
        edge: (edge.position if edge.source == "embed" else edge.source, edge.destination.partition(".")[0])
        for edge in edges
    }
    nodes = sorted({node for pair in ends.values() for node in pair})
    depths = sorted(set(map(_depth, nodes)))
    places: dict[str, tuple[float, float]] = {}
    for height, depth in enumerate(depths):
        row = [node for node in nodes if _depth(node) == depth]
        # Rows are staggered so that an edge seldom runs behind a node of the next row.
        places |= {node: ((index + 0.5) / len(row) + 0.03 * (-1) ** height, height) for index, node in enumerate(row)}
    for edge, (source, destination) in reversed(ends.items()):
        part = edge.destination.partition(".")[2] or "MLP or logits"
        bend = 0.06 * (list(_INPUT_COLOURS).index(part) - 1.5) + 0.04 * list(_POSITION_STYLES).index(edge.position)
        arrow = FancyArrowPatch(
            places[source],
            places[destination],
            arrowstyle="-|>",
            mutation_scale=10,
            shrinkA=8,
            shrinkB=10,
            connectionstyle=f"arc3,rad={bend}",
            color=_INPUT_COLOURS[part],
            linestyle=_POSITION_STYLES[edge.position],
            linewidth=0.5 + 2.5 * abs(study.edges[edge] / study.edges[edges[0]]),
            alpha=0.7,
        )
        ax.add_patch(arrow)
    for node, place in places.items():
        role = next(role for role in _ROLE_COLOURS if role in [*study.roles.get(node, []), "other"])
        box = {"boxstyle": "round", "facecolor": _ROLE_COLOURS[role], "edgecolor": "0.4"}
        ax.text(*place, f"{node} embedding" if _depth(node) < 0 else node, ha="center", va="center", size=8, bbox=box)
    drawn = f", of which the {len(edges)} strongest are drawn" if len(edges) < len(study.edges) else ""
    ax.set_title(f"{study.counterfactual}: {len(study.edges):,} of {study.total_edges:,} edges{drawn}", size=10)
    ax.set(xlim=(-0.02, 1.02), ylim=(-0.4, len(depths) - 0.6))
    ax.set_axis_off()


def _draw_key(ax: Axes) -> None:
    handles = [
        *(Patch(facecolor=colour, edgecolor="0.4", label=role) for role, colour in _ROLE_COLOURS.items()),
        *(Line2D([], [], color=colour, label=f"into {part}") for part, colour in _INPUT_COLOURS.items()),
        *(Line2D([], [], color="k", linestyle=style, label=f"at {name}") for name, style in _POSITION_STYLES.items()),
    ]
    ax.legend(handles=handles, loc="center", frameon=False, fontsize=9)
    ax.set_axis_off()


def show_circuit(study: CircuitStudy) -> None:
    size, baselines = len(study.edges), study.faithfulness.baselines
    strongest = set(sorted(study.edges, key=lambda edge: -abs(study.edges[edge]))[:_MOST_ROWS])
    if size > _MOST_ROWS:
        print(f"\nThe {_MOST_ROWS} strongest edges, in the model's order; --json has them all.")
    rows = [[*edge, f"{score:z.2f}"] for edge, score in study.edges.items() if edge in strongest]
    print_table(["from", "to", "at", "score"], rows, left=3)
    for role in dict.fromkeys(map(study.role, study.nodes)):
        print_text(f"{role}: {' '.join(node for node in study.nodes if study.role(node) == role)}")
    print()
    print_text(
        f"On {study.faithfulness.episodes:,} fresh episodes, of the next seed, all other edges carry counterfactual "
        f"values. 0 is the counterfactual's logit difference, {baselines['corrupt']:z.2f}, and 1 the clean one, "
        f"{baselines['clean']:z.2f}."
    )
    names = {"circuit": "the circuit", "random": "a random circuit of its size", "removed": "all but the circuit"}
    rows = [[name, interval(study.faithfulness.select(circuit=key), "z.3f")] for key, name in names.items()]
    print_table(["edges kept", "faithfulness [95% interval]"], rows)
