"""When a label from outside the context wins an ICL episode, is it memory's guess or a neighbour of the right label?"""

from dataclasses import dataclass

import torch.nn.functional as F
from jaxtyping import Bool, Int
from torch import Tensor

from mechicl.model.hooked import HookedModel
from mechicl.model.sampling import sample_episodes
from mechicl.seeds import stream
from mechicl.studies.shared.bands import Band
from mechicl.studies.shared.intervals import Bootstrap, Estimate
from mechicl.studies.shared.reference import Reference, once
from mechicl.studies.shared.scoring import BATCH, in_batches, score_episodes
from mechicl.studies.shared.unembedding import folded_unembedding

SHORTLIST = 10
"""The number of memory's guesses, and of the right label's neighbours, among which the winner is looked for."""
LONGLIST = 100
_CONTEXTS = 8
FEWEST = 16


@dataclass(frozen=True)
class Rivals:
    """Shares of the ``count`` episodes of a band that an outside label wins.

    ``first_guess`` counts memory's first guess alone. A control takes its shortlist from another episode, and a
    ``_long`` share looks in a list of ``LONGLIST``. ``other_labels`` is the share in which the same rival still wins
    when the images get other labels of the band, and ``other_images`` when the labels get other images.
    """

    band: str
    count: int
    first_guess: Estimate
    memory: Estimate
    memory_control: Estimate
    neighbour: Estimate
    neighbour_control: Estimate
    neither: Estimate
    memory_long: Estimate
    neighbour_long: Estimate
    other_labels: Estimate
    other_images: Estimate


def measure_rivals(reference: Reference, band: Band, n: int) -> Rivals | None:
    """None if too few episodes have such a winner."""
    model = reference.model
    seed = reference.seed + 1
    episodes = band.episodes(model, n, seed)
    others = band.episodes(model, n, seed + 1)
    scored = score_episodes(model, episodes)
    winners = scored.answer
    outside = scored.outside
    if outside.sum() < FEWEST:
        return None
    bootstrap = Bootstrap(episodes[outside], reference.layout, "icl", seed)

    def share(found: Bool[Tensor, " n"]) -> Estimate:
        return bootstrap.mean(found[outside])

    def listed(lists: Int[Tensor, "n label"], length: int = SHORTLIST) -> Bool[Tensor, " n"]:
        return (lists[:, :length] == winners[:, None]).any(dim=1)

    guesses = _guesses(reference, n)
    neighbours = _neighbours(model, episodes.answers[:, 0])
    return Rivals(
        band=band.name,
        count=int(outside.sum()),
        first_guess=share(listed(guesses, 1)),
        memory=share(listed(guesses)),
        memory_control=share(listed(guesses.roll(1, dims=0))),
        neighbour=share(listed(neighbours)),
        neighbour_control=share(listed(neighbours.roll(1, dims=0))),
        neither=share(~listed(guesses) & ~listed(neighbours)),
        memory_long=share(listed(guesses, LONGLIST)),
        neighbour_long=share(listed(neighbours, LONGLIST)),
        other_labels=share(score_episodes(model, episodes.relabelled(others.answers)).answer == winners),
        other_images=share(score_episodes(model, others.relabelled(episodes.answers)).answer == winners),
    )


@once
def _guesses(reference: Reference, n: int) -> Int[Tensor, "n label"]:
    """The labels that each query's image gets most, on average, after contexts of training classes."""
    model = reference.model
    seed = reference.seed + 1
    queries = sample_episodes(model, "icl", n, seed=seed).tokens[:, -1]
    rng = stream(seed, "guesses", device=model.cfg.device)

    def guess(images: Int[Tensor, " n"]) -> Int[Tensor, "n label"]:
        tokens = model.sampler.sample("non_bursty", len(images) * _CONTEXTS, rng).tokens
        tokens[:, -1] = images.repeat_interleave(_CONTEXTS)
        logits = model.query_logits(tokens).unflatten(0, (-1, _CONTEXTS)).mean(dim=1)
        return logits.topk(min(LONGLIST, logits.shape[1])).indices

    return in_batches(guess, queries, size=BATCH // _CONTEXTS)


def _neighbours(model: HookedModel, labels: Int[Tensor, " n"]) -> Int[Tensor, "n label"]:
    """The other labels whose output weights have the highest cosine with each label's."""
    weights = F.normalize(folded_unembedding(model)[0])
    nearest = min(LONGLIST + 1, len(weights))
    return in_batches(lambda part: (weights[part] @ weights.T).topk(nearest).indices[:, 1:], labels)
