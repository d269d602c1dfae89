"""From a label to its rank, its class and that class's pictures."""

from dataclasses import dataclass, field

import pandas as pd
import torch
from jaxtyping import Float
from matplotlib.figure import Figure
from torch import Tensor

from mechicl.model.episode_model import EpisodeModel
from mechicl.model.sampling import require_own_model
from mechicl.studies.shape import Study
from mechicl.studies.shared.checks import checked_count
from mechicl.studies.shared.pictures import Pictures
from mechicl.studies.table import Table

_MOST_DRAWN = 8


@dataclass(frozen=True)
class Label(Study):
    """One of a model's outputs, and the class that owns it. An ICL episode may lend it to any other class.

    Attributes:
        label: The output's id, which is also its token.
        rank: Its rank in training, where 1 is the commonest. None for a held-out class's, which training never shows.
        owner: The class that owns it, as in an episode's ``classes``.
        images: The tokens of that class's images.
        pictures: Their pixels, with 1 for white. None if the model holds none: `load` it with ``data``.

    Examples:
        >>> label = mechicl.describe_label(model, 12_799)
        >>> label.rank, label.pictures is None
        (1, True)
    """

    label: int
    rank: int | None
    owner: int
    images: list[int]
    pictures: Float[Tensor, "image size size"] | None = field(repr=False)

    def tables(self) -> dict[str, Table]:
        row = {"label": self.label, "rank": self.rank, "owner": self.owner, "images": len(self.images)}
        return {"label": Table("A label, and the class that owns it.", pd.DataFrame([row]))}

    def figure(self) -> Figure:
        count = min(_MOST_DRAWN, len(self.images))
        shown = (
            Pictures.stand_ins([self.owner] * count) if self.pictures is None else Pictures(self.pictures, real=True)
        )
        figure = Figure(figsize=(8, 1.8), layout="constrained")
        for index, ax in enumerate(figure.subplots(1, count, squeeze=False)[0]):
            shown.draw(ax, index)
        rank = "never trained" if self.rank is None else f"rank {self.rank:,}"
        figure.suptitle(f"Label {self.label} ({rank}) belongs to class {self.owner}", size=10)
        figure.supxlabel(shown.notice, size=9, style="italic")
        return figure


def describe_label(model: EpisodeModel, label: int | Tensor) -> Label:
    """A label's rank, and the pictures of the class that owns it.

    Args:
        model: A model from `load` or `train_model`.
        label: One of its outputs, such as the ``answer`` of `explain_episode`.

    Returns:
        A `Label`. Without the model's data it has no ``pictures``, and its figure has stand-ins that say so.

    Examples:
        >>> mechicl.describe_label(model, 12_000).rank
        800
    """
    require_own_model(model)
    sampler = model.sampler
    given = label.item() if isinstance(label, Tensor) and label.numel() == 1 else label
    label = checked_count("label", given, least=0, most=sampler.layout.labels - 1)
    owner = label // sampler.layout.labels_per_class
    images = sampler.starts[owner] + torch.arange(int(sampler.counts[owner]), device=sampler.device)
    pictures = model.pixels(images)[:, 0].float().cpu() if model.has_pixels else None
    return Label(label, sampler.layout.rank_of(label), owner, images.tolist(), pictures)
