"""What every patching probe is given: pairs of episodes, a metric, and a direction."""

from collections.abc import Callable, Iterable
from copy import copy
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from probes.core.averaging import each_batch
from probes.core.checks import Model, ProbeError, check_choice
from probes.core.metrics import Metric
from probes.core.moments import Patched
from probes.core.prompts import Batch, Prompts
from probes.core.result import Axes, Result
from probes.core.sites import Cell
from probes.core.task_layout import moved

Sweep = tuple[Float[Tensor, "*cell episode"], Float[Tensor, " episode"], Float[Tensor, " episode"]]
"""The metric for each cell, for the run patched into, and for the run patched from."""


class Shifts(NamedTuple):
    """``make`` gives ``size`` changes ``[n, position, width]``, from the source's activation less the base's."""

    size: int
    make: Callable[[Float[Tensor, "n position width"]], Iterable[Float[Tensor, "n position width"]]]


class Patches(NamedTuple):
    """Each cell patches within one of the ``masks``, if there are any. ``means`` stand in for the source's heads."""

    site: str
    cells: list[Cell]
    masks: list[Bool[Tensor, "n position"]] | None = None
    means: Float[Tensor, "layer head d_head"] | None = None


class Sides(NamedTuple):
    """One batch of the run patched into, and of the run patched from.

    Where a task's two prompts lie differently, ``partners`` gives the source's position for each of the base's, or -1.
    With ``base_moves``, it gives the base's for each of the source's. The metrics go by the run that does not move.
    """

    base: Int[Tensor, "n position"]
    source: Int[Tensor, "n position"]
    base_metric: Metric
    source_metric: Metric
    denoise: bool
    partners: Int[Tensor, "n position"] | None = None
    base_moves: bool = False

    @property
    def at(self) -> Bool[Tensor, "n position"] | None:
        return self.base_metric.at

    @property
    def base_at(self) -> Bool[Tensor, "n position"] | None:
        """Where the base's own tokens are measured."""
        return self._partners_at() if self.base_moves else self.at

    @property
    def source_at(self) -> Bool[Tensor, "n position"] | None:
        return self.at if self.base_moves else self._partners_at()

    def _partners_at(self) -> Bool[Tensor, "n position"] | None:
        if self.at is None or self.partners is None:
            return self.at
        at = torch.zeros_like(self.at)
        at[self.at.nonzero()[:, 0], self.partners[self.at]] = True
        return at

    def lined_up(self, base: dict[str, Tensor], source: dict[str, Tensor]) -> tuple[dict[str, Tensor], ...]:
        """Both runs' activations ``[position, n, ...]`` lined up. A position without a partner does not differ."""
        if (partners := self.partners) is None:
            return base, source
        moving, staying = (base, source) if self.base_moves else (source, base)
        lined = {
            name: moved(x.transpose(0, 1), partners, staying[name].transpose(0, 1)).transpose(0, 1).contiguous()
            for name, x in moving.items()
            if name != "pattern"
        }
        return (lined, source) if self.base_moves else (base, lined)

    def from_clean(self, mask: Bool[Tensor, "n position"]) -> Bool[Tensor, "n position"]:
        """The base's positions that stand for these of the clean prompts."""
        return moved(mask, self.partners, False) if self.denoise and self.partners is not None else mask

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
        self.metric = self.corrupt_metric = Metric.over(self.prompts, metric, answers, at, smooth)
        if corrupt_answers is not None:
            if metric == "kl":
                raise ProbeError("KL divergence reads no answers: leave corrupt_answers out, or use another metric.")
            self.corrupt_metric = Metric.over(self.prompts, metric, corrupt_answers, at, smooth)

    def __getitem__(self, rows: Int[Tensor, " n"]) -> "Contrast":
        part = copy(self)
        part.prompts = self.prompts.part(rows)
        part.metric = self.metric[rows]
        part.corrupt_metric = self.corrupt_metric[rows]
        return part

    def positions(self, chosen: Any, name: str = "positions") -> Bool[Tensor, "episode position"]:
        """Of the clean prompts, to be patched."""
        where = self.prompts.positions(chosen, name)
        if self.prompts.layout:
            self.prompts.layout.require_partners(where)
        return where

    def sides(self, batch: Batch, along_clean: bool = False) -> Sides:
        """With ``along_clean``, the counterfactual's activations are moved to the clean prompt's positions."""
        metric = self.metric.of(batch)
        corrupt_metric = self.corrupt_metric.of(batch)
        partners = None
        if layout := self.prompts.layout:
            along_corrupt = self.denoise and not along_clean
            partners = batch.of(layout.partners[:, int(along_corrupt)])
            if (partners == torch.arange(partners.shape[1], device=partners.device)).all():
                partners = None
            elif along_corrupt:
                metric = corrupt_metric = metric.moved(partners)
        if self.denoise:
            return Sides(batch.twins, batch.tokens, corrupt_metric, metric, True, partners, along_clean)
        return Sides(batch.tokens, batch.twins, metric, corrupt_metric, False, partners)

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
            gathered.add(*map(batch.by_episode, patch(batch, self.sides(batch))))
        return self.metric.bounded(gathered.result(self.metric.quantity, axes))

    def gatherer(self, normalize: bool, keep_episodes: bool) -> Patched:
        return Patched(normalize, self.denoise, self.prompts.order if keep_episodes else None)
