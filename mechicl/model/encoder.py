"""The paper's ResNet, which turns an image into one residual-stream vector."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Generator, Tensor, nn

from mechicl.config import Config
from mechicl.model.architecture import truncated_normal
from mechicl.task.images.characters import resize

MOMENTUM = 0.1
STEM_CHANNELS = 64
GROUPS = ((16, 1), (32, 2), (32, 2), (None, 2))
"""Channels and stride of each group of two blocks. The last is as wide as the model."""

Draw = Callable[[tuple[int, ...], float], Tensor]
"""Initial weights, from their shape and their σ."""


def same_padding(size: int, kernel: int, stride: int) -> tuple[int, int]:
    """TensorFlow's SAME rule, under which an odd pixel of padding goes after the image."""
    total = max((-(-size // stride) - 1) * stride + kernel - size, 0)
    return total // 2, total - total // 2


def max_pool(x: Float[Tensor, "n channel size size"]) -> Float[Tensor, "n channel half half"]:
    """3 × 3 with stride 2 and SAME padding. At even sizes, ``ceil_mode`` supplies the padding after the image."""
    before, after = same_padding(x.shape[-1], 3, 2)
    return F.max_pool2d(x, 3, 2, padding=before, ceil_mode=after > before)


class ConvNorm(nn.Module):
    """A convolution without bias, then batch norm."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int, draw: Draw) -> None:
        super().__init__()
        self.kernel = kernel
        self.stride = stride
        self.weight = nn.Parameter(draw((outputs, inputs, kernel, kernel), inputs**-0.5 / kernel))
        self.norm = nn.BatchNorm2d(outputs, eps=1e-5, momentum=MOMENTUM)

    def forward(self, x: Float[Tensor, "n inputs size size"], groups: int = 0) -> Float[Tensor, "n outputs out out"]:
        before, after = same_padding(x.shape[-1], self.kernel, self.stride)
        if before != after:
            x = F.pad(x, (before, after, before, after))
            before = 0
        x = F.conv2d(x, self.weight, stride=self.stride, padding=before)
        return self._norm_each(x, groups) if groups and self.training else self.norm(x)

    def _norm_each(self, x: Float[Tensor, "n channel size size"], groups: int) -> Float[Tensor, "n channel size size"]:
        last = x.movedim(1, -1)
        pixels = last.reshape(groups, -1, x.shape[1]).to(self.weight.dtype)
        variance, mean = torch.var_mean(pixels, dim=1, correction=0, keepdim=True)
        self.track(mean.squeeze(1), variance.squeeze(1))
        normal = (pixels - mean) * (self.norm.weight * (variance + self.norm.eps).rsqrt()) + self.norm.bias
        return normal.to(x.dtype).reshape(last.shape).movedim(-1, 1)

    @torch.no_grad()
    def track(self, mean: Float[Tensor, "group channel"], variance: Float[Tensor, "group channel"]) -> None:
        """Moves the running averages towards the groups' mean statistics. As in Haiku, the variance is uncorrected."""
        norm = self.norm
        assert norm.running_mean is not None and norm.running_var is not None and norm.num_batches_tracked is not None
        norm.running_mean.lerp_(mean.mean(dim=0), MOMENTUM)
        norm.running_var.lerp_(variance.mean(dim=0), MOMENTUM)
        norm.num_batches_tracked += 1


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, project: bool, draw: Draw) -> None:
        super().__init__()
        inner = outputs // 4
        self.shortcut = ConvNorm(inputs, outputs, 1, stride, draw) if project else None
        self.narrow = ConvNorm(inputs, inner, 1, 1, draw)
        self.spatial = ConvNorm(inner, inner, 3, stride, draw)
        self.widen = ConvNorm(inner, outputs, 1, 1, draw)
        nn.init.zeros_(self.widen.norm.weight)

    def forward(self, x: Float[Tensor, "n inputs size size"], groups: int = 0) -> Float[Tensor, "n outputs out out"]:
        shortcut = x if self.shortcut is None else self.shortcut(x, groups)
        return F.relu(shortcut + self.widen(F.relu(self.spatial(F.relu(self.narrow(x, groups)), groups)), groups))


class Encoder(nn.Module):
    """``centre`` and ``gain`` standardise a pre-trained encoder's outputs. They are not trained."""

    centre: Tensor
    gain: Tensor

    def __init__(
        self, image_size: int, invert: bool, rng: Generator, init: str = "quick", d_model: int = Config.d_model
    ) -> None:
        super().__init__()
        draw = partial(truncated_normal, rng=rng, rescaled=init == "quick")
        self.image_size = image_size
        self.invert = invert
        self.stem = ConvNorm(1, STEM_CHANNELS, 7, 2, draw)
        self.blocks = nn.Sequential()
        inputs = STEM_CHANNELS
        for channels, stride in GROUPS:
            outputs = channels or d_model
            self.blocks.append(Bottleneck(inputs, outputs, stride, True, draw))
            self.blocks.append(Bottleneck(outputs, outputs, 1, False, draw))
            inputs = outputs
        self.register_buffer("centre", torch.zeros(d_model))
        self.register_buffer("gain", torch.ones(d_model))

    @classmethod
    def of(cls, config: Config, rng: Generator) -> "Encoder":
        return cls(config.image_size, config.invert, rng, config.init, config.d_model)

    def forward(self, images: Float[Tensor, "n h w"], groups: int = 0) -> Float[Tensor, "n d_model"]:
        """Takes images of any size, with 1 for white.

        In training, ``groups`` cuts them into that many equal runs, each with batch statistics of its own.
        """
        return self.after_stem(max_pool(F.relu(self.stem(self.prepare(images), groups))), groups)

    def prepare(self, images: Float[Tensor, "n h w"]) -> Float[Tensor, "n 1 size size"]:
        images = resize(images, self.image_size)[:, None]
        return 1 - images if self.invert else images

    def after_stem(self, x: Float[Tensor, "n channel size size"], groups: int = 0) -> Float[Tensor, "n d_model"]:
        for block in self.blocks:
            x = block(x, groups)
        return (x.mean(dim=(2, 3)) - self.centre) * self.gain
