"""A circuit's diagram, beside its faithfulness curve, and its tables."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

import probes
from mechicl.studies.shape import Study
from mechicl.studies.shared.intervals import Estimate
from mechicl.studies.table import Cells, Table

_MOST_ROWS = 30
_MOST_ARROWS = {True: 30, False: 60}
_ARROWS_ON_A_PAGE = 16
_ROLES = ("induction", "previous-token", "same-class")


@dataclass(frozen=True)
class CircuitStudy(Study):
    """What `study_circuit` returns.

    Attributes:
        counterfactual: The counterfactual's name.
        edges: The circuit's edges, each with its EAP-IG score.
        total_edges: The number of edges in the whole graph.
        roles: Each head's patterns, as `head_roles` finds them.
        faithfulness: That of the circuit's tests, on fresh episodes.
        curve: Faithfulness there against the number of the strongest edges that are kept.
        circuit: What `probes.find_circuit` returned, with its tests on fresh episodes.

    Examples:
        >>> mechicl.study_circuit(model, "swap-class", episodes=8, max_edges=6).nodes
        ['L0MLP', ...]
    """

    counterfactual: str
    edges: dict[probes.Edge, float]
    total_edges: int
    roles: dict[str, list[str]]
    faithfulness: probes.Result
    curve: probes.Result
    circuit: probes.Circuit

    @property
    def nodes(self) -> list[str]:
        """The heads and MLPs, in the model's order."""
        return list(dict.fromkeys(edge.source for edge in self.edges if edge.source != "embed"))

    def role(self, node: str) -> str:
        """A head's attention patterns, and otherwise a description of where its edges lie."""
        if patterns := self.roles.get(node):
            return ", ".join(patterns)
        positions = sorted({edge.position for edge in self.edges if edge.source == node})
        return f"{'computes' if node.endswith('MLP') else 'writes'} at {' and '.join(positions)}"

    def measurements(self) -> dict[str, Any]:
        stable = None if self.circuit.stable is None else self.circuit.graph.edges(self.circuit.stable)
        return {
            "counterfactual": self.counterfactual,
            "total_edges": self.total_edges,
            "edges": [edge._asdict() | {"score": score} for edge, score in self.edges.items()],
            "roles": {node: self.role(node) for node in self.nodes},
            "faithfulness": self.faithfulness,
            "curve": self.curve,
            "tests": self._tests,
            "overlap": self.circuit.overlap,
            "stable": None if stable is None else [edge._asdict() for edge in stable],
        }

    def tables(self) -> dict[str, Table]:
        return {"edges": self._edges_table(), "tests": self._tests_table()}

    def summary(self) -> list[str]:
        by_role = defaultdict(list)
        for node in self.nodes:
            by_role[self.role(node)].append(node)
        said = [f"{role}: {' '.join(nodes)}" for role, nodes in by_role.items()]
        low, middle, high = self._tests.spread.values.tolist()
        said.append(
            f"On single episodes the median faithfulness is {middle:z.2f}, and eight in ten lie from {low:z.2f} to "
            f"{high:z.2f}. {self._tests.verdict}"
        )
        if (overlap := self.circuit.overlap) and self.circuit.stable is not None:
            said.append(
                f"Of the edges that either finds, two seeds share {overlap['seeds']:.0%} and two halves of the "
                f"episodes {overlap['halves']:.0%}. All four searches find {int(self.circuit.stable.sum()):,} of these "
                f"{len(self.edges):,}."
            )
        if self.counterfactual == "swap-labels":
            said.append(
                "Swapping labels leaves every image in place, so the steps that decide where to look are the same in "
                "both runs and need no edges. The counterfactual swap-images finds those."
            )
        return said

    def figure(self, merge: bool = True) -> Figure:
        """With ``merge``, a layer's heads of one role are drawn as one box."""
        figure = Figure(figsize=(12, 7), layout="constrained")
        grid = figure.add_gridspec(3, 2, width_ratios=(2.3, 1), height_ratios=(1, 3, 1))
        diagram = figure.add_subplot(grid[:, 0])
        self.circuit.draw(diagram, roles=self._boxes(merge), merge=merge, most_arrows=_MOST_ARROWS[merge])
        diagram.set_title(f"{self.counterfactual}: {diagram.get_title()}", size=10)
        curve = figure.add_subplot(grid[1, 1])
        self.curve.draw(curve)
        for name, marker in (("circuit", "*"), ("random", "x"), ("removed", "s")):
            value = float(self.faithfulness.select(circuit=name).values)
            curve.plot(len(self.edges), value, marker, color="k", fillstyle="none", markersize=9, label=name)
        curve.set(ylabel="faithfulness on fresh episodes", xlabel="strongest edges kept")
        curve.legend(frameon=False, fontsize=8)
        return figure

    def diagram(self) -> Figure:
        """The diagram alone, as large as it needs to be. It has few arrows, so as to fit a page."""
        return self.circuit.plot(roles=self._boxes(merge=True), merge=True, most_arrows=_ARROWS_ON_A_PAGE)

    @property
    def _tests(self) -> probes.CircuitTests:
        assert self.circuit.tests is not None
        return self.circuit.tests

    def _boxes(self, merge: bool) -> dict[str, list[str]]:
        """A merged box holds one layer's heads, so that every arrow points up. Listing every role fixes its colour."""
        boxes = defaultdict(list, {f"{role} heads" if merge else role: list[str]() for role in (*_ROLES, "other")})
        for head in (node for node in self.nodes if not node.endswith("MLP")):
            role = next((role for role in _ROLES if role in self.roles.get(head, [])), "other")
            if merge:
                boxes[f"{role} heads, layer {head[1:].partition('H')[0]}"].append(head)
            elif role != "other":
                boxes[role].append(head)
        return boxes

    def _edges_table(self) -> Table:
        strongest = set(sorted(self.edges, key=lambda edge: -abs(self.edges[edge]))[:_MOST_ROWS])
        caption = "Its edges, in the model's order."
        if len(self.edges) > _MOST_ROWS:
            caption = f"Its {_MOST_ROWS} strongest edges, in the model's order; --json has them all."
        rows = [[*edge, score] for edge, score in self.edges.items() if edge in strongest]
        return Table(caption, pd.DataFrame(rows, columns=[*probes.Edge._fields, "value"]), heading="score")

    def _tests_table(self) -> Table:
        baselines = self.faithfulness.baselines
        caption = (
            f"On {self.faithfulness.episodes:,} fresh episodes, of the next seed, all other edges carry counterfactual "
            f"values. A faithfulness of 0 is the counterfactual's logit difference, {baselines['corrupt']:z.2f}, and 1 "
            f"the clean one, {baselines['clean']:z.2f}. The KL is from the model's output, and agreement is how often "
            "the answer is the model's."
        )
        names = {"circuit": "the circuit", "random": "a random circuit of its size", "removed": "all but the circuit"}
        results = {"faithfulness": self.faithfulness, "KL": self._tests.kl, "agreement": self._tests.agreement}
        kept: Cells = {
            (name, measure): Estimate.of(result.select(circuit=key))
            for key, name in names.items()
            for measure, result in results.items()
        }
        empty = {
            ("none", "faithfulness"): 0.0,
            ("none", "KL"): float(self._tests.kl.baselines["empty"]),
            ("none", "agreement"): float(self._tests.agreement.baselines["empty"]),
        }
        return Table.of(caption, ["edges kept", "measure"], {**kept, **empty}, spec="z.3f")
