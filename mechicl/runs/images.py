"""The images of a run, stored so that it opens and resumes without its data set."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechicl.config import Config
from mechicl.model.architecture import Weights, prefixed, under
from mechicl.runs.storage import digest_of, read_tensors, write_tensors
from mechicl.task.images.characters import Characters
from mechicl.task.images.pixel_bank import PixelBank
from mechicl.task.layout import Layout


@dataclass(frozen=True)
class StoredImages:
    """Embeddings where the encoder is frozen and there is no noise, and else the characters' pixels.

    ``encoder`` holds the encoder's weights as they were when the Transformer's training began.
    """

    counts: Int[Tensor, " class"]
    transforms: int
    fingerprint: str
    encoder: Weights
    embeddings: Float[Tensor, "image d_model"] | None
    characters: Characters | None
    data_format: int | None = None

    def layout(self, config: Config) -> Layout:
        return Layout(
            config.classes, config.heldout_characters, self.transforms, config.labels_per_class, config.ranking_seed
        )

    @property
    def identity(self) -> str:
        """What the weights record of the images that they were trained on. A few embeddings stand for them all."""
        sample = {} if self.embeddings is None else {"embeddings": self.embeddings[:64]}
        return digest_of({"counts": self.counts} | self.encoder | sample, [self.transforms, self.fingerprint])

    def bank(self, config: Config) -> PixelBank | None:
        if self.characters is None:
            return None
        return PixelBank(self.characters, self.layout(config), self.counts, config.exemplars)

    def save(self, path: Path, eight_bits: bool = False) -> None:
        """``eight_bits`` halves the embeddings, by rounding each dimension to one of 256 levels."""
        tensors = {"counts": self.counts.int()} | prefixed("encoder.", self.encoder)
        notes = {"transforms": self.transforms, "fingerprint": self.fingerprint, "data_format": self.data_format}
        if self.embeddings is not None:
            tensors |= _levels(self.embeddings) if eight_bits else {"embeddings": self.embeddings}
        if self.characters is not None:
            pixels = self.characters.pixels
            tensors["drawings_per_character"] = self.characters.counts.int()
            if ((pixels == 0) | (pixels == 255)).all():
                tensors["pixel_bits"] = torch.from_numpy(np.packbits(pixels.numpy(), axis=-1))
            else:
                tensors["pixels"] = pixels
        write_tensors(path, tensors, notes)

    @classmethod
    def load(cls, path: Path) -> "StoredImages":
        tensors, notes = read_tensors(path)
        if (bits := tensors.get("pixel_bits")) is not None:
            tensors["pixels"] = torch.from_numpy(np.unpackbits(bits.numpy(), axis=-1, count=bits.shape[1])).mul_(255)
        if (levels := tensors.get("embedding_levels")) is not None:
            low, high = tensors["embedding_range"]
            tensors["embeddings"] = low.lerp(high, levels / 255).half()
        characters = None
        if "pixels" in tensors:
            characters = Characters(tensors["pixels"], tensors["drawings_per_character"].long(), notes["fingerprint"])
        return cls(
            counts=tensors["counts"].long(),
            transforms=notes["transforms"],
            fingerprint=notes["fingerprint"],
            encoder=under("encoder.", tensors),
            embeddings=tensors.get("embeddings"),
            characters=characters,
            data_format=notes.get("data_format"),
        )


def _levels(embeddings: Float[Tensor, "image d_model"]) -> dict[str, Tensor]:
    low, high = embeddings.float().aminmax(dim=0)
    shares = ((embeddings - low) / (high - low)).nan_to_num(0)
    return {"embedding_levels": (255 * shares).round().byte(), "embedding_range": torch.stack([low, high])}
