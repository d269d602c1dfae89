"""Finding a model's circuit on one set of episodes, and measuring it on another."""

from dataclasses import replace

import numpy as np

import probes
from mechicl.model.hooked import HookedModel
from mechicl.model.sampling import require_own_model, sample_episodes, sample_pairs
from mechicl.seeds import stream
from mechicl.studies.circuit.result import CircuitStudy
from mechicl.studies.shared.checks import checked_count, checked_seed
from mechicl.studies.shared.heads import head_roles
from mechicl.task.kinds import OF_TRAINING_CLASSES
from mechicl.task.layout import LabelRanks
from mechicl.task.patterns import position_groups

_CURVE_POINTS = 14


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
    episodes = checked_count("episodes", episodes)
    seed = checked_seed(seed)
    layout = model.sampler.layout
    length = model.cfg.n_ctx
    recall = counterfactual in OF_TRAINING_CLASSES
    label_ranks = label_ranks or (layout.commonest_ranks() if recall else layout.middle_ranks())
    found_on = sample_pairs(model, counterfactual, episodes, seed=seed, label_ranks=label_ranks)
    fresh = sample_pairs(model, counterfactual, episodes, seed=seed + 1, label_ranks=label_ranks)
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
