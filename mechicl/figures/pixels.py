"""Pixel attributions over the drawings that they belong to."""

from jaxtyping import Float, Int
from matplotlib.figure import Figure
from torch import Tensor

from probes import Result


def plot_pixels(result: Result, images: Float[Tensor, "n 9 row column"], labels: Int[Tensor, "n 9"]) -> Figure:
    figure = Figure(figsize=(12, 0.4 + 1.4 * len(images)), layout="constrained")
    limit = float(result.values.abs().max()) or 1.0
    for episode, row in enumerate(figure.subplots(len(images), images.shape[1], squeeze=False)):
        for slot, ax in enumerate(row):
            shown = ax.imshow(result.values[episode, slot].cpu(), cmap="RdBu_r", vmin=-limit, vmax=limit)
            ax.imshow(images[episode, slot].cpu(), cmap="gray", vmin=0, vmax=1, alpha=0.15)
            ax.set_title(f"{'query' if slot == len(row) - 1 else 'label'} {int(labels[episode, slot])}", size=8)
            ax.set(xticks=[], yticks=[])
    figure.colorbar(shown, ax=figure.axes, label=result.quantity)
    return figure
