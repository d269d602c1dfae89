"""From an image's id to its pixels, on any device."""

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from mechicl.config import Config
from mechicl.data.characters import Characters
from mechicl.data.layout import TRANSFORMS, Layout

_NOISY_COPIES = 20


def images_per_class(characters: Characters, layout: Layout, config: Config) -> Int[Tensor, " class"]:
    """Under pixel noise a drawing has an id for each stored draw. If none is stored, a lone drawing has 20."""
    counts = characters.counts[layout.character_of(torch.arange(layout.classes))].clamp(max=config.exemplars)
    copies = config.noise_draws or (_NOISY_COPIES if config.exemplars == 1 else 1)
    return counts * copies if config.noise > 0 else counts


class PixelBank(nn.Module):
    """Holds each drawing once, and rotates and flips it on the way out. Image ids run class by class."""

    drawings: Tensor
    turns: Tensor
    source: Tensor
    transform: Tensor

    def __init__(self, characters: Characters, layout: Layout, counts: Int[Tensor, " class"], exemplars: int) -> None:
        super().__init__()
        self.size = characters.pixels.shape[-1]
        classes = torch.arange(layout.classes).repeat_interleave(counts)
        exemplar = torch.arange(len(classes)) - first_ids(counts)[classes]
        character = layout.character_of(classes)
        source = first_ids(characters.counts)[character] + exemplar % characters.counts[character].clamp(max=exemplars)
        grid = torch.arange(self.size**2).view(self.size, self.size)
        turns = [(grid.flip(1) if turn >= 4 else grid).rot90(turn % 4).flatten() for turn in range(TRANSFORMS)]
        self.register_buffer("drawings", characters.pixels.flatten(1), persistent=False)
        self.register_buffer("turns", torch.stack(turns), persistent=False)
        self.register_buffer("source", source, persistent=False)
        self.register_buffer("transform", layout.transform_of(classes), persistent=False)

    def forward(self, images: Int[Tensor, "*shape"]) -> Float[Tensor, "*shape size size"]:
        """Pixels in [0, 1], with 1 for white."""
        return self.render(self.source[images], self.transform[images])

    def render(
        self, drawing: Int[Tensor, "*shape"], transform: Int[Tensor, "*shape"]
    ) -> Float[Tensor, "*shape size size"]:
        flat = self.drawings.index_select(0, drawing.flatten())
        turned = flat.gather(1, self.turns.index_select(0, transform.flatten()))
        return (turned / 255).view(*drawing.shape, self.size, self.size)


def first_ids(counts: Int[Tensor, " group"]) -> Int[Tensor, " group"]:
    """Where each group starts, when groups of these sizes are laid end to end."""
    return counts.cumsum(0) - counts
