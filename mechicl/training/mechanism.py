"""The strength of the induction circuit, read off a Transformer while it trains.

These are the figures of ``head_scores`` and ``probes.attribute_logits``, which are their reference. Those need
TransformerLens, which training does without.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import einsum
from jaxtyping import Bool, Float
from torch import Tensor

from mechicl.episodes.batch import POSITIONS, Episodes, interleave
from mechicl.episodes.patterns import pattern_masks
from mechicl.model.kernels import gelu
from mechicl.model.shape import D_HEAD, D_MODEL, EPS, Weights, sinusoids, under


@dataclass(frozen=True)
class Trace:
    """A forward pass: every attention pattern, and the query's final stream with what heads and MLPs wrote to it."""

    patterns: Float[Tensor, "n layer head query key"]
    heads: Float[Tensor, "n d_model"]
    mlps: Float[Tensor, "n d_model"]
    stream: Float[Tensor, "n d_model"]


def trace(weights: Weights, layers: int, images: Float[Tensor, "n 9 d_model"], episodes: Episodes) -> Trace:
    x = interleave(images, weights["embed.W_E"][episodes.labels]) + sinusoids().to(images)
    future = torch.full((POSITIONS, POSITIONS), -torch.inf, device=x.device).triu(1)
    patterns, heads, mlps = [], torch.zeros_like(x[:, -1]), torch.zeros_like(x[:, -1])
    for layer in range(layers):
        w = under(f"blocks.{layer}.", weights)
        normal = F.layer_norm(x, (D_MODEL,), w["ln1.w"], w["ln1.b"], EPS)
        q, k, v = (
            einsum(normal, w[f"attn.W_{part}"], "n pos model, head model d -> n head pos d")
            + w[f"attn.b_{part}"][:, None]
            for part in "QKV"
        )
        patterns.append((q @ k.mT / D_HEAD**0.5 + future).softmax(dim=-1))
        attended = einsum(patterns[-1] @ v, w["attn.W_O"], "n head pos d, head d model -> n pos model")
        x = x + attended + w["attn.b_O"]
        normal = F.layer_norm(x, (D_MODEL,), w["ln2.w"], w["ln2.b"], EPS)
        recalled = gelu(normal @ w["mlp.W_in"] + w["mlp.b_in"]) @ w["mlp.W_out"] + w["mlp.b_out"]
        x = x + recalled
        heads, mlps = heads + attended[:, -1], mlps + recalled[:, -1]
    return Trace(torch.stack(patterns, dim=1), heads, mlps, x[:, -1])


def pattern_scores(passed: Trace, episodes: Episodes, pattern: str) -> Float[Tensor, "n layer head"]:
    """For ICL episodes: 0 where a head cannot tell the targets from other candidates, and 1 where it sees only them."""
    targets, candidates = _masks(episodes, pattern)
    share = targets.sum(dim=-1, keepdim=True) / candidates.sum(dim=-1, keepdim=True).clamp(min=1)
    counted = (share > 0) & (share < 1)
    excess = (targets.float() - candidates * share) / (1 - share).clamp(min=1e-6)
    weights = excess * counted / counted.sum(dim=1, keepdim=True)
    return einsum(weights, passed.patterns, "n query key, n layer head query key -> n layer head")


def best_head(scores: Float[Tensor, "n layer head"]) -> float:
    """The head that scores best on the even episodes, scored on the odd ones."""
    flat = scores.flatten(1)
    return flat[min(1, len(flat) - 1) :: 2, flat[::2].mean(dim=0).argmax()].mean().item()


def logit_parts(weights: Weights, passed: Trace, episodes: Episodes) -> Float[Tensor, "n 3"]:
    """The right label's logit less the mean logit: what the heads add to it directly, what the MLPs add, and all."""
    right, W_U, b_U = episodes.labels[:, -1], weights["unembed.W_U"], weights["unembed.b_U"]
    output = W_U.T[right] - W_U.mean(dim=1)
    parts = torch.stack([passed.heads, passed.mlps, passed.stream], dim=1)
    scale = (passed.stream.var(dim=1, correction=0, keepdim=True) + EPS).sqrt()
    centred = parts - parts.mean(dim=2, keepdim=True)
    logits = einsum(centred, output * weights["ln_final.w"] / scale, "n part model, n model -> n part")
    logits[:, 2] += output @ weights["ln_final.b"] + b_U[right] - b_U.mean()
    return logits


def _masks(episodes: Episodes, pattern: str) -> tuple[Bool[Tensor, "n query key"], Bool[Tensor, "n query key"]]:
    targets, candidates = (mask.tril().expand(len(episodes), -1, -1) for mask in pattern_masks(episodes, pattern))
    return targets, candidates
