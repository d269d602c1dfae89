"""Intervals that allow for how few characters and labels the episodes rest on."""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from mechicl.seeds import stream
from mechicl.task.episodes import Episodes
from mechicl.task.layout import Layout
from probes import Result, student_interval, wilson_interval

_RESAMPLES = 500


@dataclass(frozen=True)
class Estimate:
    """A mean and its 95% interval.

    Attributes:
        value: The mean.
        low: The interval's lower end.
        high: Its upper end.

    Examples:
        >>> f"{mechicl.Estimate(0.5, 0.44, 0.56)}"
        '0.50 [0.44, 0.56]'
    """

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, result: Result) -> "Estimate":
        """From a probe's result that has no axes left."""
        return cls(result.values.item(), result.low.item(), result.high.item())

    def __format__(self, spec: str) -> str:
        value, low, high = (f"{number:{spec or 'z.2f'}}" for number in (self.value, self.low, self.high))
        return f"{value} [{low}, {high}]"


def mean_of(draws: Float[Tensor, " draw"]) -> Estimate:
    """Of independent draws, with Student's interval."""
    low, high = student_interval(draws)
    return Estimate(draws.mean().item(), low.item(), high.item())


class Bootstrap:
    """The pigeonhole bootstrap (Owen, 2007) of one batch of episodes, with percentile intervals.

    Each kind of unit that episodes share is resampled on its own, and an episode counts as often as the product of the
    draws of all its units. That counts the noise of single episodes more than once, so the intervals err wide.
    """

    def __init__(self, episodes: Episodes, layout: Layout, kind: str, seed: int) -> None:
        rng = stream(seed, "bootstrap")
        # The first row is the sample itself.
        self.weights = torch.ones(1 + _RESAMPLES, len(episodes))
        for shared in _units(episodes, layout, kind):
            names, unit = shared.unique(return_inverse=True)
            # An episode that shows one character twice still counts it once.
            single = (unit == unit[:, :1]).all(dim=1)
            for row in self.weights[1:]:
                draws = torch.randint(len(names), (len(names),), generator=rng).bincount(minlength=len(names))[unit]
                row *= torch.where(single, draws[:, 0], draws.prod(dim=1))

    def mean(self, values: Shaped[Tensor, " episode"]) -> Estimate:
        """Resampling cannot show an outcome that no episode had, so a share's interval also covers Wilson's."""
        found = self.ratio(values, torch.ones_like(values))
        if not ((values == 0) | (values == 1)).all():
            return found
        low, high = wilson_interval(values.cpu().double().mean(), len(values))
        return Estimate(found.value, min(found.low, low.item()), max(found.high, high.item()))

    def ratio(self, above: Shaped[Tensor, " episode"], below: Shaped[Tensor, " episode"]) -> Estimate:
        """Of the two sums. With a mask for ``below``, and ``above`` zero outside it, it is a mean over the mask."""
        sums = [(self.weights @ part.cpu().float()).double() for part in (above, below)]
        ratios = (sums[0] / sums[1])[sums[1] != 0]
        if sums[1][0] == 0:
            raise ZeroDivisionError("the sum to divide by is zero")
        return Estimate(ratios[0].item(), ratios.quantile(0.025).item(), ratios.quantile(0.975).item())

    def auc(self, scores: Float[Tensor, " episode"], chosen: Bool[Tensor, " episode"]) -> Estimate:
        """The area under the ROC curve: how often a ``chosen`` episode has a higher score than another one."""
        levels, level = scores.cpu().unique(return_inverse=True)
        high, low = (
            self.weights.new_zeros(len(self.weights), len(levels)).index_add(1, level, self.weights * group)
            for group in (chosen.cpu(), ~chosen.cpu())
        )
        beaten = low.cumsum(dim=1) - low / 2
        areas = (high * beaten).sum(dim=1) / (high.sum(dim=1) * low.sum(dim=1))
        return Estimate(areas[0].item(), areas.nanquantile(0.025).item(), areas.nanquantile(0.975).item())


def _units(episodes: Episodes, layout: Layout, kind: str) -> list[Int[Tensor, "episode member"]]:
    """What episodes share. For ICL: their two characters, and their pair of labels. For IWL: the query's class.

    For a conflict: its two classes, since the commonest are turns and flips of too few characters to resample.
    """
    classes = episodes.classes.cpu()
    if kind == "iwl":
        return [classes[:, -1:]]
    other = classes.gather(1, (classes != classes[:, -1:]).int().argmax(dim=1, keepdim=True))
    if kind == "conflict":
        return [torch.cat([classes[:, -1:], other], dim=1)]
    low, high = episodes.answers.cpu().sort(dim=1).values.split(1, dim=1)
    return [layout.character_of(torch.cat([classes[:, -1:], other], dim=1)), low * layout.labels + high]
