"""The encoder's fast path. ``Encoder.forward`` is its reference.

The stem's output is the largest tensor of a training step, and on a CPU the passes over it (batch norm, ReLU, pooling
and their gradients) cost more than all the arithmetic. The convolution is linear, so the batch statistics of its
output follow from the mean and covariance of the 7 × 7 input patches. Batch norm then folds into the kernel, ReLU
commutes with the pooling, and the large tensor only ever exists for a few images at a time.

With batch norm in groups, tensors are ``[group, channel, row, column, image]``. At 4 to 16 channels and a few pixels a
side, PyTorch's convolutions spend their time on rearranging memory. In this layout a convolution is a matrix product,
and every statistic runs over one contiguous stretch.
"""

from functools import cache

import torch
import torch.nn.functional as F
from einops import einsum, rearrange
from jaxtyping import Float, Int
from torch import Tensor

from mechicl.model.encoder import Bottleneck, ConvNorm, Encoder, max_pool, same_padding

Grouped = Float[Tensor, "group _channel _row _column n"]

_DENSE_SIDE = 7
"""Up to this side, one matrix from all of an image's inputs to all its outputs costs less than copying out patches."""
_POSITIONS_PER_CHUNK = 16_384


def encode(encoder: Encoder, images: Float[Tensor, "n h w"], groups: int = 0) -> Float[Tensor, "n d_model"]:
    """``encoder(images, groups)``, for images that need no gradient."""
    if images.is_mps or images.dtype in (torch.float16, torch.bfloat16):
        # The first's channels-last batch norm has a wrong backward pass, and the others are too coarse to fold it in.
        return encoder(images, groups)
    if not images.is_cpu or torch.compiler.is_compiling():
        # One channel is both layouts at once, so `contiguous` would do nothing, where `to` sets the strides.
        x = encoder.prepare(images).to(memory_format=torch.channels_last)
        return encoder.after_stem(max_pool(F.relu(encoder.stem(x, groups))), groups)
    if groups and encoder.training:
        return _encode_groups(encoder, images, groups)
    return encoder.after_stem(_folded_stem(encoder.stem, encoder.prepare(images)[:, 0]))


def _folded_stem(stem: ConvNorm, images: Float[Tensor, "n size size"]) -> Float[Tensor, "n channel out out"]:
    padded = F.pad(images, same_padding(images.shape[-1], stem.kernel, stem.stride) * 2)
    windows = padded.unfold(1, stem.kernel, stem.stride).unfold(2, stem.kernel, stem.stride)
    per_chunk = max(1, _POSITIONS_PER_CHUNK // windows.shape[1] ** 2)
    kernel = stem.weight.flatten(1)
    norm = stem.norm
    assert norm.running_mean is not None and norm.running_var is not None
    with torch.autocast("cpu", enabled=False):
        mean, variance = (
            _statistics(stem, windows, per_chunk) if stem.training else (norm.running_mean, norm.running_var)
        )
        scale = norm.weight * (variance + norm.eps).rsqrt()
        folded = (kernel * scale[:, None]).view_as(stem.weight)
        bias = norm.bias - mean * scale
    # A one-channel input is both layouts at once, and only the kernel's strides can ask for channels last.
    folded = folded.permute(0, 2, 3, 1).clone(memory_format=torch.contiguous_format).permute(0, 3, 1, 2)
    pooled = torch.cat(
        [max_pool(F.conv2d(part[:, None], folded, stride=stem.stride)) for part in padded.split(per_chunk)]
    )
    return pooled.add_(bias[:, None, None]).relu_()


def _statistics(
    stem: ConvNorm, windows: Float[Tensor, "n row column kernel kernel"], per_chunk: int
) -> tuple[Float[Tensor, " channel"], Float[Tensor, " channel"]]:
    """The mean and variance of the convolution's output over the batch. Updates the running averages."""
    taps = stem.kernel**2
    count = windows.shape[:3].numel()
    # Moments about a typical pixel, since mostly white images would cancel catastrophically about zero.
    origin = windows[..., stem.kernel // 2, stem.kernel // 2].mean()
    first = windows.new_zeros(taps)
    second = windows.new_zeros(taps, taps)
    for part in windows.split(per_chunk):
        patches = part.permute(3, 4, 0, 1, 2).reshape(taps, -1) - origin
        first += patches.sum(dim=1) / count
        second.addmm_(patches, patches.T, alpha=1 / count)
    kernel = stem.weight.flatten(1)
    norm = stem.norm
    mean = kernel @ (first + origin)
    variance = einsum(kernel @ (second - first.outer(first)), kernel, "channel tap, channel tap -> channel")
    assert norm.running_mean is not None and norm.running_var is not None and norm.momentum is not None
    assert norm.num_batches_tracked is not None
    with torch.no_grad():
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(variance * count / (count - 1), norm.momentum)
        norm.num_batches_tracked += 1
    return mean, variance


def _encode_groups(encoder: Encoder, images: Float[Tensor, "n h w"], groups: int) -> Float[Tensor, "n d_model"]:
    """``encoder(images, groups)`` in training, for images that need no gradient."""
    x = rearrange(encoder.prepare(images), "(group n) 1 h w -> group 1 h w n", group=groups)
    for block in encoder.blocks:
        assert isinstance(block, Bottleneck)
        if block is encoder.blocks[0]:
            shortcut, narrow = _read_stem(encoder.stem, block, x)
        else:
            shortcut = _conv_norm(block.shortcut, x) if block.shortcut else x
            narrow = _conv_norm(block.narrow, x)
        x = _conv_norm(block.widen, _conv_norm(block.spatial, narrow.relu_()).relu_()).add_(shortcut).relu_()
    return (rearrange(x.mean(dim=(2, 3)), "group channel n -> (group n) channel") - encoder.centre) * encoder.gain


def _conv_norm(unit: ConvNorm, x: Grouped) -> Grouped:
    groups, _, size, _, n = x.shape
    if unit.kernel > 1 and size <= _DENSE_SIDE:
        reads = (tap_pixels(size, unit.kernel, unit.stride)[..., None] == torch.arange(size**2)).to(unit.weight.dtype)
        dense = einsum(
            unit.weight.flatten(2), reads, "outputs inputs tap, tap place pixel -> inputs pixel outputs place"
        )
        rows = x.reshape(groups, -1, n).mT.reshape(groups * n, -1)
        y = (rows @ dense.reshape(rows.shape[1], -1)).view(groups, n, -1).mT
    else:
        patches = _patches(unit, x) if unit.kernel > 1 else x[:, :, :: unit.stride, :: unit.stride].flatten(2)
        y = torch.bmm(unit.weight.flatten(1).expand(groups, -1, -1), patches)
    side = -(-size // unit.stride)
    return _norm(unit, y.reshape(groups, -1, side, side, n))


def _norm(unit: ConvNorm, x: Grouped) -> Grouped:
    """Group norm with one channel to each of its groups is batch norm over each of ours."""
    groups = len(x)
    channels = x.shape[1]
    norm = unit.norm
    y, mean, inverse_std = torch.native_group_norm(
        x.contiguous(), norm.weight, norm.bias, groups, channels, x.shape[2:].numel(), channels, norm.eps
    )
    unit.track(mean.to(norm.weight.dtype), inverse_std.detach().to(norm.weight.dtype) ** -2 - norm.eps)
    return y


def _patches(unit: ConvNorm, x: Grouped, padding: float = 0.0) -> Float[Tensor, "group tap place"]:
    """A column for each output pixel of each image, holding the inputs under the kernel."""
    groups, inputs, size, _, n = x.shape
    pixels = F.pad(x.reshape(groups * inputs, size**2, n), (0, 0, 0, 1), value=padding)
    rows = torch.arange(groups * inputs)[:, None] * (size**2 + 1) + tap_pixels(size, unit.kernel, unit.stride).flatten()
    return pixels.view(-1, n).index_select(0, rows.flatten()).view(groups, inputs * unit.kernel**2, -1)


@cache
def tap_pixels(size: int, kernel: int, stride: int) -> Int[Tensor, "tap place"]:
    """The input pixel that each tap of the kernel reads at each output pixel. Padding counts as pixel ``size**2``."""
    pixels = F.pad(torch.arange(size**2).view(size, size), same_padding(size, kernel, stride) * 2, value=size**2)
    return rearrange(pixels.unfold(0, kernel, stride).unfold(1, kernel, stride), "h w i j -> (i j) (h w)")


def _read_stem(stem: ConvNorm, block: Bottleneck, images: Grouped) -> tuple[Grouped, Grouped]:
    """The stem, and the two units that read it: the first block's shortcut and its narrowing."""
    assert block.shortcut
    # Moments about a typical pixel, since mostly white images would cancel catastrophically about zero.
    origin = images.mean().item()
    side = -(-images.shape[2] // stem.stride)
    patches = [_patches(stem, group, -origin)[0] for group in (images - origin).split(1)]
    readers = torch.cat([block.shortcut.weight, block.narrow.weight]).flatten(1)
    outputs = []
    for part, kernel, bias in zip(patches, *fold_stem(stem, *_moments(patches), origin), strict=True):
        # To the pooling, the images of a group are further channels.
        pooled = max_pool((part.T @ kernel).view(1, side, side, -1).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        outputs.append(F.linear(readers, (pooled.reshape(-1, len(bias)) + bias).relu_()))
    both = torch.stack(outputs).unflatten(2, pooled.shape[1:3] + images.shape[-1:])
    shortcut, narrow = both.split([len(block.shortcut.weight), len(block.narrow.weight)], dim=1)
    return _norm(block.shortcut, shortcut), _norm(block.narrow, narrow)


@torch.autocast("cpu", enabled=False)
def _moments(
    patches: list[Float[Tensor, "tap place"]],
) -> tuple[Float[Tensor, "group tap"], Float[Tensor, "group tap tap"]]:
    first = torch.stack([part.mean(dim=1) for part in patches])
    return first, torch.stack([part @ part.T for part in patches]) / patches[0].shape[1]


@torch.autocast("cpu", enabled=False)
def fold_stem(
    stem: ConvNorm, first: Float[Tensor, "group tap"], second: Float[Tensor, "group tap tap"], origin: float
) -> tuple[Float[Tensor, "group tap channel"], Float[Tensor, "group channel"]]:
    """Each group's kernel and bias with its batch norm folded in, from its patches' moments about ``origin``."""
    kernel = stem.weight.flatten(1).T
    mean = first @ kernel
    variance = ((second - first[:, :, None] * first[:, None]) @ kernel * kernel).sum(dim=1)
    stem.track(mean + origin * kernel.sum(dim=0), variance)
    scale = stem.norm.weight * (variance + stem.norm.eps).rsqrt()
    return (kernel * scale[:, None]).contiguous(), stem.norm.bias - mean * scale
