"""Ordering the thousands of edges that are too faint for a learned mask, whose gradients there are mostly noise.

By strength alone they would leave a bias, since the faint edges that are left out mostly push the metric the same way.
So they join in stages, and each stage tilts towards the edges that make up for what the circuit so far misses:

    error = the sum of the squared strengths that are left out + (the metric's mean miss)²
    gain  = strength² + 2 × the miss after this stage × the edge's slope

All three are shares of the change between the two runs.
"""

import torch
from jaxtyping import Float, Int
from torch import Generator, Tensor

from probes.circuits.edge_attribution_patching import edge_slopes
from probes.circuits.edge_patching import EdgePatcher
from probes.circuits.graph import Edges, places_by
from probes.core.progress import progress

_GROWTH = 1.05
_TRUST = 0.5
"""The weight of a stage's measured miss, which is noisy, against what the slopes foretold, which drifts."""
_SLOPE_BATCHES = 8
"""For each batch of a stage."""
_BISECTIONS = 24


def with_faint_edges(
    patcher: EdgePatcher,
    places: Int[Tensor, "source destination group"],
    learned: int,
    strengths: Float[Tensor, "source destination group"],
    batches: int,
    generator: Generator,
) -> Int[Tensor, "source destination group"]:
    """The first ``learned`` places stay. Each stage measures its miss on so many random ``batches``."""

    def some(count: int) -> list[int]:
        return torch.randperm(len(patcher.batches), generator=generator, device=generator.device)[:count].tolist()

    useful = strengths > 0
    total = int(useful.sum())
    slopes = edge_slopes(patcher, some(_SLOPE_BATCHES * batches))
    kept = useful & (places < learned)
    places = places.where(kept, places.numel())
    miss = 0.0
    with progress("Ordering the faint edges", total - learned) as advance:
        while (size := int(kept.sum())) < total:
            miss += _TRUST * (_miss(patcher, kept, some(batches)) - miss)
            left = useful & ~kept
            count = min(total, round(size * _GROWTH) + 1) - size
            places[left] = size + places_by(-_gains(strengths[left], slopes[left], miss, count))
            kept = useful & (places < size + count)
            miss -= float(slopes[kept & left].sum())
            advance(count)
    return places


def _miss(patcher: EdgePatcher, circuit: Edges, batches: list[int]) -> float:
    rerun = patcher.rerunner(circuit)
    missed = change = 0.0
    for index in batches:
        runs = patcher.runs(index)
        missed += float((runs.source_value - runs.measure(rerun(index, runs))).sum())
        change += float((runs.source_value - runs.base_value).abs().sum())
    return missed / max(change, 1e-12)


def _gains(
    strengths: Float[Tensor, " edge"], slopes: Float[Tensor, " edge"], miss: float, count: int
) -> Float[Tensor, " edge"]:
    """The miss after the stage decides which edges join, and they decide it. So it is found by bisection."""
    high = abs(miss) + float(slopes.abs().sum())
    low = -high
    for _ in range(_BISECTIONS):
        after = (low + high) / 2
        gains = strengths.square() + 2 * after * slopes
        if miss - slopes[gains.topk(count).indices].sum() > after:
            low = after
        else:
            high = after
    return gains
