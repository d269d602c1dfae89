"""One layer's patches among all layers'. Matplotlib alone draws them, since seaborn takes seconds to import."""

import math
from dataclasses import replace

import torch
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor

from mechicl.studies.shared.positions import named_positions
from mechicl.studies.table import Table
from mechicl.text import listed
from probes import Result

# Less than this share of the gap is next to nothing, and should look so.
_LEAST_RANGE = 0.1
_MOST_OF_THE_WORK = 0.8
_MOST_COLUMNS = 17


def with_layer(all_layers: Result, one_layer: Result) -> Result:
    """With that layer's effects in place of its own, which rest on fewer episodes. It has no intervals."""
    values = all_layers.values.clone()
    values[one_layer.axes["layer"]] = one_layer.values - _unpatched(one_layer) + _unpatched(all_layers)
    unknown = torch.full_like(values, torch.nan)
    return replace(all_layers, values=values, low=unknown, high=unknown)


def layers_table(result: Result, chosen: int | None) -> Table:
    frame = named_positions(result)
    frame = frame.assign(value=frame["value"] - _unpatched(result))
    cells = {}
    for layer, rows in frame.groupby("layer"):
        largest = rows.loc[rows["value"].abs().idxmax()]
        place = ", ".join(str(largest[axis]) for axis in result.axes if axis != "layer")
        marked = f"{layer} (chosen)" if layer == chosen else str(layer)
        cells[marked, place, float(largest["value"])] = float(rows["value"].sum())
    caption = (
        f"Among the other layers, which were patched on the first {result.episodes:,} episodes: the largest single "
        "effect in each, and the sum of its single effects. Patching them together may do more or less."
    )
    full_bar = max(*map(abs, cells.values()), _least_range(result))
    keys = ["layer", "largest_at", "largest"]
    return Table.of(caption, keys, cells, across=None, heading="sum", spec="z.3f", full_bar=full_bar)


def where_work_is_done(result: Result, chosen: int | None) -> list[str]:
    """For shares of a gap. It names the fewest layers that have most of the effects, whatever their signs."""
    sizes = _effects(result).abs().reshape(len(result.values), -1).sum(dim=1)
    if len(sizes) < 2:
        return []
    if sizes.sum() < _LEAST_RANGE:
        return ["No layer carries much at this site, one patch at a time."]
    shares = sizes / sizes.sum()
    ranked = shares.argsort(descending=True)
    busy = ranked[: int((shares[ranked].cumsum(dim=0) < _MOST_OF_THE_WORK).sum()) + 1]
    layers = [result.axes["layer"][index] for index in sorted(busy.tolist())]
    said = (
        f"Most of the work is done in layer{'s' * (len(layers) > 1)} {listed(layers)}, with {shares[busy].sum():.0%} "
        "of all layers' single effects, by size."
    )
    if len(layers) == len(sizes):
        said = "The work is spread over all the layers."
    if chosen is not None and layers != [chosen]:
        said += f" Layer {chosen} has {shares[chosen]:.0%} of it."
    if chosen is not None and int(ranked[0]) != chosen:
        said += f" To look at the busiest, use --layer {int(ranked[0])}."
    return [said]


def among_layers(result: Result, all_layers: Result, chosen: int) -> Figure:
    """A map of all layers with the chosen one framed, and each layer's sum."""
    effects = _effects(all_layers)
    names = list(all_layers.axes)
    figure = Figure(figsize=(9, 2 + 0.3 * max(len(effects), 8)), layout="constrained")
    heatmap, sums = figure.subplots(1, 2, width_ratios=(3, 1), sharey=len(names) < 3)
    limit = max(effects.abs().max().item(), 1e-6 if "neuron" in names else _least_range(all_layers))
    by_layer = effects.reshape(len(effects), -1)
    if len(names) == 3:
        _draw_map(heatmap, effects[chosen], limit, names[1], names[2], all_layers.axes[names[2]])
        heatmap.set_title(f"layer {chosen}", size=10)
    else:
        across = names[1] if len(names) == 2 else ""
        _draw_map(heatmap, by_layer, limit, "layer", across, all_layers.axes.get(across, [""]))
        frame = Rectangle((-0.5, chosen - 0.5), by_layer.shape[1], 1, fill=False, linewidth=2, clip_on=False)
        heatmap.add_patch(frame)
    colours = ["k" if layer == chosen else "0.6" for layer in range(len(effects))]
    sums.bar_label(
        sums.barh(range(len(effects)), by_layer.sum(dim=1).tolist(), color=colours), fmt="{:z.2f}", size=8, padding=2
    )
    sums.set(xlabel="sum over the layer", yticks=range(len(effects)), ylim=(len(effects) - 0.5, -0.5))
    sums.set_ylabel("layer" if len(names) == 3 else "")
    sums.margins(x=0.3)
    sums.spines[["top", "right"]].set_visible(False)
    quantity = f"change in the {result.quantity}" if "unpatched" in result.baselines else result.quantity
    figure.suptitle(
        f"{quantity}\nlayer {chosen} on {result.episodes:,} episodes, and the others on {all_layers.episodes:,}",
        size=10,
    )
    return figure


def _draw_map(
    ax: Axes, values: Float[Tensor, "row column"], limit: float, down: str, across: str, columns: list[object]
) -> None:
    image = ax.imshow(values.numpy(), cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto", interpolation="nearest")
    step = math.ceil(len(columns) / _MOST_COLUMNS)
    ax.set_xticks(range(0, len(columns), step), map(str, columns[::step]))
    ax.set(xlabel=across, ylabel=down, yticks=range(len(values)))
    if len(columns) > _MOST_COLUMNS:
        ax.figure.colorbar(image, ax=ax)
        return
    for row, column in torch.ones_like(values).nonzero().tolist():
        value = values[row, column].item()
        colour = "w" if abs(value) > 0.6 * limit else "k"
        ax.text(column, row, f"{value:z.2f}", ha="center", va="center", size=7, color=colour, in_layout=False)


def _unpatched(result: Result) -> float:
    return float(result.baselines.get("unpatched", 0))


def _effects(result: Result) -> Float[Tensor, "layer ..."]:
    return result.values.cpu() - _unpatched(result)


def _least_range(result: Result) -> float:
    return 1e-6 if "unpatched" in result.baselines else _LEAST_RANGE
