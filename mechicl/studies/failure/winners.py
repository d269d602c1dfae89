"""Where a winner from outside the context comes from: the episode's images, or its labels."""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from mechicl.studies.shared.intervals import Bootstrap, Estimate
from mechicl.studies.shared.reference import Reference
from mechicl.studies.shared.scoring import in_batches
from mechicl.task.episodes import Episodes

_NEAR_THE_TOP = 10
KEPT = "labels", "images", "neither"


@dataclass(frozen=True)
class Winners:
    """Over the ``episodes`` that a label from outside the context wins.

    ``ranks`` are the quartiles of its frequency rank. ``stays`` is how often it is still among the ten best labels
    outside the context when the episode keeps only its ``labels``, only its ``images``, or ``neither``.
    """

    episodes: int
    ranks: list[int]
    stays: dict[str, Estimate]


def find_winners(
    reference: Reference, batch: Episodes, answers: Int[Tensor, " n"], lost: Bool[Tensor, " n"], resampled: Bootstrap
) -> Winners:
    """What an episode does not keep, it takes from the one before it."""
    before = batch[torch.arange(len(batch), device=answers.device).roll(1)]
    changed = before.relabelled(batch.answers), batch.relabelled(before.answers), before

    @torch.no_grad()
    def near_the_top(episodes: Episodes, winners: Int[Tensor, " n"]) -> Bool[Tensor, " n"]:
        logits = reference.model.query_logits(episodes.tokens)
        own = logits.gather(1, winners[:, None])
        return (logits.scatter(1, episodes.labels, -torch.inf) > own).sum(dim=1) < _NEAR_THE_TOP

    stays = {}
    for kept, episodes in zip(KEPT, changed, strict=True):
        stayed = lost.masked_scatter(lost, in_batches(near_the_top, episodes[lost], answers[lost]))
        stays[kept] = resampled.ratio(stayed, lost)
    ranks = reference.layout.ranks()[answers[lost].cpu()].float()
    quartiles = ranks.quantile(torch.tensor([0.25, 0.5, 0.75]))
    return Winners(int(lost.sum()), quartiles.round().int().tolist(), stays)
