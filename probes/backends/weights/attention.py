"""One layer's causal attention, from its weights.

Streams here are ``[position, episode, d_model]``. Later positions are then one contiguous block, and attention can
read q, k and v where they lie.
"""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from probes.core.rotary import Rotary
from probes.core.weights import AttentionWeights

Stream = Float[Tensor, "position episode d_model"]
Heads = Float[Tensor, "position episode head d_head"]
Pattern = Float[Tensor, "episode_head key query"]

_NARROW = 16


class Attention:
    """``mask`` is ``[key, query]``, for the longest prompt. ``sharing`` heads in a row share their keys and values."""

    def __init__(
        self, weights: AttentionWeights, mask: Float[Tensor, "key query"], rotary: Rotary | None, sharing: int
    ) -> None:
        self.weights = weights
        self.mask = mask
        self.rotary = rotary
        self.sharing = sharing
        self.heads = len(weights.W_O)
        self._narrow = weights.W_O.shape[1] <= _NARROW and not rotary

    def project(self, part: int, normed: Stream) -> Heads:
        """Queries, keys or values, for ``part`` 0, 1 or 2, before any rotation. Each head gets its own copy."""
        flat = torch.addmm(self.weights.b_QKV[part], normed.flatten(0, 1), self.weights.W_QKV[part])
        return flat.view(*normed.shape[:2], self.heads, -1)

    def pattern(self, q: Tensor, k: Heads) -> Pattern:
        """``q`` may hold only the last positions. Keys come first: a CPU's softmax is slow on a short last axis."""
        first = len(k) - len(q)
        keys = self._rotated(k, 0).flatten(1, 2).transpose(0, 1)
        queries = self._rotated(q, first).flatten(1, 2).permute(1, 2, 0)
        return torch.baddbmm(self.mask[: len(k), first : len(k)], keys, queries).softmax(dim=1)

    def mix(self, pattern: Pattern, v: Heads) -> Float[Tensor, "query episode head d_head"]:
        z = torch.bmm(v.flatten(1, 2).permute(1, 2, 0), pattern)
        return z.view(-1, z.shape[-1]).T.contiguous().view(-1, *v.shape[1:])

    def attend(self, q: Tensor, k: Heads, v: Heads) -> Float[Tensor, "query episode head d_head"]:
        return self.mix(self.pattern(q, k), v)

    def past(self, k: Heads, v: Heads) -> Tensor:
        """A whole run's keys and values, laid out for `resume`."""
        if self._narrow:
            return torch.stack([k, v]).permute(0, 3, 4, 1, 2).contiguous()
        return torch.stack([self._rotated(k, 0), v])[:, :, :, :: self.sharing]

    def resume(
        self, normed: Float[Tensor, "late run d_model"], past: Tensor, kept: int
    ) -> Float[Tensor, "kept run head d_head"]:
        """`attend` at the ``kept`` last positions of many runs, which share the ``past``'s early keys and values.

        The runs lie side by side, each with all the episodes.
        """
        return (self._by_elements if self._narrow else self._fused)(normed, past, kept)

    def _rotated(self, x: Tensor, first: int) -> Tensor:
        return self.rotary(x, first) if self.rotary else x

    def _fused(self, normed: Stream, past: Tensor, kept: int) -> Float[Tensor, "kept run head d_head"]:
        """By PyTorch's kernel, with keys and values once for each group of heads that shares them."""
        positions = past.shape[1]
        early = positions - len(normed)
        W = self.weights.per_head[1:, :: self.sharing].mT
        b = self.weights.b_QKV.view(3, self.heads, -1)[1:, :: self.sharing]
        k, v = F.linear(normed, W.flatten(0, 2), b.flatten()).unflatten(2, b.shape).unbind(2)
        q = self._rotated(self.project(0, normed[-kept:]), positions - kept)
        k = self._rotated(k, early)
        if early:
            k = _behind(past[0, :early], k)
            v = _behind(past[1, :early], v)
        mask = self.mask[:positions, positions - kept : positions].T
        q, k, v = (part.permute(1, 2, 0, 3) for part in (q, k, v))
        z = F.scaled_dot_product_attention(q, k, v, mask, scale=1.0, enable_gqa=self.sharing > 1)
        return z.permute(2, 0, 1, 3)

    def _by_elements(self, normed: Stream, past: Tensor, kept: int) -> Float[Tensor, "kept run head d_head"]:
        """With the episodes last, a narrow head's attention is a few long elementwise products, which a CPU does
        several times faster than a tiny matrix product for each."""
        heads, d_head, positions, episodes = past.shape[1:]
        early = positions - len(normed)
        first = positions - kept
        qkv = (self.weights.W_QKV.mT.flatten(0, 1) @ normed.flatten(0, 1).T).add_(self.weights.b_QKV.view(-1, 1))
        q, k, v = qkv.view(3, heads, d_head, len(normed), -1, episodes)
        q = q[:, :, -kept:]
        past_k, past_v = past[:, :, :, :early, None]
        mask = self.mask[:positions, first:positions, None, None]
        scores = mask.expand(heads, -1, *q.shape[2:]).contiguous()
        for part, keys in ((scores[:, :early], past_k), (scores[:, early:], k)):
            for key, query in zip(keys[:, :, :, None].unbind(1), q[:, :, None].unbind(1), strict=True):
                part.addcmul_(key, query)
        pattern = scores.softmax(dim=1)[:, :, None]
        z = torch.zeros_like(q, memory_format=torch.contiguous_format)
        for at, value in enumerate([*past_v[:, :, :, None].unbind(2), *v[:, :, :, None].unbind(2)]):
            later = slice(max(at - first, 0), None)
            z[:, :, later].addcmul_(pattern[:, at, :, later], value)
        return z.flatten(3).permute(2, 3, 0, 1)


def _behind(early: Float[Tensor, "early episode head d_head"], late: Float[Tensor, "late run head d_head"]) -> Tensor:
    """Each run's late positions, behind a copy of the early ones."""
    runs = late.unflatten(1, (-1, early.shape[1]))
    return torch.cat([early[:, None].expand(-1, *runs.shape[1:]), runs]).flatten(1, 2)
