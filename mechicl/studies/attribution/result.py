"""Attributions as a table, and over the drawings that they belong to."""

from dataclasses import dataclass, field

from jaxtyping import Float, Int
from matplotlib.figure import Figure
from torch import Tensor

from mechicl.studies.shape import Study
from mechicl.studies.shared.positions import named_positions
from mechicl.studies.table import Table
from probes import Result

_MOST_ROWS = 17


@dataclass(frozen=True)
class Attribution(Study):
    """An attribution to pixels also has the ``images`` and their ``labels``, to draw it over."""

    result: Result
    images: Float[Tensor, "n slot row column"] | None = field(default=None, repr=False)
    labels: Int[Tensor, "n slot"] | None = field(default=None, repr=False)

    def tables(self) -> dict[str, Table]:
        return {"attribution": self._by_part() if self.images is None else self._by_image()}

    def summary(self) -> list[str]:
        result = self.result
        said = []
        if "total" in result.baselines:
            parts = result.values.sum() / (result.episodes if "image" in result.axes else 1)
            total = result.baselines["total"]
            whole = "logit difference" if "component" in result.axes else "change from the blank input to the real one"
            said.append(f"The parts sum to {parts:.4f}, and the model's {whole} is {total:.4f}.")
        if "steps" in result.baselines:
            said.append(f"The integration took {result.baselines['steps']:,.0f} steps.")
        errors = {name: value for name, value in result.baselines.items() if "error" in name}
        return said + [f"The {name} of an episode is {value:.2g}." for name, value in errors.items()]

    def figure(self) -> Figure:
        if self.images is None or self.labels is None:
            return self.result.plot()
        return _plot_pixels(self.result, self.images, self.labels)

    def _by_part(self) -> Table:
        frame = named_positions(self.result)
        is_bias = frame.iloc[:, 0].astype(str).str.contains("bias") & frame["value"].ne(0)
        shown = frame.index.isin(frame["value"].abs().nlargest(_MOST_ROWS).index) | is_bias
        caption = "Means over the episodes, with 95% intervals."
        if not shown.all():
            caption += f" These are the largest; all others come to {frame['value'][~shown].sum():z.3f}."
        return Table(caption, frame[shown], heading="logit difference", spec="z.3f")

    def _by_image(self) -> Table:
        sums = self.result.values.sum(dim=(2, 3)).tolist()
        names = [*(f"image {index}" for index in range(len(sums[0]) - 1)), "query"]
        cells = {(episode, name): row[slot] for episode, row in enumerate(sums) for slot, name in enumerate(names)}
        return Table.of("The sum over each image's pixels.", ["episode", "image"], cells)


def _plot_pixels(result: Result, images: Float[Tensor, "n slot row column"], labels: Int[Tensor, "n slot"]) -> Figure:
    figure = Figure(figsize=(1.2 + 1.2 * images.shape[1], 0.4 + 1.4 * len(images)), layout="constrained")
    limit = float(result.values.abs().max()) or 1.0
    for episode, row in enumerate(figure.subplots(len(images), images.shape[1], squeeze=False)):
        for slot, ax in enumerate(row):
            shown = ax.imshow(result.values[episode, slot].cpu().numpy(), cmap="RdBu_r", vmin=-limit, vmax=limit)
            ax.imshow(images[episode, slot].cpu().numpy(), cmap="gray", vmin=0, vmax=1, alpha=0.15)
            ax.set_title(f"{'query' if slot == len(row) - 1 else 'label'} {int(labels[episode, slot])}", size=8)
            ax.set(xticks=[], yticks=[])
    figure.colorbar(shown, ax=figure.axes, label=result.quantity)
    return figure
