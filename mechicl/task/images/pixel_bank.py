"""From an image's id to its pixels, on any device."""

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from mechicl.config import Config
from mechicl.seeds import stream
from mechicl.task.images.characters import Characters
from mechicl.task.layout import TRANSFORMS, Layout

_NOISY_COPIES = 20
_PIXELS_PER_BATCH = 1024 * 28 * 28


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
        self.characters = characters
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


class TokenPixels:
    """The picture that an image's id always means, with its noise."""

    def __init__(self, bank: PixelBank, config: Config) -> None:
        self.bank = bank
        self.config = config
        self.batch = max(1, _PIXELS_PER_BATCH // bank.size**2)
        self._states = [stream(config.seed, "stored noise").get_state()]

    def __call__(self, ids: Int[Tensor, " n"]) -> Float[Tensor, "n size size"]:
        pixels = self.bank(ids)
        if not self.config.noise:
            return pixels
        if self.config.noise_draws:
            ids = ids.cpu()
            noise = torch.empty(pixels.shape)
            for number in (ids // self.batch).unique().tolist():
                chosen = ids // self.batch == number
                noise[chosen] = self._stored_noise(number)[ids[chosen] % self.batch]
        else:
            draws = [torch.randn(pixels.shape[1:], generator=stream(index, "token noise")) for index in ids.tolist()]
            noise = torch.stack(draws)
        return pixels + self.config.noise * noise.to(pixels.device)

    def _stored_noise(self, number: int) -> Float[Tensor, "n size size"]:
        """Stored draws come from one stream, batch after batch. Its state is kept at the start of each."""
        for each in range(min(number, len(self._states) - 1), number + 1):
            rng = torch.Generator().set_state(self._states[each])
            count = min(self.batch, len(self.bank.source) - each * self.batch)
            noise = torch.randn(count, self.bank.size, self.bank.size, generator=rng)
            self._states[each + 1 : each + 2] = [rng.get_state()]
        return noise


def first_ids(counts: Int[Tensor, " group"]) -> Int[Tensor, " group"]:
    """Where each group starts, when groups of these sizes are laid end to end."""
    return counts.cumsum(0) - counts
