"""The logit lens (nostalgebraist, 2020)."""

from collections.abc import Callable

import torch
from jaxtyping import Float, Int, Integer
from torch import Tensor

from probes.core.checks import Model, check_precision, holds
from probes.core.metrics import Function, Metric
from probes.core.model_facts import refusal, weight_and_bias
from probes.core.modes import probe
from probes.core.moments import Mean
from probes.core.progress import progress
from probes.core.prompts import Mask, Positions, Prompts
from probes.core.result import Result
from probes.core.running import has_added_hooks, is_bridge, run, watch
from probes.core.sites import SITES


@probe
def logit_lens(
    model: Model,
    tokens: Integer[Tensor, "episode position"],
    answers: Integer[Tensor, "episode ..."],
    *,
    metric: str | Function = "logit_diff",
    at: Positions = None,
    batch_size: int | None = None,
    attention_mask: Mask = None,
    keep_episodes: bool = False,
) -> Result:
    """The logit lens: the metric if the model's final norm and output layer read the stream early.

    Whatever else the model does to its logits, such as a soft cap, applies too.

    Args:
        model: A model with TransformerLens's names, in evaluation mode.
        tokens: The prompts, ``[episode, position]``.
        answers: The right output and the wrong one for each episode, ``[episode, 2]``, or whatever else the metric
            reads.
        metric: ``logit_diff``, ``margin``, ``log_prob``, ``kl``, ``two_choice``, ``accuracy`` or ``accuracy_any``; or a
            function of ``(logits, answers)`` that gives a value for each episode.
        at: Where to measure, as a boolean mask ``[episode, position]``. An episode's value is then its mean over those
            positions, and answers are ``[episode, position, ...]``. By default, the last real token.
        batch_size: Episodes to run at once. By default, as many as suit the device.
        attention_mask: 1 for a real token and 0 for padding, on either side.
        keep_episodes: Whether to keep each episode's values, in ``per_episode``.

    Returns:
        A `Result` with the axis ``layers run``, from 0 (the embedding) to all of them (the model's own output).

    Examples:
        >>> probes.logit_lens(model, episodes.tokens, episodes.answers).axes
        {'layers run': [0, 1, 2]}
    """
    prompts = Prompts(model, tokens, attention_mask)
    check_precision(model)
    measure = Metric.checked(metric, model, answers, len(tokens), at=prompts.measured(at))
    layers = model.cfg.n_layers
    names = [SITES["resid_pre"].hook_name(0), *(SITES["resid_post"].hook_name(layer) for layer in range(layers))]
    mean, batches = Mean(prompts.order if keep_episodes else None), prompts.batches(batch_size)
    with progress("Reading the logit lens", len(batches)) as advance:
        for batch in batches:
            part, bound = batch.of(prompts.tokens), measure.of(batch)
            logits, cache = watch(model, part, names, at=bound.at)
            rows = (slice(None), -1) if bound.at is None else bound.at
            read, bound = _reader(model, part[rows], cache[names[-1]][rows], logits), bound.against(logits)
            mean.add(torch.stack([bound(read(cache[name][rows])) for name in names]))
            advance(1)
    return measure.bounded(mean.result(measure.quantity, {"layers run": list(range(layers + 1))}))


def _reader(
    model: Model, tokens: Int[Tensor, " row"], last: Float[Tensor, "row d_model"], logits: Float[Tensor, "row output"]
) -> Callable[[Tensor], Tensor]:
    """From a stream to the logits that it would give as the last one. The real ``last`` must give the model's."""
    (W_U, b_U), final_norm = weight_and_bias(model, "U"), getattr(model, "ln_final", None) or torch.nn.Identity()

    def by_weights(stream: Tensor) -> Tensor:
        return final_norm(stream[:, None])[:, 0] @ W_U + b_U

    def by_model(stream: Tensor) -> Tensor:
        """Its own output layers apply whatever else it has, such as a soft cap. One token will carry a stream."""
        hook = SITES["resid_post"].hook_name(model.cfg.n_layers - 1)
        return run(model, tokens[:, None], [(hook, stream.reshape_as)])

    usable = {by_weights: len(W_U) == last.shape[-1], by_model: is_bridge(model) and not has_added_hooks(model)}
    for read in filter(usable.get, usable):
        if holds((read(last) - logits).abs() <= 1e-4 * logits.abs().amax().clamp(min=1)):
            return read
    raise refusal(model, "The logit lens needs logits that follow from the last position's stream alone")
