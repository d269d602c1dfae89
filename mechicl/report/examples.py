"""What makes an episode a good example of a guided experiment."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechicl.model.hooked import HookedModel
from mechicl.report.program import agrees
from mechicl.studies.failure.factors import Pass
from mechicl.studies.failure.interventions import with_decided_lookup, with_equal_output_weights
from mechicl.studies.failure.names import Cause
from mechicl.studies.program.program import Program
from mechicl.studies.shared.reference import Reference
from mechicl.studies.shared.scoring import Scored, in_batches, score_episodes
from mechicl.task.episodes import Episodes


def selection_failure(scored: Scored) -> Bool[Tensor, " episode"]:
    return scored.two_choice.bool() & scored.outside


def foreseen(program: Program | None, scored: Scored) -> Bool[Tensor, " episode"]:
    return agrees(program, scored) if program else torch.ones_like(scored.outside)


def shows_cause(reference: Reference, cause: Cause, episodes: Episodes) -> Bool[Tensor, " episode"]:
    """Undoing the cause makes the answer right. An undecided lookup must also be no more decided than their mean."""

    def measure(batch: Episodes) -> list[Tensor]:
        run = Pass.of(reference, batch.tokens)
        if cause == Cause.UNDECIDED_LOOKUP:
            logits = with_decided_lookup(reference, batch.tokens, run)
        else:
            logits = with_equal_output_weights(reference, run)
        return [logits.argmax(dim=1) == batch.answers[:, 0], run.attention]

    mended, attention = in_batches(measure, episodes)
    return mended & (attention <= attention.mean()) if cause == Cause.UNDECIDED_LOOKUP else mended


def shared_merit(
    model: HookedModel, rarest: Episodes, telling: list[Bool[Tensor, " episode"]]
) -> Float[Tensor, " episode"]:
    """Under 1. First comes failing at a slider's ends, and then being ``telling`` in many experiments.

    One end has ranks 1 and 2, and the other has the episode's own rare labels. Each slider gives them in one order.
    """
    last = model.sampler.layout.trained_labels - 1
    common = rarest.labels.new_tensor([last, last - 1]).expand(len(rarest), -1)
    ends = (common, common.flip(1), rarest.answers, rarest.answers.flip(1))
    failures = torch.stack([selection_failure(score_episodes(model, rarest.relabelled(pair))) for pair in ends])
    uses = torch.stack(telling).sum(dim=0) / (len(telling) + 1)
    return (failures.sum(dim=0) + uses) / (len(ends) + 1)
