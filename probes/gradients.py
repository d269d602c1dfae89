"""Attribution to the inputs, by captum's integrated gradients."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from jaxtyping import Float, Integer
from torch import Tensor

from probes.checks import Model, check_count, check_differentiable, check_model, checked_tokens
from probes.metrics import Metric
from probes.modes import probe
from probes.moments import Mean
from probes.result import Result
from probes.running import batches, last_logits, progress, record


def _integrate(
    output: Callable[[Tensor], Float[Tensor, " n"]],
    inputs: Float[Tensor, "n *feature"],
    baselines: Float[Tensor, "n *feature"],
    steps: int,
) -> tuple[Float[Tensor, "n *feature"], Float[Tensor, " n"]]:
    """Integrated gradients of any function of a batch, and for each row how far their sum misses the true change."""
    from captum.attr import IntegratedGradients  # It takes a second, and few commands need it.

    check_count("steps", steps, least=2)
    with torch.enable_grad():
        parts = IntegratedGradients(output).attribute(inputs, baselines, n_steps=steps, internal_batch_size=len(inputs))
    parts = parts.detach().to(inputs.dtype)
    with torch.no_grad():
        return parts, parts.flatten(1).sum(dim=1) - (output(inputs) - output(baselines))


@probe
def attribute_tokens(
    model: Model,
    tokens: Integer[Tensor, "episode position"],
    answers: Integer[Tensor, "episode 2"],
    baseline_tokens: Integer[Tensor, "episode position"] | None = None,
    *,
    steps: int = 32,
    batch_size: int | None = None,
) -> Result:
    """Integrated gradients of the logit difference by position, from the baseline's token embeddings, or from zeros.

    The baselines are ``total``, which is the mean change that the parts should sum to, and the mean and largest
    ``convergence error`` over the episodes. More ``steps`` lower them.
    """
    tokens = checked_tokens(model, tokens)
    check_differentiable(model)
    starts = None if baseline_tokens is None else checked_tokens(model, baseline_tokens, like=tokens)
    metric = Metric.checked("logit_diff", model, answers, len(tokens))
    mean, errors, parts = Mean(), [], batches(tokens, batch_size)

    def embed(batch: Tensor) -> Tensor:
        return record(model, batch, ["hook_embed"])[1]["hook_embed"]

    with progress("Integrating gradients", len(parts)) as advance:
        for rows in parts:

            def output(vectors: Tensor, rows: slice = rows) -> Tensor:
                return metric[rows](last_logits(model, tokens[rows], [("hook_embed", lambda _: vectors)]))

            ends = embed(tokens[rows])
            values, error = _integrate(
                output, ends, torch.zeros_like(ends) if starts is None else embed(starts[rows]), steps
            )
            mean.add(values.sum(dim=2).T)
            errors.append(error)
            advance(1)
    error = torch.cat(errors)
    baselines = {"total": mean.value.sum() - error.mean()} | _convergence(error)
    return mean.result("logit difference", {"position": list(range(tokens.shape[1]))}, **baselines)


@probe
def attribute_inputs(
    model: Model,
    logits_of: Callable[[Tensor, slice], Tensor],
    inputs: Float[Tensor, "episode *feature"],
    baselines: Float[Tensor, "episode *feature"],
    answers: Integer[Tensor, "episode 2"],
    axes: Sequence[str],
    *,
    steps: int = 32,
    batch_size: int = 8,
) -> Result:
    """Integrated gradients of the logit difference to inputs that are not tokens, such as pixels, for each episode.

    ``logits_of(x, rows)`` gives the last position's logits for the episodes ``rows``, with ``x`` as their inputs.
    ``axes`` names the dimensions of ``inputs``. The result's baselines are those of `attribute_tokens`.
    """
    check_model(model)
    check_differentiable(model)
    metric = Metric.checked("logit_diff", model, answers, len(inputs))
    check_count("batch_size", batch_size)

    def output(rows: slice, x: Tensor) -> Tensor:
        return metric[rows](logits_of(x, rows))

    parts = [slice(start, start + batch_size) for start in range(0, len(inputs), batch_size)]
    found = [_integrate(partial(output, rows), inputs[rows], baselines[rows], steps) for rows in parts]
    values, errors = (torch.cat(part) for part in zip(*found, strict=True))
    labels = {name: list(range(size)) for name, size in zip(axes, values.shape, strict=True)}
    total = values.sum() / len(values) - errors.mean()
    return Result.exact("logit difference", labels, values, len(values), total=total, **_convergence(errors))


def _convergence(errors: Float[Tensor, " n"]) -> dict[str, Float[Tensor, ""]]:
    return {"mean convergence error": errors.abs().mean(), "largest convergence error": errors.abs().amax()}
