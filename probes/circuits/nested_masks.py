"""Learning one order of the edges that serves every size, by drawing a size for each step.

The idea is that of Matryoshka attribution (arXiv 2609.25518), on the gates of ``edge_pruning.py``.
"""

import torch
from jaxtyping import Int
from torch import Generator, Tensor

from probes.circuits.edge_attribution_patching import GOLDEN
from probes.circuits.edge_patching import EdgePatcher
from probes.circuits.edge_pruning import EdgeMask, nearness
from probes.circuits.faint_edges import with_faint_edges
from probes.circuits.graph import Graph, places_by, top
from probes.core.progress import progress

_CANDIDATES = 3
_FEWEST_CANDIDATES = 700
_RATE = 0.6
_LAST_RATE = 0.1
_FIRST_NOISE = 0.7
_LAST_NOISE = 0.35
_RATE_BY_SIZE = 0.3
_NOISE_BY_SIZE = 0.15
"""As powers of the size. Small circuits have clear gradients, and large ones need noise against overfitting."""
_SOFTNESS = 0.7
_NEARNESS = 0.35
_GAIN_BY_SIZE = 1.5
"""The gains at the margin fall with about this power of the size."""
_MEMORY = 0.97
_AVERAGED = 0.25
"""The order is by the mean priority over this last share of the updates, which is steadier than the last one."""
_UPDATES_PER_BATCH = 200
"""For so many updates, each stage of the faint edges is measured on one more batch."""


def learn_places(
    patcher: EdgePatcher, strengths: Tensor, objective: str, updates: int, generator: Generator
) -> Int[Tensor, "source destination group"]:
    """Each edge's place in the order, from 0. An edge learns most at the sizes near its own place, and its steps are
    scaled by their own recent size, as in RMSProp."""
    mask = EdgeMask(patcher, strengths, generator, objective, strengths)
    half = int(mask.useful.sum()) // 2
    least = min(60, max(2, half // 250))
    most = min(half, max(1600, half // 10))
    if not updates or most < least:
        return connected_first(patcher.graph, places_by(-strengths))
    late = torch.zeros_like(strengths)
    with progress("Ranking the edges", updates) as advance:
        for update in range(updates):
            done = update / updates
            size = _size(update, done, least, most)
            relative = size / (least * most) ** 0.5
            noise = _FIRST_NOISE * (_LAST_NOISE / _FIRST_NOISE) ** done * relative**_NOISE_BY_SIZE
            rate = (_RATE + (_LAST_RATE - _RATE) * done) / min(1, relative) ** _RATE_BY_SIZE
            candidates = top(mask.priority, max(_FEWEST_CANDIDATES, _CANDIDATES * size), mask.useful)
            gates = mask.gates(candidates, size, noise, _SOFTNESS)
            gain = mask.gain(candidates, gates) * nearness(gates) ** _NEARNESS * size**_GAIN_BY_SIZE
            mask.priority[candidates] += rate * gain / mask.spread(candidates, gain, _MEMORY)
            if update + 1 > (1 - _AVERAGED) * updates:
                late += mask.priority
            advance(1)
    places = places_by(-late.masked_fill(~mask.useful, -torch.inf))
    places = with_faint_edges(patcher, places, most, strengths, -(-updates // _UPDATES_PER_BATCH), generator)
    return connected_first(patcher.graph, places)


def _size(update: int, done: float, least: int, most: int) -> int:
    """Small sizes come in late, since a circuit shrinks more easily than it grows."""
    smallest = least * (most / least) ** max(0, 0.5 - 1.25 * done)
    return int(smallest * (most / smallest) ** (update * GOLDEN % 1))


def connected_first(
    graph: Graph, order: Int[Tensor, "source destination group"]
) -> Int[Tensor, "source destination group"]:
    """The same order, except that an edge waits until its components lie on a path from the embedding to the logits.

    Positions are not followed, and the edges of one path join one by one. So a small circuit may still have idle edges.
    """
    places = places_by(order.masked_fill(~graph.exists, order.numel() + 1))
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
