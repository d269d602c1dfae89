"""Intervals over tokens or passages, which are drawn independently."""

import torch
from jaxtyping import Shaped
from scipy import stats
from torch import Tensor

import probes
from mechicl.seeds import stream
from mechicl.studies.shared.intervals import Estimate

_RESAMPLES = 1000


def mean(values: Shaped[Tensor, " n"]) -> Estimate:
    """With Student's interval."""
    low, high = probes.student_interval(values.double())
    return Estimate(float(values.mean()), float(low), float(high))


def share(values: Shaped[Tensor, " token"], prompts: int) -> dict[str, float]:
    """Tokens that all agree have no spread, so the interval also covers Wilson's for all their prompts."""
    found = mean(values)
    wilson_low, wilson_high = probes.wilson_interval(values.mean(), prompts * len(values))
    low = min(found.low, float(wilson_low))
    high = max(found.high, float(wilson_high))
    return {"value": found.value, "low": max(low, 0.0), "high": min(high, 1.0)}


def rank_correlation(x: Shaped[Tensor, " n"], y: Shaped[Tensor, " n"], seed: int) -> dict[str, float] | None:
    """Spearman's, with a percentile bootstrap. There is none if either is constant."""
    rows = torch.randint(len(x), (1 + _RESAMPLES, len(x)), generator=stream(seed, "bootstrap"))
    rows[0] = torch.arange(len(x))
    a, b = (torch.from_numpy(stats.rankdata(each[rows].numpy(), axis=1)) - (len(x) + 1) / 2 for each in (x, y))
    found = (a * b).sum(dim=1) / (a.norm(dim=1) * b.norm(dim=1))
    if found[0].isnan():
        return None
    return {"value": float(found[0]), "low": float(found.nanquantile(0.025)), "high": float(found.nanquantile(0.975))}
