"""Measuring the failure and testing its explanations, band by band."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from mechicl.analysis.intervals import Bootstrap, Estimate
from mechicl.analysis.scoring import score
from mechicl.episodes.batch import Episodes
from mechicl.failure.interventions import HYPOTHESES, Trial
from mechicl.failure.subject import BATCH, Band, Subject
from mechicl.failure.winners import likeness, votes, with_own_images
from mechicl.model.hooked import HookedModel
from mechicl.progress import progress

LEAST_ICL = 0.6
"""Two-choice accuracy below which there is no in-context answer to select."""
LEAST_GAP = 0.1
"""The gap between the two scorings from which a band is said to fail."""
_LEAST_WINNERS = 10


@dataclass(frozen=True)
class Effect:
    """The rise in full-output accuracy as a share of the gap between the two scorings, and its excess over control."""

    removed: Estimate
    control: Estimate
    net: Estimate


@dataclass(frozen=True)
class Winners:
    """Over the episodes whose answer is a trained label from outside the context, if there are ten.

    ``margin`` is its logit less the
    right label's, and ``ranks`` are the quartiles of its frequency rank."""

    episodes: int
    ranks: list[int]
    likeness: dict[str, Estimate]
    shuffled_likeness: dict[str, Estimate]
    margin: dict[str, Estimate]


@dataclass(frozen=True)
class Finding:
    """``right_label`` splits the right label's logit, and ``own_class`` the same when the images are of its class.
    ``effects`` is empty where there is no failure to explain."""

    band: str
    two_choice: Estimate
    full: Estimate
    outside: Estimate
    gap: Estimate
    right_label: dict[str, Estimate]
    own_class: dict[str, Estimate]
    winners: Winners | None
    effects: dict[str, Effect]


@dataclass(frozen=True)
class Explanation:
    """``anchor`` names the band of middle rank, which the others are compared with. The last finding is for the
    labels that training never showed."""

    induction_heads: list[str]
    anchor: str
    findings: list[Finding]


def has_icl(two_choice: Estimate) -> bool:
    return two_choice.value >= LEAST_ICL and two_choice.low > 0.5


def fails(two_choice: Estimate, gap: Estimate) -> bool:
    return has_icl(two_choice) and gap.value >= LEAST_GAP and gap.low > 0


@torch.no_grad()
def explain_failure(model: HookedModel, episodes: int = 512, seed: int = 0) -> Explanation:
    """Measures the selection failure in each band of label rank, and tests the rival explanations where it occurs.

    Heads are found on the episodes of ``seed``, and every figure comes from those of ``seed + 1``.
    """
    subject = Subject(model, seed)
    findings: list[Finding] = []
    with progress("Testing the explanations", len(subject.bands)) as advance:
        for band in subject.bands:
            findings.append(study_band(subject, band, episodes))
            advance(1)
        # Training pushes down the labels that it never shows, so failing on those alone is nothing to explain.
        findings.append(study_band(subject, subject.unseen, episodes, any(finding.effects for finding in findings)))
    return Explanation(subject.induction_heads, subject.anchor.name, findings)


def _gathered(parts: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    joined = defaultdict(list)
    for part in parts:
        for key, value in part.items():
            joined[key].append(value.float())
    return {key: torch.cat(values) for key, values in joined.items()}


def study_band(subject: Subject, band: Band, n: int, intervene: bool = True) -> Finding:
    seed = subject.seed + 1
    batch = subject.episodes(band, n, seed)
    seen, resampled = (
        _gathered([_observe(subject, part) for part in batch.split(BATCH)]),
        Bootstrap(batch, subject.layout, "icl", seed),
    )

    def means(prefix: str, where: Tensor) -> dict[str, Estimate]:
        chosen = {key.removeprefix(prefix): value for key, value in seen.items() if key.startswith(prefix)}
        return {key: resampled.ratio(value * where, where) for key, value in chosen.items()}

    shortfall, lost, everywhere = seen["two_choice"] - seen["full"], seen["lost"], torch.ones_like(seen["lost"])
    two_choice, full, outside, gap = map(resampled.mean, (seen["two_choice"], seen["full"], seen["outside"], shortfall))
    winners, effects = None, {}
    if lost.sum() >= _LEAST_WINNERS:
        ranks = seen["rank"][lost > 0].cpu().quantile(torch.tensor([0.25, 0.5, 0.75])).round().int().tolist()
        winners = Winners(
            int(lost.sum()), ranks, means("like/", lost), means("shuffled/", lost), means("margin/", lost)
        )
    if intervene and fails(two_choice, gap):
        anchor, twin = subject.episodes(subject.anchor, n, seed), subject.episodes(band, n, seed, "twin")
        strangers = batch.tokens[:, -1].roll(1)
        parts = zip(*(whole.split(BATCH) for whole in (batch, anchor, twin, strangers)), strict=True)
        right = _gathered([_intervene(Trial(subject, *part)) for part in parts])
        for test in HYPOTHESES:
            treated, control = right[test.name], right[f"{test.name}/control"]
            rises = treated - seen["full"], control - seen["full"], treated - control
            effects[test.name] = Effect(*(resampled.ratio(rise, shortfall) for rise in rises))
    return Finding(
        band.name,
        two_choice,
        full,
        outside,
        gap,
        means("right/", everywhere),
        means("own/", everywhere),
        winners,
        effects,
    )


def _observe(subject: Subject, episodes: Episodes) -> dict[str, Tensor]:
    logits, right = subject.model.query_logits(episodes.tokens), episodes.labels[:, -1:]
    scores, top, trained = score(logits, episodes), logits.argmax(dim=1), subject.layout.trained_labels
    groups = {
        "right": votes(subject, episodes.tokens, right),
        "own": votes(subject, with_own_images(subject, episodes), right),
        "margin": votes(subject, episodes.tokens, torch.cat([top[:, None], right], dim=1)),
        "like": likeness(subject, episodes, top),
        "shuffled": likeness(subject, episodes, top.index_put((scores.outside,), top[scores.outside].roll(1))),
    }
    nested = {f"{group}/{key}": value for group, values in groups.items() for key, value in values.items()}
    return vars(scores) | {"lost": scores.outside & (top < trained), "rank": trained - top} | nested


def _intervene(trial: Trial) -> dict[str, Tensor]:
    return {
        test.name + suffix: score(test.run(trial, control), trial.episodes).full
        for test in HYPOTHESES
        for suffix, control in (("", False), ("/control", True))
    }
