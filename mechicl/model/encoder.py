"""The paper's ResNet, which turns an image into one residual-stream vector."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Generator, Tensor, nn

from mechicl.data.characters import resize
from mechicl.model.shape import D_MODEL, truncated_normal

STEM_CHANNELS = 64
GROUPS = ((16, 1), (32, 2), (32, 2), (D_MODEL, 2))
"""Channels and stride of each group of two blocks."""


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

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int, rng: Generator) -> None:
        super().__init__()
        self.kernel, self.stride = kernel, stride
        self.weight = nn.Parameter(truncated_normal((outputs, inputs, kernel, kernel), inputs**-0.5 / kernel, rng))
        self.norm = nn.BatchNorm2d(outputs, eps=1e-5, momentum=0.1)

    def forward(self, x: Float[Tensor, "n inputs size size"]) -> Float[Tensor, "n outputs out out"]:
        before, after = same_padding(x.shape[-1], self.kernel, self.stride)
        if before != after:
            x, before = F.pad(x, (before, after, before, after)), 0
        return self.norm(F.conv2d(x, self.weight, stride=self.stride, padding=before))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, project: bool, rng: Generator) -> None:
        super().__init__()
        inner = outputs // 4
        self.shortcut = ConvNorm(inputs, outputs, 1, stride, rng) if project else nn.Identity()
        self.narrow = ConvNorm(inputs, inner, 1, 1, rng)
        self.spatial = ConvNorm(inner, inner, 3, stride, rng)
        self.widen = ConvNorm(inner, outputs, 1, 1, rng)
        nn.init.zeros_(self.widen.norm.weight)

    def forward(self, x: Float[Tensor, "n inputs size size"]) -> Float[Tensor, "n outputs out out"]:
        return F.relu(self.shortcut(x) + self.widen(F.relu(self.spatial(F.relu(self.narrow(x))))))


class Encoder(nn.Module):
    """``centre`` and ``gain`` standardise a pre-trained encoder's outputs. They are not trained."""

    centre: Tensor
    gain: Tensor

    def __init__(self, image_size: int, invert: bool, rng: Generator) -> None:
        super().__init__()
        self.image_size, self.invert = image_size, invert
        self.stem = ConvNorm(1, STEM_CHANNELS, 7, 2, rng)
        self.blocks = nn.Sequential()
        inputs = STEM_CHANNELS
        for outputs, stride in GROUPS:
            self.blocks.append(Bottleneck(inputs, outputs, stride, True, rng))
            self.blocks.append(Bottleneck(outputs, outputs, 1, False, rng))
            inputs = outputs
        self.register_buffer("centre", torch.zeros(D_MODEL))
        self.register_buffer("gain", torch.ones(D_MODEL))

    def forward(self, images: Float[Tensor, "n h w"]) -> Float[Tensor, "n d_model"]:
        """Takes images of any size, with 1 for white."""
        return self.after_stem(max_pool(F.relu(self.stem(self.prepare(images)))))

    def prepare(self, images: Float[Tensor, "n h w"]) -> Float[Tensor, "n 1 size size"]:
        images = resize(images, self.image_size)[:, None]
        return 1 - images if self.invert else images

    def after_stem(self, x: Float[Tensor, "n channel size size"]) -> Float[Tensor, "n d_model"]:
        return (self.blocks(x).mean(dim=(2, 3)) - self.centre) * self.gain
