"""Direct logit attribution: a logit, or a difference of two, split among what wrote to the residual stream."""

import torch
from einops import einsum
from jaxtyping import Float, Integer
from torch import Tensor

from probes.core.averaging import Measured, average
from probes.core.checks import Model, ProbeError, check_choice, check_precision, checked_answers, holds, largest
from probes.core.layers import weight_and_bias
from probes.core.logit_map import LogitMap, scales_logits, soft_cap
from probes.core.model_facts import has_mlps, neurons_per_layer, norm_of, refusal
from probes.core.modes import probe
from probes.core.prompts import Batch, Mask, Prompts
from probes.core.result import Result
from probes.core.running import watch
from probes.core.sites import SITES, layer_parts
from probes.core.sublayers import AfterSublayer
from probes.core.weights import Norm

_SITES = {"head": ("z", "mlp_out"), "neuron": ("z", "neuron"), "position": ("pattern", "v", "z", "mlp_out")}
_NEED = "Direct logit attribution needs logits that are a sum of the components' outputs"
_ALL = slice(None)
_Parts = tuple[list[str], Float[Tensor, "component *position n"], Float[Tensor, " n"]]


@probe
def attribute_logits(
    model: Model,
    tokens: Integer[Tensor, "episode position"],
    answers: Integer[Tensor, "episode *answer"],
    by: str = "head",
    *,
    batch_size: int | None = None,
    attention_mask: Mask = None,
    keep_episodes: bool = False,
) -> Result:
    """Direct logit attribution: what each component writes straight to the last position's logits.

    The scales of the final norm, and of any norm after a sublayer, are held at those of the real run, so the parts add
    up. A soft cap on the logits is a component of its own, and the others are what they write before it.

    Args:
        answers: ``[episode, 2]`` for a logit difference. With ``[episode]``, it is one logit less the mean of all
            logits, since the softmax cannot see that mean.
        by: ``head`` keeps each MLP whole, and ``neuron`` splits it. ``position`` splits each head by the position that
            it reads, and puts the other components at the last.

    Returns:
        A `Result` with the axis component, and position if asked for. The components are the embedding, the heads, the
        MLPs or neurons, and the biases. They sum to the baseline ``total``. Its quantity is ``logit difference`` or
        ``centred logit``.

    Examples:
        >>> result = probes.attribute_logits(model, episodes.tokens, episodes.answers)
        >>> torch.allclose(result.values.sum(), result.baselines["total"])
        True
    """
    prompts = Prompts(model, tokens, attention_mask)
    answers = checked_answers(model, answers, len(prompts), pair=False)
    check_choice("split", by, _SITES)
    if prompts.layout:
        prompts.layout.require_one_token("Direct logit attribution")
    axes = {"component": _names(model, by)} | ({"position": prompts.position_labels} if by == "position" else {})

    def attribute(batch: Batch) -> Measured:
        parts, total = _parts(prompts, batch, answers[batch.rows], by)
        return parts, {"total": total}

    quantity = "logit difference" if answers.shape[1] == 2 else "centred logit"
    return average(prompts, attribute, quantity, axes, batch_size=batch_size, keep_episodes=keep_episodes)


def logit_parts(
    model: Model,
    tokens: Integer[Tensor, "n position"],
    answers: Integer[Tensor, "n *answer"],
    by: str = "head",
    *,
    attention_mask: Mask = None,
    mean_of: slice = _ALL,
) -> _Parts:
    """`attribute_logits` for each episode of one batch, as plain tensors.

    Args:
        answers: ``[episode, 2]`` for a logit difference. With ``[episode]``, it is one logit less the mean of all
            logits, since the softmax cannot see that mean.
        by: ``head`` keeps each MLP whole, and ``neuron`` splits it. ``position`` splits each head by the position that
            it reads, and puts the other components at the last.
        mean_of: The outputs from whose mean a single logit is measured. By default, all.

    Returns:
        The components' names; their parts, ``[component, episode]`` or ``[component, position, episode]``; and the
        totals that those sum to, ``[episode]``.

    Examples:
        >>> names, parts, totals = probes.logit_parts(model, episodes.tokens, episodes.answers)
        >>> names[:2], parts.shape[1]
        (['embedding', 'L0H0'], 16)
    """
    prompts = Prompts(model, tokens, attention_mask)
    answers = checked_answers(model, answers, len(prompts), pair=False)
    if not isinstance(mean_of, slice) or not range(model.W_U.shape[1])[mean_of]:
        raise ProbeError(f"mean_of={mean_of!r} picks no outputs: give a slice of them, such as slice(0, 100).")
    check_choice("split", by, _SITES)
    names = _names(model, by)
    found = [_parts(prompts, batch, answers[batch.rows], by, mean_of) for batch in prompts.batches(len(prompts))]
    parts, real = zip(*found, strict=True)
    order = prompts.order.argsort()
    return names, torch.cat(parts, dim=-1)[..., order], torch.cat(real, dim=-1)[..., order]


def _names(model: Model, by: str) -> list[str]:
    parts = layer_parts(model)
    biases = ["attention biases", "final norm bias", "output bias"]
    if by == "neuron":
        neurons = [f"N{neuron}" for neuron in range(neurons_per_layer(model))]
        parts = parts[:-1] + neurons
        biases.insert(1, "MLP biases")
    if soft_cap(model):
        biases.append("soft cap")
    return ["embedding", *(f"L{layer}{part}" for layer in range(model.cfg.n_layers) for part in parts), *biases]


def _parts(
    prompts: Prompts, batch: Batch, answers: Integer[Tensor, "n answer"], by: str, mean_of: slice = _ALL
) -> tuple[Float[Tensor, "component *position n"], Float[Tensor, " n"]]:
    """In the order of `_names`, with the totals."""
    model = prompts.model
    check_precision(model)
    tokens = batch.tokens
    layers = range(model.cfg.n_layers)
    norm = Norm.of(model)
    sites = [site for site in _SITES[by] if has_mlps(model) or SITES[site].unit == "head"]
    ends = SITES["resid_pre"].hook_name(0), SITES["resid_post"].hook_name(layers[-1])
    logits, cache = watch(model, tokens, [*ends, *(SITES[site].hook_name(layer) for site in sites for layer in layers)])
    first, last = (cache[name][:, -1] for name in ends)

    def signed(x: Tensor, mean: Tensor) -> Tensor:
        """The softmax cannot see what all logits share, so one answer is measured from their mean."""
        return x[:, 0] - (x[:, 1] if answers.shape[1] == 2 else mean)

    W_U, b_U = weight_and_bias(model, "U")
    if len(W_U) != last.shape[1]:
        raise refusal(model, _NEED)
    final = norm_of(model, model, "ln_final")
    output: LogitMap | None = LogitMap()
    if soft_cap(model) or scales_logits(model):
        linear = torch.addmm(b_U, norm(last, final.gain, final.shift), W_U)
        output = LogitMap.measured(model, linear, logits)
    if output is None:
        raise refusal(model, _NEED)
    columns, from_norm = final.fold(output.scale * signed(W_U.T[answers], W_U[:, mean_of].mean(dim=1)).T)
    direction = columns.T / norm.scale(last)
    values: list[Tensor] = []

    def add(parts: Tensor) -> None:
        if by == "position" and parts.ndim == 2:
            parts = torch.nn.functional.pad(parts[:, None], (0, 0, tokens.shape[1] - 1, 0))
        values.append(parts)

    def through(after: AfterSublayer, units: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """What each of a sublayer's ``units`` adds for each 1 of its value, and what its biases add."""
        scale = after.norm.scale(torch.addmm(bias, units, weight)) if after.norm.kind else 1.0
        biases = after.linear(bias) / scale + after.shift
        return direction @ after.linear(weight).T / scale, torch.linalg.vecdot(biases, direction)

    add(torch.linalg.vecdot(first, direction)[None])
    attention_bias = mlp_bias = torch.zeros_like(first[:, 0])
    for layer, block in enumerate(model.blocks):
        at = {site: cache[SITES[site].hook_name(layer)] for site in sites}
        W_O, b_O = weight_and_bias(block.attn, "O")
        if any(at[site].shape[3:] != W_O.shape[1:2] for site in ("z", "v") if site in at):
            raise refusal(model, _NEED)
        z = at["z"][:, -1]
        reads, biases = through(AfterSublayer.of(model, layer, "attention"), z.flatten(1), W_O.flatten(0, 1), b_O)
        reads = reads.view_as(z)
        attention_bias = attention_bias + biases
        if by == "position":
            v = at["v"].repeat_interleave(len(W_O) // at["v"].shape[2], dim=2)
            heads = einsum(at["pattern"][:, :, -1], v, reads, "n head key, n key head d, n head d -> head key n")
        else:
            heads = einsum(z, reads, "n head d, n head d -> head n")
        add(heads)
        if "neuron" in at:
            neurons = at["neuron"][:, -1]
            reads, biases = through(AfterSublayer.of(model, layer, "mlp"), neurons, *weight_and_bias(block.mlp, "out"))
            add((neurons * reads).T)
            mlp_bias = mlp_bias + biases
        elif "mlp_out" in at:
            add(torch.linalg.vecdot(at["mlp_out"][:, -1], direction)[None])
    add(attention_bias[None])
    if "neuron" in sites:
        add(mlp_bias[None])
    add(from_norm[None])
    add(output.scale * signed(b_U[answers], b_U[mean_of].mean())[None])
    if output.cap:
        capping = output(linear) - output.scale * linear
        add(signed(capping.gather(1, answers), capping[:, mean_of].mean(dim=1))[None])
    parts = torch.cat(values)
    real = signed(logits.gather(1, answers), logits[:, mean_of].mean(dim=1))
    if not holds((parts.flatten(0, -2).sum(dim=0) - real).abs() <= 1e-4 * largest(logits).clamp(min=1)):
        raise refusal(model, _NEED)
    return prompts.along_positions(batch, parts) if by == "position" else parts, real
