"""The strength of the induction circuit, read off a Transformer while it trains.

These are the figures of ``head_scores`` and ``probes.attribute_logits``, which are their reference. Those need
TransformerLens, which training does without.
"""

import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from mechicl.model.architecture import EPS, Weights, fold_norm
from mechicl.task.episodes import Episodes
from mechicl.training.fast.transformer import Trace


def best_head(scores: Float[Tensor, "n layer head"]) -> float:
    """The head that scores best on the even episodes, scored on the odd ones."""
    flat = scores.flatten(1)
    return flat[min(1, len(flat) - 1) :: 2, flat[::2].mean(dim=0).argmax()].mean().item()


def logit_parts(weights: Weights, passed: Trace, episodes: Episodes) -> Float[Tensor, "n 3"]:
    """The right label's logit less the mean logit: what the heads add to it directly, what the MLPs add, and all."""
    right = episodes.labels[:, -1]
    W_U = weights["unembed.W_U"]
    b_U = weights["unembed.b_U"]
    output = W_U.T[right] - W_U.mean(dim=1)
    parts = torch.stack([passed.heads, passed.mlps, passed.stream], dim=1)
    scale = (passed.stream.var(dim=1, correction=0, keepdim=True) + EPS).sqrt()
    logits = einsum(parts, fold_norm(weights["ln_final.w"], output.T).T / scale, "n part model, n model -> n part")
    logits[:, 2] += output @ weights["ln_final.b"] + b_U[right] - b_U.mean()
    return logits
