"""What every patching probe is given: pairs of episodes, a metric, and a direction."""

from collections.abc import Callable, Iterable
from copy import copy
from typing import Any, NamedTuple

from jaxtyping import Bool, Float, Int
from torch import Tensor

from probes.core.averaging import each_batch
from probes.core.checks import Model, ProbeError, check_choice
from probes.core.metrics import Metric
from probes.core.moments import Patched
from probes.core.prompts import Batch, Prompts
from probes.core.result import Axes, Result

Sweep = tuple[Float[Tensor, "*cell episode"], Float[Tensor, " episode"], Float[Tensor, " episode"]]
"""The metric for each cell, for the run patched into, and for the run patched from."""


class Shifts(NamedTuple):
    """``make`` gives ``size`` changes ``[n, position, width]``, from the source's activation less the base's."""

    size: int
    make: Callable[[Float[Tensor, "n position width"]], Iterable[Float[Tensor, "n position width"]]]


class Sides(NamedTuple):
    """One batch of the run patched into, and of the run patched from."""

    base: Int[Tensor, "n position"]
    source: Int[Tensor, "n position"]
    base_metric: Metric
    source_metric: Metric
    denoise: bool

    @property
    def at(self) -> Bool[Tensor, "n position"] | None:
        return self.base_metric.at

    def metrics(self, base_logits: Callable[[], Tensor], source_logits: Callable[[], Tensor]) -> tuple[Metric, Metric]:
        """Both, ready for use. Logits are costly, and only KL asks for them."""
        if self.base_metric.kind != "kl":
            return self.base_metric, self.source_metric
        metric = self.base_metric.against(source_logits() if self.denoise else base_logits())
        return metric, metric


class Contrast:
    def __init__(
        self,
        model: Model,
        clean: Any,
        corrupt: Any,
        mask: Any,
        metric: Any,
        answers: Any,
        corrupt_answers: Any = None,
        direction: str = "denoise",
        smooth: bool = False,
        at: Any = None,
    ) -> None:
        check_choice("direction", direction, ("denoise", "noise"))
        self.prompts = Prompts.paired(model, clean, corrupt, mask)
        self.denoise = direction == "denoise"
        at = self.prompts.measured(at)
        self.metric = self.corrupt_metric = Metric.checked(metric, model, answers, len(self.prompts), smooth, at)
        if corrupt_answers is not None:
            if metric == "kl":
                raise ProbeError("KL divergence reads no answers: leave corrupt_answers out, or use another metric.")
            self.corrupt_metric = Metric.checked(metric, model, corrupt_answers, len(self.prompts), smooth, at)

    def __getitem__(self, rows: Int[Tensor, " n"]) -> "Contrast":
        part, prompts = copy(self), self.prompts
        part.prompts = Prompts.paired(prompts.model, prompts.tokens[rows], prompts.twins[rows], prompts.real[rows])
        part.metric, part.corrupt_metric = self.metric[rows], self.corrupt_metric[rows]
        return part

    def sides(self, batch: Batch) -> Sides:
        clean, corrupt = batch.of(self.prompts.tokens), batch.of(self.prompts.twins)
        metric, corrupt_metric = self.metric.of(batch), self.corrupt_metric.of(batch)
        if self.denoise:
            return Sides(corrupt, clean, corrupt_metric, metric, True)
        return Sides(clean, corrupt, metric, corrupt_metric, False)

    def average(
        self,
        patch: Callable[[Batch, Sides], Sweep],
        axes: Axes,
        normalize: bool,
        batch_size: int | None,
        keep_episodes: bool,
    ) -> Result:
        """As `probes.average`, for a function that patches one batch."""
        gathered = self.gatherer(normalize, keep_episodes)
        for batch in each_batch(self.prompts, "Patching", batch_size):
            gathered.add(*patch(batch, self.sides(batch)))
        return self.metric.bounded(gathered.result(self.metric.quantity, axes))

    def gatherer(self, normalize: bool, keep_episodes: bool) -> Patched:
        return Patched(normalize, self.denoise, self.prompts.order if keep_episodes else None)
