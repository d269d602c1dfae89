"""Causal scrubbing, with one partial run of the model for each point that is scrubbed."""

from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from probes.backends.hooks.shifting import require_writable
from probes.core.checks import Model
from probes.core.donors import Exchange
from probes.core.metrics import Metric
from probes.core.progress import counted
from probes.core.prompts import Batch
from probes.core.replacing import Point, Replacements, read_replacing, run_replacing
from probes.core.running import run


def scrub(model: Model, batches: list[Batch], metric: Metric, runs: list[Exchange]) -> Float[Tensor, "run episode"]:
    """The metric of the intact run and then of each of the ``runs``, with the episodes in the batches' order."""
    require_writable(model, [point.hook for point in runs[0].points], batches[0].tokens)
    for done, point in enumerate(counted(runs[0].points, "Scrubbing", len(runs[0].points))):
        for exchange in runs:
            for batch in batches:
                earlier = _taking(exchange, batch, exchange.points[:done])
                exchange.offer(point, batch, read_replacing(model, batch.tokens, earlier, point))
    values = []
    for batch in batches:
        bound = metric.of(batch)
        logits = [run(model, batch.tokens, at=bound.at)]
        logits += [run_replacing(model, batch.tokens, _taking(each, batch, each.points), bound.at) for each in runs]
        values.append(torch.stack(list(map(bound.against(logits[0]), logits))))
    return torch.cat(values, dim=1)


def _taking(exchange: Exchange, batch: Batch, points: list[Point]) -> Replacements:
    return {point: partial(exchange.take, point, batch) for point in points}
