"""Finding a model's circuit on one set of episodes, and measuring it on another."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import probes
from mechicl.model.hooked import HookedModel
from mechicl.model.sampling import require_own_model, sample_episodes, sample_pairs
from mechicl.seeds import stream
from mechicl.studies.shared.heads import head_roles
from mechicl.task.kinds import OF_TRAINING_CLASSES
from mechicl.task.layout import LabelRanks
from mechicl.task.patterns import position_groups

_CURVE_POINTS = 14


@dataclass(frozen=True)
class CircuitStudy:
    """What `study_circuit` returns.

    Attributes:
        counterfactual: The counterfactual's name.
        edges: The circuit's edges, each with its EAP-IG score.
        total_edges: The number of edges in the whole graph.
        roles: Each head's attention patterns.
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
    circuit: probes.Circuit | None = None

    def role(self, node: str) -> str:
        """A head's attention patterns, and otherwise a description of where its edges lie."""
        if patterns := self.roles.get(node):
            return ", ".join(patterns)
        positions = sorted({edge.position for edge in self.edges if edge.source == node})
        return f"{'computes' if node.endswith('MLP') else 'writes'} at {' and '.join(positions)}"

    def to_dict(self) -> dict[str, Any]:
        circuit = self.circuit
        stable = None if circuit is None or circuit.stable is None else circuit.graph.edges(circuit.stable)
        return {
            "counterfactual": self.counterfactual,
            "total_edges": self.total_edges,
            "edges": [edge._asdict() | {"score": score} for edge, score in self.edges.items()],
            "roles": {node: self.role(node) for node in self.nodes},
            "faithfulness": self.faithfulness.to_dict(),
            "curve": self.curve.to_dict(),
            "tests": circuit.tests.to_dict() if circuit and circuit.tests else None,
            "overlap": circuit and circuit.overlap,
            "stable": None if stable is None else [edge._asdict() for edge in stable],
        }

    @property
    def nodes(self) -> list[str]:
        """The heads and MLPs, in the model's order."""
        return list(dict.fromkeys(edge.source for edge in self.edges if edge.source != "embed"))


def study_circuit(
    model: HookedModel,
    counterfactual: str = "swap-labels",
    episodes: int = 256,
    seed: int = 0,
    label_ranks: LabelRanks | None = None,
    keep: float = 0.9,
    steps: int = 5,
    max_edges: int | None = None,
    stability: bool = False,
    objective: str = "metric",
) -> CircuitStudy:
    """Finds the model's circuit with `probes.find_circuit`, names its heads, and tests it on fresh episodes.

    Args:
        model: A model from `load` or `train_model`.
        counterfactual: As for `sample_pairs`.
        episodes: Episodes to search on, and as many to test on.
        seed: Whatever must be found or chosen comes from the episodes of this seed, and every figure from those of the
            next.
        label_ranks: The band of the labels. By default the middle ranks, or the commonest for ``swap-class`` and
            ``conflict``.
        keep: The faithfulness that the circuit must have.
        steps: The steps of EAP-IG.
        max_edges: Instead of ``keep``, the largest size that the circuit may have.
        stability: Whether to search again, with another seed and on each half of the episodes.
        objective: As for `probes.find_circuit`.

    Returns:
        A `CircuitStudy`, which `plot` draws.

    Examples:
        >>> mechicl.study_circuit(model, "swap-class", episodes=8, max_edges=6).total_edges
        696
    """
    require_own_model(model)
    layout, length, recall = model.sampler.layout, model.cfg.n_ctx, counterfactual in OF_TRAINING_CLASSES
    label_ranks = label_ranks or (layout.commonest_ranks() if recall else layout.middle_ranks())
    found_on, fresh = (
        sample_pairs(model, counterfactual, episodes, seed=s, label_ranks=label_ranks) for s in (seed, seed + 1)
    )
    graph = probes.Graph.of(model, length, position_groups(length=length))
    circuit = probes.find_circuit(
        model,
        *found_on.arguments,
        graph,
        keep=keep,
        max_edges=max_edges,
        steps=steps,
        stability=stability,
        objective=objective,
        held_out=0,
    )
    tests = probes.check_circuit(model, *fresh.arguments, circuit, generator=stream(seed, "random circuit"))
    sizes = np.unique(np.geomspace(1, int(graph.exists.sum()), _CURVE_POINTS).round().astype(int)).tolist()
    curve = probes.patch_edges(model, *fresh.arguments, graph, {str(size): circuit.strongest(size) for size in sizes})
    edges = dict(zip(graph.edges(circuit.mask), circuit.scores.values[circuit.mask].tolist(), strict=True))
    roles: dict[str, list[str]] = {}
    # The patterns are those of ICL, so need episodes that memory cannot answer.
    shown = sample_episodes(model, "icl", episodes, seed=seed, label_ranks=layout.middle_ranks()) if recall else None
    for pattern, heads in head_roles(model, shown or found_on.clean).items():
        for head in heads:
            roles.setdefault(head, []).append(pattern)
    return CircuitStudy(
        counterfactual,
        edges,
        int(graph.exists.sum()),
        roles,
        tests.faithfulness,
        replace(curve, axes={"edges kept": sizes}),
        replace(circuit, tests=replace(tests, fresh=True)),
    )
