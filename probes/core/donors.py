"""Drawing donors for causal scrubbing, and handing their activations over."""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Int
from torch import Generator, Tensor

from probes.core.prompts import Batch
from probes.core.replacing import Point, Units

Cells = Int[Tensor, "episode position"]
"""For each token, the token that gives it its activation, as ``episode * width + position``; or -1 to keep its own."""


def draw_donors(
    groups: Int[Tensor, " member"], episodes: Int[Tensor, " member"], generator: Generator
) -> Int[Tensor, " member"]:
    """For each member, one drawn evenly from those of its group in other episodes; or -1 if there is none."""
    groups, sizes = groups.unique(return_inverse=True, return_counts=True)[1:]
    places = groups * (int(episodes.max()) + 1) + episodes
    ranked, order = places.sort(stable=True)
    own_start = torch.searchsorted(ranked, places)
    own_size = torch.searchsorted(ranked, places, right=True) - own_start
    choices = sizes[groups] - own_size
    lots = torch.rand(len(groups), generator=generator, device=generator.device, dtype=torch.float32).cpu()
    drawn = (sizes.cumsum(dim=0) - sizes)[groups] + (lots.double() * choices).long()
    drawn = torch.where(drawn < own_start, drawn, drawn + own_size)
    return order[drawn.clamp(max=len(order) - 1)].where(choices > 0, -1)


class Gift(NamedTuple):
    """Some units of one point, and where each token's come from."""

    units: list[int]
    donors: Cells


class Exchange:
    """One run's swaps. Every batch must `offer` its activation at a point before any can `take` one there."""

    def __init__(self, gifts: dict[Point, list[Gift]]) -> None:
        self.points = list(gifts)
        self._gifts = gifts
        self._offered: dict[Point, list[Tensor]] = {}

    def offer(self, point: Point, batch: Batch, activation: Units) -> None:
        gifts = self._gifts[point]
        if point not in self._offered:
            width = activation.shape[-1]
            self._offered[point] = [activation.new_zeros(*gift.donors.shape, len(gift.units), width) for gift in gifts]
        for gift, offered in zip(gifts, self._offered[point], strict=True):
            offered[batch.rows] = batch.widen(activation[:, :, gift.units], 1)

    def take(self, point: Point, batch: Batch, activation: Units) -> Units:
        activation = activation.clone()
        for gift, offered in zip(self._gifts[point], self._offered[point], strict=True):
            donors = batch.of(gift.donors)
            given: Bool[Tensor, "n position 1 1"] = (donors >= 0)[..., None, None]
            activation[:, :, gift.units] = offered.flatten(0, 1)[donors].where(given, activation[:, :, gift.units])
        return activation

    def forget(self, point: Point) -> None:
        self._offered.pop(point, None)
