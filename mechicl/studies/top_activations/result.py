"""The images and the labels that excite a unit most, as tables and pictures."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd
from jaxtyping import Float
from matplotlib.figure import Figure
from torch import Tensor

from mechicl.errors import MechiclError
from mechicl.studies.shape import Study
from mechicl.studies.table import Table


@dataclass(frozen=True, eq=False)
class TopActivations(Study):
    """What `top_activations` found, strongest first. `plot` shows the pictures.

    Attributes:
        hook: Where the activations were read.
        images: For each image, its ``token``, its ``class`` and that class's ``rank``, its mean ``activation``, and the
            ``count`` of its showings. A held-out class has the rank None.
        labels: The same for labels, whose class is the one that owns them.
        pictures: The images, and then one image of each label's class. None if the model holds no pixels.
        mean: The mean activation over all positions, to read the others against.
        std: Its standard deviation.

    Examples:
        >>> sorted(mechicl.top_activations(model, episodes, "blocks.0.mlp.hook_post", 7).labels[0])
        ['activation', 'class', 'count', 'rank', 'token']
    """

    hook: str
    images: list[dict[str, Any]]
    labels: list[dict[str, Any]]
    pictures: Float[Tensor, "picture row column"] | None = field(repr=False)
    mean: float
    std: float

    def tables(self) -> dict[str, Table]:
        return {
            name: Table(f"The {name} that excite it most.", pd.DataFrame(rows), specs={"rank": ",.0f"})
            for name, rows in (("images", self.images), ("labels", self.labels))
        }

    def figure(self) -> Figure:
        if self.pictures is None:
            raise MechiclError(
                "That model holds embeddings, not pixels, so there are no pictures: load it with data='omniglot', or "
                "read the result's images and labels."
            )
        columns = max(len(self.images), len(self.labels))
        pictures = iter(self.pictures.float())
        figure = Figure(figsize=(max(1.2 * columns, 6), 4.2), layout="constrained")
        figure.suptitle(f"{self.hook}: mean {self.mean:z.2f}, standard deviation {self.std:.2f}", size=10)
        rows = {"The images that excite it most": self.images, "The labels, each drawn as its class": self.labels}
        for part, (title, row) in zip(figure.subfigures(2, 1, squeeze=False)[:, 0], rows.items(), strict=True):
            part.suptitle(title, size=10)
            for index, each in enumerate(row):
                ax = part.add_subplot(1, columns, index + 1)
                ax.imshow(next(pictures).numpy(), cmap="gray", vmin=0, vmax=1)
                rank = "held out" if each["rank"] is None else f"rank {each['rank']:,}"
                ax.set(xticks=[], yticks=[], xlabel=f"{each['activation']:z.2f}\n{rank}")
        return figure
