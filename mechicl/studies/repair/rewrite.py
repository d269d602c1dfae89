"""The repair in the weights: which labels get new output weights, and the model that has them."""

from copy import deepcopy
from functools import partial
from numbers import Integral

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechicl.errors import MechiclError
from mechicl.model.hooked import HookedModel
from mechicl.model.sampling import sample_episodes
from mechicl.studies.repair.discriminant import sparing
from mechicl.studies.shared.checks import require_no_edits
from mechicl.studies.shared.reference import Reference
from mechicl.studies.shared.scoring import Logits, score_variants
from mechicl.studies.shared.unembedding import Output
from mechicl.task.episodes import Episodes
from probes import exact

IWL_BUDGET = 0.05
_SPARED = (0, 10, 30, 100, 300, 1000)
_ICL_EPISODES = 128
_IWL_EPISODES = 512
_LEAST_GAIN = 0.02


def rewritten_logits(model: HookedModel, tokens: Int[Tensor, "n position"], outputs: list[Output]) -> list[Logits]:
    """The logits of the model with each of these output layers in place of its own."""
    last = model.ln_final(model(tokens, stop_at_layer=model.cfg.n_layers)[:, -1])
    return [torch.addmm(b_U, last, W_U) for W_U, b_U in outputs]


def spared_options(reference: Reference) -> tuple[int, ...]:
    return tuple(count for count in _SPARED if count < reference.layout.trained)


def choose_spared(reference: Reference) -> int | None:
    """The option with the best ICL among those that cost at most ``IWL_BUDGET``, on the episodes of the reference's
    seed.

    A rewritten label is no longer recalled. IWL on the ten commonest classes would hide that, so the budget also holds
    for non-bursty episodes. It is None if no option helps.
    """
    model = reference.model
    layout = reference.layout
    seed = reference.seed
    options = spared_options(reference)
    outputs = [(model.W_U, model.b_U), *(sparing(reference, option) for option in options)]

    def gains(batch: Episodes, synonyms: int) -> Float[Tensor, " option"]:
        scored = score_variants(partial(rewritten_logits, model, outputs=outputs), batch)
        accuracy = torch.stack([each.recalled(synonyms).mean() for each in scored])
        return accuracy[1:] - accuracy[0]

    icl = gains(Episodes.join([band.episodes(reference.model, _ICL_EPISODES, seed) for band in reference.bands]), 1)
    for kind, ranks in (("iwl", (1, min(10, layout.trained))), ("non_bursty", None)):
        batch = sample_episodes(model, kind, _IWL_EPISODES, seed=seed, class_ranks=ranks)
        icl[gains(batch, layout.labels_per_class) < -IWL_BUDGET] = 0
    return options[int(icl.argmax())] if icl.max() >= _LEAST_GAIN else None


@exact
def repair_model(model: HookedModel, spared: int | None = None, seed: int = 0) -> HookedModel:
    """A copy of the model in which each label's output weights read that label's copy vector.

    Only ``W_U`` and ``b_U`` change. A rewritten class is no longer recalled from the weights, so the commonest are
    spared.

    Args:
        model: A model from `load` or `train_model`.
        spared: How many of the commonest classes keep their output weights, as for ``repair --spared``. 0 spares none,
            and so ends all recall. By default, the number that gives the best ICL for at most 0.05 of IWL.
        seed: The seed of the episodes that the copy vectors and that number come from.

    Returns:
        A `HookedModel`, which `save` can store.

    Examples:
        >>> mechicl.repair_model(model, spared=300).W_U.equal(model.W_U)
        False
    """
    reference = Reference(model, seed)
    return repaired(reference, choose_spared(reference) if spared is None else spared)


def check_spared(reference: Reference, spared: int) -> None:
    if isinstance(spared, bool) or not isinstance(spared, Integral) or not 0 <= spared < reference.layout.trained:
        raise MechiclError(f"Cannot spare {spared!r} classes: give a number from 0 to {reference.layout.trained - 1}.")


@exact
def repaired(reference: Reference, spared: int | None) -> HookedModel:
    require_no_edits(reference.model, reference.episodes.tokens[:32])
    if spared is None:
        reference.require_induction()
        raise MechiclError(
            f"No rewrite raises the ICL of {reference.model.cfg.model_name} for at most {IWL_BUDGET} of IWL. To make "
            "one anyway, say how many of the commonest classes to spare, with --spared or spared=."
        )
    check_spared(reference, spared)
    W_U, b_U = sparing(reference, spared)
    model = deepcopy(reference.model)
    model.W_U.copy_(W_U)
    model.b_U.copy_(b_U)
    return model
