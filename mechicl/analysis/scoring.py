"""Scoring a model's answers."""

from dataclasses import dataclass, fields

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechicl.episodes.batch import Episodes


@dataclass(frozen=True)
class Scores:
    """For each episode: is the answer right by each scoring, and is it a label that the context does not show?"""

    two_choice: Bool[Tensor, " episode"]
    full: Bool[Tensor, " episode"]
    outside: Bool[Tensor, " episode"]

    @classmethod
    def join(cls, parts: list["Scores"]) -> "Scores":
        return cls(*(torch.cat([getattr(part, scoring.name) for part in parts]) for scoring in fields(cls)))


def score(logits: Float[Tensor, "episode label"], episodes: Episodes, labels_per_class: int = 1) -> Scores:
    """Two-choice sets the right label against the first other label of the context. Full takes the argmax of all.

    For IWL episodes, pass ``labels_per_class``: nothing there says which of a class's labels holds, so any is right.
    """
    answers, top = episodes.answers, logits.argmax(dim=1)
    right, wrong = logits.gather(1, answers).unbind(dim=1)
    full = top // labels_per_class == answers[:, 0] // labels_per_class
    return Scores(right > wrong, full, torch.all(episodes.labels[:, :-1] != top[:, None], dim=1))
