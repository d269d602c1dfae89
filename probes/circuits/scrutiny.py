"""A circuit's tests, and what they say in words. A learned mask can meet one number without finding the mechanism."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, final

import torch
from jaxtyping import Float
from torch import Generator, Tensor

from probes.circuits.edge_patching import EdgePatcher
from probes.circuits.graph import Edges, top
from probes.core.intervals import wilson_interval
from probes.core.metrics import QUANTITIES
from probes.core.moments import Mean, NoGap, Patched
from probes.core.progress import progress
from probes.core.result import Axes, Result

HALF = 0.5
_QUANTILES = (0.1, 0.5, 0.9)
_OVERSHOOT = 1.2
_WIDEST_SPREAD = 1.5
_WIDEST_GAP = 0.25
_LEAST_KL = 1e-5
"""Less may be rounding."""


@final
@dataclass(frozen=True, eq=False)
class CircuitTests:
    """A circuit's tests. The first three have the axis circuit: the ``circuit``, a ``random`` one of its size, and the
    model with the circuit ``removed``.

    Attributes:
        faithfulness: The metric, scaled so that no edges give 0 and all give 1. It is NaN if those two may not differ.
        kl: The KL divergence from the whole model. Its baseline ``empty`` is that of no edges.
        agreement: How often the likeliest output is the whole model's, with the same baseline.
        spread: The 10%, 50% and 90% quantiles of the faithfulness on single prompts.
        fresh: Whether the search did not see these prompts, or ``None`` if only you can know.

    Examples:
        >>> circuit = probes.find_circuit(model, *pairs.arguments, max_edges=100, trials=0, held_out=4)
        >>> print(circuit.tests.verdict)
        On 4 prompts that the search did not see, ...
    """

    faithfulness: Result
    kl: Result
    agreement: Result
    spread: Result
    fresh: bool | None = None

    @property
    def kl_left(self) -> float:
        """The circuit's KL divergence, as a share of the empty circuit's. It is NaN if that one has none."""
        empty = float(self.kl.baselines["empty"])
        return float(self.kl.values[0]) / empty if empty > _LEAST_KL else math.nan

    @property
    def doubts(self) -> list[str]:
        """A sentence for each test that the circuit fails."""
        kept, random, removed = self.faithfulness.values.tolist()
        low, _, high = self.spread.values.tolist()
        unknown = math.isnan(kept)
        failures = {
            "These prompts are too few, or too like their counterfactuals, to test the metric: give more.": unknown,
            f"It keeps only {kept:z.2f} of the metric.": kept < HALF,
            f"It overshoots the metric, at {kept:.2f}, so it lacks parts that push the other way.": kept > _OVERSHOOT,
            "Its output is further from the model's than that of no circuit at all.": self.kl_left > 1,
            "Its output is nearer to the empty circuit's than to the model's.": HALF < self.kl_left <= 1,
            "It gives another answer than the model's on most prompts.": float(self.agreement.values[0]) < HALF,
            f"Its mean hides single prompts, which range from {low:z.2f} to {high:z.2f}.": high - low > _WIDEST_SPREAD,
            f"The model keeps {removed:.2f} of the metric without it, so there are other paths.": removed > HALF,
            f"A random circuit of its size keeps {random:.2f}.": random > HALF * max(kept, HALF),
        }
        return [text for text, failed in failures.items() if failed]

    @property
    def verdict(self) -> str:
        """The main figures and the doubts, in a few sentences."""
        kept = float(self.faithfulness.values[0])
        faithfulness = "an unknown faithfulness" if math.isnan(kept) else f"a faithfulness of {kept:z.2f}"
        left = "an unknown share" if math.isnan(self.kl_left) else f"{self.kl_left:z.0%}"
        prompts = {True: " that the search did not see", False: " that it was found on, which flatter it", None: ""}
        return (
            f"On {self.kl.episodes:,} prompt{'s' * (self.kl.episodes > 1)}{prompts[self.fresh]}, the circuit has "
            f"{faithfulness}, leaves {left} of the empty circuit's KL divergence, and "
            f"gives the model's answer in {self.agreement.values[0]:.0%}. "
        ) + (" ".join(["Do not take it for the mechanism yet.", *self.doubts]) if self.doubts else "The tests agree.")

    def to_dict(self) -> dict[str, Any]:
        parts = {name: value.to_dict() if isinstance(value, Result) else value for name, value in vars(self).items()}
        return parts | {"doubts": self.doubts, "verdict": self.verdict}


def examine(
    patcher: EdgePatcher, mask: Edges, generator: Generator, fresh: bool | None = None, keep_episodes: bool = False
) -> CircuitTests:
    exists = patcher.graph.exists
    lots = torch.rand(exists.shape, generator=generator, device=generator.device).to(exists.device)
    circuits = {"circuit": mask, "random": top(lots, int(mask.sum()), exists), "removed": exists & ~mask}
    metric, divergence, same = profile(patcher, circuits)
    axes = {"circuit": list(circuits)}
    order = patcher.task.prompts.order if keep_episodes else None

    def raw(quantity: str, values: Float[Tensor, "run episode"]) -> Result:
        mean = Mean(order)
        mean.add(values[2:])
        return mean.result(quantity, axes, empty=values[0].mean())

    divergences = raw("KL divergence", divergence)
    agreement = raw("share with the model's answer", same)
    low, high = wilson_interval(agreement.values, agreement.episodes)
    single = (metric[2] - metric[0]) / (metric[1] - metric[0]).where(metric[1] != metric[0], torch.nan)
    spread = single.nanquantile(single.new_tensor(_QUANTILES))
    return CircuitTests(
        shares(metric, patcher.task.metric.quantity, axes, order),
        replace(divergences, low=divergences.low.clamp(min=0).minimum(divergences.values)),
        replace(agreement, low=low, high=high),
        Result.exact("faithfulness on one prompt", {"quantile": list(_QUANTILES)}, spread, len(single)),
        fresh,
    )


def warn_if_misleading(tests: CircuitTests) -> None:
    """For a circuit that is worse than none, or that does far more for the metric than for the output."""
    kept = float(tests.faithfulness.values[0])
    left = tests.kl_left
    if left > 1.02 or (left > HALF and (kept >= HALF or kept - (1 - left) > _WIDEST_GAP)):
        warnings.warn(f"{tests.verdict} Take more edges, from a search with objective='kl'.", stacklevel=5)


def profile(patcher: EdgePatcher, circuits: Mapping[Any, Edges]) -> Float[Tensor, "3 run episode"]:
    """The metric, the KL divergence and the agreement: with no edges, with all, and with each circuit."""
    reruns = [patcher.rerunner(circuit) for circuit in circuits.values()]
    found = []
    with progress("Testing circuits", len(patcher.batches)) as advance:
        for index in range(len(patcher.batches)):
            runs = patcher.runs(index)
            rows = []
            answer = runs.logits(runs.source_end).argmax(dim=-1)
            # One at a time, since an end may hold the logits of many positions.
            for end in chain([runs.base_end, runs.source_end], (rerun(index, runs) for rerun in reruns)):
                logits = runs.logits(end)
                same = runs.metric.pooled((logits.argmax(dim=-1) == answer).to(logits))
                rows.append(torch.stack([runs.measure(end), runs.against_source(logits), same]))
            found.append(patcher.batches[index].by_episode(torch.stack(rows, dim=1)))
            advance(1)
    return torch.cat(found, dim=2)


def shares(values: Float[Tensor, "run episode"], quantity: str, axes: Axes, order: Tensor | None = None) -> Result:
    """Of the way from no edges to all, for one row of `profile`.

    If those two may not differ, there is no share. A KL divergence does differ, and then only lacks its interval.
    """
    gathered = Patched(True, True, order)
    gathered.add(values[2:], values[0], values[1])
    try:
        return gathered.result(quantity, axes)
    except NoGap:
        means = values.mean(dim=1)
        differs = quantity == QUANTITIES["kl"] and means[0] > _LEAST_KL
        found = 1 - means[2:] / means[0] if differs else means[2:] * torch.nan
        return Result.exact(f"share of the {quantity} recovered", axes, found, values.shape[1])
