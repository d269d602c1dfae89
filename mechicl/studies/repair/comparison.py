"""Repairs and their baselines, and what each costs in IWL."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Int
from torch import Tensor

from mechicl.errors import MechiclError
from mechicl.model.hooked import HookedModel
from mechicl.model.sampling import sample_episodes
from mechicl.progress import progress
from mechicl.studies.accuracy.study import episodes_of
from mechicl.studies.repair.discriminant import sparing
from mechicl.studies.repair.rewrite import (
    IWL_BUDGET,
    check_spared,
    choose_spared,
    is_right,
    rewritten_logits,
    spared_options,
)
from mechicl.studies.shared.bands import BATCH
from mechicl.studies.shared.bonus import Logits, with_bonus
from mechicl.studies.shared.cached_pass import CachedPass
from mechicl.studies.shared.intervals import Bootstrap, Estimate
from mechicl.studies.shared.keys import Method
from mechicl.studies.shared.positions import first_showings
from mechicl.studies.shared.reference import Reference
from mechicl.task.episodes import Episodes, interleave
from mechicl.task.evaluations import evaluations
from probes import exact, last_logits

Setting = int | float | str | None
Answerer = Callable[[Tensor], list[Tensor]]
"""From tokens to the logits under each setting of a repair."""

_BLENDS = (0.25, 0.5, 0.75, 1.0)
_GAINS = (1.5, 2.0, 3.0, 5.0)
_BONUSES = (0.25, 0.5, 1.0, 1.5, 2.0, 3.0, 5.0)

DESCRIPTION = (
    "Rewriting edits the weights: it replaces each label's output weights by a linear discriminant of its copy vector, "
    "and spares as many "
    "of the commonest classes as its setting says. "
    "Rerouting runs the model again with middle-rank labels standing in for the context's, and lifts each label "
    "to its stand-in's logit, or a share of the way. The baselines: amplify multiplies the induction heads' output, "
    "bonus adds a constant for each time that a label is in the context, a sparing bonus gives none to the classes "
    "that the rewrite spares, and mask forbids all other labels."
)


def rerouted(reference: Reference, tokens: Int[Tensor, "n position"], blends: tuple[float, ...]) -> list[Logits]:
    """If the failure is a copy that works for some labels only, then copying by way of those labels must mend it."""
    context, pool = tokens[:, 1::2], reference.band.labels
    stand_ins = pool.start + first_showings(context) % len(pool)
    logits = reference.model.query_logits(tokens)
    theirs = reference.model.query_logits(interleave(tokens[:, ::2], stand_ins)).gather(1, stand_ins)
    own = logits.gather(1, context)
    return [logits.scatter(1, context, own + blend * (theirs - own).clamp(min=0)) for blend in blends]


def amplified(reference: Reference, tokens: Int[Tensor, "n position"], gains: tuple[float, ...]) -> list[Logits]:
    with CachedPass(reference.model, tokens).query_again() as query:
        return [last_logits(reference.model, query, reference.scaling_induction(gain)) for gain in gains]


def _with_bonuses(model: HookedModel, tokens: Int[Tensor, "n position"], spared: int = 0) -> list[Logits]:
    logits, layout = model.query_logits(tokens), model.sampler.layout
    helped = torch.arange(logits.shape[1], device=logits.device) < (layout.trained - spared) * layout.labels_per_class
    return [with_bonus(logits, tokens, bonus).where(helped, logits) for bonus in _BONUSES]


def masked(model: HookedModel, tokens: Int[Tensor, "n position"]) -> list[Logits]:
    """The baseline that forbids every label outside the context."""
    logits, context = model.query_logits(tokens), tokens[:, 1::2]
    return [torch.full_like(logits, -torch.inf).scatter(1, context, logits.gather(1, context))]


@dataclass(frozen=True)
class Point:
    """Full-output ICL accuracy, averaged over the bands of trained labels, and IWL on the ten commonest classes.

    ``non_bursty`` is the accuracy on training's non-bursty episodes, which ask for the recall of other classes too.
    """

    repair: str
    setting: Setting
    icl: Estimate
    iwl: Estimate
    by_band: dict[str, float]
    non_bursty: Estimate | None = None
    two_choice: float | None = None
    """With the repair, and averaged as ``icl`` is."""


@dataclass(frozen=True)
class Repairs:
    """What `measure_repairs` returns.

    Attributes:
        points: One for each repair and setting. Each has the full-output ``icl`` and the ``two_choice`` accuracy as
            means over the bands, ``by_band``, ``iwl`` on the ten commonest classes, and the accuracy on ``non_bursty``
            training episodes.
        two_choice: The unrepaired model's two-choice accuracy, as a mean over the bands.
        spared: The setting of the rewrite that `repair_model` makes, or None if it would make none.

    Examples:
        >>> repairs.unrepaired.repair, repairs.points[-1].repair
        ('none', 'mask')
    """

    points: list[Point]
    two_choice: float
    spared: int | None = None

    @property
    def rewritten(self) -> Point | None:
        return next(
            (point for point in self.points if (point.repair, point.setting) == (Method.REWRITE, self.spared)), None
        )

    def gap_closed(self, point: Point) -> float | None:
        """Its rise in full-output ICL, as a share of the unrepaired model's gap, if that has one."""
        gap = self.two_choice - self.unrepaired.icl.value
        return (point.icl.value - self.unrepaired.icl.value) / gap if gap > 0 else None

    def best_within_budget(self, method: str) -> Point:
        """The setting of a method with the best ICL for at most 0.05 of IWL, or else the unrepaired model."""
        least = self.unrepaired.iwl.value - IWL_BUDGET
        cheap = [point for point in self.points if point.repair == method and point.iwl.value >= least]
        return max([self.unrepaired, *cheap], key=lambda point: point.icl.value)

    @property
    def rerouted(self) -> Point:
        return next(point for point in self.points if (point.repair, point.setting) == (Method.REROUTE, 1))

    @property
    def unrepaired(self) -> Point:
        return self.points[0]

    @property
    def target(self) -> float:
        """Halfway from the unrepaired model's full-output accuracy to its two-choice accuracy."""
        return (self.unrepaired.icl.value + self.two_choice) / 2

    def meets_target(self, point: Point) -> bool:
        return point.icl.value >= self.target and point.iwl.value >= self.unrepaired.iwl.value - IWL_BUDGET


def measure_repairs(
    model: HookedModel, episodes: int = 512, seed: int = 0, retrained: Mapping[str, HookedModel] | None = None
) -> Repairs:
    """Full-output ICL against IWL, for two repairs and their baselines at several settings.

    Args:
        model: A model from `load` or `train_model`.
        episodes: Episodes of each band.
        seed: Whatever must be found or chosen comes from the episodes of this seed, and every figure from those of the
            next.
        retrained: Other models of the same task to show beside them, by name.

    Returns:
        The `Repairs`, which `plot` draws.

    Examples:
        >>> repairs = mechicl.measure_repairs(model, episodes=8)
        >>> repairs.rerouted.icl.value > repairs.unrepaired.icl.value
        True
    """
    return compare_repairs(Reference(model, seed), episodes, retrained or {})


@exact
def compare_repairs(
    reference: Reference, episodes: int, retrained: Mapping[str, HookedModel], spared: int | None = None
) -> Repairs:
    model, seed = reference.model, reference.seed
    reference.require_induction()
    for name, other in retrained.items():
        if _task(other) != _task(model):
            raise MechiclError(
                f"{name} cannot be compared with {model.cfg.model_name}: give a run with the same --data, --classes, "
                "--heldout-characters, --labels-per-class, --pairs, --alpha and --p-bursty."
            )
    if spared is not None:
        check_spared(reference, spared)
    measure = partial(_measure, n=episodes, seed=seed + 1)
    with progress("Measuring the repairs", None):
        points = measure(reference, Method.NONE, (None,), partial(_plain, model))
        spared = choose_spared(reference) if spared is None else spared
        options = tuple(sorted({*spared_options(reference), spared or 0}))
        outputs = [sparing(reference, option) for option in options]
        points += measure(reference, Method.REWRITE, options, partial(rewritten_logits, model, outputs=outputs))
        points += measure(reference, Method.REROUTE, _BLENDS, partial(rerouted, reference, blends=_BLENDS))
        points += measure(reference, Method.AMPLIFY, _GAINS, partial(amplified, reference, gains=_GAINS))
        points += measure(reference, Method.BONUS, _BONUSES, partial(_with_bonuses, model))
        if spared:
            points += measure(reference, Method.SPARING_BONUS, _BONUSES, partial(_with_bonuses, model, spared=spared))
        [mask] = measure(reference, Method.MASK, (None,), partial(masked, model))
        for name, other in retrained.items():
            points += measure(Reference(other, seed), Method.RETRAIN, (name,), partial(_plain, other))
    # Masking an ICL episode is two-choice scoring.
    return Repairs([*points, mask], mask.icl.value, spared)


def _task(model: HookedModel) -> tuple[object, ...]:
    return model.data_fingerprint, model.sampler.layout, model.config.pairs, model.config.alpha, model.config.p_bursty


def _plain(model: HookedModel, tokens: Int[Tensor, "n position"]) -> list[Logits]:
    return [model.query_logits(tokens)]


def _measure(
    reference: Reference, name: str, settings: tuple[Setting, ...], answer: Answerer, n: int, seed: int
) -> list[Point]:
    def judged(episodes: Episodes, judge: Callable[[Logits, Episodes], Tensor]) -> Tensor:
        hits = [torch.stack([judge(logits, part) for logits in answer(part.tokens)]) for part in episodes.split(BATCH)]
        return torch.cat(hits, dim=-1).float()

    def both(logits: Logits, episodes: Episodes) -> Tensor:
        return torch.stack([is_right(logits, episodes, 1), logits.gather(1, episodes.answers).diff()[:, 0] < 0])

    layout, batches = reference.layout, [band.episodes(reference.model, n, seed) for band in reference.bands]
    iwl_common = evaluations(layout)["iwl_common"]
    common = episodes_of(reference.model, iwl_common, n, seed)
    in_context = torch.stack([judged(batch, both) for batch in batches], dim=2)
    in_weights = judged(common, partial(is_right, synonyms=iwl_common.synonyms(layout)))
    mixed = sample_episodes(reference.model, "non_bursty", n, seed=seed)
    by_zipf = judged(mixed, partial(is_right, synonyms=layout.labels_per_class))
    drawn = Bootstrap(mixed, layout, "iwl", seed)
    pooled, classes = Bootstrap(Episodes.join(batches), layout, "icl", seed), Bootstrap(common, layout, "iwl", seed)
    points = []
    for setting, (icl, order), iwl, recall in zip(settings, in_context, in_weights, by_zipf, strict=True):
        by_band = {band.name: hits.mean().item() for band, hits in zip(reference.bands, icl, strict=True)}
        scores = pooled.mean(icl.flatten()), classes.mean(iwl), by_band, drawn.mean(recall), order.mean().item()
        points.append(Point(name, setting, *scores))
    return points
