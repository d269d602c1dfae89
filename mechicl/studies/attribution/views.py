"""Attributions as a table, and over the drawings that they belong to."""

from functools import partial

from jaxtyping import Float, Int
from matplotlib.figure import Figure
from torch import Tensor

from mechicl.text import describe, print_table
from probes import Result

_MOST_ROWS = 17


def plot_pixels(result: Result, images: Float[Tensor, "n slot row column"], labels: Int[Tensor, "n slot"]) -> Figure:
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


def show_attribution(result: Result) -> None:
    if "image" in result.axes:
        sums = result.values.sum(dim=(2, 3)).tolist()
        rows = [[str(episode), *(f"{value:z.2f}" for value in row)] for episode, row in enumerate(sums)]
        print_table(["episode", *(f"image {index}" for index in range(len(sums[0]) - 1)), "query"], rows)
    else:
        frame = result.to_frame()
        is_bias = frame.iloc[:, 0].astype(str).str.contains("bias") & frame["value"].ne(0)
        shown = frame.index.isin(frame["value"].abs().nlargest(_MOST_ROWS).index) | is_bias
        named = partial(describe, positions=len(result.axes.get("position", ())))
        rows = [
            [*map(named, result.axes, labels), f"{value:z.3f}", f"[{low:z.3f}, {high:z.3f}]"]
            for *labels, value, low, high in frame[shown].itertuples(index=False)
        ]
        if not shown.all():
            rows.append(["all others", *[""] * (len(result.axes) - 1), f"{frame['value'][~shown].sum():z.3f}", ""])
        print_table([*result.axes, "logit difference", "95% interval"], rows, left=len(result.axes))
    if "total" in result.baselines:
        parts = result.values.sum() / (result.episodes if "image" in result.axes else 1)
        whole = "logit difference" if "component" in result.axes else "change from the blank input to the real one"
        print(f"The parts sum to {parts:.4f}, and the model's {whole} is {result.baselines['total']:.4f}.")
    for name, value in result.baselines.items():
        if "error" in name:
            print(f"The {name} of an episode is {value:.2g}.")
