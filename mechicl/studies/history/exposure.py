"""A natural experiment in a finished run: rare labels of like rank drew different episodes, by chance alone.

On a CPU a run's episodes depend only on its seed, so they can be drawn again and counted. A GPU draws others. Where a
run does not record its device, that shows in their explaining no more than another seed's.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechicl.progress import progress
from mechicl.runs.checkpoint import Checkpoint
from mechicl.studies.history.roles import Role
from mechicl.studies.shared.copy_vectors import copy_vectors, reference_streams
from mechicl.studies.shared.intervals import Estimate
from mechicl.studies.shared.reference import Reference
from mechicl.studies.shared.unembedding import folded_unembedding
from mechicl.training.trainer import Trainer

_COUNTED = Role.COPIED, Role.RECALLED, Role.DISTRACTOR
_LEAST_LABELS = 100
_LEAST_IN_A_GROUP = 20
_BEYOND_CHANCE = 22.5
"""The labels times the share of variance gained passes this once in 1,000 by chance (chi-squared, six degrees)."""


@dataclass(frozen=True)
class Exposure:
    """The logit that each label of the rarer half gets from its copy vector, regressed on its counts and its frequency.

    ``worth[when][role]`` is the logits that one more such episode brings, ``before`` or ``after`` the step ``onset`` at
    which the induction score reached half its best. ``explained`` is the share of the variance, and ``control`` is the
    same for the episodes of another seed. ``by_count`` is the mean logit by how often a label was copied after
    the onset. It and ``worth`` are empty unless the episodes clearly beat their control, since they might not be the
    run's own.
    """

    labels: int
    onset: int
    worth: dict[str, dict[str, Estimate]]
    explained: float
    control: float
    by_count: dict[int, float]


def count_exposure(reference: Reference, stored: Checkpoint) -> Exposure | None:
    """None if the run took no steps of its own, has too few labels, or drew episodes that cannot be drawn again."""
    layout = reference.layout
    steps = int(stored.notes.get("step", stored.config.steps))
    if not steps or not stored.can_redraw or (half := layout.trained_labels // 2) < _LEAST_LABELS:
        return None
    scores = {row["step"]: row.get("induction") or 0 for row in stored.folder.read_metrics() if row["step"] <= steps}
    risen = [step for step, value in scores.items() if value >= max(scores.values()) / 2 > 0]
    # The score was last seen low at the row before.
    onset = max((step for step in scores if risen and step < risen[0]), default=0)
    scale = reference_streams(reference).square().mean(dim=1).sqrt().mean()
    logits = (
        ((copy_vectors(reference) * folded_unembedding(reference.model)[0]).sum(dim=1) / scale)[:half].cpu().double()
    )
    frequency = (layout.trained - torch.arange(half) // layout.labels_per_class).double() ** -stored.config.alpha
    other = replace(stored, config=replace(stored.config, seed=stored.config.seed ^ 1))
    with progress("Drawing the run's episodes again", None):
        counts, by_chance = (_counts(run, steps, onset)[..., :half] for run in (stored, other))
    slopes, explained = _regression(counts.flatten(0, 1), frequency, logits)
    _, control = _regression(by_chance.flatten(0, 1), frequency, logits)
    if half * (explained - control) <= _BEYOND_CHANCE * (1 - control):
        return Exposure(half, onset, worth={}, explained=explained, control=control, by_count={})
    worth: dict[str, dict[str, Estimate]] = {
        when: {role: slopes[3 * row + column] for column, role in enumerate(_COUNTED) if counts[row, column].any()}
        for row, when in enumerate(("before", "after"))
    }
    groups = {int(count): logits[counts[1, 0] == count] for count in counts[1, 0].unique()}
    by_count = {count: group.mean().item() for count, group in groups.items() if len(group) >= _LEAST_IN_A_GROUP}
    return Exposure(half, onset, worth, explained, control, by_count)


def _counts(stored: Checkpoint, steps: int, onset: int) -> Float[Tensor, "2 role label"]:
    """How many episodes gave each label each role, before and after the onset."""
    trainer = Trainer(stored.config, stored.images, torch.device("cpu"))
    size = stored.config.batch_size
    trainer.steps_before = stored.notes.get("steps_before", 0)
    counts = torch.zeros(2, len(_COUNTED), trainer.sampler.layout.labels).double()
    seen = 0
    number = 0
    while seen < steps * size:
        labels = trainer.draw(number).labels[: steps * size - seen]
        late = (seen + torch.arange(len(labels)) >= onset * size).long()
        context = labels[:, :-1]
        answer = labels[:, -1:]
        first = (context[:, :, None] == context[:, None]).tril(-1).sum(dim=2) == 0
        rows, slots = (first & (context != answer)).nonzero().T
        one = counts.new_ones(())
        counts.index_put_((late, (context != answer).all(dim=1).long(), answer[:, 0]), one, accumulate=True)
        counts[:, 2].index_put_((late[rows], context[rows, slots]), one, accumulate=True)
        seen += len(labels)
        number += 1
    return counts


def _regression(
    counts: Float[Tensor, "kind label"], frequency: Float[Tensor, " label"], logits: Float[Tensor, " label"]
) -> tuple[list[Estimate], float]:
    """Least squares, with White's intervals, which allow for the greater spread of some labels."""
    design = torch.cat([counts, (frequency / frequency.max())[None], torch.ones_like(logits)[None]]).T.numpy()
    inverse = np.linalg.pinv(design)
    residuals = logits.numpy() - design @ (slopes := inverse @ logits.numpy())
    halves = 1.96 * np.sqrt(inverse**2 @ residuals**2)
    estimates = [Estimate(b, b - half, b + half) for b, half in zip(slopes.tolist(), halves.tolist(), strict=True)]
    return estimates, float(1 - residuals.var() / max(logits.numpy().var(), 1e-30))
