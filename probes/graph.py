"""The edges of a Transformer: from each writer of the residual stream to each later reader, at a group of positions."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, final

import torch
from jaxtyping import Bool
from torch import Tensor

from probes.checks import Model, ProbeError, check_model, device_of, holds
from probes.result import Axes
from probes.sites import has_mlps, layer_parts

Edges = Bool[Tensor, "source destination group"]
"""A set of edges, as a mask over a graph's axes."""


class Edge(NamedTuple):
    """The direct path from a component's output to a later input, as in ``Edge("L0H1", "L1H6.k", "label")``."""

    source: str
    destination: str
    position: Any


@final
@dataclass(frozen=True, eq=False)
class Graph:
    """Sources are ``embed``, heads and MLPs. Destinations are head inputs such as ``L1H3.k``, MLPs and ``logits``.

    ``exists`` leaves out what cannot reach the last position's logits: past the last layer's keys and values, only
    the group that holds the last position has edges.
    """

    axes: Axes
    groups: Bool[Tensor, "group position"]
    exists: Edges

    @classmethod
    def of(cls, model: Model, length: int, groups: Mapping[str, Bool[Tensor, " position"]] | None = None) -> "Graph":
        """``groups`` divides the ``length`` positions among names. By default each position is its own group."""
        check_model(model)
        members = _checked_groups(groups, length)
        sources, destinations = ["embed"], []
        for layer in range(model.cfg.n_layers):
            early = layer < model.cfg.n_layers - 1
            for part in "qkv":
                inputs = [f"L{layer}H{head}.{part}" for head in range(model.cfg.n_heads)]
                destinations += [(name, len(sources), early or part != "q") for name in inputs]
            sources += [f"L{layer}{part}" for part in layer_parts(model)]
            if has_mlps(model):
                destinations.append((sources[-1], len(sources) - 1, early))
        names, upstream, everywhere = zip(*destinations, ("logits", len(sources), False), strict=True)
        ordered = torch.arange(len(sources))[:, None] < torch.tensor(upstream)
        exists = ordered[:, :, None] & (torch.tensor(everywhere)[:, None] | members[:, -1])
        axes: Axes = {"source": sources, "destination": list(names), "position": list(groups or range(length))}
        return cls(axes, members.to(device_of(model)), exists.to(device_of(model)))

    def edges(self, mask: Edges) -> list[Edge]:
        labels = list(self.axes.values())
        return [Edge(*(along[i] for along, i in zip(labels, at, strict=True))) for at in mask.nonzero().tolist()]

    def mask(self, edges: list[Edge]) -> Edges:
        mask = torch.zeros_like(self.exists)
        for edge in edges:
            known = all(label in along for along, label in zip(self.axes.values(), edge, strict=True))
            at = tuple(along.index(label) for along, label in zip(self.axes.values(), edge, strict=True) if known)
            if not (known and holds(self.exists[at])):
                raise ProbeError(f"The graph has no edge {tuple(edge)}: graph.edges(graph.exists) lists those it has.")
            mask[at] = True
        return mask

    def check(self, model: Model, length: int) -> None:
        sources = 1 + model.cfg.n_layers * len(layer_parts(model))
        if (sources, length) != (len(self.axes["source"]), self.groups.shape[1]):
            raise ProbeError(f"This graph is of another model or length: make one with Graph.of(model, {length}).")


def _checked_groups(groups: Mapping[str, Tensor] | None, length: int) -> Bool[Tensor, "group position"]:
    if groups is None:
        return torch.eye(length, dtype=torch.bool)
    masks = [torch.as_tensor(mask).cpu() for mask in groups.values()]
    shaped = masks and all(mask.shape == (length,) and mask.dtype == torch.bool for mask in masks)
    if not (shaped and holds(torch.stack(masks).sum(dim=0) == 1)):
        raise ProbeError(f"Groups must be boolean masks of shape [{length}], with each position in exactly one.")
    return torch.stack(masks)
