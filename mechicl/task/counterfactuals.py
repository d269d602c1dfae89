"""Counterfactuals of ICL episodes, each of which changes one step of the in-context answer."""

from dataclasses import dataclass

import torch
from jaxtyping import Int
from torch import Tensor

from mechicl.errors import MechiclError
from mechicl.task.episodes import Episodes, interleave
from mechicl.task.layout import LabelRanks
from mechicl.task.sampler import Sampler


@dataclass(frozen=True)
class Pairs:
    """Episodes and their counterfactuals, from `sample_pairs`. ``pairs[0]`` is one pair, and ``pairs[:8]`` eight.

    Attributes:
        clean: The original episodes.
        corrupt: The same with one thing changed.
        from_weights: Whether they test recall. The wrong answer is then the label of the counterfactual's query.

    Examples:
        >>> clean_tokens, corrupt_tokens, answers = pairs.arguments
        >>> clean_tokens[:, ::2].equal(corrupt_tokens[:, ::2])
        True
    """

    clean: Episodes
    corrupt: Episodes
    from_weights: bool = False

    def __len__(self) -> int:
        return len(self.clean)

    def __getitem__(self, rows: int | slice | list[int] | Tensor) -> "Pairs":
        return Pairs(self.clean[rows], self.corrupt[rows], self.from_weights)

    @property
    def answers(self) -> Int[Tensor, "*episode 2"]:
        if self.from_weights:
            return torch.stack([self.clean.labels[..., -1], self.corrupt.labels[..., -1]], dim=-1)
        return self.clean.answers

    @property
    def arguments(
        self,
    ) -> tuple[Int[Tensor, "episode position"], Int[Tensor, "episode position"], Int[Tensor, "episode 2"]]:
        """For a probe of pairs: ``probes.patch_activations(model, *pairs.arguments)``."""
        batch = self[:]
        return batch.clean.tokens, batch.corrupt.tokens, batch.answers


def with_labels_swapped(episodes: Episodes) -> Pairs:
    """In the counterfactual, the right label and the wrong one have changed places. Any others stay."""
    right, wrong = episodes.answers.split(1, dim=-1)

    def swapped(ids: Tensor) -> Tensor:
        return torch.where(ids == right, wrong, torch.where(ids == wrong, right, ids))

    return Pairs(episodes, Episodes(swapped(episodes.tokens), episodes.classes, swapped(episodes.labels)))


def images_needed(pairs: int) -> int:
    """Of a class, for an ICL episode in which the query is none of its matches."""
    return (pairs + 1) // 2 + 1


def counterfactual_of(
    sampler: Sampler, clean: Episodes, name: str, to_ranks: LabelRanks | None, rng: torch.Generator
) -> Episodes:
    """See ``mechicl.sample_pairs``."""
    if name in ("swap-labels", "conflict"):
        return clean.relabelled(clean.answers.flip(1))
    if name == "change-rank":
        band = sampler.layout.labels_at(to_ranks or sampler.layout.rarest_ranks())
        return clean.relabelled(sampler.two_of(band, len(clean), rng, "labels"))
    images = clean.tokens[:, ::2]
    classes = clean.classes
    labels = clean.labels
    pairs = sampler.pairs
    slot = sampler.own
    matches = classes == classes[:, -1:]
    is_query = slot == pairs
    # Slots in the order: those of the other class, those of the query's, the query.
    order = matches.int().argsort(dim=1, stable=True)
    both_classes = classes.gather(1, order[:, ::pairs])
    other_class = both_classes[:, :1]
    other_label = labels.gather(1, order[:, :1])

    def unused_image(of: Int[Tensor, "n 1"]) -> Int[Tensor, "n 1"]:
        spare = sampler.images(of.expand(-1, images_needed(pairs)), rng)
        return spare.gather(1, (spare[:, :, None] != images[:, None]).all(dim=2).int().argmax(dim=1, keepdim=True))

    if name == "swap-images":
        others = (~matches).sum(dim=1, keepdim=True)
        # A slot swaps with that of the same number in the other class. With an odd number of pairs, one has none.
        places = torch.where(slot < others, slot + others, slot - others)
        alone = (places >= torch.where(slot < others, pairs, others)) & ~is_query
        partner = order.scatter(1, order, order.gather(1, torch.where(alone | is_query, slot, places)))
        classes = torch.where(is_query, classes, torch.where(matches, other_class, both_classes[:, 1:]))
        images = images.gather(1, partner)
        labels = torch.where(is_query, other_label, labels)
        if pairs % 2:
            alone = alone.scatter(1, order, alone)
            images = torch.where(alone, unused_image((classes * alone).sum(dim=1, keepdim=True)), images)
    elif name == "swap-query":
        images = torch.where(is_query, unused_image(other_class), images)
        classes = torch.where(is_query, other_class, classes)
        labels = torch.where(is_query, other_label, labels)
    else:
        if len(sampler.layout.heldout) < 3:
            raise MechiclError("remove-support needs a third held-out class: train with more --heldout-characters.")
        third = sampler.other_than(both_classes, sampler.layout.heldout, 1, rng)
        classes = torch.where(matches & ~is_query, third, classes)
        images = torch.where(matches & ~is_query, sampler.images(classes, rng), images)
    return Episodes(interleave(images, labels), classes, labels)
