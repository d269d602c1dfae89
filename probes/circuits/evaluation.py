"""Testing a circuit: its faithfulness, beside its controls."""

from jaxtyping import Integer
from torch import Generator, Tensor

from probes.circuits.circuit import Circuit
from probes.circuits.edge_patching import EdgePatcher
from probes.circuits.graph import Graph
from probes.circuits.scrutiny import CircuitTests, examine
from probes.core.checks import Model, checked_generator
from probes.core.contrast import Contrast
from probes.core.metrics import Function
from probes.core.modes import probe
from probes.core.prompts import Mask, Positions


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

    Faithfulness is the metric when every edge outside the circuit carries its corrupt value. It is 0 for the corrupt
    run and 1 for the clean. `patch_edges` gives it for other masks, such as ``circuit.strongest(size)``.

    Args:
        circuit: A `Circuit`, or a mask. If its graph has one group of positions, the prompts may be of any width.
        graph: The graph that a mask lies over. By default, ``Graph.of(model, length)``.

    Returns:
        The `CircuitTests`.

    Examples:
        >>> graph = probes.Graph.of(model, 17)
        >>> probes.check_circuit(model, *pairs.arguments, graph.mask([]), graph).doubts[0]
        'It keeps only 0.00 of the metric.'
    """
    generator = checked_generator(generator)
    mask = circuit
    if isinstance(circuit, Circuit):
        graph = circuit.graph
        mask = circuit.mask
    task = Contrast(model, clean_tokens, corrupt_tokens, attention_mask, metric, answers, at=at)
    patcher = EdgePatcher(task, graph, method, batch_size)
    return examine(patcher, patcher.checked(mask), generator, keep_episodes=keep_episodes)
