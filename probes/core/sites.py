"""The activations that can be patched, and the names of heads, MLPs and neurons."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from probes.core.checks import Model, ProbeError, checked_indices
from probes.core.model_facts import has_mlps, neurons_per_layer


@dataclass(frozen=True)
class Site:
    hook: str
    unit: str | None = None
    """What one layer's activation divides into: heads, neurons, or nothing."""

    @property
    def is_scale(self) -> bool:
        """Whether it is what a norm divides by."""
        return self.hook.endswith("hook_scale")

    @property
    def is_final(self) -> bool:
        return self.hook.startswith("ln_final")

    def hook_name(self, layer: int) -> str:
        return self.hook if self.is_final else f"blocks.{layer}.{self.hook}"

    def by_position(self, activation: Tensor) -> Tensor:
        """A view as ``[batch, position, unit, ...]``. A pattern's position is its query's."""
        return activation.transpose(1, 2) if self.hook == "attn.hook_pattern" else activation


SITES = {
    **{name: Site(f"hook_{name}") for name in ("resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out")},
    **{name: Site(f"attn.hook_{name}", "head") for name in ("z", "q", "k", "v", "pattern")},
    "neuron": Site("mlp.hook_post", "neuron"),
    **{f"{name}_scale": Site(f"{name}.hook_scale") for name in ("ln1", "ln2", "ln_final")},
}


def site_of(hook: str) -> tuple[str, int] | None:
    """The site and the layer that a hook's name stands for, if it is one of ``SITES`` in a block."""
    match = re.fullmatch(r"blocks\.(\d+)\.(.+)", hook)
    return (
        next(((name, int(match[1])) for name, site in SITES.items() if site.hook == match[2]), None) if match else None
    )


class Cell(NamedTuple):
    """One patch. ``None`` stands for all positions, or for a site without units. ``mask`` counts the patches' masks."""

    layer: int
    position: int | None
    unit: int | None
    mask: int = 0

    @property
    def where(self) -> tuple[slice, slice]:
        return _only(self.position), _only(self.unit)


def _only(index: int | None) -> slice:
    return slice(None) if index is None else slice(index, index + 1)


class Component(NamedTuple):
    """A head (``L3H5``), an MLP (``L3MLP``) or a neuron (``L3N17``), by the site that holds its output."""

    site: str
    layer: int
    unit: int | None


def layer_parts(model: Model) -> list[str]:
    """What writes to the stream in each layer, in order."""
    return [f"H{head}" for head in range(model.cfg.n_heads)] + (["MLP"] if has_mlps(model) else [])


def head_names(model: Model) -> list[str]:
    return [f"L{layer}H{head}" for layer in range(model.cfg.n_layers) for head in range(model.cfg.n_heads)]


def parse_components(model: Model, names: str | Iterable[str]) -> list[Component]:
    return [_parse(model, name) for name in ([names] if isinstance(names, str) else names)]


def parse_activations(model: Model, names: str | Iterable[str]) -> list[Component]:
    """As `parse_components`, and also a head's query, key or value (``L3H5.k``), and the ``embedding``."""
    found = []
    for name in [names] if isinstance(names, str) else names:
        if name == "embedding":
            found.append(Component("resid_pre", 0, None))
        elif match := re.fullmatch(r"(L\d+H\d+)\.([qkv])", str(name)):
            found.append(_parse(model, match[1])._replace(site=match[2]))
        else:
            found.append(_parse(model, name))
    return found


def _parse(model: Model, name: str) -> Component:
    match = re.fullmatch(r"L(\d+)(?:H(\d+)|N(\d+)|MLP)", name) if isinstance(name, str) else None
    if match is None:
        raise ProbeError(f"{name!r} names no component: write a head as L3H5, an MLP as L3MLP, a neuron as L3N17.")
    [layer] = checked_indices("layer", int(match[1]), model.cfg.n_layers)
    if match[2]:
        return Component("z", layer, checked_indices("head", int(match[2]), model.cfg.n_heads)[0])
    if not has_mlps(model):
        raise ProbeError(f"This model has no MLPs, so no {name}: name a head.")
    if match[3]:
        return Component("neuron", layer, checked_indices("neuron", int(match[3]), neurons_per_layer(model))[0])
    return Component("mlp_out", layer, None)
