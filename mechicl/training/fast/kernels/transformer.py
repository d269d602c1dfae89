"""The Transformer on the kernels. Activations are ``[feature, column]``, a column for each position and episode."""

from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from mechicl.training.fast.kernels.library import Kernels
from mechicl.training.fast.transformer import FastBlock, FastTransformer


def transformer_logits(
    kernels: Kernels, model: FastTransformer, images: Float[Tensor, "n slot d_model"], labels: Int[Tensor, "n slot"]
) -> Float[Tensor, "n label"]:
    """``model(images, labels)``. Episodes of zeros fill the last register."""
    n = len(labels)
    spare = -len(labels) % kernels.lanes
    x = F.pad(model.embed(images, labels).unflatten(0, (n, -1)), (0, 0, 0, 0, 0, spare))
    x = rearrange(x, "n position model -> model (position n)").contiguous()
    for block in model.blocks:
        assert isinstance(block, FastBlock)
        x = _block(kernels, block, x, n + spare, query_only=block is model.blocks[-1])
    return model.unembed(x.T[:n])


def _block(
    kernels: Kernels, block: FastBlock, x: Float[Tensor, "d_model column"], n: int, query_only: bool
) -> Float[Tensor, "d_model out"]:
    own = block.unfused()
    positions = x.shape[1] // n
    sizes = block.heads, positions, 1 if query_only else positions, n // kernels.lanes
    normed = _LayerNorm.apply(kernels, x, own["ln1.w"], own["ln1.b"])
    z = _Attention.apply(kernels, normed, block.W_QKV, block.b_QKV, sizes)
    x = ((x[:, -n:] if query_only else x) + own["attn.b_O"][:, None]).addmm_(block.W_O.T, z)
    if "mlp.W_in" not in own:
        return x
    normed = _LayerNorm.apply(kernels, x, own["ln2.w"], own["ln2.b"])
    neurons = _Neurons.apply(kernels, normed, own["mlp.W_in"], own["mlp.b_in"])
    return (x + own["mlp.b_out"][:, None]).addmm_(own["mlp.W_out"].T, neurons)


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Kernels, x: Tensor, w: Tensor, b: Tensor) -> Tensor:
        y = torch.empty_like(x)
        mean = x.new_empty(x.shape[1])
        scale = x.new_empty(x.shape[1])
        ctx.kernels = kernels
        ctx.sizes = (len(x), x.shape[1] // kernels.lanes)
        kernels("layer_norm", x, w, b, y, mean, scale, *ctx.sizes)
        ctx.save_for_backward(x, w, mean, scale)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, w, mean, scale = ctx.saved_tensors
        gradients = torch.empty_like(x), torch.empty_like(w), torch.empty_like(w)
        ctx.kernels("layer_norm_backward", d_y.contiguous(), x, w, mean, scale, *gradients, *ctx.sizes)
        return None, *gradients


class _Neurons(torch.autograd.Function):
    """The MLP's first matrix, its bias and GELU."""

    @staticmethod
    def forward(ctx: Any, kernels: Kernels, x: Tensor, W: Tensor, b: Tensor) -> Tensor:
        slope = W.T @ x
        y = torch.empty_like(slope)
        ctx.kernels = kernels
        ctx.sizes = (len(y), y.shape[1] // kernels.lanes)
        kernels("gelu", slope, b, y, *ctx.sizes)
        ctx.save_for_backward(x, W, slope)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, W, slope = ctx.saved_tensors
        d_pre = torch.empty_like(slope)
        d_b = slope.new_empty(len(slope))
        ctx.kernels("gelu_backward", d_y.contiguous(), slope, d_pre, d_b, *ctx.sizes)
        return None, W @ d_pre, x @ d_pre.T, d_b


class _Attention(torch.autograd.Function):
    """From the normalised stream to the heads' mixed values, ``z``."""

    @staticmethod
    def forward(ctx: Any, kernels: Kernels, x: Tensor, W: Tensor, b: Tensor, sizes: tuple[int, ...]) -> Tensor:
        heads, positions, queries, registers = sizes
        n = registers * kernels.lanes
        qkv = W.T @ x
        visible = sum(range(positions - queries + 1, positions + 1))
        z = x.new_empty(len(x), queries * n)
        pattern = x.new_empty(heads * visible * n)
        kernels("attention", qkv, b, z, pattern, *sizes)
        ctx.kernels = kernels
        ctx.sizes = sizes
        ctx.save_for_backward(x, W, qkv, pattern)
        return z

    @staticmethod
    def backward(ctx: Any, d_z: Tensor) -> tuple[Tensor | None, ...]:
        x, W, qkv, pattern = ctx.saved_tensors
        d_qkv = torch.zeros_like(qkv)
        d_b = qkv.new_empty(len(qkv))
        ctx.kernels("attention_backward", d_z.contiguous(), qkv, pattern, d_qkv, d_b, *ctx.sizes)
        return None, W @ d_qkv, x @ d_qkv.T, d_b, None
