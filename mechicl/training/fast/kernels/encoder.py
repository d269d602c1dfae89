"""The encoder on the kernels, in training, with a group of batch norm in each lane."""

import math
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from mechicl.model.encoder import Bottleneck, ConvNorm, Encoder, same_padding
from mechicl.model.fast_encoder import fold_stem, tap_pixels
from mechicl.training.fast.kernels.library import Kernels

Laned = Float[Tensor, "set image _pixel _channel lane"]
"""The groups are dealt into sets, each of which fills a register."""


def can_encode(kernels: Kernels, encoder: Encoder, groups: int) -> bool:
    """The groups must fill whole registers. Channels come in fours, also where a block narrows them to a quarter."""
    return groups > 0 and groups % kernels.lanes == 0 and len(encoder.gain) % 16 == 0


def encode_groups(
    kernels: Kernels, encoder: Encoder, images: Float[Tensor, "n h w"], groups: int
) -> Float[Tensor, "n d_model"]:
    """``encoder(images, groups)`` in training, for images that need no gradient."""
    x = _stem(kernels, encoder.stem, encoder.prepare(images), groups)
    for block in encoder.blocks:
        assert isinstance(block, Bottleneck)
        shortcut = _conv_norm(kernels, block.shortcut, x, relu=False) if block.shortcut else x
        inner = _conv_norm(kernels, block.spatial, _conv_norm(kernels, block.narrow, x))
        x = _conv_norm(kernels, block.widen, inner, shortcut)
    vectors = rearrange(x.mean(dim=2), "set image channel lane -> (set lane image) channel")
    return (vectors - encoder.centre) * encoder.gain


def _stem(kernels: Kernels, stem: ConvNorm, images: Float[Tensor, "n 1 size size"], groups: int) -> Laned:
    # Moments about a typical pixel, since mostly white images would cancel catastrophically about zero.
    origin = images.mean().item()
    side = -(-images.shape[-1] // stem.stride)
    taps = stem.kernel**2
    padded = F.pad(images, same_padding(images.shape[-1], stem.kernel, stem.stride) * 2) - origin
    sets = groups // kernels.lanes
    x = rearrange(padded, "(set lane image) 1 h w -> set image h w lane", set=sets, lane=kernels.lanes).contiguous()
    first = x.new_zeros(sets, taps, kernels.lanes)
    second = x.new_zeros(sets, taps, taps, kernels.lanes)
    kernels("patch_moments", x, first, second, *x.shape[:3], side)
    first, second = (sums.movedim(-1, 1).flatten(0, 1) / (x.shape[1] * side**2) for sums in (first, second))
    weights, biases = fold_stem(stem, first, second.triu() + second.triu(1).mT, origin)
    weights = rearrange(weights, "(set lane) tap channel -> set channel tap lane", set=sets)
    biases = rearrange(biases, "(set lane) channel -> set channel lane", set=sets)
    return _Stem.apply(kernels, x, weights.contiguous(), biases.contiguous(), side)


def _conv_norm(kernels: Kernels, unit: ConvNorm, x: Laned, shortcut: Laned | None = None, relu: bool = True) -> Laned:
    return _ConvNorm.apply(kernels, unit, relu, x, unit.weight, unit.norm.weight, unit.norm.bias, shortcut)


@cache
def _reads(pixels: int, kernel: int, stride: int) -> tuple[Int[Tensor, "tap place"], Int[Tensor, "tap pixel"]]:
    """The input pixel that each tap reads at each output pixel, and the reverse. Where there is none, -1."""
    reads = tap_pixels(math.isqrt(pixels), kernel, stride)
    read_by = torch.full((len(reads), pixels + 1), -1).scatter(1, reads, torch.arange(reads.shape[1]).expand_as(reads))
    return reads.where(reads < pixels, -1).int().contiguous(), read_by[:, :-1].int().contiguous()


class _Stem(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Kernels, x: Tensor, weights: Tensor, biases: Tensor, side: int) -> Tensor:
        y = x.new_empty(*x.shape[:2], ((side + 1) // 2) ** 2, *biases.shape[1:])
        winner = torch.empty_like(y, dtype=torch.int8)
        ctx.kernels = kernels
        ctx.sizes = (*x.shape[:3], side)
        kernels("stem", x, weights, biases, y, winner, *ctx.sizes)
        ctx.save_for_backward(x, weights, biases, winner)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, biases, winner = ctx.saved_tensors
        gradients = torch.zeros_like(weights), torch.zeros_like(biases)
        ctx.kernels("stem_backward", d_y.contiguous(), winner, x, *gradients, *ctx.sizes)
        return None, None, *gradients, None


class _ConvNorm(torch.autograd.Function):
    """A convolution and batch norm, then the shortcut's sum and ReLU where they are asked for."""

    @staticmethod
    def forward(
        ctx: Any,
        kernels: Kernels,
        unit: ConvNorm,
        relu: bool,
        x: Tensor,
        W: Tensor,
        w: Tensor,
        b: Tensor,
        shortcut: Tensor | None,
    ) -> Tensor:
        sets, n, pixels, inputs, lanes = x.shape
        outputs = len(W)
        norm = unit.norm
        reads, read_by = _reads(pixels, unit.kernel, unit.stride)
        taps, places = reads.shape
        normal = x.new_empty(sets, n, places, outputs, lanes)
        scale = x.new_empty(sets, outputs, lanes)
        y = torch.empty_like(normal)
        kernels("convolve", x, W, reads, normal, sets * n, pixels, places, taps, inputs, outputs, taps, inputs * taps)
        kernels(
            "batch_norm",
            normal,
            w,
            b,
            shortcut,
            y,
            scale,
            norm.running_mean,
            norm.running_var,
            relu,
            sets,
            n * places,
            outputs,
        )
        assert norm.num_batches_tracked is not None
        norm.num_batches_tracked.add_(1)
        ctx.kernels = kernels
        ctx.relu = relu
        ctx.has_shortcut = shortcut is not None
        ctx.save_for_backward(x, W, w, normal, scale, y, reads, read_by)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, W, w, normal, scale, y, reads, read_by = ctx.saved_tensors
        sets, n, pixels, inputs, _ = x.shape
        taps, places = reads.shape
        outputs = len(W)
        kernels = ctx.kernels
        d_x, d_W, d_w, d_b, d_conv = map(torch.empty_like, (x, W, w, w, y))
        d_shortcut = torch.empty_like(y) if ctx.has_shortcut else d_conv
        kernels(
            "batch_norm_backward",
            d_y.contiguous(),
            y,
            normal,
            w,
            scale,
            d_shortcut,
            d_conv,
            d_w,
            d_b,
            ctx.relu,
            sets,
            n * places,
            outputs,
        )
        kernels("weight_gradient", d_conv, x, reads, d_W, sets * n, pixels, places, taps, inputs, outputs)
        kernels(
            "convolve", d_conv, W, read_by, d_x, sets * n, places, pixels, taps, outputs, inputs, inputs * taps, taps
        )
        return None, None, None, d_x, d_W, d_w, d_b, d_shortcut if ctx.has_shortcut else None
