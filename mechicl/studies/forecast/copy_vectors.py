"""A label's *copy vector*, which is what the heads write at the query when they copy it, computed from the weights.

This is a mean-streams approximation. What depends on the label is computed, and what depends on the images is taken
from a few hundred reference episodes. Let x be the mean residual stream at a label's positions, which starts as its
embedding plus the mean position code. In each layer, for each head, with LayerNorm folded into the matrices:

    scale     = sqrt(mean(x²) + variance)               variance: of the stream about x, over the episodes
    normed    = x / scale − typical                     typical: the reference labels' mean of x / scale
    value     = normed W_V
    key_score = normed · mean_query                     mean_query: the episodes' mean of W_K q / sqrt(d_head)
    attention = sigmoid(log_odds + image_score / scale + key_score)
    z         = attention × (value − other_value) + indirect − stored_z
    change   += z W_O, and then passes through the query's MLP

``attention`` is the query's, to all of the label's positions. In each episode, ``image_score`` is the part of the
attention score that the label's image gives, and ``log_odds`` makes the equation exact for the episode's own label.
Attention that a label loses goes to the other label, whose value is ``other_value``. ``stored_z`` is the first two
terms for the episode's own label, so ``change`` is how the query's stream differs from the one that was recorded.

Between layers, x moves by the heads' mean attention and by the MLP's expected output under Gaussian noise. Heads also
carry the label to three other kinds of position, and ``indirect`` is what the query reads from those.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from mechicl.model.architecture import centred, fold_norm
from mechicl.model.hooked import HookedModel
from mechicl.studies.shared.positions import right_places
from mechicl.studies.shared.reference import Reference, once
from mechicl.task.episodes import Episodes
from probes import record

Vectors = Float[Tensor, "label d_model"]
Streams = Float[Tensor, "label kind d_model"]
"""A label's mean stream at its own positions, and its part of the stream at each other kind of position."""

_SITES = ("hook_resid_pre", "hook_resid_mid", "hook_resid_post", "ln1.hook_scale", "attn.hook_q", "attn.hook_pattern")
_PAIRS_AT_ONCE = 2048
_EPISODES = 384
_EPISODES_PER_LABEL = 16


class _KeysAndValues(NamedTuple):
    """What one layer's heads can read of each label. A large ``scale`` in the LayerNorm dilutes the image that a key
    holds."""

    values: Float[Tensor, "label kind head d_head"]
    key_score: Float[Tensor, "label head"]
    scale: Float[Tensor, "label 1"]


def _kinds(episodes: Episodes) -> Int[Tensor, "n kind position"]:
    """The right label, its images, the other label, and its images. The query is none of them."""
    right = right_places(episodes)
    other = episodes.tokens == episodes.answers[:, 1:]
    return torch.stack([right, right.roll(-1, dims=1), other, other.roll(-1, dims=1)], dim=1).int()


def _scale(mean: Vectors, variance: Float[Tensor, ""]) -> Float[Tensor, "label 1"]:
    return (centred(mean).square().mean(dim=-1, keepdim=True) + variance).sqrt()


def _mean_gelu(mean: Float[Tensor, "*n"], variance: Float[Tensor, "*n"]) -> Float[Tensor, "*n"]:
    """The expected GELU of a normal variable."""
    width = (1 + variance).sqrt()
    density = (-0.5 * (mean / width).square()).exp() / math.sqrt(2 * math.pi)
    return mean * torch.special.ndtr(mean / width) + variance / width * density


class _Layer:
    """One block, with the statistics of the reference episodes.

    ``right`` and ``other`` are the `Streams` of those episodes' own two labels, and ``after`` has the same two as they
    leave the block.
    """

    def __init__(
        self, block: Any, cache: list[Tensor], kinds: Float[Tensor, "n kind position"], right: Streams, other: Streams
    ) -> None:
        self.block = block
        pre, mid, post, scale, q, pattern = cache
        means = kinds / kinds.sum(dim=2, keepdim=True)
        places = kinds[:, 0] > 0
        self.W_V = fold_norm(block.ln1.w, block.attn.W_V).transpose(0, 1).flatten(1)
        self.W_O = block.attn.W_O.flatten(0, 1)

        to_kinds = einsum(pattern, kinds, "n head query key, n kind key -> n query kind head")
        self.mixing = einsum(means, to_kinds, "n to query, n query kind head -> to kind head") / len(pre)
        self.to_other_kinds = to_kinds[:, -1, 1:].mean(dim=0)
        self.to_itself = pattern[:, :, -1, -1] / scale[:, -1]
        self.gains = (means @ scale.reciprocal()).mean(dim=0)[1:]
        self.query = mid[:, -1], post[:, -1]

        apart = centred(pre - right[:, :1])
        self.variance = apart[places].square().mean() + block.ln1.eps
        self.typical = (centred(right[:, 0]) / _scale(right[:, 0], self.variance)).mean(dim=0)
        queries = einsum(q[:, -1], fold_norm(block.ln1.w, block.attn.W_K), "n head d, head model d -> n head model")
        queries = queries / math.sqrt(q.shape[-1])
        self.mean_query = queries.mean(dim=0)
        self.image_score = einsum(queries, (means @ apart)[:, 0], "n head d, n d -> n head")
        own = self.keys_and_values(right)
        attention = to_kinds[:, -1, 0]
        self.log_odds = torch.logit(attention, eps=1e-6) - self.image_score / own.scale - own.key_score
        self.other_value = self.keys_and_values(other).values[:, 0]
        self.stored_z = attention[..., None] * (own.values[:, 0] - self.other_value) + self._indirect(own)

        attended = self._attended(right, own)[:, 0]
        self.from_heads = ((means @ mid)[:, 0] - attended).mean(dim=0)
        self.from_mlp = torch.zeros_like(self.from_heads)
        if not block.cfg.attn_only:
            self.W_in = fold_norm(block.ln2.w, block.mlp.W_in)
            self.b_in = block.ln2.b @ block.mlp.W_in + block.mlp.b_in
            apart = centred(mid - (attended + self.from_heads)[:, None])[places]
            self.mlp_variances = apart.square().mean() + block.ln2.eps, (apart @ self.W_in).square().mean(dim=0)
            self.from_mlp = ((means @ post)[:, 0] - self.next_layer(right, own)[:, 0]).mean(dim=0)
        self.after = self.next_layer(right, own), self.next_layer(other, self.keys_and_values(other))

    def keys_and_values(self, streams: Streams) -> _KeysAndValues:
        scale = _scale(streams[:, 0], self.variance)
        normed = centred(streams[:, 0]) / scale - self.typical
        values = torch.cat([normed[:, None], streams[:, 1:] * self.gains], dim=1) @ self.W_V
        return _KeysAndValues(values.unflatten(2, (len(self.mean_query), -1)), normed @ self.mean_query.T, scale)

    def _attended(self, streams: Streams, kv: _KeysAndValues) -> Streams:
        z = einsum(self.mixing, kv.values, "to kind head, label kind head d -> label to head d")
        return streams + z.flatten(2) @ self.W_O

    def next_layer(self, streams: Streams, kv: _KeysAndValues) -> Streams:
        streams = self._attended(streams, kv)
        x = streams[:, 0] + self.from_heads
        if not self.block.cfg.attn_only:
            scale = _scale(x, self.mlp_variances[0])
            neurons = _mean_gelu(x / scale @ self.W_in + self.b_in, self.mlp_variances[1] / scale**2)
            x = x + neurons @ self.block.mlp.W_out + self.from_mlp
        return torch.cat([x[:, None], streams[:, 1:]], dim=1)

    def _indirect(self, kv: _KeysAndValues) -> Float[Tensor, "label head d_head"]:
        return (kv.values[:, 1:] * self.to_other_kinds[..., None]).sum(dim=1)

    def _attention(self, kv: _KeysAndValues, rows: Int[Tensor, " n"]) -> Float[Tensor, "label n head"]:
        return (self.log_odds[rows] + self.image_score[rows] / kv.scale[..., None] + kv.key_score[:, None]).sigmoid()

    def copy_vectors(self, kv: _KeysAndValues, rows: Int[Tensor, " n"]) -> Vectors:
        return (self._attention(kv, rows).mean(dim=1)[..., None] * kv.values[:, 0]).flatten(1) @ self.W_O

    def at_the_query(
        self, change: Float[Tensor, "label n d_model"], kv: _KeysAndValues, rows: Int[Tensor, " n"]
    ) -> Float[Tensor, "label n d_model"]:
        """How the query's stream differs from the stored one. Attention that a label loses goes to the other label."""
        z = (change @ self.W_V).unflatten(2, (len(self.mean_query), -1)).mul_(self.to_itself[rows, :, None])
        z.addcmul_(self._attention(kv, rows)[..., None], kv.values[:, :1] - self.other_value[rows])
        change = change + z.add_(self._indirect(kv)[:, None]).sub_(self.stored_z[rows]).flatten(2) @ self.W_O
        if self.block.cfg.attn_only:
            return change
        x = self.query[0][rows] + change
        mlp = self.block.mlp
        pre = F.linear(F.layer_norm(x, x.shape[-1:], eps=self.block.ln2.eps), self.W_in.T, self.b_in)
        return x + F.linear(F.gelu(pre), mlp.W_out.T, mlp.b_out) - self.query[1][rows]


class MeanField:
    """All layers. Its methods take label embeddings, which need not be the model's own.

    ``final`` is the last stream of each reference episode. ``background`` is the same, normalised, with the episode's
    right label averaged away.
    """

    def __init__(self, model: HookedModel, episodes: Episodes) -> None:
        self.model = model
        self.episodes = episodes
        self._layers: list[_Layer] = []
        names = [[f"blocks.{layer}.{site}" for site in _SITES] for layer in range(model.cfg.n_layers)]
        cache = record(model, episodes.tokens, [name for layer in names for name in layer])[1]
        kinds = _kinds(episodes).to(model.cfg.dtype)
        self._position = kinds[:, 0].sum(dim=0) @ model.W_pos / kinds[:, 0].sum()
        right, other = (self._entering(model.W_E[labels]) for labels in episodes.answers.T)
        for block, sites in zip(model.blocks, names, strict=True):
            self._layers.append(_Layer(block, [cache[name] for name in sites], kinds, right, other))
            right, other = self._layers[-1].after
        self.rows = torch.arange(len(episodes), device=kinds.device)
        self._few = self.rows[:_EPISODES_PER_LABEL]
        self.final = centred(self._layers[-1].query[1])
        under_some = self.streams(model.W_E[episodes.answers[self._few, 0]], self.rows)
        self.background = F.layer_norm(under_some, (model.cfg.d_model,)).mean(dim=0)

    def mean_streams(self, embeddings: Vectors) -> Vectors:
        """The query's mean last stream: the copy vector, what the MLPs make of it, and a constant."""
        return torch.cat([self.streams(part, self._few).mean(dim=1) for part in embeddings.split(512)])

    def copy_vectors(self, embeddings: Vectors) -> Vectors:
        """What the heads carry straight from the label's positions."""
        parts = []
        for part in embeddings.split(_PAIRS_AT_ONCE):
            pairs = zip(self._layers, self._by_layer(part), strict=True)
            parts.append(torch.stack([layer.copy_vectors(kv, self._few) for layer, kv in pairs]).sum(dim=0))
        return centred(torch.cat(parts))

    def streams(self, embeddings: Vectors, rows: Int[Tensor, " n"]) -> Float[Tensor, "label n d_model"]:
        """The query's last stream, centred, in these rows of the episodes, had each label been the right one."""
        by_layer = self._by_layer(embeddings)
        size = max(1, _PAIRS_AT_ONCE // len(rows))
        parts = []
        for start in range(0, len(embeddings), size):
            change = torch.zeros_like(embeddings[start : start + size, None]).expand(-1, len(rows), -1)
            for layer, kv in zip(self._layers, by_layer, strict=True):
                change = layer.at_the_query(change, _KeysAndValues(*(part[start : start + size] for part in kv)), rows)
            parts.append(centred(change + self.final[rows]))
        return torch.cat(parts)

    def _entering(self, embeddings: Vectors) -> Streams:
        return F.pad((embeddings + self._position)[:, None], (0, 0, 0, 3))

    def _by_layer(self, embeddings: Vectors) -> list[_KeysAndValues]:
        streams = self._entering(embeddings)
        by_layer = []
        for layer in self._layers:
            by_layer.append(layer.keys_and_values(streams))
            streams = streams if layer is self._layers[-1] else layer.next_layer(streams, by_layer[-1])
        return by_layer


@once
def mean_field(reference: Reference) -> MeanField:
    return MeanField(reference.model, reference.episodes[:_EPISODES])
