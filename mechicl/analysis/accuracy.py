"""A model's accuracies, with intervals that allow for how few characters and labels they rest on."""

from dataclasses import dataclass

import torch

from mechicl.analysis.intervals import Bootstrap, Estimate
from mechicl.analysis.scoring import Scores, score
from mechicl.data.layout import Ranks
from mechicl.episodes.batch import Episodes
from mechicl.episodes.sampler import sample_episodes
from mechicl.model.base import EpisodeModel
from mechicl.progress import progress

_BATCH = 128


@dataclass(frozen=True)
class Accuracy:
    """``ranks`` are those of the labels for ICL and of the classes for IWL. None stands for labels 0 and 1."""

    kind: str
    ranks: Ranks | None
    two_choice: Estimate
    full: Estimate
    outside: Estimate


def measure_accuracy(model: EpisodeModel, episodes: int = 2000, seed: int = 0) -> list[Accuracy]:
    """The paper's four evaluations, with ICL by band of label rank."""
    layout = model.sampler.layout
    plan: list[tuple[str, Ranks | None]] = [("icl", band) for band in layout.label_bands()]
    plan += [("icl", None), ("icl_trained", layout.middle_ranks()), ("icl_trained", None)]
    plan += [("iwl", band) for band in ((1, min(10, layout.trained)), (11, layout.trained)) if band[0] <= band[1]]
    rows = []
    with progress("Evaluating", len(plan)) as advance:
        for kind, ranks in plan:
            rows.append(accuracy(model, kind, ranks, episodes, seed))
            advance(1)
    return rows


def accuracy(model: EpisodeModel, kind: str, ranks: Ranks | None, episodes: int, seed: int) -> Accuracy:
    layout = model.sampler.layout
    band = {"class_ranks" if kind == "iwl" else "label_ranks": ranks}
    batch = sample_episodes(model, kind, episodes, seed=seed, **band)
    scores = score_model(model, batch, layout.labels_per_class if kind == "iwl" else 1)
    resampled = Bootstrap(batch, layout, kind, seed)
    return Accuracy(kind, ranks, *map(resampled.mean, (scores.two_choice, scores.full, scores.outside)))


@torch.no_grad()
def score_model(model: EpisodeModel, episodes: Episodes, labels_per_class: int = 1) -> Scores:
    parts = episodes.split(_BATCH)
    return Scores.join([score(model.query_logits(part.tokens), part, labels_per_class) for part in parts])
