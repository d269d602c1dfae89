"""Attention and GELU for the training step.

At 17 positions and 8 dimensions a head, PyTorch's CPU attention kernel is slower on two threads than on one, and its
tanh is several times slower than its sigmoid. So eager CPU steps use the versions below, with their own gradients.
Everything else uses PyTorch's, which are also their reference.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

# tanh GELU is x * sigmoid(x * (_LINEAR + _CUBIC * x**2)).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def _eager_cpu(x: Tensor) -> bool:
    return x.device.type == "cpu" and x.dtype != torch.bfloat16 and not torch.compiler.is_compiling()


def gelu(x: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    return _Gelu.apply(x) if _eager_cpu(x) else F.gelu(x, approximate="tanh")


def attend(qkv: Float[Tensor, "n position 3 head d_head"], query_only: bool) -> Float[Tensor, "n out head d_head"]:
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


class _Attention(torch.autograd.Function):
    """Positions are the last axis throughout, as 17 fills more of a vector register than 8."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, query_only: bool) -> Tensor:
        n, positions, _, heads, d_head = qkv.shape
        q, k, v = qkv.permute(2, 0, 3, 4, 1).reshape(3, n * heads, d_head, positions)
        mask = qkv.new_full((positions, positions), -math.inf).tril(-1)
        if query_only:
            q, mask = q[..., -1:], mask[:, -1:]
        pattern = torch.baddbmm(mask, k.mT, q, alpha=d_head**-0.5).softmax(dim=1)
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
