"""The encoder's fast path. ``Encoder.forward`` is its reference.

The stem's output is the largest tensor of a training step, and on a CPU the passes over it (batch norm, ReLU, pooling
and their gradients) cost more than all the arithmetic. The convolution is linear, so the batch statistics of its
output follow from the mean and covariance of the 7 × 7 input patches. Batch norm then folds into the kernel, ReLU
commutes with the pooling, and the large tensor only ever exists for a few images at a time.
"""

import torch
import torch.nn.functional as F
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from mechicl.model.encoder import ConvNorm, Encoder, max_pool, same_padding
from mechicl.model.grouped_encoder import encode_groups

_POSITIONS_PER_CHUNK = 16_384


def encode(encoder: Encoder, images: Float[Tensor, "n h w"], groups: int = 0) -> Float[Tensor, "n d_model"]:
    """``encoder(images, groups)``, for images that need no gradient."""
    if images.is_mps:
        # Its channels-last batch norm has a wrong backward pass.
        return encoder(images, groups)
    if not images.is_cpu or torch.compiler.is_compiling():
        # One channel is both layouts at once, so `contiguous` would do nothing, where `to` sets the strides.
        x = encoder.prepare(images).to(memory_format=torch.channels_last)
        return encoder.after_stem(max_pool(F.relu(encoder.stem(x, groups))), groups)
    if groups and encoder.training:
        return encode_groups(encoder, images, groups)
    return encoder.after_stem(_folded_stem(encoder.stem, encoder.prepare(images)[:, 0]))


def _folded_stem(stem: ConvNorm, images: Float[Tensor, "n size size"]) -> Float[Tensor, "n channel out out"]:
    padded = F.pad(images, same_padding(images.shape[-1], stem.kernel, stem.stride) * 2)
    windows = padded.unfold(1, stem.kernel, stem.stride).unfold(2, stem.kernel, stem.stride)
    per_chunk = max(1, _POSITIONS_PER_CHUNK // windows.shape[1] ** 2)
    kernel, norm = stem.weight.flatten(1), stem.norm
    assert norm.running_mean is not None and norm.running_var is not None
    with torch.autocast("cpu", enabled=False):
        mean, variance = (
            _statistics(stem, windows, per_chunk) if stem.training else (norm.running_mean, norm.running_var)
        )
        scale = norm.weight * (variance + norm.eps).rsqrt()
        folded, bias = (kernel * scale[:, None]).view_as(stem.weight), norm.bias - mean * scale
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
    taps, count = stem.kernel**2, windows.shape[:3].numel()
    # Moments about a typical pixel, since mostly white images would cancel catastrophically about zero.
    origin = windows[..., stem.kernel // 2, stem.kernel // 2].mean()
    first, second = windows.new_zeros(taps), windows.new_zeros(taps, taps)
    for part in windows.split(per_chunk):
        patches = part.permute(3, 4, 0, 1, 2).reshape(taps, -1) - origin
        first += patches.sum(dim=1) / count
        second.addmm_(patches, patches.T, alpha=1 / count)
    kernel, norm = stem.weight.flatten(1), stem.norm
    mean = kernel @ (first + origin)
    variance = einsum(kernel @ (second - first.outer(first)), kernel, "channel tap, channel tap -> channel")
    assert norm.running_mean is not None and norm.running_var is not None and norm.momentum is not None
    assert norm.num_batches_tracked is not None
    with torch.no_grad():
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(variance * count / (count - 1), norm.momentum)
        norm.num_batches_tracked += 1
    return mean, variance
