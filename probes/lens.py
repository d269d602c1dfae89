"""The logit lens (nostalgebraist, 2020)."""

from collections.abc import Callable

import torch
from jaxtyping import Float, Int, Integer
from torch import Tensor

from probes.core.averaging import average
from probes.core.checks import Model, agree, check_precision
from probes.core.layers import weight_and_bias
from probes.core.metrics import Function, Metric
from probes.core.model_facts import refusal
from probes.core.modes import probe
from probes.core.prompts import Batch, Mask, Positions, Prompts
from probes.core.result import Result
from probes.core.running import run, watch
from probes.core.sites import SITES
from probes.core.structure import has_hooks, is_bridge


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

    Returns:
        A `Result` with the axis ``layers run``, from 0 (the embedding) to all of them (the model's own output).

    Examples:
        >>> probes.logit_lens(model, episodes.tokens, episodes.answers).axes
        {'layers run': [0, 1, 2]}
    """
    prompts = Prompts(model, tokens, attention_mask)
    check_precision(model)
    measure = Metric.over(prompts, metric, answers, at)
    layers = model.cfg.n_layers
    names = [SITES["resid_pre"].hook_name(0), *(SITES["resid_post"].hook_name(layer) for layer in range(layers))]

    def read_early(batch: Batch) -> Float[Tensor, "layer n"]:
        bound = measure.of(batch)
        logits, cache = watch(model, batch.tokens, names, at=bound.at)
        rows = (slice(None), -1) if bound.at is None else bound.at
        read = _reader(model, batch.tokens[rows], cache[names[-1]][rows], logits)
        bound = bound.against(logits)
        return torch.stack([bound(read(cache[name][rows])) for name in names])

    axes = {"layers run": list(range(layers + 1))}
    result = average(prompts, read_early, measure.quantity, axes, batch_size=batch_size, keep_episodes=keep_episodes)
    return measure.bounded(result)


def _reader(
    model: Model, tokens: Int[Tensor, " row"], last: Float[Tensor, "row d_model"], logits: Float[Tensor, "row output"]
) -> Callable[[Tensor], Tensor]:
    """From a stream to the logits that it would give as the last one. The real ``last`` must give the model's."""
    W_U, b_U = weight_and_bias(model, "U")
    final_norm = getattr(model, "ln_final", None) or torch.nn.Identity()

    def by_weights(stream: Tensor) -> Tensor:
        return final_norm(stream[:, None])[:, 0] @ W_U + b_U

    def by_model(stream: Tensor) -> Tensor:
        """Its own output layers apply whatever else it has, such as a soft cap. One token will carry a stream."""
        hook = SITES["resid_post"].hook_name(model.cfg.n_layers - 1)
        return run(model, tokens[:, None], [(hook, stream.reshape_as)])

    usable = {by_weights: len(W_U) == last.shape[-1], by_model: is_bridge(model) and not has_hooks(model)}
    for read in filter(usable.get, usable):
        if agree(read(last), logits):
            return read
    raise refusal(model, "The logit lens needs logits that follow from the last position's stream alone")
