"""Integrated gradients (Sundararajan et al., 2017), by captum."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Float, Integer
from torch import Tensor

from probes.core.averaging import average
from probes.core.checks import Model, ProbeError, check_count, check_differentiable, describe, holds, is_integer
from probes.core.metrics import Function, Metric
from probes.core.modes import probe
from probes.core.prompts import Batch, Mask, Positions, Prompts
from probes.core.result import Result
from probes.core.running import run, watch
from probes.core.tokens import check_model

MOST_STEPS = 10_000
_TOLERANCE = 0.05
_LAST_DOUBLING = 1024
_FEWEST_TO_SEE_A_SLOPE = 32


class Integral(NamedTuple):
    """The ``sums`` of a result's parts should be the metric's true ``changes``."""

    result: Result
    sums: Float[Tensor, "*n"]
    changes: Float[Tensor, "*n"]


def until_converged(integrate: Callable[[int], Integral], steps: int) -> Integral:
    """Doubles the steps while the sums miss the changes. The result gains the baseline ``steps``."""
    while True:
        found = integrate(steps)
        error = (found.sums - found.changes).abs().mean()
        change = found.changes.abs().mean()
        if not holds(error.isfinite()):
            raise ProbeError(
                "The metric or its gradient is NaN or infinite on the path of integration: check the model's weights, "
                "or start the path from another baseline."
            )
        if holds(error <= _TOLERANCE * change + 1e-5):
            baselines = found.result.baselines | {"steps": error.new_tensor(steps)}
            return found._replace(result=replace(found.result, baselines=baselines))
        if holds(found.sums == 0) and steps >= _FEWEST_TO_SEE_A_SLOPE:
            raise ProbeError("The metric changes, and its gradient is 0 all along the path: use one that has a slope.")
        if steps >= _LAST_DOUBLING:
            raise ProbeError(
                f"Integrated gradients have not converged in {steps:,} steps: their sum misses the metric's true "
                f"change, of {change:.3g}, by {error:.3g} on average. The metric may jump along the path: use a "
                f"smooth one or another baseline, or give more steps, up to {MOST_STEPS:,}."
            )
        steps = min(2 * steps, _LAST_DOUBLING)


def _integrate(
    logits_of: Callable[[Tensor], Float[Tensor, "row output"]],
    metric: Metric,
    inputs: Float[Tensor, "n *feature"],
    baselines: Float[Tensor, "n *feature"],
    steps: int,
) -> tuple[Float[Tensor, "n *feature"], Float[Tensor, " n"]]:
    """Integrated gradients of a batch's metric, and for each row the true change that they should sum to."""
    from captum.attr import IntegratedGradients  # It takes a second, and few commands need it.

    metric = metric.against(logits := logits_of(inputs))

    def output(x: Tensor) -> Tensor:
        return metric(logits_of(x))

    with torch.enable_grad():
        parts = IntegratedGradients(output).attribute(inputs, baselines, n_steps=steps, internal_batch_size=len(inputs))
    parts = parts.detach().to(inputs.dtype)
    return parts, metric(logits) - output(baselines)


@probe
def attribute_tokens(
    model: Model,
    tokens: Integer[Tensor, "episode position"],
    answers: Integer[Tensor, "episode ..."],
    baseline_tokens: Integer[Tensor, "episode position"] | None = None,
    *,
    steps: int = 32,
    metric: str | Function = "logit_diff",
    at: Positions = None,
    batch_size: int | None = None,
    attention_mask: Mask = None,
    keep_episodes: bool = False,
) -> Result:
    """Integrated gradients (Sundararajan et al., 2017) of the metric to each token's embedding.

    The parts should sum to the metric's change from the baseline. While they miss it by more than 5% on average, the
    steps are doubled, up to 1,024. Past that, the probe refuses.

    Args:
        baseline_tokens: The prompts whose embeddings the path starts from. By default it starts from zeros.
        steps: The number of points on the path to begin with, from 2 to 10,000.
        metric: ``logit_diff``, ``margin``, ``log_prob`` or ``kl``; or a smooth function of ``(logits, answers)`` that
            gives a value for each episode.

    Returns:
        A `Result` with the axis position. Its baselines are ``total``, which is that change, the ``mean convergence
        error`` and ``largest convergence error`` over the episodes, and the ``steps`` that were taken.

    Examples:
        >>> clean, corrupt, answers = pairs.arguments
        >>> probes.attribute_tokens(model, clean, answers, corrupt).values.shape
        torch.Size([17])
    """
    prompts = Prompts.paired(model, tokens, tokens if baseline_tokens is None else baseline_tokens, attention_mask)
    check_differentiable(model)
    check_count("steps", steps, least=2, most=MOST_STEPS)
    measure = Metric.over(prompts, metric, answers, at, smooth=True)

    def embed(tokens: Tensor) -> Tensor:
        return watch(model, tokens, ["hook_embed"])[1]["hook_embed"]

    def logits_of(tokens: Tensor, at: Tensor | None, vectors: Tensor) -> Tensor:
        return run(model, tokens, [("hook_embed", lambda _: vectors)], at=at)

    def integrate(steps: int) -> Integral:
        sums = []
        changes = []

        def parts(batch: Batch) -> Float[Tensor, "position n"]:
            ends = embed(batch.tokens)
            origins = torch.zeros_like(ends) if baseline_tokens is None else embed(batch.twins)
            bound = measure.of(batch)
            values, change = _integrate(partial(logits_of, batch.tokens, bound.at), bound, ends, origins, steps)
            sums.append(batch.by_episode(values.flatten(1).sum(dim=1)))
            changes.append(batch.by_episode(change))
            return prompts.along_positions(batch, values.sum(dim=2).T)

        axes = {"position": prompts.position_labels}
        result = average(prompts, parts, measure.quantity, axes, batch_size=batch_size, keep_episodes=keep_episodes)
        return Integral(result, torch.cat(sums), torch.cat(changes))

    return _with_errors(until_converged(integrate, steps))


@probe
def attribute_inputs(
    model: Model,
    logits_of: Callable[[Tensor, slice], Tensor],
    inputs: Float[Tensor, "episode *feature"],
    baselines: Float[Tensor, "episode *feature"],
    answers: Integer[Tensor, "episode ..."],
    axes: Sequence[str],
    *,
    steps: int = 32,
    metric: str | Function = "logit_diff",
    at: Tensor | None = None,
    batch_size: int = 8,
) -> Result:
    """Integrated gradients of the metric to inputs that are not tokens, such as pixels. They take steps until they
    converge, as in `attribute_tokens`.

    Args:
        logits_of: A function of ``(x, rows)``. It gives the last position's logits for the episodes ``rows``, with
            ``x`` as their inputs. With ``at``, it gives those of all positions, ``[episode, position, output]``.
        inputs: The inputs, with the episodes first.
        baselines: Where the path of integration starts, in the same shape.
        axes: A name for each dimension of ``inputs``.
        steps: The number of points on the path to begin with, from 2 to 10,000.
        metric: ``logit_diff``, ``margin``, ``log_prob`` or ``kl``; or a smooth function of ``(logits, answers)`` that
            gives a value for each episode.
        batch_size: Episodes to run at once.

    Returns:
        A `Result` with the given axes and no intervals. Its baselines are those of `attribute_tokens`.

    Examples:
        >>> streams = model(episodes.tokens, stop_at_layer=0).detach()
        >>> logits_of = lambda x, rows: model.logits_from_stream(x)
        >>> axes = "episode", "position", "feature"
        >>> probes.attribute_inputs(model, logits_of, streams, streams.flip(0), episodes.answers, axes).values.shape
        torch.Size([16, 17, 64])
    """
    check_model(model)
    check_differentiable(model)
    if at is not None:
        if not (is_integer(answers) and answers.ndim > 1 and len(answers) == len(inputs)):
            raise ProbeError(f"With at=, answers are integers [{len(inputs)}, position, ...], not {describe(answers)}.")
        blank = torch.zeros(answers.shape[:2], dtype=torch.long)
        at = Prompts(model, blank, torch.ones_like(blank)).measured(at)
    measure = Metric.checked(metric, model, answers, len(inputs), smooth=True, at=at)
    check_count("batch_size", batch_size)
    check_count("steps", steps, least=2, most=MOST_STEPS)
    if baselines.shape != inputs.shape or len(axes) != inputs.ndim:
        raise ProbeError(
            f"The inputs are {describe(inputs)}: give baselines of that shape, and {inputs.ndim} names of axes."
        )
    labels = {name: list(range(size)) for name, size in zip(axes, inputs.shape, strict=True)}

    def parts(rows: slice, steps: int) -> tuple[Tensor, Tensor]:
        kept = ... if at is None else at[rows]
        return _integrate(lambda x: logits_of(x, rows)[kept], measure[rows], inputs[rows], baselines[rows], steps)

    def integrate(steps: int) -> Integral:
        found = [parts(slice(start, start + batch_size), steps) for start in range(0, len(inputs), batch_size)]
        values, changes = map(torch.cat, zip(*found, strict=True))
        result = Result.exact(measure.quantity, labels, values, len(values))
        return Integral(result, values.flatten(1).sum(dim=1), changes)

    return _with_errors(until_converged(integrate, steps))


def _with_errors(found: Integral) -> Result:
    errors = (found.sums - found.changes).abs()
    baselines = {
        "total": found.changes.mean(),
        "mean convergence error": errors.mean(),
        "largest convergence error": errors.amax(),
    }
    return replace(found.result, baselines=baselines | found.result.baselines)
