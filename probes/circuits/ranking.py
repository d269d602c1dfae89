"""One search that orders all edges, so that a circuit of any size is a prefix of that order."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import final

import numpy as np
import torch
from jaxtyping import Float, Int, Integer
from torch import Generator, Tensor

from probes.circuits.circuit import Circuit
from probes.circuits.edge_attribution_patching import edge_strengths
from probes.circuits.edge_patching import BYTES_KEPT, EdgePatcher
from probes.circuits.graph import Edges, Graph, checked_graph
from probes.circuits.nested_masks import learn_places
from probes.circuits.objective import checked_objective
from probes.circuits.resampling import agreement, repeats, split
from probes.circuits.scrutiny import CircuitTests, examine, profile, shares, warn_if_misleading
from probes.core.checks import Model, ProbeError, check_count, check_differentiable, checked_generator, holds
from probes.core.contrast import Contrast
from probes.core.metrics import QUANTITIES, Function
from probes.core.modes import exact, probe
from probes.core.prompts import Mask, Positions
from probes.core.result import Result
from probes.core.saving import Origin, save
from probes.core.tokens import check_model

_BYTES_KEPT = 1400 * 10**6
_NUMBERS_PER_STEP = 85_000
_FEWEST_TOKENS = 110
_MOST_TOKENS = 550
"""Many small steps teach more than a few large ones. A step has as many tokens as make up these numbers of stream."""
_CURVE_POINTS = 12
_MOST_UPDATES = 1_000_000

Places = Int[Tensor, "source destination group"]


@final
@dataclass(frozen=True, eq=False)
class EdgeRanking:
    """What `rank_edges` returns.

    Attributes:
        graph: The graph that was searched.
        places: Each edge's place in the order, from 0. Edges that do not exist come last.
        curve: With the axes measure and ``edges kept``: the share of the way from no edges to all, by the ``metric``
            and by ``kl``. It is measured on the prompts that were held out. If none were, it is measured on those that
            were searched, and its quantity says so.
        held_out: The number of prompts that the search did not see.
        repeated: After ``stability=True``, the places that another seed gave, and each half of the prompts.
        examine: From a mask to its `CircuitTests`, on the curve's prompts. It refuses once the model's outputs there
            have changed. It holds the model, so a ranking that is loaded or copied has none, and its circuits come
            without tests.
        origin: The model's name and the seeds, as in a `Result`.

    Examples:
        >>> ranking = probes.rank_edges(model, *pairs.arguments, updates=5)
        >>> ranking.circuit(40).size, bool((ranking.strongest(40) <= ranking.strongest(90)).all())
        (40, True)
    """

    graph: Graph
    places: Places
    curve: Result
    held_out: int
    repeated: list[Places]
    examine: Callable[[Edges], CircuitTests] | None
    origin: Origin = field(default_factory=dict)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"examine": None}

    def strongest(self, size: int) -> Edges:
        """The first ``size`` edges, as a mask. Smaller ones lie within larger ones."""
        return self._first(self.places, size)

    def circuit(self, size: int) -> Circuit:
        """Those edges as a `Circuit`, with its tests. An edge's score there falls with its place."""
        values = (self.places + 1.0).rsqrt().masked_fill(~self.graph.exists, torch.nan)
        mask = self.strongest(size)
        scores = Result.exact("1 / sqrt(place)", self.graph.axes, values)
        if tests := self.examine(mask) if self.examine else None:
            warn_if_misleading(tests)
        circuit = Circuit(self.graph, mask, scores, tests, origin=self.origin)
        if not self.repeated:
            return circuit
        stable, overlap = agreement(mask, *(self._first(places, size) for places in self.repeated))
        return replace(circuit, stable=stable, overlap=overlap)

    def save(self, path: str | os.PathLike[str]) -> None:
        """As JSON, which `load` reads."""
        content = {
            "graph": self.graph.to_dict(),
            "places": [places[self.graph.exists].tolist() for places in (self.places, *self.repeated)],
            "curve": self.curve.to_dict(),
            "held_out": self.held_out,
        }
        save(path, "ranking", self.origin, content)

    def _first(self, places: Places, size: int) -> Edges:
        check_count("size", size, least=0)
        return self.graph.exists & (places < min(size, places.numel()))


@probe
def rank_edges(
    model: Model,
    clean_tokens: Integer[Tensor, "episode position"],
    corrupt_tokens: Integer[Tensor, "episode position"],
    answers: Integer[Tensor, "episode ..."],
    graph: Graph | None = None,
    *,
    updates: int = 600,
    objective: str | None = None,
    held_out: int | None = None,
    stability: bool = False,
    metric: str | Function = "logit_diff",
    at: Positions = None,
    method: str = "auto",
    generator: Generator | None = None,
    batch_size: int | None = None,
    attention_mask: Mask = None,
) -> EdgeRanking:
    """Orders all edges so that the first few of them, however many, make a faithful circuit.

    EAP-IG's scores start the order. Each update then draws a size, opens about that many edges' gates, and moves each
    edge by what its gate does for the objective. An edge that carries much of the model's own effect stays early, even
    if the circuit could do without it. Edges that are too faint to learn follow by strength, tilted so that the metric
    stays at the model's. On a CPU with bfloat16, a wide model is searched in that, and tested in float32.

    Args:
        clean_tokens: The prompts, ``[episode, position]``. A few hundred give better circuits than one hundred.
        graph: The edges to consider. By default, those of ``Graph.of(model, length)``.
        updates: The number of gradient steps, up to a million. Most of the time grows in proportion.
        objective: What to bring close to the clean run's: the whole output (``kl``), the ``metric``, or ``both``. By
            default it is ``kl``, or any metric that you give in place of ``logit_diff``.
        held_out: How many of the prompts to keep from the search, for its tests. By default a sixth, up to 64, if there
            are 24 or more.
        stability: Whether to search three more times: with another seed, and on each half of the prompts.
        metric: ``logit_diff``, ``margin``, ``log_prob`` or ``kl``; or a smooth function of ``(logits, answers)`` that
            gives a value for each episode.
        batch_size: Episodes for each update. By default, about 100 tokens' worth, or more for a narrow model.

    Returns:
        An `EdgeRanking`.

    Examples:
        >>> probes.rank_edges(model, *pairs.arguments, updates=5).curve.axes["measure"]
        ['metric', 'kl']
    """
    check_count("updates", updates, least=0, most=_MOST_UPDATES)
    aim = checked_objective(objective, metric, "kl")
    draws = checked_generator(generator)
    task = Contrast(model, clean_tokens, corrupt_tokens, attention_mask, metric, answers, smooth=True, at=at)
    check_differentiable(model)
    edges = checked_graph(task.prompts, graph)
    searched, tested = split(task, held_out, draws)
    tokens = min(_MOST_TOKENS, max(_FEWEST_TOKENS, _NUMBERS_PER_STEP // model.cfg.d_model))

    def search(part: Contrast) -> Places:
        patcher = EdgePatcher(part, edges, method, batch_size, _BYTES_KEPT, tokens, rough=True)
        if not (strengths := edge_strengths(patcher, by_kl=aim == "kl")).any():
            raise ProbeError("Every edge scores 0: give counterfactuals that differ, and a metric that has a slope.")
        return learn_places(patcher, strengths, aim, updates, draws)

    places = search(searched)
    again = repeats(searched, search, draws) if stability else []
    fresh = tested is not searched
    sizes = np.unique(np.geomspace(2, int(edges.exists.sum()), _CURVE_POINTS).round().astype(int)).tolist()
    found = profile(EdgePatcher(tested, edges, method, None), {size: edges.exists & (places < size) for size in sizes})
    curve = _curve(found, task.metric.quantity, sizes, fresh)
    tester = _Tester(tested, edges, method, fresh, found[:2, :2])
    return EdgeRanking(edges, places, curve, curve.episodes if fresh else 0, again, tester)


def _curve(found: Float[Tensor, "3 run episode"], quantity: str, sizes: list[int], fresh: bool) -> Result:
    metric = shares(found[0], quantity, {"edges kept": sizes})
    kl = shares(found[1], QUANTITIES["kl"], {"edges kept": sizes})
    return Result(
        "faithfulness on held-out prompts" if fresh else "faithfulness on the prompts searched",
        {"measure": ["metric", "kl"], "edges kept": sizes},
        torch.stack([metric.values, kl.values]),
        torch.stack([metric.low, kl.low]),
        torch.stack([metric.high, kl.high]),
        metric.episodes,
    )


@dataclass(frozen=True, eq=False)
class _Tester:
    """``ends`` are the metric and the KL divergence with no edges and with all, as they were after the search.

    A patcher holds copies of some weights and not of others, so one that was kept would mix two models after an edit.
    """

    task: Contrast
    graph: Graph
    method: str
    fresh: bool
    ends: Float[Tensor, "2 2 episode"]

    @exact
    def __call__(self, mask: Edges) -> CircuitTests:
        check_model(self.task.prompts.model)
        patcher = EdgePatcher(self.task, self.graph, self.method, None, BYTES_KEPT)
        drift = (profile(patcher, {})[:2] - self.ends).abs()
        if not holds(drift <= 1e-3 * self.ends.abs().amax() + 1e-5):
            raise ProbeError(
                "The model or the prompts have changed since these edges were ranked: undo that, or rank them again. "
                "To test the old edges on the new model, give ranking.strongest(size) to check_circuit."
            )
        return examine(patcher, patcher.checked(mask), Generator().manual_seed(0), self.fresh)
