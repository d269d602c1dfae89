"""Edge attribution patching (EAP; Syed et al., 2023), and with integrated gradients (EAP-IG; Hanna et al., 2024).

Both estimate the effect of patching every edge from a few backward passes. TransformerLens's ``attribution_patch`` is
the reference.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Integer
from torch import Tensor

from probes.backends.paired_runs import Measure, PairedRuns
from probes.circuits.edge_patching import EdgePatcher
from probes.circuits.graph import Graph, ends_only
from probes.core.checks import Model, ProbeError, check_count, check_differentiable, holds
from probes.core.contrast import Contrast
from probes.core.metrics import Function
from probes.core.modes import probe
from probes.core.moments import Mean
from probes.core.progress import progress
from probes.core.prompts import Mask, Positions
from probes.core.readers import readers
from probes.core.result import Result
from probes.integrated_gradients import MOST_STEPS, Integral, until_converged

GOLDEN = 0.618034
"""Steps of this size cover a range more evenly than random draws would."""
_FEWEST_POINTS = 12


@probe
def attribute_edges(
    model: Model,
    clean_tokens: Integer[Tensor, "episode position"],
    corrupt_tokens: Integer[Tensor, "episode position"],
    answers: Integer[Tensor, "episode ..."],
    graph: Graph | None = None,
    *,
    steps: int = 5,
    metric: str | Function = "logit_diff",
    at: Positions = None,
    method: str = "auto",
    batch_size: int | None = None,
    attention_mask: Mask = None,
    corrupt_answers: Integer[Tensor, "episode ..."] | None = None,
    keep_episodes: bool = False,
) -> Result:
    """Edge attribution patching (EAP) and EAP-IG: an estimate, for every edge, of what the metric gains by making it
    clean.

    An edge's score is its source's clean output less its corrupt one, times the gradient at its destination's input.
    EAP (Syed et al., 2023) takes the gradient on the corrupt run. EAP-IG (Hanna et al., 2024) averages it along the
    line from the corrupt embeddings to the clean. The scores out of the embedding should then sum to the metric's
    change. While they miss it by more than 5%, the steps are doubled, up to 1,024. Past that, the probe refuses.

    Args:
        graph: The edges to consider. By default, those of ``Graph.of(model, length)``.
        steps: 0 for EAP. For EAP-IG, the number of equal parts of the line to begin with, up to 10,000. The gradient is
            taken at their midpoints.
        metric: ``logit_diff``, ``margin``, ``log_prob`` or ``kl``; or a smooth function of ``(logits, answers)`` that
            gives a value for each episode.

    Returns:
        A `Result` with the axes source, destination and position, and the baselines ``clean`` and ``corrupt``, and for
        EAP-IG the ``steps`` that were taken. It is NaN where there is no edge.

    Examples:
        >>> result = probes.attribute_edges(model, *pairs.arguments, steps=0)
        >>> list(result.axes)
        ['source', 'destination', 'position']
    """
    task = Contrast(
        model, clean_tokens, corrupt_tokens, attention_mask, metric, answers, corrupt_answers, smooth=True, at=at
    )
    check_differentiable(model)
    check_count("steps", steps, least=0, most=MOST_STEPS)
    return converged_scores(EdgePatcher(task, graph, method, batch_size), steps, keep_episodes)


def converged_scores(patcher: EdgePatcher, steps: int, keep_episodes: bool = False) -> Result:
    integrate = partial(edge_scores, patcher, keep_episodes=keep_episodes)
    # A backward hook defines other gradients on purpose, and those need not sum to anything.
    # Nor does the path start from the corrupt run where that one's embeddings were moved to other positions.
    if not steps or patcher.realigned or any(module._backward_hooks for module in patcher.task.prompts.model.modules()):
        return integrate(steps).result
    return until_converged(integrate, steps).result


def edge_scores(patcher: EdgePatcher, steps: int, keep_episodes: bool = False) -> Integral:
    graph = patcher.graph
    order = patcher.task.prompts.order if keep_episodes else None
    means = {reader: Mean(order) for reader in readers(patcher.task.prompts.model)}
    ends = Mean()
    shares = [(step + 0.5) / steps for step in range(steps)] or [0.0]
    with progress("Attributing edges", len(patcher.batches)) as advance:
        for index in range(len(patcher.batches)):
            runs = patcher.runs(index)
            by_episode = patcher.batches[index].by_episode
            for mean, scores in zip(means.values(), _scores(patcher, index, runs, shares, runs.measure), strict=True):
                mean.add(by_episode(scores))
            # The whole path is scored on the corrupt run's answers, where the two runs have their own.
            change = runs.measure(runs.source_end) - runs.base_value
            ends.add(by_episode(torch.stack([runs.source_value, runs.base_value, change])))
            advance(1)
    table = ends.value.new_zeros(3 + (ends.n if keep_episodes else 0), *graph.exists.shape)
    for reader, mean in means.items():
        part = mean.result("", {})
        cells = table[:, : reader.sources, reader.inputs.start : reader.inputs.stop]
        cells[:3] = torch.stack([part.values, part.low, part.high])
        if part.per_episode is not None:
            cells[3:] = part.per_episode
    values, low, high = table.masked_fill_(~graph.exists, torch.nan)[:3]
    clean, corrupt, change = ends.value
    baselines = {"clean": clean, "corrupt": corrupt}
    each = table[3:] if keep_episodes else None
    result = Result(f"estimated {patcher.task.metric.quantity}", graph.axes, values, low, high, ends.n, baselines, each)
    # The embedding's edges carry the whole path of integration.
    return Integral(result, values[0].where(graph.exists[0], 0).sum(), change)


def edge_strengths(patcher: EdgePatcher, by_kl: bool) -> Float[Tensor, "source destination group"]:
    """The mean size of each edge's score on single episodes, as a share of the change in the metric or the KL.

    A mean of signed scores would miss an edge whose effect differs in sign between episodes. Each batch is scored at
    its own points of EAP-IG's line, so where there are many batches, this takes one backward pass.
    """
    total = _no_scores(patcher)
    change = total.new_zeros(())
    steps = -(-_FEWEST_POINTS // len(patcher.batches))
    with progress("Attributing edges", len(patcher.batches)) as advance:
        for index in range(len(patcher.batches)):
            runs = patcher.runs(index)
            shares = [(step + (0.5 + index * GOLDEN) % 1) / steps for step in range(steps)]
            measure = runs.kl if by_kl else runs.measure
            _add(total, runs, map(torch.abs, _scores(patcher, index, runs, shares, measure)))
            change += (runs.base_kl if by_kl else runs.source_value - runs.base_value).abs().sum()
            advance(1)
    return total.where(patcher.graph.exists, 0) / change.clamp(min=1e-12)


def edge_slopes(patcher: EdgePatcher, batches: list[int]) -> Float[Tensor, "source destination group"]:
    """To first order, what the clean run's mean metric would lose without each edge, as a share of its change."""
    total = _no_scores(patcher)
    change = total.new_zeros(())
    for index in batches:
        runs = patcher.runs(index)
        _add(total, runs, _scores(patcher, index, runs, [1.0], runs.measure, removing=True))
        change += (runs.source_value - runs.base_value).abs().sum()
    return total.where(patcher.graph.exists, 0) / change.clamp(min=1e-12)


def _no_scores(patcher: EdgePatcher) -> Float[Tensor, "source destination group"]:
    return torch.zeros_like(patcher.graph.exists, dtype=patcher.task.prompts.model.W_U.dtype)


def _add(
    total: Float[Tensor, "source destination group"],
    runs: PairedRuns,
    by_reader: Iterator[Float[Tensor, "_source _input group episode"]],
) -> None:
    for reader, scores in zip(runs.readers, by_reader, strict=True):
        total[: reader.sources, reader.inputs.start : reader.inputs.stop] += scores.to(total).sum(dim=3)


def _scores(
    patcher: EdgePatcher, index: int, runs: PairedRuns, shares: list[float], measure: Measure, removing: bool = False
) -> Iterator[Float[Tensor, "source input group episode"]]:
    """From the mean gradient at these ``shares`` of the way from the corrupt embeddings to the clean."""
    first, *others = shares
    gradients: Any = list(runs.gradients(first, measure)) if others else runs.gradients(first, measure)
    for share in others:
        for total, gradient in zip(gradients, runs.gradients(share, measure), strict=True):
            total += gradient
    written = map(runs.removal if removing else runs.change, runs.readers[:-1])
    changes = torch.cat([runs.embedding_change[:, :, None], *written], dim=2)
    changes /= 1 + len(others)
    groups = patcher.groups(index, runs)
    ending = ends_only(patcher.graph)
    apart = groups.is_cpu and torch.equal(groups, torch.eye(len(groups), dtype=groups.dtype))
    for reader, gradient in zip(runs.readers, gradients, strict=True):
        scores = gradient.flatten(0, 1) @ changes[:, :, : reader.sources].flatten(0, 1).mT
        if not holds(scores.sum().isfinite()):
            raise ProbeError("The metric's gradient is NaN or infinite: give a metric with a finite slope everywhere.")
        grouped = scores if apart else groups @ scores.view(len(changes), -1)
        grouped = grouped.view(len(groups), -1, *scores.shape[1:])
        if patcher.ends_move(index):
            grouped = grouped.where(~ending[reader.inputs.start : reader.inputs.stop], grouped.sum(dim=0))
        yield grouped.permute(3, 2, 0, 1)
