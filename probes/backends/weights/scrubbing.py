"""Causal scrubbing's fast path. The file of this name in ``hooks/`` is its reference.

The layers below the lowest that is scrubbed run once for all runs. From there the batches go on in step, and stop at
each scrubbed point to trade activations.
"""

from collections.abc import Generator
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from probes.backends.weights.attention import Stream
from probes.backends.weights.forward import WeightsModel
from probes.core.donors import Exchange
from probes.core.metrics import Metric
from probes.core.progress import counted
from probes.core.prompts import Batch
from probes.core.replacing import Point


def scrub(
    engine: WeightsModel, batches: list[Batch], metric: Metric, runs: list[Exchange]
) -> Float[Tensor, "run episode"]:
    first = runs[0].points[0].layer
    starts = []
    for batch in batches:
        stream = engine.embed(batch.tokens)
        for block in engine.blocks[:first]:
            stream = block.run(stream)["resid_post"]
        starts.append(stream)
    metrics = [metric.of(batch) for batch in batches]
    ends = [
        _ends(engine, batches, metrics, starts, first, each) for each in counted([Exchange({}), *runs], "Scrubbing", 3)
    ]
    values = []
    for bound, *streams in zip(metrics, *ends, strict=True):
        if bound.kind == "kl":
            bound = bound.against(engine.logits_at(bound, streams[0]))
        values.append(engine.measure(bound, torch.stack(streams)))
    return torch.cat(values, dim=1)


def _ends(
    engine: WeightsModel,
    batches: list[Batch],
    metrics: list[Metric],
    starts: list[Tensor],
    first: int,
    exchange: Exchange,
) -> list[Tensor]:
    """Each batch's last stream, at the positions that its metric reaches."""
    ends: list[Tensor] = []

    def run(batch: Batch, stream: Stream, reach: int) -> Generator[None, None, None]:
        def traded(layer: int, site: str, activation: Tensor) -> Generator[None, None, Tensor]:
            if (point := Point(layer, site)) not in exchange.points:
                return activation
            units = (
                activation.unflatten(2, (-1, 1) if site == "neuron" else (1, -1))
                if activation.ndim == 3
                else activation
            )
            units = units.transpose(0, 1)
            exchange.offer(point, batch, units)
            yield
            return exchange.take(point, batch, units).transpose(0, 1).contiguous().view_as(activation)

        for layer, block in enumerate(engine.blocks[first:], first):
            stream = yield from block.run_trading(stream, partial(traded, layer))
        ends.append(stream[-reach:].clone())

    runners = [run(batch, start, bound.reach) for batch, start, bound in zip(batches, starts, metrics, strict=True)]
    for taken in [None, *exchange.points]:
        for runner in runners:
            next(runner, None)
        if taken is not None:
            exchange.forget(taken)
    return ends
