"""What a model and its tokens must be like before it runs."""

from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from probes.core.checks import Model, ProbeError, describe, device_of, holds, is_integer, require_attention
from probes.core.structure import is_bridge, require_evaluation_mode, require_faithful_bridge, wrapped_config


def check_runnable(model: Model) -> None:
    if not hasattr(model, "run_with_hooks"):
        raise ProbeError(
            f"{type(model).__name__} has no blocks with TransformerLens's hooks: give a Transformer that has them, or "
            "open a language model with probes.load_model."
        )
    require_evaluation_mode(model)
    require_faithful_bridge(model)


def check_model(model: Model) -> None:
    check_runnable(model)
    require_attention(model)


def checked_tokens(model: Model, tokens: Any, like: Tensor | None = None) -> Int[Tensor, "episode position"]:
    """``like`` is a batch that this one must pair up with."""
    if not is_integer(tokens) or tokens.ndim != 2 or not tokens.numel():
        raise ProbeError(f"Tokens must be an integer tensor [episodes, positions], not {describe(tokens)}.")
    if like is not None and tokens.shape != like.shape:
        raise ProbeError(
            f"The two batches of tokens have shapes {list(like.shape)} and {list(tokens.shape)}: "
            "give one counterfactual of the same length for each clean episode."
        )
    return tokens.to(device_of(model), torch.long)


def within_limits(
    model: Model, tokens: Int[Tensor, "episode position"], real: Bool[Tensor, "episode position"] | None
) -> Int[Tensor, "episode position"]:
    """The tokens, which a bridge must have embeddings and positions for. Padding may have any id, and gets a valid one.

    Other models check their own input.
    """
    if not is_bridge(model):
        return tokens
    vocabulary = len(model.W_E)
    valid = (tokens >= 0) & (tokens < vocabulary)
    if not holds(allowed := valid if real is None else valid | ~real):
        raise ProbeError(
            f"Token {int(tokens[~allowed][0])} is out of range: this model has tokens 0 to {vocabulary - 1}. Use the "
            "model's own tokenizer."
        )
    length = tokens.shape[1] if real is None else int(real.sum(dim=1).max())
    if length > model.cfg.n_ctx and not has_any_position(model):
        raise ProbeError(f"A prompt has {length:,} tokens, and this model reads {model.cfg.n_ctx:,}: shorten it.")
    return tokens if holds(valid) else tokens * valid


def has_any_position(model: Model) -> bool:
    """Rotary angles are computed on demand. Dynamic ones, past their limit, depend on the prompts that ran before."""
    rope = getattr(wrapped_config(model), "rope_parameters", None) or {}
    return hasattr(model, "rotary_emb") and rope.get("rope_type") != "dynamic"


def checked_mask(
    model: Model, tokens: Int[Tensor, "episode position"], mask: Any, name: str = "attention_mask"
) -> Bool[Tensor, "episode position"] | None:
    """Which tokens are real, or ``None`` if all are."""
    if mask is None:
        _refuse_padding(model, tokens, name)
        return None
    if not (isinstance(mask, Tensor) and mask.shape == tokens.shape and holds((mask == 0) | (mask == 1))):
        raise ProbeError(
            f"{name} must be a tensor of the tokens' shape, {list(tokens.shape)}, with 1 for a real token and 0 for "
            f"padding. This one is {describe(mask)}."
        )
    mask = mask.to(tokens.device, torch.bool)
    if not holds(filled := mask.any(dim=1)):
        raise ProbeError(f"{name} leaves episode {int(filled.int().argmin())} without a token: leave that episode out.")
    return None if holds(mask) else mask


def outer_pads(model: Model, tokens: Int[Tensor, "episode position"]) -> Int[Tensor, "episode 2"] | None:
    """How many padding tokens each episode starts and ends with, if the model has a tokenizer that says."""
    if (pad := getattr(getattr(model, "tokenizer", None), "pad_token_id", None)) is None:
        return None
    return torch.stack([(side == pad).cumprod(dim=1).sum(dim=1) for side in (tokens, tokens[:, 1:].flip(1))], dim=1)


def _refuse_padding(model: Model, tokens: Int[Tensor, "episode position"], name: str) -> None:
    """The padding token often also opens or ends a text, so only the user can say which tokens are real."""
    if (pads := outer_pads(model, tokens)) is None:
        return
    tokenizer = model.tokenizer
    leading, trailing = pads.T
    opened = tokenizer.pad_token_id == tokenizer.bos_token_id and holds(leading == 1)
    if not (holds(trailing == 0) and (opened or holds(leading == 0))):
        raise ProbeError(
            f"Some episodes start or end with the padding token, {tokenizer.pad_token_id}: give {name}=, with 0 for "
            "padding and 1 for a real token. model.tokenizer(prompts, padding=True, return_tensors='pt') makes one."
        )
