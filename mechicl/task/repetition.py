"""Episodes whose repetition is set exactly, whatever the skew.

Independent draws from a Zipf law repeat the common classes by chance, so skew and repetition rise together. Redrawing
the repeats would show those classes less often. Instead, lay the classes round a circle, each on an arc as long as its
probability, and pick points that are further apart than the longest arc. The points fall on different classes, and as
the whole set is turned at random, each point alone still follows the law exactly.
"""

import torch
from jaxtyping import Int
from torch import Generator, Tensor

from mechicl.seeds import large_integers


def slot_pattern(supports: int, pairs: int) -> list[int]:
    """Which class each slot shows, with the query last: its own and a second ``supports`` times, the others once."""
    return [0] * supports + [1] * supports + list(range(2, 2 + pairs - 2 * supports)) + [0]


def spaced_points(
    n: int, points: int, gap: int, circle: int, rng: Generator, device: torch.device
) -> Int[Tensor, "n p"]:
    """Points below ``circle`` in random order, each uniform, and no two of a row nearer than ``gap`` either way."""
    slack = large_integers(circle - points * gap, (n, points), rng, device).sort(dim=1).values
    turn = large_integers(circle, (n, 1), rng, device)
    order = torch.rand(n, points, generator=rng, device=device).argsort(dim=1)
    return ((slack + gap * torch.arange(points, device=device) + turn) % circle).gather(1, order)
