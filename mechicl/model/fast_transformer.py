"""The Transformer as training runs it. ``transformer.py`` is its reference.

It has no hooks, one matrix for q, k and v, and computes the last block and the logits at the query alone.

At 17 positions and 8 dimensions a head, PyTorch's CPU attention kernel is slower on two threads than on one, and its
tanh is several times slower than its sigmoid. So eager CPU steps use the versions at the end of this file.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from mechicl.episodes.batch import interleave
from mechicl.model.architecture import D_HEAD, D_MODEL, EPS, N_HEADS, Weights, prefixed, sinusoids, under

_UNCHANGED = ("ln1.w", "ln1.b", "ln2.w", "ln2.b", "attn.b_O", "mlp.W_in", "mlp.b_in", "mlp.W_out", "mlp.b_out")
# tanh GELU is x * sigmoid(x * (_LINEAR + _CUBIC * x**2)).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


@dataclass(frozen=True)
class Trace:
    """A forward pass: every attention pattern, and the query's final stream with what heads and MLPs wrote to it."""

    patterns: Float[Tensor, "n layer head query key"]
    heads: Float[Tensor, "n d_model"]
    mlps: Float[Tensor, "n d_model"]
    stream: Float[Tensor, "n d_model"]


def _parameter(value: Tensor) -> nn.Parameter:
    return nn.Parameter(value.detach().clone(memory_format=torch.contiguous_format))


class FastBlock(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        matrices, biases = (torch.stack([weights[f"attn.{kind}_{part}"] for part in "QKV"]) for kind in "Wb")
        self.W_QKV = _parameter(rearrange(matrices, "part head model d_head -> model (part head d_head)"))
        self.b_QKV = _parameter(biases.flatten())
        self.W_O = _parameter(weights["attn.W_O"].flatten(0, 1))
        self.rest = nn.ParameterList(_parameter(weights[name]) for name in _UNCHANGED)

    def weights(self) -> Weights:
        matrices = rearrange(self.W_QKV, "model (part head d_head) -> part head model d_head", part=3, head=N_HEADS)
        weights = dict(zip(_UNCHANGED, self.rest, strict=True))
        for part, matrix, bias in zip("QKV", matrices, self.b_QKV.view(3, N_HEADS, D_HEAD), strict=True):
            weights |= {f"attn.W_{part}": matrix, f"attn.b_{part}": bias}
        return weights | {"attn.W_O": self.W_O.view(N_HEADS, D_HEAD, D_MODEL)}

    def forward(
        self, x: Float[Tensor, "row d_model"], n: int, query_only: bool, seen: list[tuple[Tensor, ...]] | None = None
    ) -> Float[Tensor, "out d_model"]:
        """Rows are the positions of ``n`` episodes, laid end to end. ``seen`` collects the parts of a ``Trace``."""
        w1, b1, w2, b2, b_O, W_in, b_in, W_out, b_out = self.rest.parameters()
        qkv = torch.addmm(self.b_QKV, F.layer_norm(x, (D_MODEL,), w1, b1, EPS), self.W_QKV)
        qkv = qkv.view(n, -1, 3, N_HEADS, D_HEAD)
        attended = torch.addmm(b_O, _attend(qkv, query_only).reshape(-1, D_MODEL), self.W_O)
        x = (x.view(n, -1, D_MODEL)[:, -1] if query_only else x) + attended
        recalled = torch.addmm(b_out, _gelu(torch.addmm(b_in, F.layer_norm(x, (D_MODEL,), w2, b2, EPS), W_in)), W_out)
        if seen is not None:
            written = (output.view(n, -1, D_MODEL)[:, -1] for output in (attended - b_O, recalled))
            seen.append((_pattern(qkv, query_only)[-1].mT.unflatten(0, (n, N_HEADS)), *written))
        return x + recalled


class FastTransformer(nn.Module):
    W_pos: Tensor

    def __init__(self, weights: Weights, layers: int) -> None:
        super().__init__()
        self.W_E = _parameter(weights["embed.W_E"])
        self.blocks = nn.ModuleList(FastBlock(under(f"blocks.{layer}.", weights)) for layer in range(layers))
        self.w_final, self.b_final = _parameter(weights["ln_final.w"]), _parameter(weights["ln_final.b"])
        self.W_U, self.b_U = _parameter(weights["unembed.W_U"]), _parameter(weights["unembed.b_U"])
        self.register_buffer("W_pos", sinusoids(), persistent=False)

    def weights(self) -> Weights:
        """Views of the parameters under the hooked model's names."""
        weights: Weights = {"embed.W_E": self.W_E, "ln_final.w": self.w_final, "ln_final.b": self.b_final}
        for layer, block in enumerate(self.blocks):
            assert isinstance(block, FastBlock)
            weights |= prefixed(f"blocks.{layer}.", block.weights())
        return weights | {"unembed.W_U": self.W_U, "unembed.b_U": self.b_U}

    def forward(self, images: Float[Tensor, "n 9 d_model"], labels: Int[Tensor, "n 9"]) -> Float[Tensor, "n label"]:
        x = self._embed(images, labels)
        for layer, block in enumerate(self.blocks):
            x = block(x, len(labels), layer == len(self.blocks) - 1)
        return torch.addmm(self.b_U, F.layer_norm(x, (D_MODEL,), self.w_final, self.b_final, EPS), self.W_U)

    def trace(self, images: Float[Tensor, "n 9 d_model"], labels: Int[Tensor, "n 9"]) -> Trace:
        x, seen = self._embed(images, labels), list[tuple[Tensor, ...]]()
        for block in self.blocks:
            x = block(x, len(labels), False, seen)
        patterns, heads, mlps = (torch.stack(part, dim=1) for part in zip(*seen, strict=True))
        return Trace(patterns, heads.sum(dim=1), mlps.sum(dim=1), x.view(len(labels), -1, D_MODEL)[:, -1])

    def _embed(self, images: Float[Tensor, "n 9 d_model"], labels: Int[Tensor, "n 9"]) -> Float[Tensor, "row d_model"]:
        return (interleave(images, F.embedding(labels[:, :-1], self.W_E)) + self.W_pos).flatten(0, 1)


def _eager_cpu(x: Tensor) -> bool:
    return x.device.type == "cpu" and x.dtype != torch.bfloat16 and not torch.compiler.is_compiling()


def _gelu(x: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    return _Gelu.apply(x) if _eager_cpu(x) else F.gelu(x, approximate="tanh")


def _attend(qkv: Float[Tensor, "n position 3 head d_head"], query_only: bool) -> Float[Tensor, "n out head d_head"]:
    """Causal attention from every position, or from the last alone."""
    if _eager_cpu(qkv):
        return _Attention.apply(qkv, query_only)
    q, k, v = qkv.permute(2, 0, 3, 1, 4)
    # All but cuDNN's, which recent GPUs prefer, and which builds a plan for each shape with long sequences in mind.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        z = F.scaled_dot_product_attention(q[:, :, -1:] if query_only else q, k, v, is_causal=not query_only)
    return z.transpose(1, 2)


class _Gelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        gate = torch.addcmul(x.new_full((), _LINEAR), x, x, value=_CUBIC).mul_(x).sigmoid_()
        ctx.save_for_backward(x, gate)
        return x * gate

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        x, gate = ctx.saved_tensors
        slope = torch.addcmul(x.new_full((), _LINEAR), x, x, value=3 * _CUBIC).mul_(x)
        return torch.ops.aten.sigmoid_backward(slope, gate).add_(gate).mul_(grad)


def _pattern(qkv: Float[Tensor, "n position 3 head d_head"], query_only: bool) -> tuple[Tensor, ...]:
    """q, k, v and the pattern, with positions last: 17 fills more of a vector register than 8."""
    n, positions, _, heads, d_head = qkv.shape
    q, k, v = qkv.permute(2, 0, 3, 4, 1).reshape(3, n * heads, d_head, positions)
    mask = qkv.new_full((positions, positions), -math.inf).tril(-1)
    if query_only:
        q, mask = q[..., -1:], mask[:, -1:]
    return q, k, v, torch.baddbmm(mask, k.mT, q, alpha=d_head**-0.5).softmax(dim=1)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, query_only: bool) -> Tensor:
        n, _, _, heads, d_head = qkv.shape
        q, k, v, pattern = _pattern(qkv, query_only)
        ctx.save_for_backward(q, k, v, pattern)
        return torch.bmm(v, pattern).view(n, heads, d_head, -1).permute(0, 3, 1, 2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        q, k, v, pattern = ctx.saved_tensors
        n, queries, heads, d_head = grad.shape
        d_z = grad.permute(0, 2, 3, 1).reshape(n * heads, d_head, queries)
        d_scores = torch.bmm(v.mT, d_z).mul_(pattern)
        d_scores.addcmul_(pattern, d_scores.sum(dim=1, keepdim=True), value=-1).mul_(d_head**-0.5)
        d_qkv = k.new_zeros(3, *k.shape)
        d_qkv[0, ..., -queries:] = torch.bmm(k, d_scores)
        torch.bmm(q, d_scores.mT, out=d_qkv[1])
        torch.bmm(d_z, pattern.mT, out=d_qkv[2])
        return d_qkv.view(3, n, heads, d_head, -1).permute(1, 4, 0, 2, 3), None
