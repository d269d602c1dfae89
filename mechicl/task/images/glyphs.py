"""Synthetic characters made of Bézier strokes, so that training needs no download."""

import numpy as np
import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from mechicl.task.images.characters import Characters

_DRAWINGS = 20
_MAX_STROKES = 4
_POINTS = 24
_PEN = 0.022


def draw_glyphs(size: int, count: int) -> Characters:
    """The first ``count`` of an endless, fixed sequence of characters, with 20 drawings each."""
    pixels = torch.empty(count, _DRAWINGS, size, size, dtype=torch.uint8)
    for index in range(count):
        pixels[index] = (255 * drawings_of(index, size)).round()
    return Characters(pixels.flatten(0, 1), torch.full((count,), _DRAWINGS), "glyphs-1")


def drawings_of(index: int, size: int) -> Float[Tensor, "drawing size size"]:
    """Of one character, with 1 for white."""
    return 1 - _ink(_control_points(index), size)


def _control_points(index: int) -> Float[Tensor, "drawing stroke 4 2"]:
    # NumPy guarantees RandomState's stream across versions and platforms; torch and Generator do not.
    random = np.random.RandomState(index)
    strokes = random.uniform(-0.42, 0.42, (random.randint(2, _MAX_STROKES + 1), 4, 2))
    jittered = strokes + random.normal(0, 0.025, (_DRAWINGS, *strokes.shape))
    affine = np.eye(2) + random.normal(0, 0.06, (_DRAWINGS, 1, 2, 2))
    shift = random.normal(0, 0.025, (_DRAWINGS, 1, 1, 2))
    return torch.from_numpy(jittered @ affine + shift + 0.5).float()


def _ink(control: Float[Tensor, "drawing stroke 4 2"], size: int) -> Float[Tensor, "drawing size size"]:
    t = torch.linspace(0, 1, _POINTS)
    basis = torch.stack([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3], dim=1)
    x, y = (basis @ control).flatten(1, 2).unbind(-1)
    centres = (torch.arange(size) + 0.5) / size

    def blot(at: Tensor) -> Tensor:
        # The floor keeps the product below clear of denormal numbers, which are slow.
        return (-0.5 * ((at[..., None] - centres) / _PEN) ** 2).clamp(min=-20).exp()

    return einsum(blot(y), blot(x), "drawing point row, drawing point column -> drawing row column").clamp(max=1)
