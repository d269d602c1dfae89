"""Measuring the failure in one band, and testing its explanations there."""

from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from mechicl.studies.failure.effects import Effect, effects
from mechicl.studies.failure.factors import copy, factors, margin, reference_factors, shortfall
from mechicl.studies.failure.linearized_pass import LinearizedPass, head_shares
from mechicl.studies.failure.names import Source, Sum
from mechicl.studies.failure.rival_attribution import attribute_rival
from mechicl.studies.failure.wrong_answers import direct_logits, likeness, with_own_images
from mechicl.studies.shared.bands import Band
from mechicl.studies.shared.intervals import Bootstrap, Estimate
from mechicl.studies.shared.reference import Reference
from mechicl.studies.shared.scoring import BATCH, Values, in_batches
from mechicl.task.episodes import Episodes
from mechicl.task.evaluations import score

LEAST_ICL = 0.6
"""Two-choice accuracy below which there is no in-context answer to select."""
LEAST_GAP = 0.1
"""The gap between the two scorings from which a band is said to fail."""
LEAST_EPISODES = 32
"""With fewer, an accuracy of ``LEAST_ICL`` could be that of a model whose true accuracy is 0.75 or more."""

_LEAST_CASES = 10
"""Episodes that must show a thing before it is studied. Resampling fewer gives intervals that are far too narrow."""
_MANY_EPISODES = 256
_NEURONS = 5


@dataclass(frozen=True)
class Neuron:
    """``direct_logit`` is what it adds to the winner's logit, and ``reads`` splits that by what it reads."""

    direct_logit: Estimate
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
    factors: dict[str, Estimate]
    shortfall: dict[str, Estimate]


def has_icl(two_choice: Estimate) -> bool:
    return two_choice.value >= LEAST_ICL and two_choice.low > 0.5


def fails(two_choice: Estimate, gap: Estimate, episodes: int) -> bool:
    """A band of ten labels has a wide interval however many episodes there are, though chance is then ruled out."""
    learns = two_choice.value >= LEAST_ICL and (two_choice.low > 0.5 or episodes >= _MANY_EPISODES)
    return learns and gap.value >= LEAST_GAP and gap.low > 0


def study_band(reference: Reference, band: Band, n: int, intervene: bool = True) -> Finding:
    seed = reference.seed + 1
    batch = band.episodes(reference.model, n, seed)
    neurons = _strongest_neurons(reference, band)
    seen = in_batches(partial(_observe, reference, neurons), batch)
    resampled = Bootstrap(batch, reference.layout, "icl", seed)
    scores = {name: hits.float() for name, hits in seen["scores"].items()}
    gaps = scores["two_choice"] - scores["full"]
    two_choice = resampled.mean(scores["two_choice"])
    gap = resampled.mean(gaps)
    testable = intervene and n >= LEAST_EPISODES and fails(two_choice, gap, n) and gaps.sum() >= _LEAST_CASES
    ours = seen["factors"]
    lost = shortfall(ours, reference_factors(reference, n))
    means = partial(_means, resampled, torch.ones_like(gaps))
    return Finding(
        band=band.name,
        two_choice=two_choice,
        full=resampled.mean(scores["full"]),
        outside=resampled.mean(scores["outside"]),
        gap=gap,
        right_label=means(seen["right"]),
        own_class=means(seen["own"]),
        winners=_winners(seen, resampled, list(neurons)),
        effects=effects(reference, band, batch, resampled) if testable else {},
        factors=means({**ours, Sum.COPY: copy(ours), Sum.MARGIN: margin(ours)}),
        shortfall=means({**lost, Sum.TOTAL: torch.stack([*lost.values()]).sum(dim=0)}),
    )


def _means(resampled: Bootstrap, where: Float[Tensor, " n"], values: Values) -> dict[str, Estimate]:
    return {key: resampled.ratio(value * where, where) for key, value in values.items()}


def _winners(seen: dict[str, Values], resampled: Bootstrap, neurons: list[str]) -> Winners | None:
    if (lost := seen["scores"]["lost"].float()).sum() < _LEAST_CASES:
        return None
    means = partial(_means, resampled, lost)
    ranks = (
        seen["scores"]["rank"][lost > 0].float().cpu().quantile(torch.tensor([0.25, 0.5, 0.75])).round().int().tolist()
    )
    totals = means(seen["neurons"])
    each = {
        name: Neuron(totals[name], {key: part.value for key, part in means(seen[name]).items()}) for name in neurons
    }
    return Winners(
        episodes=int(lost.sum()),
        ranks=ranks,
        likeness=means(seen["like"]),
        shuffled_likeness=means(seen["shuffled"]),
        margin=means(seen["margin"]),
        sources=means(seen["sources"]),
        mlps=means(seen["mlps"]),
        reads=means(seen["reads"]),
        neurons=each,
    )


def _strongest_neurons(reference: Reference, band: Band) -> dict[str, int]:
    """Those that add most to the band's best rivals, on the episodes of the reference's seed, with their numbers."""
    if reference.model.cfg.attn_only:
        return {}
    run = LinearizedPass(reference.model, band.episodes(reference.model, BATCH, reference.seed))
    width = reference.model.cfg.d_mlp
    best = attribute_rival(run).neurons.sum(dim=(0, 1)).argsort(descending=True)[:_NEURONS].tolist()
    return {f"L{number // width}N{number % width}": number for number in best}


def _observe(reference: Reference, neurons: dict[str, int], episodes: Episodes) -> dict[str, Values]:
    run = LinearizedPass(reference.model, episodes)
    right = episodes.labels[:, -1:]
    trained = reference.layout.trained_labels
    scores = score(run.logits, episodes)
    top = run.logits.argmax(dim=1)
    rival = attribute_rival(run)
    with run.query_again() as tokens:
        for_right = direct_logits(reference, tokens, right)
        margins = direct_logits(reference, tokens, torch.cat([top[:, None], right], dim=1))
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
