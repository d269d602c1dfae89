"""A model's weights with each norm's gain and bias folded into the layer that reads from it."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from probes.checks import Model, Unsupported


@dataclass(frozen=True)
class Norm:
    """The model's kind of normalisation, without gain or bias."""

    kind: str | None
    eps: float

    @classmethod
    def of(cls, model: Model) -> "Norm":
        kind = model.cfg.normalization_type
        if kind not in (None, "LN", "LNPre", "RMS", "RMSPre"):
            raise Unsupported(f"This probe cannot read weights behind a {kind} normalisation: use patch_activations.")
        return cls(kind and kind.removesuffix("Pre"), getattr(model.cfg, "eps", 1e-5))

    def __call__(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch d_model"]:
        if self.kind == "LN":
            return F.layer_norm(x, x.shape[-1:], eps=self.eps)
        return x / self.scale(x) if self.kind else x

    def centre(self, x: Tensor, dim: int = -1) -> Tensor:
        return x - x.mean(dim=dim, keepdim=True) if self.kind == "LN" else x

    def scale(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch 1"]:
        if self.kind is None:
            return torch.ones_like(x[..., :1])
        return (self.centre(x).square().mean(dim=-1, keepdim=True) + self.eps).sqrt()

    def fold(
        self, module: object, weight: Float[Tensor, "*batch d_model out"], bias: Float[Tensor, "*batch out"]
    ) -> tuple[Float[Tensor, "*batch d_model out"], Float[Tensor, "*batch out"]]:
        """The weight and bias that give the same outputs from this norm as the originals give from ``module``."""
        gain, shift = gain_and_shift(module)
        bias = bias if shift is None else bias + shift @ weight
        return self.centre(weight if gain is None else weight * gain[:, None], dim=-2), bias


def gain_and_shift(norm: object) -> tuple[Float[Tensor, " d_model"] | None, Float[Tensor, " d_model"] | None]:
    gain, shift = (
        getattr(norm, ours, getattr(norm, torchs, None)) for ours, torchs in (("w", "weight"), ("b", "bias"))
    )
    if gain is not None and getattr(norm, "uses_weight_offset", False):
        gain = 1 + gain
    return gain, shift


def weight_and_bias(module: object, name: str) -> tuple[Tensor, Tensor]:
    """``W_name`` and ``b_name``, with zeros for a bias that the model lacks."""
    weight, bias = getattr(module, f"W_{name}", None), getattr(module, f"b_{name}", None)
    if not isinstance(weight, Tensor):
        raise Unsupported(f"This probe reads W_{name}, which the model lacks: use patch_activations.")
    if bias is None:
        bias = weight.new_zeros(weight.shape[::2] if name in ("Q", "K", "V") else weight.shape[-1])
    return weight.detach(), bias.detach()


@dataclass(frozen=True)
class AttentionWeights:
    """The queries carry the factor 1/sqrt(d_head)."""

    W_QKV: Float[Tensor, "3 d_model all_heads"]
    b_QKV: Float[Tensor, "3 all_heads"]
    W_O: Float[Tensor, "head d_head d_model"]
    b_O: Float[Tensor, " d_model"]

    @classmethod
    def of(cls, block: Model, norm: Norm) -> "AttentionWeights":
        W_O, b_O = weight_and_bias(block.attn, "O")
        weights, biases = zip(*(weight_and_bias(block.attn, part) for part in "QKV"), strict=True)
        if any(weight.shape != W_O.mT.shape for weight in weights):
            raise Unsupported("This probe needs one key and one value head for each query head: use patch_activations.")
        W, b = torch.stack(weights).transpose(1, 2).flatten(2), torch.stack(biases).flatten(1)
        W, b = norm.fold(getattr(block, "ln1", None), W, b)
        W[0] *= W_O.shape[1] ** -0.5
        b[0] *= W_O.shape[1] ** -0.5
        return cls(W.detach(), b.detach(), W_O.contiguous(), b_O)

    @property
    def per_head(self) -> Float[Tensor, "3 head d_model d_head"]:
        return self.W_QKV.unflatten(2, self.W_O.shape[:2]).transpose(1, 2)


@dataclass(frozen=True)
class MlpWeights:
    W_in: Float[Tensor, "d_model d_mlp"]
    b_in: Float[Tensor, " d_mlp"]
    W_out: Float[Tensor, "d_mlp d_model"]
    b_out: Float[Tensor, " d_model"]

    @classmethod
    def of(cls, block: Model, norm: Norm) -> "MlpWeights":
        W_in, b_in = norm.fold(getattr(block, "ln2", None), *weight_and_bias(block.mlp, "in"))
        return cls(W_in.detach(), b_in.detach(), *weight_and_bias(block.mlp, "out"))
