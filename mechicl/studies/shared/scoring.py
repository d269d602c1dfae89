"""The one loop over episodes, and with it the one way to score them under an edit."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechicl.model.episode_model import EpisodeModel
from mechicl.task.episodes import Episodes
from probes import last_logits

BATCH = 128

Logits = Float[Tensor, "n label"]
Edit = tuple[str, Callable[[Tensor], Tensor | None]]
"""A hook's name, and a function from its activation to a replacement."""
Values = dict[str, Tensor]
"""Quantities by name, each with a value for every episode."""


def in_batches(measure: Callable[..., Any], *aligned: Episodes | Tensor, size: int = BATCH) -> Any:
    """Calls ``measure`` on a batch of each of ``aligned`` at a time, and joins what it returns.

    That is a tensor with a row for each episode, or any nesting of lists and dicts of such tensors.
    """
    batches = zip(*(each.split(size) for each in aligned), strict=True)
    return _joined([measure(*batch) for batch in batches])


def _joined(parts: list[Any]) -> Any:
    if isinstance(parts[0], Mapping):
        return {key: _joined([part[key] for part in parts]) for key in parts[0]}
    if isinstance(parts[0], list):
        return [_joined(list(each)) for each in zip(*parts, strict=True)]
    return torch.cat(parts)


@dataclass(frozen=True)
class Scored:
    """What a model answered in each episode. It keeps a few logits of each, so memory does not grow with the labels.

    ``own_logits`` are those of ``episodes.labels``, and ``rival_logit`` is the best of any other label's.
    """

    episodes: Episodes
    answer: Int[Tensor, " n"]
    own_logits: Float[Tensor, "n slot"]
    rival_logit: Float[Tensor, " n"]

    @property
    def logit_diff(self) -> Float[Tensor, " n"]:
        """The right label's logit, less that of the first other label of the context."""
        is_wrong = self.episodes.labels == self.episodes.answers[:, 1:]
        wrong = self.own_logits.gather(1, is_wrong.int().argmax(dim=1, keepdim=True))
        return self.own_logits[:, -1] - wrong[:, 0]

    @property
    def margin(self) -> Float[Tensor, " n"]:
        """The right label's logit, less the best rival's."""
        return self.own_logits[:, -1] - self.rival_logit

    @property
    def two_choice(self) -> Float[Tensor, " n"]:
        return (self.logit_diff > 0).float()

    @property
    def full(self) -> Float[Tensor, " n"]:
        return self.recalled(labels_per_class=1)

    @property
    def outside(self) -> Bool[Tensor, " n"]:
        return (self.episodes.labels[:, :-1] != self.answer[:, None]).all(dim=1)

    def recalled(self, labels_per_class: int) -> Float[Tensor, " n"]:
        """Full-output scoring in which any label of the query's class is right, as it is for IWL."""
        return (self.answer // labels_per_class == self.episodes.labels[:, -1] // labels_per_class).float()


def score_episodes(model: EpisodeModel, episodes: Episodes, edits: Iterable[Edit] = ()) -> Scored:
    """Each edit sees a batch at a time. One that depends on the episode belongs in `score_variants`."""
    hooks = list(edits)

    def run(tokens: Int[Tensor, "n position"]) -> list[Logits]:
        return [last_logits(model, tokens, hooks) if hooks else model.query_logits(tokens)]

    return score_variants(run, episodes)[0]


@torch.no_grad()
def score_variants(run: Callable[[Tensor], Iterable[Tensor]], episodes: Episodes) -> list[Scored]:
    """``run`` turns a batch's tokens into the query's logits under each of several edits, which may share work."""

    def read(logits: Logits, batch: Episodes) -> Values:
        return {
            "answer": logits.argmax(dim=1),
            "own_logits": logits.gather(1, batch.labels),
            "rival_logit": logits.scatter(1, batch.labels, -torch.inf).amax(dim=1),
        }

    variants = in_batches(lambda batch: [read(logits, batch) for logits in run(batch.tokens)], episodes)
    return [Scored(episodes, **variant) for variant in variants]
