"""Replacing the activations of single heads, MLPs and neurons, through the hooks."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import NamedTuple

import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor

from probes.core.checks import Model
from probes.core.model_facts import key_value_heads, neurons_per_layer, refusal
from probes.core.running import Edit, run, watch_until
from probes.core.sites import SITES, Component

Units = Float[Tensor, "n position unit width"]
"""An activation by head or by neuron. One without those has a single unit."""

_ORDER = ("resid_pre", "q", "k", "v", "z", "neuron", "mlp_out")


class Point(NamedTuple):
    """One layer's site."""

    layer: int
    site: str

    @property
    def hook(self) -> str:
        return SITES[self.site].hook_name(self.layer)


Replacements = Mapping[Point, Callable[[Units], Units]]


def by_point(components: Iterable[Component]) -> dict[Point, list[int]]:
    """The units at each point, in the order in which a run reaches the points."""
    found: dict[Point, list[int]] = {}
    for site, layer, unit in sorted(components, key=lambda each: (each.layer, _ORDER.index(each.site))):
        found.setdefault(Point(layer, site), []).append(unit or 0)
    return found


def count_units(model: Model, site: str) -> int:
    return neurons_per_layer(model) if site == "neuron" else model.cfg.n_heads if SITES[site].unit else 1


def run_replacing(
    model: Model,
    tokens: Int[Tensor, "n position"],
    replacements: Replacements,
    at: Bool[Tensor, "n position"] | None = None,
) -> Float[Tensor, "row output"]:
    """The logits, as `run` gives them."""
    copies, edits = _edits(model, tokens, replacements)
    logits = run(model, tokens.repeat(copies, 1), edits, at=None if at is None else at.repeat(copies, 1))
    return logits[: len(logits) // copies]


def read_replacing(model: Model, tokens: Int[Tensor, "n position"], replacements: Replacements, last: Point) -> Units:
    """The activation at a point after the replacements, without running any further."""
    found = []

    def keep(units: Units) -> Units:
        found.append(units)
        return units

    copies, edits = _edits(model, tokens, {**replacements, last: keep})
    watch_until(model, tokens.repeat(copies, 1), [], last.hook, edits)
    return found[0]


def as_units(model: Model, site: str, activation: Tensor, shape: torch.Size) -> Units:
    """For tokens of this ``shape``. Heads that share their keys and values each get a copy."""
    if SITES[site].unit != "head":
        return activation.reshape(*shape, count_units(model, site), -1)
    heads = key_value_heads(model) if site in ("k", "v") else model.cfg.n_heads
    if activation.shape[:-1] != (*shape, heads):
        raise refusal(model, f"Replacing a head's {site} needs one activation for each head")
    return activation.repeat_interleave(model.cfg.n_heads // heads, dim=2)


def _edits(model: Model, tokens: Int[Tensor, "n position"], replacements: Replacements) -> tuple[int, list[Edit]]:
    """Where heads share their keys and values, the batch is repeated once for each head of a group.

    Each head's output is then taken from the copy that had its own.
    """
    shared = {layer for layer, site in replacements if site in ("k", "v")}
    copies = model.cfg.n_heads // key_value_heads(model) if shared else 1

    def edit(point: Point, replace: Callable[[Units], Units], activation: Tensor) -> Tensor:
        each = activation.unflatten(0, (copies, -1))
        own = each[0]
        if point.site == "z" and copies > 1:
            grouped = each.unflatten(3, (-1, copies)).diagonal(dim1=0, dim2=4)
            own = rearrange(grouped, "n p group d own -> n p (group own) d")
        units = replace(as_units(model, point.site, own, tokens.shape)).to(activation.dtype)
        if point.site in ("k", "v"):
            return rearrange(units, "n p (group copy) d -> (copy n) p group d", copy=copies)
        return torch.cat([units.reshape_as(own)] * copies)

    rejoined: Replacements = {Point(layer, "z"): torch.clone for layer in shared if copies > 1}
    return copies, [(point.hook, partial(edit, point, each)) for point, each in {**rejoined, **replacements}.items()]
