"""The pictures behind image tokens, or stand-ins where the model's data is not at hand."""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from torch import Tensor

from mechicl.model.embedding import FIRST_ADDED
from mechicl.model.episode_model import EpisodeModel
from mechicl.task.images.glyphs import drawings_of

_STAND_IN_SIZE = 56


@dataclass(frozen=True)
class Pictures:
    """``pixels`` have 1 for white. Unless they are ``real``, they are a made-up character for each class."""

    pixels: Float[Tensor, "image size size"]
    real: bool

    @classmethod
    def of(cls, model: EpisodeModel, images: Int[Tensor, " image"]) -> "Pictures":
        """From the tokens of the data set's images, or of a user's own."""
        own = (images >= FIRST_ADDED).tolist()
        if model.has_pixels or all(own):
            pixels = [
                model.embed.added_picture(int(image)) if is_own else model.pixels(image[None])[0, 0]
                for image, is_own in zip(images, own, strict=True)
            ]
            return cls(torch.stack([each.float().cpu() for each in pixels]), real=True)
        return cls.stand_ins(torch.where(images >= FIRST_ADDED, images, model.sampler.classes_of(images)).tolist())

    @classmethod
    def stand_ins(cls, classes: list[int]) -> "Pictures":
        drawings = {each: drawings_of(each, _STAND_IN_SIZE) for each in set(classes)}
        stand_ins = [drawings[each][slot % len(drawings[each])] for slot, each in enumerate(classes)]
        return cls(torch.stack(stand_ins), real=False)

    @property
    def notice(self) -> str:
        """What a figure of them must say."""
        return (
            ""
            if self.real
            else "Made-up stand-ins, not the pictures that the model saw. Load it with its data for those."
        )

    def draw(self, ax: Axes, index: int, frame: str = "0.7") -> None:
        ax.imshow(self.pixels[index].numpy(), cmap="gray", vmin=0, vmax=1)
        ax.set(xticks=[], yticks=[])
        ax.spines[:].set(color=frame, linewidth=2)
