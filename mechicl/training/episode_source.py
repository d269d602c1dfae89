"""Training on episodes that a user's function draws."""

from collections.abc import Callable

import torch

from mechicl.errors import MechiclError
from mechicl.task.episodes import Episodes
from mechicl.task.layout import LabelRanks, Ranks
from mechicl.task.sampler import Sampler

EpisodeSource = Callable[[int, Callable[..., Episodes]], Episodes]
"""From the number of the coming update and a function that samples, to that update's batch."""

MIXTURE = ("p_bursty", "p_repeat", "p_relabel", "cycle_ranks")
"""The settings of the usual training episodes, which a source replaces."""


def draw_from(source: EpisodeSource, step: int, sampler: Sampler, rng: torch.Generator) -> Episodes:
    """The source's batch for this step, checked against the run's shape and images."""

    def sample(
        kind: str,
        n: int,
        *,
        label_ranks: LabelRanks | None = None,
        class_ranks: Ranks | None = None,
        classes: int | None = None,
        examples: int | None = None,
    ) -> Episodes:
        return sampler.sample(kind, n, rng, label_ranks, class_ranks, classes, examples)

    batch = source(step, sample)
    if not isinstance(batch, Episodes):
        raise MechiclError(f"episodes= gave a {type(batch).__name__}: return Episodes, joined by Episodes.join.")
    batch = Episodes(*(part.to(sampler.device, torch.long) for part in vars(batch).values()))
    _check(batch, sampler)
    return batch


def _check(batch: Episodes, sampler: Sampler) -> None:
    config = sampler.config
    size = config.batch_size
    slots = (size, config.pairs + 1)
    if (batch.tokens.shape, batch.classes.shape, batch.labels.shape) != ((size, config.positions), slots, slots):
        raise MechiclError(
            f"episodes= gave tokens of shape {list(batch.tokens.shape)}: return {size} episodes of {config.pairs} "
            "pairs and a query, with a class and a label for each image, or change batch_size."
        )
    known = (batch.labels >= 0) & (batch.labels < sampler.layout.labels)
    if not known.all() or not batch.tokens[:, 1::2].equal(batch.labels[:, :-1]):
        raise MechiclError(
            f"episodes= gave labels that are not those in its tokens, or not among the {sampler.layout.labels:,} "
            "outputs: change both together, as Episodes.relabelled does."
        )
    images = batch.tokens[:, ::2]
    stored = (images >= sampler.starts[0]) & (images < sampler.starts[-1] + sampler.counts[-1])
    if not stored.all() or not sampler.classes_of(images).equal(batch.classes):
        raise MechiclError(
            "episodes= gave images that are not of their classes in this run, as another model's tokens may not be: "
            "draw them with the sample function that it is given."
        )
