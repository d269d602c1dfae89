"""Sharing out a change in a sum of products among its factors."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


def shapley_values(
    function: Callable[[Mapping[Any, Tensor]], Tensor],
    start: Mapping[Any, Tensor],
    end: Mapping[Any, Tensor],
    divisors: Collection[Any] = (),
) -> dict[Any, Tensor]:
    """Each factor's Shapley value in ``function(end) - function(start)``. They add up to that difference.

    The function must be linear in each factor by itself, or in its reciprocal. A factor's Shapley value is then the
    mean effect of changing it alone, along the straight path between the two ends, which Gauss's rule gives exactly.

    Args:
        function: From the factors by name to a tensor, such as a product of some plus the others.
        start: The factors at one end.
        end: The same factors at the other.
        divisors: The names of those that the function divides by.

    Returns:
        The values by name.

    Examples:
        >>> start, end = ({"a": torch.tensor(a), "b": torch.tensor(b)} for a, b in ((1.0, 1.0), (3.0, 2.0)))
        >>> probes.shapley_values(lambda f: f["a"] * f["b"], start, end)
        {'a': tensor(3.), 'b': tensor(2.)}
    """

    def linear(factors: Mapping[Any, Tensor]) -> dict[Any, Tensor]:
        return {name: factors[name].cpu().double() ** (-1 if name in divisors else 1) for name in start}

    first = linear(start)
    last = linear(end)
    parts = dict.fromkeys(start, torch.zeros(()))
    for node, weight in zip(*np.polynomial.legendre.leggauss(len(start) // 2 + 1), strict=True):
        point = {name: first[name].lerp(last[name], float(node + 1) / 2) for name in start}
        for name in start:
            before, after = (function(linear(point | {name: side[name]})) for side in (first, last))
            parts[name] = parts[name] + float(weight) / 2 * (after - before)
    return {name: part.to(start[name]) for name, part in parts.items()}
