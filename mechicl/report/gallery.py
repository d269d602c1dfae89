"""The images that the page holds, and the ranks at which its sliders stop."""

import base64
import io

import numpy as np
import torch
from jaxtyping import Float, Int
from PIL import Image
from torch import Tensor

from mechicl.model.hooked import HookedModel
from mechicl.report.arrays import Json, packed_rows
from mechicl.task.counterfactuals import images_needed

_STOPS = 100
_MOST_HELD_OUT = 4000
_MOST_PIXELS = 48
_GREYS = 8


def slider_stops(model: HookedModel, shown: Int[Tensor, "episode position"]) -> list[int]:
    """Ranks spread evenly in their logarithm, and those of the labels that are ``shown``.

    The rare example's labels take the place of the last, so that a slider ends on that example's failure.
    """
    trained = model.sampler.layout.trained_labels
    spread = np.geomspace(1, trained, _STOPS, endpoint=False).round().astype(int).tolist()
    return sorted({*spread, *(trained - shown[:, 1::2]).flatten().tolist()})


def gallery(model: HookedModel, shown: Int[Tensor, "episode position"], stops: list[int]) -> Json:
    """The held-out images, a few of the training class of each of the ``stops``, and all that are ``shown``."""
    sampler = model.sampler
    layout = sampler.layout

    def images_of(each: int) -> range:
        start = int(sampler.starts[each])
        return range(start, start + int(sampler.counts[each]))

    needed = images_needed(model.config.pairs)
    held = set(shown[:, ::2].flatten().tolist())
    held.update(range(images_of(layout.trained).start, model.embed.size)[:_MOST_HELD_OUT])
    for rank in stops:
        held.update(images_of((layout.trained_labels - rank) // layout.labels_per_class)[:needed])
    tokens = shown.new_tensor(sorted(held))
    return {
        "tokens": tokens.tolist(),
        "classes": sampler.classes_of(tokens).tolist(),
        "embeddings": packed_rows(model.token_vectors(tokens)),
        "pictures": [_png(each) for each in model.pixels(tokens)[:, 0].cpu()] if model.has_pixels else None,
    }


def _png(pixels: Float[Tensor, "size size"]) -> str:
    """For the eye alone, since the model gets the embedding. Fewer greys make the file far smaller."""
    image = Image.fromarray((pixels.clamp(0, 1) * 255).to(torch.uint8).numpy())
    image.thumbnail((_MOST_PIXELS, _MOST_PIXELS))
    step = 255 / (_GREYS - 1)
    image.point([round(round(grey / step) * step) for grey in range(256)]).save(buffer := io.BytesIO(), "png")
    return base64.b64encode(buffer.getvalue()).decode()
