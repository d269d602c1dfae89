"""The evaluations of training, sweeps and ``evaluate``: which episodes, and how an answer is scored."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechicl.task.episodes import Episodes
from mechicl.task.layout import UNTRAINED, LabelRanks, Layout, Ranks
from mechicl.task.sampler import Sampler

BATCH = 64
"""Episodes that are scored at once."""


@dataclass(frozen=True)
class Scores:
    """For each episode: is the answer right by each scoring, and is it a label that the context does not show?"""

    two_choice: Bool[Tensor, " episode"]
    full: Bool[Tensor, " episode"]
    outside: Bool[Tensor, " episode"]


def score(logits: Float[Tensor, "episode label"], episodes: Episodes, labels_per_class: int = 1) -> Scores:
    """Two-choice sets the right label against the first other label of the context. Full takes the argmax of all.

    For IWL episodes, pass ``labels_per_class``: nothing there says which of a class's labels holds, so any is right.
    """
    answers = episodes.answers
    top = logits.argmax(dim=1)
    right, wrong = logits.gather(1, answers).unbind(dim=1)
    full = top // labels_per_class == answers[:, 0] // labels_per_class
    return Scores(right > wrong, full, torch.all(episodes.labels[:, :-1] != top[:, None], dim=1))


@dataclass(frozen=True)
class Evaluation:
    """A kind of episode. ``ranks`` are the classes' for IWL, and otherwise the labels'."""

    kind: str
    ranks: LabelRanks | None = None

    def sample(self, sampler: Sampler, n: int, rng: torch.Generator) -> Episodes:
        if self.kind == "iwl":
            assert self.ranks != UNTRAINED
            return sampler.sample(self.kind, n, rng, class_ranks=self.ranks)
        return sampler.sample(self.kind, n, rng, label_ranks=self.ranks)

    def synonyms(self, layout: Layout) -> int:
        """How many labels count as right."""
        return layout.labels_per_class if self.kind in ("iwl", "label_only") else 1

    @torch.no_grad()
    def score(self, answer: Callable[[Episodes], Tensor], episodes: Episodes, layout: Layout) -> Scores:
        """``answer`` gives the query's logits for a batch."""
        parts = [score(answer(part), part, self.synonyms(layout)) for part in episodes.split(BATCH)]
        return Scores(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))


COMMONEST_PAIR = Evaluation("icl", (1, 2))
"""The paper's text calls its two test labels the commonest. In its code they are the rarest, our labels 0 and 1."""


def evaluations(layout: Layout) -> dict[str, Evaluation]:
    """By their names in ``metrics.jsonl``."""
    classes = layout.trained
    return {
        "icl_middle": Evaluation("icl", layout.middle_ranks()),
        "icl_rare": Evaluation("icl", layout.rarest_ranks()),
        "icl_01": Evaluation("icl"),
        "icl_trained": Evaluation("icl_trained", layout.middle_ranks()),
        "iwl_common": Evaluation("iwl", (1, min(10, classes))),
        "iwl_rare": Evaluation("iwl", (min(11, classes), classes)),
        "flipped": Evaluation("flipped"),
    } | ({"label_only": Evaluation("label_only")} if classes >= 4 else {})


def icl_by_band(layout: Layout) -> dict[Ranks, Evaluation]:
    return {ranks: Evaluation("icl", ranks) for ranks in layout.label_bands()}
