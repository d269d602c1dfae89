"""Bands of labels of like frequency, and ICL episodes that differ only in their band."""

from dataclasses import dataclass

from mechicl.model.hooked import HookedModel
from mechicl.model.sampling import sample_episodes
from mechicl.seeds import stream
from mechicl.task.episodes import Episodes
from mechicl.task.layout import UNTRAINED, Layout, Ranks, band_name


@dataclass(frozen=True)
class Band:
    """``ranks`` is None for the held-out classes' labels, which training never shows."""

    ranks: Ranks | None
    labels: range

    @classmethod
    def at(cls, layout: Layout, ranks: Ranks | None) -> "Band":
        return cls(ranks, layout.labels_at(ranks or UNTRAINED))

    @property
    def name(self) -> str:
        return band_name(self.ranks or UNTRAINED)

    def episodes(self, model: HookedModel, n: int, seed: int) -> Episodes:
        """For one seed, every band has the same images in the same order."""
        rng = stream(seed, "labels", self.ranks, device=model.cfg.device)
        labels = model.sampler.two_of(self.labels, n, rng, "labels")
        return sample_episodes(model, "icl", n, seed=seed).relabelled(labels)
