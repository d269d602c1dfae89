"""How training put the failure there: each factor over a run's snapshots, and the episodes that move it."""

import os
from functools import partial

import torch

from mechicl.progress import progress
from mechicl.runs.checkpoint import Checkpoint
from mechicl.runs.loading import load
from mechicl.studies.failure.factors import Pass, factors, shortfall
from mechicl.studies.history.exposure import count_exposure
from mechicl.studies.history.gradients import gradients_by_role
from mechicl.studies.history.result import Decline, History, Snapshot
from mechicl.studies.shared.bands import Band
from mechicl.studies.shared.checks import checked_count, checked_seed
from mechicl.studies.shared.intervals import Bootstrap
from mechicl.studies.shared.reference import Reference
from mechicl.studies.shared.scoring import Values, in_batches
from mechicl.task.episodes import Episodes
from mechicl.task.evaluations import score
from probes import exact

_MOST_SNAPSHOTS = 16


@exact
def trace_training(
    checkpoint: str | os.PathLike[str],
    episodes: int = 512,
    seed: int = 0,
    *,
    step: int | None = None,
    device: str | torch.device = "cpu",
    clamps: bool = True,
) -> History:
    """The factors of the copy over a run's snapshots, and which kinds of training episode move them.

    It follows the commonest, the middle and the rarest labels. A checkpoint without snapshots gives its last step only.

    Args:
        checkpoint: A shipped checkpoint's name, or a run's folder.
        episodes: Episodes of each band at each snapshot.
        seed: Whatever must be found or chosen comes from the episodes of this seed, and every figure from those of the
            next.
        step: The last snapshot to follow. By default, the last weights.
        device: Where to put the model, such as ``cpu``, ``cuda`` or ``auto``.
        clamps: Whether the named clamps that the run trained with still hold.

    Returns:
        A `History`, which `plot` draws.

    Examples:
        >>> [snapshot.step for snapshot in mechicl.trace_training("runs/tiny", episodes=8).snapshots]
        [20, 40]
    """
    episodes = checked_count("episodes", episodes)
    seed = checked_seed(seed)
    opened = partial(load, checkpoint, device=device, clamps=clamps)
    reference = Reference(opened(step=step), seed)
    stored = Checkpoint.read(checkpoint, step)
    layout = reference.layout
    last = int(stored.notes.get("step", stored.config.steps))
    # A rare label is seldom in a training batch, so gradients need a wide band.
    ranks = layout.trained_labels - max(2, layout.trained_labels // 4) + 1, layout.trained_labels
    bands = {band.name: band for band in (reference.bands[0], reference.band, Band.at(layout, ranks))}
    earlier = [each for each in stored.folder.snapshot_steps() if 0 < each < last]
    earlier = earlier[:: len(earlier) // _MOST_SNAPSHOTS + 1]
    seen: dict[int, dict[str, Values]] = {}
    with progress("Tracing the snapshots", len(earlier) + 1) as advance:
        for each in (*earlier, last):
            then = reference if each == last else Reference(opened(step=each), seed)
            seen[each] = {name: _observe(then, band, episodes) for name, band in bands.items()}
            advance(1)
    declines = {}
    for name, band in bands.items():
        if (best := max(reversed(seen), key=lambda each: seen[each][name]["full"].sum().item())) != last:
            resampled = Bootstrap(band.episodes(reference.model, episodes, seed + 1), layout, "icl", seed + 1)
            parts = shortfall(seen[last][name], seen[best][name])
            declines[name] = Decline(best, {key: resampled.mean(part) for key, part in parts.items()})
    snapshots = [
        Snapshot(
            each, {name: {key: value.mean().item() for key, value in found.items()} for name, found in row.items()}
        )
        for each, row in seen.items()
    ]
    with progress("Taking gradients", None):
        moved = gradients_by_role(reference, list(bands.values()), episodes, batches=max(2, episodes // 2))
    return History(snapshots, declines, moved, count_exposure(reference, stored))


def _observe(reference: Reference, band: Band, n: int) -> Values:
    def of(episodes: Episodes) -> Values:
        run = Pass.of(reference, episodes.tokens)
        scores = score(run.logits, episodes)
        return {"two_choice": scores.two_choice.float(), "full": scores.full.float()} | factors(reference, run)

    return in_batches(of, band.episodes(reference.model, n, reference.seed + 1))
