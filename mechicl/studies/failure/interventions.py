"""An intervention at each of the two steps where an answer is lost, and their control. None is told the answer."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from mechicl.studies.failure.factors import Pass
from mechicl.studies.failure.names import FLAT_BONUS, Cause
from mechicl.studies.shared.bands import Band
from mechicl.studies.shared.bonus import tolerance, with_bonus
from mechicl.studies.shared.intervals import Bootstrap, Estimate
from mechicl.studies.shared.reference import Reference
from mechicl.studies.shared.scoring import Logits, score_episodes, score_variants
from mechicl.studies.shared.unembedding import folded_unembedding
from mechicl.task.episodes import Episodes
from probes import last_logits

_BONUS_EPISODES = 256
_BONUS_MENDS = 0.8


@dataclass(frozen=True)
class Effect:
    """``removed`` is the rise in full-output accuracy, as a share of the gap between the two scorings.

    It passes 1 if two-choice accuracy rises too, and ``order`` is that rise.
    """

    removed: Estimate
    order: Estimate


def with_decided_lookup(reference: Reference, tokens: Int[Tensor, "n position"], run: Pass) -> Logits:
    """From the first layer with an induction head on, the query attends only to the label that it favours already."""
    elsewhere = torch.ones_like(tokens, dtype=torch.bool)
    elsewhere[:, 1::2] = run.context != run.favoured[:, None]

    def hide(scores: Float[Tensor, "n head query key"]) -> Float[Tensor, "n head query key"]:
        scores = scores.clone()
        scores[:, :, -1].masked_fill_(elsewhere[:, None], -torch.inf)
        return scores

    layers = range(min(reference.induction_masks, default=0), reference.model.cfg.n_layers)
    return last_logits(reference.model, tokens, [(f"blocks.{layer}.attn.hook_attn_scores", hide) for layer in layers])


def with_equal_output_weights(reference: Reference, run: Pass) -> Logits:
    """Every label's output weights keep their direction, and get the trained labels' mean length."""
    weights, biases = folded_unembedding(reference.model)
    length = weights[: reference.layout.trained_labels].norm(dim=1).mean()
    return F.linear(run.stream, length * F.normalize(weights, dim=1), biases)


def choose_bonus(reference: Reference, bands: list[Band]) -> float:
    """The flat bonus that brings four in five of these bands' answers from outside back into the context."""
    model = reference.model
    scored = score_episodes(model, Episodes.join([b.episodes(model, _BONUS_EPISODES, reference.seed) for b in bands]))
    needed = tolerance(scored)[scored.outside]
    return needed.cpu().quantile(_BONUS_MENDS).item() if len(needed) else 0.0


def effects(reference: Reference, batch: Episodes, resampled: Bootstrap, bonus: float) -> dict[str, Effect]:
    """Of each `Cause`'s intervention, and of the flat ``bonus``."""
    before, *after = score_variants(partial(_variants, reference, bonus), batch)
    gap = before.two_choice - before.full
    return {
        name: Effect(
            removed=resampled.ratio(scored.full - before.full, gap),
            order=resampled.ratio(scored.two_choice - before.two_choice, torch.ones_like(gap)),
        )
        for name, scored in zip((*Cause, FLAT_BONUS), after, strict=True)
    }


def _variants(reference: Reference, bonus: float, tokens: Int[Tensor, "n position"]) -> Iterator[Logits]:
    run = Pass.of(reference, tokens)
    yield run.logits
    yield with_decided_lookup(reference, tokens, run)
    yield with_equal_output_weights(reference, run)
    yield with_bonus(run.logits, tokens, bonus)
