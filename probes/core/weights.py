"""A model's weights with each norm's gain and bias folded into the layer that reads from it."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from probes.core.checks import Model, Unsupported, check_precision, require_finite
from probes.core.layers import stored_weight, weight_and_bias
from probes.core.model_facts import Affine, head_norm, norm_of, require_linear_heads
from probes.core.tokens import check_model


@dataclass(frozen=True)
class Norm:
    """The model's kind of normalisation."""

    kind: str | None
    eps: float

    @classmethod
    def of(cls, model: Model) -> "Norm":
        kind = model.cfg.normalization_type
        if kind not in (None, "LN", "LNPre", "RMS", "RMSPre"):
            raise Unsupported(f"This probe cannot read weights behind a {kind} normalisation: use patch_activations.")
        return cls(kind and kind.removesuffix("Pre"), getattr(model.cfg, "eps", 1e-5))

    def __call__(
        self, x: Float[Tensor, "*batch d_model"], gain: Tensor | None = None, shift: Tensor | None = None
    ) -> Float[Tensor, "*batch d_model"]:
        if self.kind == "LN":
            return F.layer_norm(x, x.shape[-1:], gain, shift, self.eps)
        return F.rms_norm(x, x.shape[-1:], gain, self.eps) if self.kind else x

    def centre(self, x: Tensor) -> Tensor:
        return x - x.mean(dim=-1, keepdim=True) if self.kind == "LN" else x

    def scale(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch 1"]:
        if self.kind is None:
            return torch.ones_like(x[..., :1])
        return (self.centre(x).square().mean(dim=-1, keepdim=True) + self.eps).sqrt()


def for_each_head(block: Model, part: str) -> tuple[Float[Tensor, "head d_model d_head"], Float[Tensor, "head d_head"]]:
    """The weights and biases of ``Q``, ``K`` or ``V``. Heads that share their keys and values each get a copy."""
    weight, bias = weight_and_bias(block.attn, part)
    W_O, _ = weight_and_bias(block.attn, "O")
    if weight.shape[1:] != W_O.mT.shape[1:] or len(W_O) % len(weight):
        raise Unsupported("This probe needs queries, keys and values of one width: use patch_activations.")
    if (sharing := len(W_O) // len(weight)) == 1:
        return weight, bias
    return weight.repeat_interleave(sharing, dim=0), bias.repeat_interleave(sharing, dim=0)


@dataclass(frozen=True)
class AttentionWeights:
    """The queries carry the factor 1/sqrt(d_head). In memory, each head's weights lie together."""

    W_QKV: Float[Tensor, "3 d_model all_heads"]
    b_QKV: Float[Tensor, "3 all_heads"]
    W_O: Float[Tensor, "head d_head d_model"]
    b_O: Float[Tensor, " d_model"]

    @classmethod
    def of(cls, model: Model, block: Model) -> "AttentionWeights":
        W_O, b_O = weight_and_bias(block.attn, "O")
        weights, biases = zip(*(for_each_head(block, part) for part in "QKV"), strict=True)
        W = torch.stack(weights).transpose(1, 2).flatten(2)
        b = torch.stack(biases).flatten(1)
        W, b = norm_of(model, block, "ln1").fold(W, b)
        W[0] *= W_O.shape[1] ** -0.5
        b[0] *= W_O.shape[1] ** -0.5
        return cls(W.mT.contiguous().mT, b, W_O.contiguous(), b_O)

    @property
    def per_head(self) -> Float[Tensor, "3 head d_model d_head"]:
        return self.W_QKV.unflatten(2, self.W_O.shape[:2]).transpose(1, 2)


@dataclass(frozen=True)
class MlpWeights:
    """These are the model's own tensors: folding the norm in would copy the largest of its weights."""

    gain: Float[Tensor, " d_model"] | None
    shift: Float[Tensor, " d_model"] | None
    W_in: Float[Tensor, "d_model d_mlp"]
    b_in: Float[Tensor, " d_mlp"]
    W_out: Float[Tensor, "d_mlp d_model"]
    b_out: Float[Tensor, " d_model"]
    gate: tuple[Float[Tensor, "d_model d_mlp"], Float[Tensor, " d_mlp"]] | None

    @classmethod
    def of(cls, model: Model, block: Model) -> "MlpWeights":
        """A parallel block may have one norm for both its branches."""
        norm = norm_of(model, block, "ln2" if getattr(block, "ln2", None) else "ln1")[:2]
        mlp = getattr(block, "mlp", None)
        W_in, b_in = weight_and_bias(mlp, "in")
        W_out, b_out = weight_and_bias(mlp, "out")
        if W_in.ndim != 2 or W_in.T.shape != W_out.shape or len(W_in) != model.cfg.d_model:
            raise Unsupported("The fast method needs MLPs with one row of neurons: leave method out.")
        gate = weight_and_bias(mlp, "gate") if stored_weight(mlp, "gate") is not None else None
        return cls(*norm, W_in, b_in, W_out, b_out, gate)


def all_heads(model: Model) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """W_Q, W_K, W_V and W_O, with all layers' heads along the first axis, and every norm around them folded in.

    A norm's scale depends on the input, and is left out. Rotary positions are left out too, as at a distance of zero.
    """
    check_model(model)
    check_precision(model)
    require_linear_heads(model)
    layers = []
    for block in model.blocks:
        weights = AttentionWeights.of(model, block)
        W_Q, W_K, W_V = weights.per_head
        W_Q, W_K = (_normed(W, *head_norm(model, block.attn, part)) for W, part in ((W_Q, "q"), (W_K, "k")))
        W_O = norm_of(model, block, "ln1_post").after(weights.W_O)
        layers.append((W_Q, W_K, W_V, Norm.of(model).centre(W_O)))
    W_Q, W_K, W_V, W_O = map(torch.cat, zip(*layers, strict=True))
    for weight in (W_Q, W_K, W_V, W_O):
        require_finite(model, weight, "heads")
    return W_Q, W_K, W_V, W_O


def _normed(
    weight: Float[Tensor, "head d_model d_head"], norm: Affine, width: int
) -> Float[Tensor, "head d_model d_head"]:
    """Through a norm over each head, or over all at once. Heads that share their keys share their gains."""
    if norm.centres:
        weight = weight - weight.mean(dim=2 if width == weight.shape[2] else (0, 2), keepdim=True)
    if norm.gain is None:
        return weight
    gains = norm.gain.view(-1, 1, weight.shape[2])
    return weight * gains.repeat_interleave(len(weight) // len(gains), dim=0)
