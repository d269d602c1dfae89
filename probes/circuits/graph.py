"""The edges of a Transformer: from each writer of the residual stream to each later reader, at a group of positions."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, final

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from probes.core.checks import Model, ProbeError, check_count, device_of, holds
from probes.core.prompts import Prompts
from probes.core.readers import readers
from probes.core.result import Axes
from probes.core.sites import layer_parts
from probes.core.task_layout import ANSWER
from probes.core.tokens import check_model

_MOST_EDGES = 10**9

Edges = Bool[Tensor, "source destination group"]
"""A set of edges, as a mask over a graph's axes."""


class Edge(NamedTuple):
    """The direct path from a component's output to a later input.

    Attributes:
        source: ``embed``, a head such as ``L0H1``, or an MLP such as ``L0MLP``.
        destination: A head's input such as ``L1H6.k``, an MLP, or ``logits``.
        position: A position, or the name of a group of positions.

    Examples:
        >>> int(probes.Graph.of(model, 17).mask([probes.Edge("L0H1", "L1H6.k", 3)]).sum())
        1
    """

    source: str
    destination: str
    position: Any


@final
@dataclass(frozen=True, eq=False)
class Graph:
    """All of a model's edges. Make one with `Graph.of`.

    Attributes:
        axes: The labels of the axes source, destination and position.
        groups: Which positions each group holds, ``[group, position]``.
        exists: The edges that can reach the last position's logits. Past the last layer's keys and values, only the
            group that holds the last position has any. In a padded episode, those lie at its last real token,
            and under ``at=`` they stand for all the positions that are measured.
        d_model: The width of the model's stream.
        by_role: Whether its groups are a task's roles, which lie at other positions in each prompt. An answer's own
            tokens count as the last token. A probe that is given a task and no graph makes such a one.

    Examples:
        >>> graph = probes.Graph.of(model, 17, {"all": torch.ones(17, dtype=torch.bool)})
        >>> graph.edges(graph.exists)[0]
        Edge(source='embed', destination='L0H0.q', position='all')
    """

    axes: Axes
    groups: Bool[Tensor, "group position"]
    exists: Edges
    d_model: int = 0
    by_role: bool = False

    @classmethod
    def of(cls, model: Model, length: int, groups: Mapping[str, Bool[Tensor, " position"]] | None = None) -> "Graph":
        """``groups`` divides the ``length`` positions among names. By default each position is its own group.

        Its masks may have up to a billion entries.
        """
        check_model(model)
        check_count("length", length)
        layers = range(model.cfg.n_layers)
        sources = ["embed", *(f"L{layer}{part}" for layer in layers for part in layer_parts(model))]
        destinations = []
        for reader in readers(model):
            names = [sources[at] for at in reader.outputs] or ["logits"]
            early = reader.layer < layers[-1]
            for part in (".q", ".k", ".v") if reader.kind == "attention" else ("",):
                destinations += [(name + part, reader.sources, early or part in (".k", ".v")) for name in names]
        labels, upstream, everywhere = zip(*destinations, strict=True)
        count = int(length) if groups is None else len(groups)
        if count * max(len(sources) * len(labels), int(length)) > _MOST_EDGES:
            raise ProbeError(
                f"A graph of this model over {length:,} positions in {count:,} groups has masks of over a billion "
                "entries: give fewer groups, such as {'all': torch.ones(length, dtype=torch.bool)}."
            )
        members = _checked_groups(groups, length)
        ordered = torch.arange(len(sources))[:, None] < torch.tensor(upstream)
        exists = ordered[:, :, None] & (torch.tensor(everywhere)[:, None] | members[:, -1])
        axes: Axes = {"source": sources, "destination": list(labels), "position": list(groups or range(length))}
        return cls(axes, members.to(device_of(model)), exists.to(device_of(model)), model.cfg.d_model)

    @classmethod
    def whole(cls, model: Model) -> "Graph":
        """With each edge at all positions at once, as in EAP-IG and MIB. It fits any prompts, and any task."""
        return cls.of(model, 1, {"all": torch.ones(1, dtype=torch.bool)})

    def to_dict(self) -> dict[str, Any]:
        """A destination hears the first so many ``sources``, in all groups if ``everywhere`` and else in the last."""
        return {
            "axes": self.axes,
            "columns": self.groups.int().argmax(dim=0).tolist(),
            "sources": self.exists.any(dim=2).sum(dim=0).tolist(),
            "everywhere": self.exists[0].all(dim=1).tolist(),
            "d_model": self.d_model,
            "by_role": self.by_role,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Graph":
        axes = stored["axes"]
        members = torch.arange(len(axes["position"]))[:, None] == torch.tensor(stored["columns"])
        ordered = torch.arange(len(axes["source"]))[:, None] < torch.tensor(stored["sources"])
        exists = ordered[:, :, None] & (torch.tensor(stored["everywhere"])[:, None] | members[:, -1])
        return cls(axes, members, exists, stored["d_model"], stored["by_role"])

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
        logits = readers(model)[-1]
        if (logits.sources, logits.inputs.stop, length) != (*self.exists.shape[:2], self.groups.shape[1]):
            raise ProbeError(f"This graph is of another model or length: make one with Graph.of(model, {length}).")

    def connected(self, mask: Edges) -> Edges:
        """Without the edges that lie on no path from the embedding to the logits. That changes no output."""
        links = (mask & self.exists).any(dim=2)
        while True:
            hears = torch.zeros_like(links[:, 0])
            hears[0] = hears[self.owners[links.any(dim=0)[:-1]]] = True
            tells = torch.cat([links.any(dim=1)[self.owners], hears[:1]])
            trimmed = links & hears[:, None] & tells
            if trimmed.equal(links):
                return mask & self.exists & links[:, :, None]
            links = trimmed

    @cached_property
    def owners(self) -> Int[Tensor, " input"]:
        """For each destination but the logits, the source whose input it is."""
        places = {name: index for index, name in enumerate(self.axes["source"])}
        owners = [places[name.partition(".")[0]] for name in self.axes["destination"][:-1]]
        return torch.tensor(owners, device=self.exists.device)


def checked_graph(prompts: Prompts, graph: Graph | None) -> Graph:
    model = prompts.model
    length = prompts.width
    roles = [role for role in prompts.layout.role_names if role != ANSWER] if prompts.layout else []
    if graph is None and roles:
        groups = dict(zip(roles, torch.eye(len(roles), dtype=torch.bool), strict=True))
        return replace(Graph.of(model, len(roles), groups), by_role=True)
    if graph is None:
        return Graph.of(model, length)
    if not isinstance(graph, Graph):
        raise ProbeError(f"A {type(graph).__name__} is not a graph: make one with Graph.of(model, {length}).")
    if graph.exists.device != (device := device_of(model)):
        graph = replace(graph, groups=graph.groups.to(device), exists=graph.exists.to(device))
    if graph.by_role:
        if not roles or not set(roles) <= set(graph.axes["position"]):
            raise ProbeError(f"This graph goes by the roles {graph.axes['position']}: give a task that has no others.")
        length = len(graph.groups)
    elif len(graph.groups) == 1:
        # Its edges hold at every position, however many there are.
        graph = replace(graph, groups=graph.groups.new_ones(1, length))
    elif roles:
        raise ProbeError("A task's prompts have no columns in common: leave graph out, or give Graph.whole(model).")
    graph.check(model, length)
    return graph


def top(priority: Float[Tensor, "source destination group"], size: int, among: Edges) -> Edges:
    """The ``size`` edges of highest priority, or all those ``among`` which they are chosen, if that is fewer."""
    order = priority.masked_fill(~among, -torch.inf).flatten().argsort(descending=True, stable=True)
    return torch.zeros_like(among).flatten().index_fill(0, order[:size], True).view_as(among) & among


def places_by(keys: Tensor) -> Int[Tensor, "*edge"]:
    """Each edge's place, from 0 for the smallest key. Ties keep the graph's order."""
    return keys.flatten().argsort(stable=True).argsort().view_as(keys)


def ends_only(graph: Graph) -> Bool[Tensor, "destination 1"]:
    """The destinations that matter at the measured position alone, and so have edges in one of several groups."""
    return ~graph.exists[0].all(dim=1, keepdim=True)


def _checked_groups(groups: Mapping[str, Tensor] | None, length: int) -> Bool[Tensor, "group position"]:
    if groups is None:
        return torch.eye(length, dtype=torch.bool)
    masks = [torch.as_tensor(mask).cpu() for mask in groups.values()]
    shaped = masks and all(mask.shape == (length,) and mask.dtype == torch.bool for mask in masks)
    if not (shaped and holds(torch.stack(masks).sum(dim=0) == 1)):
        raise ProbeError(f"Groups must be boolean masks of shape [{length}], with each position in exactly one.")
    return torch.stack(masks)
