"""Running every intervention on one band, each beside the flat bonus that costs as much IWL."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from mechicl.model.sampling import sample_episodes
from mechicl.seeds import stream
from mechicl.studies.failure.interventions import BandWeights, Trial, hypotheses_for
from mechicl.studies.repair.rewrite import is_right
from mechicl.studies.shared.bands import BATCH, Band, Values, gathered
from mechicl.studies.shared.bonus import Logits, bonus_that_costs, tolerance, with_bonus
from mechicl.studies.shared.intervals import Bootstrap, Estimate
from mechicl.studies.shared.reference import Reference
from mechicl.task.episodes import Episodes, interleave
from mechicl.task.evaluations import score

_LEAST_IWL_EPISODES = 128
LEAST_COST = 0.02
"""The IWL that a bonus may always cost. One that loses no episode at all would shrink to nothing as they grow many."""


@dataclass(frozen=True)
class Effect:
    """``removed`` is the rise in full-output accuracy, as a share of the gap between the two scorings.

    ``control`` is the same for a flat ``bonus``, the largest that costs no more IWL than ``iwl_cost`` or 0.02,
    and ``net`` is the difference. ``order`` is the rise in two-choice accuracy, which no flat bonus can change, and
    ``lead`` is the rise in the right label's margin over the best label outside the context, in logits.
    """

    removed: Estimate
    control: Estimate
    net: Estimate
    order: Estimate
    lead: Estimate
    iwl_cost: float
    bonus: float


def recall_episodes(reference: Reference, band: Band, n: int, seed: int) -> Episodes:
    """IWL on the ten commonest classes. Every other context shows the band's classes, so that a change to the band's
    labels can cost something."""
    model, layout = reference.model, reference.layout
    usual = sample_episodes(model, "iwl", n, seed=seed, class_ranks=(1, min(10, layout.trained)))
    rng = stream(seed, "recall", band.ranks, device=model.cfg.device)
    labels = torch.randint(band.labels.start, band.labels.stop, usual.labels.shape, generator=rng, device=rng.device)
    classes = labels // layout.labels_per_class
    swapped = classes != usual.classes[:, -1:]
    swapped[::2] = swapped[:, -1] = False
    images = torch.where(swapped, model.sampler.images(classes, rng), usual.tokens[:, ::2])
    classes, labels = classes.where(swapped, usual.classes), labels.where(swapped, usual.labels)
    return Episodes(interleave(images, labels), classes, labels)


def effects(reference: Reference, band: Band, batch: Episodes, resampled: Bootstrap) -> dict[str, Effect]:
    """``batch`` has the band's ICL episodes."""
    edited, tests, seed = BandWeights(reference, band), hypotheses_for(reference.model), reference.seed + 1
    synonyms, rng = reference.layout.labels_per_class, stream(seed, "stand-ins")

    def trial_of(part: Episodes) -> Trial:
        offsets = torch.randint(len(reference.band.labels), (len(part), 1), generator=rng)
        return Trial(edited, part.tokens, offsets.to(part.tokens.device))

    def recall(part: Episodes) -> Values:
        trial = trial_of(part)
        found: Values = {test.name: is_right(test.run(trial), part, synonyms) for test in tests}
        return found | {"before": is_right(trial.logits, part, synonyms), "tolerance": tolerance(trial.logits, part)}

    recalled = recall_episodes(reference, band, max(_LEAST_IWL_EPISODES, len(batch) // 2), seed)
    iwl = gathered(map(recall, recalled.split(BATCH)))
    lost: dict[str, int] = {test.name: int((iwl["before"] - iwl[test.name]).sum()) for test in tests}
    tolerances, least = iwl["tolerance"][iwl["before"] > 0], round(LEAST_COST * len(recalled))
    bonuses = {name: bonus_that_costs(tolerances, max(count, least)) for name, count in lost.items()}

    def select(part: Episodes) -> dict[str, Tensor]:
        trial = trial_of(part)
        before, margin = score(trial.logits, part), _margin(trial.logits, part)
        found: Values = {"full": before.full, "two_choice": before.two_choice}
        helped = {b: score(with_bonus(trial.logits, part.tokens, b), part).full for b in set(bonuses.values())}
        for test in tests:
            after = score(logits := test.run(trial), part)
            found[f"{test.name}/margin"] = _margin(logits, part) - margin
            found |= {test.name: after.full, f"{test.name}/order": after.two_choice}
            found[f"{test.name}/control"] = helped[bonuses[test.name]]
        return found

    icl, found = gathered(map(select, batch.split(BATCH))), {}
    for name, bonus in bonuses.items():
        treated, control = icl[name], icl[f"{name}/control"]
        rises = treated - icl["full"], control - icl["full"], treated - control
        removed, by_bonus, net = (resampled.ratio(rise, icl["two_choice"] - icl["full"]) for rise in rises)
        order = resampled.ratio(icl[f"{name}/order"] - icl["two_choice"], torch.ones_like(treated))
        margin = resampled.ratio(icl[f"{name}/margin"], torch.ones_like(treated))
        found[name] = Effect(removed, by_bonus, net, order, margin, lost[name] / len(recalled), bonus)
    return found


def _margin(logits: Logits, episodes: Episodes) -> Float[Tensor, " n"]:
    return logits.gather(1, episodes.answers)[:, 0] - logits.scatter(1, episodes.answers, -torch.inf).amax(dim=1)
