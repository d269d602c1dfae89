"""Repairs and their baselines, and what each costs in IWL."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from jaxtyping import Int
from torch import Tensor

from mechicl.errors import MechiclError
from mechicl.model.hooked import HookedModel
from mechicl.model.sampling import require_own_model, sample_episodes
from mechicl.progress import progress
from mechicl.studies.accuracy.study import episodes_of
from mechicl.studies.repair.discriminant import sparing
from mechicl.studies.repair.result import Method, Point, Repairs, Setting
from mechicl.studies.repair.rewrite import (
    check_spared,
    choose_spared,
    rewritten_logits,
    spared_options,
)
from mechicl.studies.shared.bonus import with_bonus
from mechicl.studies.shared.cached_pass import CachedPass
from mechicl.studies.shared.checks import checked_count
from mechicl.studies.shared.intervals import Bootstrap
from mechicl.studies.shared.positions import first_showings
from mechicl.studies.shared.reference import Reference
from mechicl.studies.shared.scoring import Logits, score_variants
from mechicl.task.episodes import Episodes, interleave
from mechicl.task.evaluations import evaluations
from probes import exact, last_logits

_BLENDS = (0.25, 0.5, 0.75, 1.0)
_GAINS = (1.5, 2.0, 3.0, 5.0)
_BONUSES = (0.25, 0.5, 1.0, 1.5, 2.0, 3.0, 5.0)


def rerouted(reference: Reference, tokens: Int[Tensor, "n position"], blends: tuple[float, ...]) -> list[Logits]:
    """If the failure is a copy that works for some labels only, then copying by way of those labels must mend it."""
    context = tokens[:, 1::2]
    pool = reference.band.labels
    stand_ins = pool.start + first_showings(context) % len(pool)
    logits = reference.model.query_logits(tokens)
    theirs = reference.model.query_logits(interleave(tokens[:, ::2], stand_ins)).gather(1, stand_ins)
    own = logits.gather(1, context)
    return [logits.scatter(1, context, own + blend * (theirs - own).clamp(min=0)) for blend in blends]


def amplified(reference: Reference, tokens: Int[Tensor, "n position"], gains: tuple[float, ...]) -> list[Logits]:
    with CachedPass(reference.model, tokens).query_again() as query:
        return [last_logits(reference.model, query, reference.scaling_induction(gain)) for gain in gains]


def _with_bonuses(model: HookedModel, tokens: Int[Tensor, "n position"], spared: int = 0) -> list[Logits]:
    logits = model.query_logits(tokens)
    layout = model.sampler.layout
    helped = torch.arange(logits.shape[1], device=logits.device) < (layout.trained - spared) * layout.labels_per_class
    return [with_bonus(logits, tokens, bonus).where(helped, logits) for bonus in _BONUSES]


def masked(model: HookedModel, tokens: Int[Tensor, "n position"]) -> list[Logits]:
    """The baseline that forbids every label outside the context."""
    logits = model.query_logits(tokens)
    context = tokens[:, 1::2]
    return [torch.full_like(logits, -torch.inf).scatter(1, context, logits.gather(1, context))]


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
    episodes = checked_count("episodes", episodes)
    if not isinstance(retrained, Mapping | None):
        raise MechiclError('retrained holds models by name: give a dict, such as {"relabelled": other}.')
    return compare_repairs(Reference(model, seed), episodes, retrained or {})


@exact
def compare_repairs(
    reference: Reference, episodes: int, retrained: Mapping[str, HookedModel], spared: int | None = None
) -> Repairs:
    model = reference.model
    seed = reference.seed
    reference.require_induction()
    for name, other in retrained.items():
        require_own_model(other)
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
    reference: Reference,
    name: str,
    settings: tuple[Setting, ...],
    run: Callable[[Tensor], list[Tensor]],
    n: int,
    seed: int,
) -> list[Point]:
    """``run`` turns tokens into the logits under each of the settings."""
    model = reference.model
    layout = reference.layout
    icl = Episodes.join([band.episodes(model, n, seed) for band in reference.bands])
    iwl = episodes_of(model, evaluations(layout)["iwl_common"], n, seed)
    non_bursty = sample_episodes(model, "non_bursty", n, seed=seed)
    icl_bootstrap = Bootstrap(icl, layout, "icl", seed)
    iwl_bootstrap = Bootstrap(iwl, layout, "iwl", seed)
    non_bursty_bootstrap = Bootstrap(non_bursty, layout, "iwl", seed)
    scored = [score_variants(run, episodes) for episodes in (icl, iwl, non_bursty)]
    points = []
    for setting, on_icl, on_iwl, on_non_bursty in zip(settings, *scored, strict=True):
        by_band = zip(reference.bands, on_icl.full.split(n), strict=True)
        point = Point(
            repair=name,
            setting=setting,
            icl=icl_bootstrap.mean(on_icl.full),
            iwl=iwl_bootstrap.mean(on_iwl.recalled(layout.labels_per_class)),
            by_band={band.name: hits.mean().item() for band, hits in by_band},
            non_bursty=non_bursty_bootstrap.mean(on_non_bursty.recalled(layout.labels_per_class)),
            two_choice=on_icl.two_choice.mean().item(),
        )
        points.append(point)
    return points
