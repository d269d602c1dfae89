"""Measuring the failure and testing its explanations, band by band."""

from dataclasses import dataclass, field
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from mechicl.model.hooked import HookedModel
from mechicl.progress import progress
from mechicl.studies.failure.effects import Effect, effects
from mechicl.studies.failure.factors import copy, factors, margin, reference_factors, shortfall
from mechicl.studies.failure.linearized_pass import LinearizedPass, head_shares
from mechicl.studies.failure.rival_attribution import attribute_rival
from mechicl.studies.failure.wrong_answers import direct_logits, likeness, with_own_images
from mechicl.studies.forecast.fidelity import copy_vectors
from mechicl.studies.shared.bands import BATCH, Band, Values, gathered
from mechicl.studies.shared.intervals import Bootstrap, Estimate
from mechicl.studies.shared.keys import Source, Sum
from mechicl.studies.shared.reference import Reference
from mechicl.task.episodes import Episodes
from mechicl.task.evaluations import score
from probes import exact

LEAST_ICL = 0.6
"""Two-choice accuracy below which there is no in-context answer to select."""
LEAST_GAP = 0.1
"""The gap between the two scorings from which a band is said to fail."""
LEAST_EPISODES = 32
"""With fewer, an accuracy of ``LEAST_ICL`` could be that of a model whose true accuracy is 0.75 or more."""

_LEAST_CASES = 10
"""Episodes that must show a thing before it is studied. Resampling fewer gives intervals that are far too narrow."""
_MANY_EPISODES, _NEURONS = 256, 5


@dataclass(frozen=True)
class Neuron:
    """``vote`` is what it adds directly to the winner's logit, and ``reads`` the part of that from each thing that it
    reads."""

    vote: Estimate
    reads: dict[str, float]


@dataclass(frozen=True)
class Winners:
    """Over the episodes whose answer is a trained label from outside the context, if there are ten.

    ``margin`` is its logit less the right label's, and ``ranks`` are the quartiles of its frequency rank. Its own
    logit splits into ``sources``. The part from MLPs splits again by layer in ``mlps``, and by input in ``reads``.
    """

    episodes: int
    ranks: list[int]
    likeness: dict[str, Estimate]
    shuffled_likeness: dict[str, Estimate]
    margin: dict[str, Estimate]
    sources: dict[str, Estimate]
    mlps: dict[str, Estimate]
    reads: dict[str, Estimate]
    neurons: dict[str, Neuron]


@dataclass(frozen=True)
class Finding:
    """``right_label`` splits the right label's logit, and ``own_class`` the same when the images are of its class.
    ``effects`` is empty where there is no failure to explain.

    ``factors`` are the steps from the right label's embedding to its margin over the best rival. ``shortfall`` says how
    many logits of that margin each one costs, against the same images under middle-rank labels.
    """

    band: str
    two_choice: Estimate
    full: Estimate
    outside: Estimate
    gap: Estimate
    right_label: dict[str, Estimate]
    own_class: dict[str, Estimate]
    winners: Winners | None
    effects: dict[str, Effect]
    factors: dict[str, Estimate] = field(default_factory=dict)
    shortfall: dict[str, Estimate] = field(default_factory=dict)


@dataclass(frozen=True)
class Explanation:
    """What `explain_failure` returns.

    Attributes:
        induction_heads: The induction heads, best first.
        anchor: The reference band, which the others are compared with. It is the middle ranks, unless they fail and
            another band does far better.
        findings: One for each band, and last for the labels that training never shows. Each has its ``band``; the
            accuracies ``two_choice``, ``full`` and ``outside``, and their ``gap``; the ``factors`` of the right label's
            margin, and the ``shortfall`` that each causes; the direct logit attribution of the ``right_label``, and of
            the same under images of its ``own_class``; the wrong labels that are ``winners``; and the ``effects`` of
            the interventions, if the band fails.
        episodes: Episodes of each band.
        code_dimensions: How many directions hold 95% of the variance of the trained labels' copy vectors, if some band
            fails.

    Examples:
        >>> explanation.findings[0].band, explanation.findings[-1].band
        ('1 to 10', 'never trained')
    """

    induction_heads: list[str]
    anchor: str
    findings: list[Finding]
    episodes: int | None = None
    code_dimensions: int | None = None
    """How many directions hold 95% of the variance of the trained labels' copy vectors, if some band fails."""


def has_icl(two_choice: Estimate) -> bool:
    return two_choice.value >= LEAST_ICL and two_choice.low > 0.5


def fails(two_choice: Estimate, gap: Estimate, episodes: int) -> bool:
    """A band of ten labels has a wide interval however many episodes there are, though chance is then ruled out."""
    learns = two_choice.value >= LEAST_ICL and (two_choice.low > 0.5 or episodes >= _MANY_EPISODES)
    return learns and gap.value >= LEAST_GAP and gap.low > 0


def explain_failure(model: HookedModel, episodes: int = 512, seed: int = 0) -> Explanation:
    """Measures the selection failure in each band of label rank, and tests its possible causes where it occurs.

    Args:
        model: A model from `load` or `train_model`.
        episodes: Episodes of each band. Causes are tested only with 32 or more.
        seed: Whatever must be found or chosen comes from the episodes of this seed, and every figure from those of the
            next.

    Returns:
        An `Explanation`, which `verdict` puts into words and `plot` draws.

    Examples:
        >>> explanation = mechicl.explain_failure(model, episodes=8)
        >>> len(explanation.findings)
        7
    """
    return explain(Reference(model, seed), episodes)


@exact
def explain(reference: Reference, episodes: int) -> Explanation:
    reference, findings = healthiest_reference(reference), list[Finding]()
    with progress("Testing the explanations", len(reference.bands)) as advance:
        for band in reference.bands:
            findings.append(study_band(reference, band, episodes))
            advance(1)
        # Training pushes down the labels that it never shows, so failing on those alone is nothing to explain.
        findings.append(
            study_band(reference, reference.untrained, episodes, any(finding.effects for finding in findings))
        )
    dimensions = _copy_dimensions(reference) if any(finding.effects for finding in findings) else None
    return Explanation(reference.induction_heads, reference.band.name, findings, episodes, dimensions)


def _copy_dimensions(reference: Reference) -> int:
    variances = torch.linalg.eigvalsh(copy_vectors(reference)[: reference.layout.trained_labels].T.cov().cpu()).flip(0)
    return int((variances.cumsum(dim=0) < 0.95 * variances.sum()).sum()) + 1


def healthiest_reference(reference: Reference) -> Reference:
    """If the middle ranks fail, a band that does not is the better standard, and so is one that does twice as well."""

    def standing(band: Band) -> tuple[bool, float]:
        parts = band.episodes(reference.model, 2 * BATCH, reference.seed).split(BATCH)
        seen = gathered(vars(score(reference.model.query_logits(part.tokens), part)) for part in parts)
        two_choice, full = seen["two_choice"].mean().item(), seen["full"].mean().item()
        return two_choice >= LEAST_ICL and two_choice - full < LEAST_GAP, full if two_choice >= LEAST_ICL else 0.0

    sound, usual = standing(reference.band)
    if sound:
        return reference
    (sound, full), best = max(((standing(band), band) for band in reference.bands), key=lambda pair: pair[0])
    better = sound or full > max(2 * usual, 0.5)
    return Reference(reference.model, reference.seed, best.ranks) if better else reference


def study_band(reference: Reference, band: Band, n: int, intervene: bool = True) -> Finding:
    seed = reference.seed + 1
    batch, neurons = band.episodes(reference.model, n, seed), _strongest_neurons(reference, band)
    parts = [_observe(reference, part, neurons) for part in batch.split(BATCH)]
    seen = {group: gathered(part[group] for part in parts) for group in parts[0]}
    resampled, scores, ours = Bootstrap(batch, reference.layout, "icl", seed), seen["scores"], seen["factors"]
    gaps = scores["two_choice"] - scores["full"]
    two_choice, full, outside, gap = map(
        resampled.mean, (scores["two_choice"], scores["full"], scores["outside"], gaps)
    )
    winners, tested = _winners(seen, resampled, list(neurons)), {}
    if intervene and n >= LEAST_EPISODES and fails(two_choice, gap, n) and gaps.sum() >= _LEAST_CASES:
        tested = effects(reference, band, batch, resampled)
    lost = shortfall(ours, reference_factors(reference, n))
    means = partial(_means, resampled, torch.ones_like(gaps))
    return Finding(
        *(band.name, two_choice, full, outside, gap, means(seen["right"]), means(seen["own"]), winners, tested),
        factors=means({**ours, Sum.COPY: copy(ours), Sum.MARGIN: margin(ours)}),
        shortfall=means({**lost, Sum.TOTAL: torch.stack([*lost.values()]).sum(dim=0)}),
    )


def _means(resampled: Bootstrap, where: Float[Tensor, " n"], values: Values) -> dict[str, Estimate]:
    return {key: resampled.ratio(value * where, where) for key, value in values.items()}


def _winners(seen: dict[str, Values], resampled: Bootstrap, neurons: list[str]) -> Winners | None:
    if (lost := seen["scores"]["lost"]).sum() < _LEAST_CASES:
        return None
    means = partial(_means, resampled, lost)
    ranks = seen["scores"]["rank"][lost > 0].cpu().quantile(torch.tensor([0.25, 0.5, 0.75])).round().int().tolist()
    totals = means(seen["neurons"])
    each = {
        name: Neuron(totals[name], {key: part.value for key, part in means(seen[name]).items()}) for name in neurons
    }
    like, shuffled, margins, sources, mlps, reads = (
        means(seen[group]) for group in ("like", "shuffled", "margin", "sources", "mlps", "reads")
    )
    return Winners(int(lost.sum()), ranks, like, shuffled, margins, sources, mlps, reads, each)


def _strongest_neurons(reference: Reference, band: Band) -> dict[str, int]:
    """Those that add most to the band's best rivals, on the episodes of the reference's seed, with their numbers."""
    if reference.model.cfg.attn_only:
        return {}
    run, width = (
        LinearizedPass(reference.model, band.episodes(reference.model, BATCH, reference.seed)),
        reference.model.cfg.d_mlp,
    )
    best = attribute_rival(run).neurons.sum(dim=(0, 1)).argsort(descending=True)[:_NEURONS].tolist()
    return {f"L{number // width}N{number % width}": number for number in best}


def _observe(reference: Reference, episodes: Episodes, neurons: dict[str, int]) -> dict[str, Values]:
    run, right, trained = (
        LinearizedPass(reference.model, episodes),
        episodes.labels[:, -1:],
        reference.layout.trained_labels,
    )
    scores, top, rival = score(run.logits, episodes), run.logits.argmax(dim=1), attribute_rival(run)
    with run.query_again() as tokens:
        for_right, margins = (
            direct_logits(reference, tokens, labels) for labels in (right, torch.cat([top[:, None], right], 1))
        )
    return {
        "scores": vars(scores) | {"lost": scores.outside & (top < trained), "rank": trained - top},
        "right": for_right,
        "own": direct_logits(reference, with_own_images(reference, episodes), right),
        "margin": margins,
        "like": likeness(reference, episodes, top),
        "shuffled": likeness(reference, episodes, top.index_put((scores.outside,), top[scores.outside].roll(1))),
        "factors": factors(run, head_shares(reference)),
        "sources": rival.sources,
        "mlps": rival.mlps,
        "reads": rival.reads,
        "neurons": {name: rival.neurons[..., number].sum(dim=1) for name, number in neurons.items()},
    } | {name: dict(zip(Source, rival.neurons[..., number].T, strict=True)) for name, number in neurons.items()}
