"""The model's answers to ICL episodes, with labels spread evenly in log rank."""

from dataclasses import dataclass, fields

import torch
from jaxtyping import Float, Int
from torch import Generator, Tensor

from mechicl.model.hooked import HookedModel
from mechicl.model.sampling import sample_episodes
from mechicl.studies.shared.shared_context import Contexts, three_logits
from mechicl.task.episodes import Episodes
from mechicl.task.layout import Layout

_QUERY_SIDES = [0, 1] * 3
_MOST_CLASSES = 4000
_UNTRAINED_SHARE = 0.01


@dataclass(frozen=True)
class Examples:
    """``logits`` are the model's, for the two sides' ``labels`` and for the best label outside."""

    images: Int[Tensor, "n pair"]
    sides: Int[Tensor, "n pair"]
    queries: Int[Tensor, "n query"]
    labels: Int[Tensor, "n 2"]
    logits: Float[Tensor, "n query 3"]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Int[Tensor, " row"]) -> "Examples":
        return Examples(*(getattr(self, field.name)[rows] for field in fields(self)))


def label_pairs(layout: Layout, n: int, rng: Generator, untrained: float = 0.0) -> Int[Tensor, "n 2"]:
    """Two different labels. A trained one's chance goes as 1 / rank, and the others share ``untrained``."""
    chances = 1 / layout.ranks().to(rng.device)
    chances[layout.trained_labels :] = untrained * chances.sum() / max(layout.labels - layout.trained_labels, 1)
    labels = torch.multinomial(chances, 2 * n, replacement=True, generator=rng).view(n, 2)
    while (equal := labels[:, 0] == labels[:, 1]).any():
        labels[equal] = torch.multinomial(chances, 2 * int(equal.sum()), replacement=True, generator=rng).view(-1, 2)
    return labels


def episodes_of_all_ranks(model: HookedModel, n: int, seed: int, rng: Generator) -> Episodes:
    """What a program is tested on: held-out classes, under labels that ``rng`` spreads evenly in log rank."""
    return sample_episodes(model, "icl", n, seed=seed).relabelled(label_pairs(model.sampler.layout, n, rng))


def gather_examples(model: HookedModel, contexts: int, rng: Generator) -> Examples:
    """Their images are of the rarest training classes, which memory knows least. Held-out ones are for tests."""
    layout = model.sampler.layout
    drawn = Contexts.draw(model.sampler, range(min(layout.trained, _MOST_CLASSES)), contexts, _QUERY_SIDES, rng)
    labels = label_pairs(layout, contexts, rng, _UNTRAINED_SHARE)
    logits = three_logits(model, drawn, labels, "Running the model")
    return Examples(drawn.images, drawn.sides, drawn.queries, labels, logits.float())
