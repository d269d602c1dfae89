"""Running every intervention on one band, each beside the flat bonus that costs as much IWL."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Int
from torch import Tensor

from mechicl.model.sampling import sample_episodes
from mechicl.seeds import stream
from mechicl.studies.failure.interventions import BandWeights, Trial, hypotheses_for
from mechicl.studies.shared.bands import Band
from mechicl.studies.shared.bonus import bonus_that_costs, tolerance, with_bonus
from mechicl.studies.shared.intervals import Bootstrap, Estimate
from mechicl.studies.shared.reference import Reference
from mechicl.studies.shared.scoring import Logits, score_variants
from mechicl.task.episodes import Episodes, interleave

_LEAST_IWL_EPISODES = 128
LEAST_COST = 0.02
"""The IWL that a bonus may always cost. One that loses no episode at all would shrink to nothing as they grow many."""


@dataclass(frozen=True)
class Effect:
    """``removed`` is the rise in full-output accuracy, as a share of the gap between the two scorings.

    ``control`` is the same for a flat ``bonus``, the largest that costs no more IWL than ``iwl_cost`` or 0.02,
    and ``net`` is the difference. ``order`` is the rise in two-choice accuracy, which no flat bonus can change, and
    ``margin`` is the rise in the right label's margin over the best label outside the context, in logits.
    """

    removed: Estimate
    control: Estimate
    net: Estimate
    order: Estimate
    margin: Estimate
    iwl_cost: float
    bonus: float


def recall_episodes(reference: Reference, band: Band, n: int, seed: int) -> Episodes:
    """IWL on the ten commonest classes. Every other context shows the band's classes, so that a change to the band's
    labels can cost something."""
    model = reference.model
    layout = reference.layout
    usual = sample_episodes(model, "iwl", n, seed=seed, class_ranks=(1, min(10, layout.trained)))
    rng = stream(seed, "recall", band.ranks, device=model.cfg.device)
    labels = torch.randint(band.labels.start, band.labels.stop, usual.labels.shape, generator=rng, device=rng.device)
    classes = labels // layout.labels_per_class
    swapped = classes != usual.classes[:, -1:]
    swapped[::2] = swapped[:, -1] = False
    images = torch.where(swapped, model.sampler.images(classes, rng), usual.tokens[:, ::2])
    classes = classes.where(swapped, usual.classes)
    labels = labels.where(swapped, usual.labels)
    return Episodes(interleave(images, labels), classes, labels)


def effects(reference: Reference, band: Band, batch: Episodes, resampled: Bootstrap) -> dict[str, Effect]:
    """``batch`` has the band's ICL episodes."""
    edited = BandWeights(reference, band)
    tests = hypotheses_for(reference.model)
    seed = reference.seed + 1
    rng = stream(seed, "stand-ins")

    def variants(tokens: Int[Tensor, "n position"], bonuses: Iterable[float] = ()) -> Iterator[Logits]:
        """The intact logits, those under each test, and those under each bonus."""
        offsets = torch.randint(len(reference.band.labels), (len(tokens), 1), generator=rng)
        trial = Trial(edited, tokens, offsets.to(tokens.device))
        yield trial.logits
        yield from (test.run(trial) for test in tests)
        yield from (with_bonus(trial.logits, tokens, bonus) for bonus in bonuses)

    iwl = recall_episodes(reference, band, max(_LEAST_IWL_EPISODES, len(batch) // 2), seed)
    intact, *treated = score_variants(variants, iwl)
    synonyms = reference.layout.labels_per_class
    recalled = intact.recalled(synonyms)
    losses = [int((recalled - each.recalled(synonyms)).sum()) for each in treated]
    tolerances = tolerance(intact)[recalled > 0]
    bonuses = [bonus_that_costs(tolerances, max(lost, round(LEAST_COST * len(iwl)))) for lost in losses]

    distinct = sorted(set(bonuses))
    before, *after = score_variants(partial(variants, bonuses=distinct), batch)
    controls = dict(zip(distinct, after[len(tests) :], strict=True))
    gap = before.two_choice - before.full
    every = torch.ones_like(gap)
    return {
        test.name: Effect(
            removed=resampled.ratio(scored.full - before.full, gap),
            control=resampled.ratio(controls[bonus].full - before.full, gap),
            net=resampled.ratio(scored.full - controls[bonus].full, gap),
            order=resampled.ratio(scored.two_choice - before.two_choice, every),
            margin=resampled.ratio(scored.margin - before.margin, every),
            iwl_cost=lost / len(iwl),
            bonus=bonus,
        )
        for test, scored, lost, bonus in zip(tests, after[: len(tests)], losses, bonuses, strict=True)
    }
