"""95% intervals over independent draws."""

import math

import torch
from jaxtyping import Float
from scipy.special import stdtrit
from torch import Tensor

Interval = tuple[Float[Tensor, "*cell"], Float[Tensor, "*cell"]]
"""The lower ends and the upper ones."""


def wilson_interval(share: Float[Tensor, "*cell"], count: Tensor | int) -> Interval:
    """Wilson's 95% interval of a share, which stays wide where every trial came out alike.

    Args:
        share: The share of trials that succeeded.
        count: The number of trials.

    Returns:
        The lower ends and the upper ones.

    Examples:
        >>> probes.wilson_interval(torch.tensor(1.0), 10)
        (tensor(0.7225), tensor(1.))
    """
    weight = 1.96**2 / count
    centre = (share + weight / 2) / (1 + weight)
    margin = (weight * share * (1 - share) + weight**2 / 4).clamp(min=0).sqrt() / (1 + weight)
    return (centre - margin).clamp(min=0).minimum(share), (centre + margin).clamp(max=1).maximum(share)


def student_interval(values: Float[Tensor, "*cell draw"]) -> Interval:
    """Student's 95% interval of a mean. With one draw it is NaN.

    Args:
        values: Independent draws, along the last axis.

    Returns:
        The lower ends and the upper ones.

    Examples:
        >>> probes.student_interval(torch.tensor([1.0, 2.0, 3.0]))
        (tensor(-0.4841), tensor(4.4841))
    """
    mean = values.mean(dim=-1)
    margin = student_margin(torch.square(values - mean[..., None]).sum(dim=-1), values.shape[-1])
    return mean - margin, mean + margin


def student_margin(squares: Float[Tensor, "*cell"], count: int) -> Float[Tensor, "*cell"]:
    """Half of that interval's width, from the sum of the squared deviations."""
    factor = float(stdtrit(count - 1, 0.975)) / math.sqrt(count * (count - 1)) if count > 1 else math.nan
    return factor * squares.clamp(min=0).sqrt()
