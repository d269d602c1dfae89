"""Learning one order of the edges that serves every size, by drawing a size for each step.

The idea is that of Matryoshka attribution (arXiv 2609.25518), on the gates of ``edge_pruning.py``.
"""

import torch
from jaxtyping import Float, Int
from torch import Generator, Tensor

from probes.circuits.edge_patching import EdgePatcher
from probes.circuits.edge_pruning import EdgeMask, surplus
from probes.circuits.graph import Graph, places_by, top
from probes.core.progress import progress

_CANDIDATES = 4
_FEWEST_CANDIDATES = 1000
_RATE = 0.7
_LAST_RATE = 0.07
_FIRST_NOISE = 0.8
_LAST_NOISE = 0.4
_SOFTNESS = 0.7
_NEARNESS = 0.35
_GOLDEN = 0.618034
"""Steps of this size cover the range of sizes more evenly than random draws would."""


def learn_places(
    patcher: EdgePatcher, scores: Tensor, objective: str, updates: int, generator: Generator
) -> Int[Tensor, "source destination group"]:
    """Each edge's place in the order, from 0. Small sizes come in late, since a circuit shrinks more easily than it
    grows."""
    mask = EdgeMask(patcher, scores, generator, objective)
    edges = int(mask.useful.sum())
    longest = max(len(batch.tokens) for batch in patcher.batches)
    least = min(60, max(2, edges // 500))
    most = min(edges // 2, max(1600, edges // 20))
    with progress("Ranking the edges", updates) as advance:
        for update in range(updates if most >= least else 0):
            done = update / updates
            smallest = least * (most / least) ** max(0, 0.5 - 1.25 * done)
            size = int(smallest * (most / smallest) ** (update * _GOLDEN % 1))
            candidates = top(mask.priority, max(_FEWEST_CANDIDATES, _CANDIDATES * size), mask.useful)
            gates = mask.gates(candidates, size, _FIRST_NOISE * (_LAST_NOISE / _FIRST_NOISE) ** done, _SOFTNESS)
            gradient, episodes = mask.gradient(candidates, gates)
            rate = (_RATE + (_LAST_RATE - _RATE) * done) * (episodes / longest) ** 0.5
            mask.priority[candidates] += rate * _step(gates, surplus(-gradient, gates))
            advance(1)
    return connected_first(patcher.graph, mask.priority.masked_fill(~mask.useful, -1e9))


def _step(gates: Float[Tensor, " candidate"], gain: Float[Tensor, " candidate"]) -> Float[Tensor, " candidate"]:
    """An edge learns most at the sizes near its own place. Gains span decades, so large ones count by their log."""
    marginal = gates * (1 - gates) + 1e-12
    usual = (marginal * gain.abs()).sum() / marginal.sum()
    return (4 * marginal) ** _NEARNESS * (gain / usual.clamp(min=1e-20)).asinh()


def connected_first(graph: Graph, priority: Tensor) -> Int[Tensor, "source destination group"]:
    """The places by priority, except that an edge waits until it lies on a path from the embedding to the logits."""
    places = places_by(-priority.masked_fill(~graph.exists, -torch.inf))
    links = places.amin(dim=2)
    sources = range(len(places))
    owners = torch.cat([graph.owners, graph.owners.new_full((1,), len(places))])
    # The place from which each component is reached from the embedding, and from which it reaches the logits.
    heard, told = links.new_full((2, len(places) + 1), places.numel())
    heard[0] = told[-1] = 0
    for source in sources[1:]:
        heard[source] = links[:, owners == source].maximum(heard[:-1, None]).min()
    for source in reversed(sources):
        told[source] = links[source].maximum(told[owners]).min()
    joins = places.maximum(heard[:-1, None, None]).maximum(told[owners][:, None])
    return places_by(joins.masked_fill(~graph.exists, places.numel() + 1) * places.numel() + places)
