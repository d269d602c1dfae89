"""The CPU's training pass with batch norm in groups. ``Encoder.forward`` is its reference.

With 4 to 16 channels and a few pixels a side, PyTorch's convolutions spend their time on rearranging memory. Here a
tensor is ``[group, channel, row, column, image]``. A convolution is then a matrix product for each group, and every
statistic runs over one contiguous stretch.
"""

from collections.abc import Iterator
from functools import cache

import torch
import torch.nn.functional as F
from einops import einsum, rearrange
from jaxtyping import Float, Int
from torch import Tensor

from mechicl.model.encoder import Bottleneck, ConvNorm, Encoder, max_pool, same_padding


def encode_groups(encoder: Encoder, images: Float[Tensor, "n h w"], groups: int) -> Float[Tensor, "n d_model"]:
    """``encoder(images, groups)`` in training, for images that need no gradient."""
    x = rearrange(encoder.prepare(images), "(group n) 1 h w -> group 1 h w n", group=groups)
    for block in encoder.blocks:
        assert isinstance(block, Bottleneck)
        if block is encoder.blocks[0]:
            shortcut, narrow = _read_stem(encoder.stem, block, x)
        else:
            shortcut, narrow = _conv_norm(block.shortcut, x) if block.shortcut else x, _conv_norm(block.narrow, x)
        x = F.relu(shortcut + _conv_norm(block.widen, F.relu(_conv_norm(block.spatial, F.relu(narrow)))), inplace=True)
    return (rearrange(x.mean(dim=(2, 3)), "group channel n -> (group n) channel") - encoder.centre) * encoder.gain


def _read_stem(
    stem: ConvNorm, block: Bottleneck, images: Float[Tensor, "group 1 size size n"]
) -> tuple[Tensor, Tensor]:
    """The first block's shortcut and narrowing, which read each group's stem while it is still in the cache."""
    assert block.shortcut
    weight, side = torch.cat([block.shortcut.weight, block.narrow.weight]).flatten(1), -(-images.shape[2] // 4)
    both = torch.stack([F.linear(weight, pooled) for pooled in _stem(stem, images)]).unflatten(2, (side, side, -1))
    shortcut, narrow = both.split([len(block.shortcut.weight), len(block.narrow.weight)], dim=1)
    return _norm(block.shortcut, shortcut), _norm(block.narrow, narrow)


def _conv_norm(
    unit: ConvNorm, x: Float[Tensor, "group inputs size size n"]
) -> Float[Tensor, "group outputs out out n"]:
    side = -(-x.shape[2] // unit.stride)
    patches = _patches(unit, x) if unit.kernel > 1 or unit.stride > 1 else x.flatten(2)
    y = torch.bmm(unit.weight.flatten(1).expand(len(x), -1, -1), patches)
    return _norm(unit, y.unflatten(2, (side, side, -1)))


def _norm(unit: ConvNorm, x: Float[Tensor, "group channel size size n"]) -> Float[Tensor, "group channel size size n"]:
    """Group norm with one channel to each of its groups is batch norm over each of ours."""
    groups, channels, norm = *x.shape[:2], unit.norm
    y, mean, inverse_std = torch.native_group_norm(
        x.contiguous(), norm.weight, norm.bias, groups, channels, x.shape[2:].numel(), channels, norm.eps
    )
    unit.track(mean.float(), inverse_std.detach().float() ** -2 - norm.eps)
    return y


def _patches(
    unit: ConvNorm, x: Float[Tensor, "group inputs size size n"], padding: float = 0.0
) -> Float[Tensor, "group tap place"]:
    """A column for each output pixel of each image, holding the inputs under the kernel."""
    groups, inputs, size, _, n = x.shape
    pixels = F.pad(x.reshape(groups * inputs, size**2, n), (0, 0, 0, 1), value=padding)
    taps = _taps(size, unit.kernel, unit.stride)
    rows = torch.arange(groups * inputs)[:, None] * (size**2 + 1) + taps
    return pixels.view(-1, n).index_select(0, rows.flatten()).view(groups, inputs * unit.kernel**2, -1)


@cache
def _taps(size: int, kernel: int, stride: int) -> Int[Tensor, " tap_and_place"]:
    """The input pixel that each tap of the kernel reads at each output pixel. Padding counts as pixel ``size**2``."""
    pixels = F.pad(torch.arange(size**2).view(size, size), same_padding(size, kernel, stride) * 2, value=size**2)
    return pixels.unfold(0, kernel, stride).unfold(1, kernel, stride).permute(2, 3, 0, 1).flatten()


def _stem(stem: ConvNorm, images: Float[Tensor, "group 1 size size n"]) -> Iterator[Float[Tensor, "place channel"]]:
    """Each group's pooled output. Batch norm is folded into its kernel, for the reason that ``fast_encoder`` gives."""
    side, kernel = -(-images.shape[2] // stem.stride), stem.weight.flatten(1)
    # Moments about a typical pixel, since mostly white images would cancel catastrophically about zero.
    origin = images.mean().item()
    patches = [_patches(stem, group, -origin)[0] for group in (images - origin).split(1)]
    with torch.autocast("cpu", enabled=False):
        first = torch.stack([part.mean(dim=1) for part in patches])
        second = torch.stack([part @ part.T for part in patches]) / patches[0].shape[1]
        mean = first @ kernel.T
        variance = einsum(kernel @ (second - first[:, :, None] * first[:, None]), kernel, "g c tap, c tap -> g c")
        stem.track(mean + origin * kernel.sum(dim=1), variance)
        scale = stem.norm.weight * (variance + stem.norm.eps).rsqrt()
    for part, folded, bias in zip(patches, scale[:, :, None] * kernel, stem.norm.bias - mean * scale, strict=True):
        # To the pooling, the images of a group are further channels.
        y = max_pool((part.T @ folded.T).view(1, side, side, -1).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        yield (y.reshape(-1, len(bias)) + bias).relu_()
