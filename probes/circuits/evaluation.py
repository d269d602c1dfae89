"""Testing a circuit: its faithfulness, beside its controls."""

from dataclasses import replace

import numpy as np
from jaxtyping import Integer
from torch import Generator, Tensor

from probes.circuits.circuit import Circuit
from probes.circuits.edge_patching import BYTES_KEPT, EdgePatcher
from probes.circuits.graph import Graph
from probes.circuits.scrutiny import CircuitTests, examine, warn_if_misleading
from probes.core.checks import Model, ProbeError
from probes.core.contrast import Contrast
from probes.core.metrics import Function
from probes.core.modes import probe
from probes.core.prompts import Mask, Positions
from probes.core.result import Result

_CURVE_POINTS = 14


@probe
def evaluate_circuit(
    model: Model,
    clean_tokens: Integer[Tensor, "episode position"],
    corrupt_tokens: Integer[Tensor, "episode position"],
    answers: Integer[Tensor, "episode ..."],
    circuit: Circuit,
    *,
    metric: str | Function = "logit_diff",
    at: Positions = None,
    method: str = "auto",
    generator: Generator | None = None,
    batch_size: int | None = None,
    attention_mask: Mask = None,
    keep_episodes: bool = False,
) -> tuple[Result, Result]:
    """Tests a circuit, which is best done on other prompts than it was found on.

    Faithfulness is the metric when every edge outside the circuit carries its corrupt value. It is 0 for the corrupt
    run and 1 for the clean. There is a warning if the circuit matches the metric and not the output.
    `check_circuit` has more tests.

    Args:
        model: A model with TransformerLens's names, in evaluation mode.
        clean_tokens: The prompts, ``[episode, position]``.
        corrupt_tokens: The counterfactual of each prompt, in the same shape.
        answers: The right output and the wrong one for each episode, ``[episode, 2]``, or whatever else the metric
            reads.
        circuit: What `find_circuit` returned. If its graph has one group of positions, the prompts may be of any width.
        metric: ``logit_diff``, ``margin``, ``log_prob``, ``kl``, ``two_choice``, ``accuracy`` or ``accuracy_any``; or a
            function of ``(logits, answers)`` that gives a value for each episode.
        at: Where to measure, as a boolean mask ``[episode, position]``. An episode's value is then its mean over those
            positions, and answers are ``[episode, position, ...]``. By default, the last real token.
        method: ``fast`` runs from the weights, ``plain`` through the hooks, and ``auto`` takes the first wherever it is
            right.
        generator: The source of randomness. By default, one of seed 0.
        batch_size: Episodes to run at once. By default, as many as suit the device.
        attention_mask: 1 for a real token and 0 for padding, on either side.
        keep_episodes: Whether to keep each episode's values, in ``per_episode``.

    Returns:
        Two `Result`s. The first has the axis circuit: the faithfulness of the ``circuit``, of a ``random`` one of its
        size, and of the model with it ``removed``. The second has the axis ``edges kept``: the faithfulness of that
        many of the strongest edges.

    Examples:
        >>> circuit = probes.find_circuit(model, *pairs.arguments, max_edges=100, trials=0)
        >>> checks, curve = probes.evaluate_circuit(model, *pairs.arguments, circuit)
        >>> checks.axes
        {'circuit': ['circuit', 'random', 'removed']}
    """
    if not isinstance(circuit, Circuit):
        raise ProbeError(
            "This takes what find_circuit returns: for a mask of your own, use check_circuit or patch_edges."
        )
    graph, generator = circuit.graph, generator or Generator().manual_seed(0)
    task = Contrast(model, clean_tokens, corrupt_tokens, attention_mask, metric, answers, at=at)
    patcher = EdgePatcher(task, graph, method, batch_size, BYTES_KEPT)
    warn_if_misleading(tests := examine(patcher, circuit.mask, generator, keep_episodes=keep_episodes))
    sizes = np.unique(np.geomspace(1, int(graph.exists.sum()), _CURVE_POINTS).round().astype(int)).tolist()
    curve = patcher.patch({size: circuit.strongest(size) for size in sizes}, True, keep_episodes)
    return tests.faithfulness, replace(curve, axes={"edges kept": sizes})


@probe
def check_circuit(
    model: Model,
    clean_tokens: Integer[Tensor, "episode position"],
    corrupt_tokens: Integer[Tensor, "episode position"],
    answers: Integer[Tensor, "episode ..."],
    circuit: Circuit | Tensor,
    graph: Graph | None = None,
    *,
    metric: str | Function = "logit_diff",
    at: Positions = None,
    method: str = "auto",
    generator: Generator | None = None,
    batch_size: int | None = None,
    attention_mask: Mask = None,
    keep_episodes: bool = False,
) -> CircuitTests:
    """All of a circuit's tests, for prompts that its search did not see.

    Args:
        model: A model with TransformerLens's names, in evaluation mode.
        clean_tokens: The prompts, ``[episode, position]``.
        corrupt_tokens: The counterfactual of each prompt, in the same shape.
        answers: The right output and the wrong one for each episode, ``[episode, 2]``, or whatever else the metric
            reads.
        circuit: A `Circuit`, or a mask. If its graph has one group of positions, the prompts may be of any width.
        graph: The graph that a mask lies over. By default, ``Graph.of(model, length)``.
        metric: ``logit_diff``, ``margin``, ``log_prob``, ``kl``, ``two_choice``, ``accuracy`` or ``accuracy_any``; or a
            function of ``(logits, answers)`` that gives a value for each episode.
        at: Where to measure, as a boolean mask ``[episode, position]``. An episode's value is then its mean over those
            positions, and answers are ``[episode, position, ...]``. By default, the last real token.
        method: ``fast`` runs from the weights, ``plain`` through the hooks, and ``auto`` takes the first wherever it is
            right.
        generator: The source of randomness. By default, one of seed 0.
        batch_size: Episodes to run at once. By default, as many as suit the device.
        attention_mask: 1 for a real token and 0 for padding, on either side.
        keep_episodes: Whether to keep each episode's values, in ``per_episode``.

    Returns:
        The `CircuitTests`.

    Examples:
        >>> graph = probes.Graph.of(model, 17)
        >>> probes.check_circuit(model, *pairs.arguments, graph.mask([]), graph).doubts[0]
        'It keeps only 0.00 of the metric.'
    """
    graph, mask = (circuit.graph, circuit.mask) if isinstance(circuit, Circuit) else (graph, circuit)
    task = Contrast(model, clean_tokens, corrupt_tokens, attention_mask, metric, answers, at=at)
    patcher, generator = EdgePatcher(task, graph, method, batch_size), generator or Generator().manual_seed(0)
    return examine(patcher, patcher.checked(mask), generator, keep_episodes=keep_episodes)
