"""Measuring the failure in one band, and testing its explanations there."""

from dataclasses import dataclass, field, replace
from functools import partial

from mechicl.studies.failure.factors import Pass, factors, shortfall
from mechicl.studies.failure.interventions import Effect, effects
from mechicl.studies.failure.names import Cause
from mechicl.studies.failure.winners import Winners, find_winners
from mechicl.studies.shared.bands import Band
from mechicl.studies.shared.intervals import Bootstrap, Estimate
from mechicl.studies.shared.reference import Reference, once
from mechicl.studies.shared.scoring import Values, in_batches
from mechicl.studies.shared.unembedding import folded_unembedding
from mechicl.task.episodes import Episodes
from mechicl.task.evaluations import score

LEAST_ICL = 0.6
"""Two-choice accuracy that some band must reach, for the model to have an in-context answer to select."""
LEAST_GAP = 0.1
"""The gap between the two scorings from which a band is said to fail."""
LEAST_EPISODES = 32
"""With fewer, an accuracy of ``LEAST_ICL`` could be that of a model whose true accuracy is 0.75 or more."""

_LEAST_CASES = 10
"""Episodes that must show a thing before it is studied. Resampling fewer gives intervals that are far too narrow."""


@dataclass(frozen=True)
class Finding:
    """`Explanation` says what these are. The last three are filled in only where the band fails."""

    band: str
    two_choice: Estimate
    full: Estimate
    outside: Estimate
    gap: Estimate
    factors: dict[str, Estimate]
    shortfall: dict[str, Estimate]
    effects: dict[str, Effect] = field(default_factory=dict)
    foresight: dict[str, Estimate] = field(default_factory=dict)
    winners: Winners | None = None


def has_icl(two_choice: Estimate) -> bool:
    return two_choice.value >= LEAST_ICL and two_choice.low > 0.5


def fails(finding: Finding, episodes: int) -> bool:
    gap = finding.gap
    return episodes >= LEAST_EPISODES and gap.value >= max(LEAST_GAP, _LEAST_CASES / episodes) and gap.low > 0


def measure_band(reference: Reference, band: Band, n: int) -> Finding:
    _, seen, resampled = _observed(reference, band, n)
    _, usual, _ = _observed(reference, reference.band, n)
    scores = {name: hits.float() for name, hits in seen["scores"].items()}
    lost = shortfall(seen["factors"], usual["factors"])
    return Finding(
        band=band.name,
        two_choice=resampled.mean(scores["two_choice"]),
        full=resampled.mean(scores["full"]),
        outside=resampled.mean(scores["outside"]),
        gap=resampled.mean(scores["two_choice"] - scores["full"]),
        factors={name: resampled.mean(values) for name, values in seen["factors"].items()},
        shortfall={name: resampled.mean(values) for name, values in lost.items()},
    )


def with_tests(finding: Finding, reference: Reference, band: Band, n: int, bonus: float) -> Finding:
    batch, seen, resampled = _observed(reference, band, n)
    outside = seen["scores"]["outside"]
    foresight = {}
    if (~outside).sum() >= _LEAST_CASES:
        foresight = {cause: resampled.auc(sign, ~outside) for cause, sign in seen["signs"].items()}
    return replace(
        finding,
        effects=effects(reference, batch, resampled, bonus),
        foresight=foresight,
        winners=find_winners(reference, batch, seen["answers"]["top"], outside, resampled),
    )


@once
def _observed(reference: Reference, band: Band, n: int) -> tuple[Episodes, dict[str, Values], Bootstrap]:
    seed = reference.seed + 1
    batch = band.episodes(reference.model, n, seed)
    return batch, in_batches(partial(_observe, reference), batch), Bootstrap(batch, reference.layout, "icl", seed)


def _observe(reference: Reference, episodes: Episodes) -> dict[str, Values]:
    """A cause's *sign* is what it says should be low in the episodes that fail. Neither looks at the logits."""
    run = Pass.of(reference, episodes.tokens)
    weights, _ = folded_unembedding(reference.model)
    return {
        "scores": vars(score(run.logits, episodes)),
        "answers": {"top": run.logits.argmax(dim=1)},
        "factors": factors(reference, run),
        "signs": {
            Cause.UNDECIDED_LOOKUP: run.attention,
            Cause.SHORT_OUTPUT_WEIGHTS: weights[run.favoured].norm(dim=1),
        },
    }
