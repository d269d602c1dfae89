"""Intervals over tokens, which are drawn independently."""

import torch
from jaxtyping import Shaped
from scipy import stats
from torch import Tensor

import probes
from mechicl.seeds import stream
from mechicl.studies.shared.intervals import Estimate, mean_of

_RESAMPLES = 1000


def share(values: Shaped[Tensor, " token"], prompts: int) -> Estimate:
    """Tokens that all agree have no spread, so the interval also covers Wilson's for all their prompts."""
    found = mean_of(values)
    wilson_low, wilson_high = probes.wilson_interval(values.mean(), prompts * len(values))
    low = min(found.low, float(wilson_low))
    high = max(found.high, float(wilson_high))
    return Estimate(found.value, max(low, 0.0), min(high, 1.0))


def rank_correlation(x: Shaped[Tensor, " n"], y: Shaped[Tensor, " n"], seed: int) -> Estimate | None:
    """Spearman's, with a percentile bootstrap. There is none if either is constant."""
    rows = torch.randint(len(x), (1 + _RESAMPLES, len(x)), generator=stream(seed, "bootstrap"))
    rows[0] = torch.arange(len(x))
    a, b = (torch.from_numpy(stats.rankdata(each[rows].numpy(), axis=1)) - (len(x) + 1) / 2 for each in (x, y))
    found = (a * b).sum(dim=1) / (a.norm(dim=1) * b.norm(dim=1))
    if found[0].isnan():
        return None
    return Estimate(float(found[0]), float(found.nanquantile(0.025)), float(found.nanquantile(0.975)))
