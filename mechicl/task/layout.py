"""How characters become classes, and classes get labels and ranks."""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Final, Literal

import torch
from jaxtyping import Int
from torch import Tensor

from mechicl.config import Config
from mechicl.errors import MechiclError
from mechicl.seeds import stream

TRANSFORMS = 8
"""Four rotations times a flip."""

Ranks = tuple[int, int]
"""A band of frequency ranks. Rank 1 is the commonest, and both ends are included."""

UNTRAINED: Final = "untrained"
"""In place of ranks: the held-out classes' labels. Training never shows them, but pushes their logits down."""
LabelRanks = Ranks | Literal["untrained"]

_BANDS = ((1, 10), (11, 100), (101, 400), (800, 1200), (3000, 5000))


@dataclass(frozen=True)
class Layout:
    """Class ids run from the rarest training class (0) to the commonest, and the held-out classes follow.

    Class ``c`` owns the labels from ``c * labels_per_class``. A character's transforms have adjacent ranks.
    The training characters take the ranks in the data's order, or shuffled by a ``ranking_seed`` other than 0.
    """

    trained: int
    heldout_characters: int
    transforms: int
    labels_per_class: int
    ranking_seed: int = 0

    @classmethod
    def plan(cls, config: Config, characters: int) -> "Layout":
        """Uses rotations and flips only when the characters alone are too few."""
        spare = characters - config.heldout_characters
        if config.classes > spare * TRANSFORMS:
            raise MechiclError(
                f"--classes {config.classes} is more than the data has: found {characters:,} characters, which give "
                f"at most {max(spare, 0) * TRANSFORMS:,} classes, rotated and flipped, after holding out "
                f"{config.heldout_characters}. Lower --classes or --heldout-characters, or add the missing data."
            )
        transforms = 1 if config.classes <= spare else TRANSFORMS
        return cls(config.classes, config.heldout_characters, transforms, config.labels_per_class, config.ranking_seed)

    @property
    def classes(self) -> int:
        return self.trained + self.heldout_characters * self.transforms

    @property
    def heldout(self) -> range:
        return range(self.trained, self.classes)

    @property
    def trained_labels(self) -> int:
        return self.trained * self.labels_per_class

    @property
    def labels(self) -> int:
        return self.classes * self.labels_per_class

    def character_of(self, classes: Int[Tensor, "*shape"]) -> Int[Tensor, "*shape"]:
        characters = self._place(classes) // self.transforms
        if not self.ranking_seed:
            return characters
        shuffled = torch.randperm(
            math.ceil(self.trained / self.transforms), generator=stream(self.ranking_seed, "ranking")
        )
        order = torch.cat([torch.arange(self.heldout_characters), self.heldout_characters + shuffled])
        return order.to(classes.device)[characters]

    def transform_of(self, classes: Int[Tensor, "*shape"]) -> Int[Tensor, "*shape"]:
        return self._place(classes) % self.transforms

    def classes_at(self, ranks: Ranks) -> range:
        return _ids_at(ranks, self.trained, "class")

    def labels_at(self, ranks: LabelRanks) -> range:
        if isinstance(ranks, str) and ranks == UNTRAINED:
            return range(self.trained_labels, self.labels)
        return _ids_at(ranks, self.trained_labels, "label")

    def rank_of(self, label: int) -> int | None:
        """None for a label that training never shows."""
        return self.trained_labels - label if label < self.trained_labels else None

    def ranks(self) -> Int[Tensor, " label"]:
        """Of every label. Those that training never shows come just after the rarest."""
        ranks = self.trained_labels - torch.arange(self.labels)
        return ranks.where(ranks > 0, self.trained_labels + 1)

    def middle_ranks(self) -> Ranks:
        """Labels that are neither common nor rare: ranks 800 to 1,200, or the middle half of a small vocabulary."""
        if self.trained_labels >= 1200:
            return 800, 1200
        return self.trained_labels // 4 + 1, self.trained_labels - self.trained_labels // 4

    def commonest_ranks(self) -> Ranks:
        """The labels of the ten commonest classes."""
        return 1, min(10, self.trained) * self.labels_per_class

    def rarest_ranks(self) -> Ranks:
        return max(self.trained_labels - 99, 1), self.trained_labels

    def label_bands(self) -> list[Ranks]:
        """Bands of label rank from the commonest to the 100 rarest, as far as the vocabulary reaches."""
        bands = {band for band in _BANDS if band[1] <= self.trained_labels}
        return sorted(bands | {self.middle_ranks(), self.rarest_ranks()})

    def _place(self, classes: Int[Tensor, "*shape"]) -> Int[Tensor, "*shape"]:
        return torch.where(classes < self.trained, self.classes - 1 - classes, classes - self.trained)


def band_name(ranks: LabelRanks) -> str:
    return "never trained" if ranks == UNTRAINED else f"{ranks[0]:,} to {ranks[1]:,}"


def _ids_at(ranks: Ranks, total: int, noun: str) -> range:
    whole = isinstance(ranks, tuple | list) and len(ranks) == 2 and all(isinstance(r, Integral) for r in ranks)
    if not (whole and 1 <= ranks[0] <= ranks[1] <= total):
        raise MechiclError(
            f"The {noun} ranks {ranks} are out of range: give a first and a last rank, in order, from 1 to {total}"
            + (f", or {UNTRAINED!r}." if noun == "label" else ".")
        )
    return range(total - ranks[1], total - ranks[0] + 1)
