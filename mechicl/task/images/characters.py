"""A data set in memory."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int, UInt8
from torch import Tensor

DATA_FORMAT = 3
"""The version of the rules by which files become classes, which a run records."""


@dataclass(frozen=True)
class Characters:
    """Drawings grouped by character, with 255 for white paper.

    The order of the characters is the split: the first are held out, and the rest follow from commonest to rarest.
    ``fingerprint`` identifies the decoded content, whatever its packing and the size it was read at.
    ``names`` are the characters' folders, if they came from files.
    """

    pixels: UInt8[Tensor, "drawing height width"]
    counts: Int[Tensor, " character"]
    fingerprint: str
    names: tuple[str, ...] = ()
    data_format: int = DATA_FORMAT


def resize(images: Float[Tensor, "n h w"], size: int) -> Float[Tensor, "n size size"]:
    """The one resampling that both data sets and users' images go through."""
    if images.shape[1:] == (size, size):
        return images
    if images.dtype in (torch.float16, torch.bfloat16):
        return resize(images.float(), size).to(images.dtype)
    if images.is_mps:
        # It has no backward pass for antialiasing, and before PyTorch 2.7 no forward pass.
        return resize(images.cpu(), size).to(images.device)
    return F.interpolate(images[:, None], (size, size), mode="bilinear", antialias=True)[:, 0]
