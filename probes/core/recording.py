"""Running one batch with edits, for a probe of the user's own."""

from collections.abc import Iterable
from typing import Any

import torch
from jaxtyping import Float, Integer
from torch import Tensor

from probes.core.checks import Model, ProbeError, agree, holds
from probes.core.prompts import Batch, Mask, Prompts
from probes.core.running import Edits, run, watch
from probes.core.structure import has_hooks, is_bridge, without_hooks, wrapped_config
from probes.core.tokens import has_any_position


def last_logits(
    model: Model, tokens: Integer[Tensor, "n position"] | Batch, edits: Edits = (), *, attention_mask: Mask = None
) -> Float[Tensor, "n output"]:
    """Runs the model on one batch, with edits at its hooks.

    Args:
        tokens: The prompts, ``[episode, position]``, or a `Batch`.
        edits: Pairs of a hook's name and a function from its activation to a replacement, or to ``None``. Each must
            run, and sees the batch whole, with its padding.

    Returns:
        The logits at each episode's last real token, ``[episode, output]``.

    Examples:
        >>> probes.last_logits(model, episodes.tokens, [("blocks.1.attn.hook_z", torch.zeros_like)]).shape
        torch.Size([16, 12984])
    """
    return record(model, tokens, [], edits, attention_mask=attention_mask)[0]


def record(
    model: Model,
    tokens: Integer[Tensor, "n position"] | Batch,
    names: Iterable[str],
    edits: Edits = (),
    *,
    attention_mask: Mask = None,
) -> tuple[Float[Tensor, "n output"], dict[str, Tensor]]:
    """Runs the model on one batch, as `last_logits` does, and keeps some activations.

    Args:
        tokens: The prompts, ``[episode, position]``, or a `Batch`.
        names: The hooks whose activations to keep.
        edits: Pairs of a hook's name and a function from its activation to a replacement, or to ``None``. Each must
            run, and sees the batch whole, with its padding.

    Returns:
        The logits ``[episode, output]``, and the activations by name, after any edit.

    Examples:
        >>> logits, cache = probes.record(model, episodes.tokens, ["blocks.1.attn.hook_pattern"])
        >>> cache["blocks.1.attn.hook_pattern"].shape
        torch.Size([16, 8, 17, 17])
    """
    names = [names] if isinstance(names, str) else list(names)
    edits = list(edits)
    if isinstance(tokens, Batch):
        return watch(model, tokens.tokens, names, edits)
    prompts = Prompts(model, tokens, attention_mask, hybrid=True)
    if prompts.mask is None or not is_bridge(model):
        return watch(model, prompts.tokens, names, edits, prompts.mask)
    if not (names or edits or has_hooks(model)):
        logits = [run(model, batch.tokens) for batch in prompts.batches(len(prompts))]
        return torch.cat(logits)[prompts.order.argsort()], {}
    if not (_fits_one_table(prompts) and _ignores_padding(prompts)):
        raise ProbeError(
            "This model gives a padded prompt other positions than the prompt has alone, as under LongRoPE or past its "
            "n_ctx: run each length by itself, with each of probes.Prompts(model, tokens, attention_mask).batches()."
        )
    return watch(model, prompts.tokens, names, edits, prompts.mask)


def _fits_one_table(prompts: Prompts) -> bool:
    """Some models choose their rotary angles by the width of the whole batch."""
    model = prompts.model
    rope = getattr(wrapped_config(model), "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        limit = rope["original_max_position_embeddings"]
        return prompts.width <= limit or holds(prompts.real.sum(dim=1) > limit)
    return prompts.width <= model.cfg.n_ctx or has_any_position(model)


@torch.no_grad()
def _ignores_padding(prompts: Prompts) -> bool:
    """Tries the shortest prompt beside the longest, and the one whose padding lies least at its end."""
    model = prompts.model
    real = prompts.real
    lengths = real.sum(dim=1)
    inner_padding = real.cumsum(dim=1).argmax(dim=1) - lengths
    rows: Any = torch.stack([lengths.argmin(), lengths.argmax(), inner_padding.argmax()]).unique()
    with without_hooks(model):
        together = run(model, prompts.tokens[rows], real=real[rows])
        alone = torch.cat([run(model, prompts.tokens[row][real[row]][None]) for row in rows])
    return agree(together, alone, max(1e-4, 8 * torch.finfo(alone.dtype).eps))
