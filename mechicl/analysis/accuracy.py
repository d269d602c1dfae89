"""A model's accuracies, with intervals that allow for how few characters and labels they rest on."""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Generator, Tensor

from mechicl.analysis.scoring import Scores, score
from mechicl.data.layout import Layout, Ranks
from mechicl.episodes.batch import Episodes
from mechicl.episodes.sampler import sample_episodes
from mechicl.model.hooked import HookedModel
from mechicl.progress import progress
from mechicl.seeds import stream

_RESAMPLES = 500
_BATCH = 128
_BANDS = ((1, 10), (11, 100), (101, 400), (800, 1200), (3000, 5000))


@dataclass(frozen=True)
class Estimate:
    """A mean and its 95% interval."""

    value: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        value, low, high = (f"{number:{spec or 'z.2f'}}" for number in (self.value, self.low, self.high))
        return f"{value} [{low}, {high}]"


@dataclass(frozen=True)
class Accuracy:
    """``ranks`` are those of the labels for ICL and of the classes for IWL. None stands for labels 0 and 1."""

    kind: str
    ranks: Ranks | None
    two_choice: Estimate
    full: Estimate
    outside: Estimate


def label_bands(layout: Layout) -> list[Ranks]:
    """Bands of label rank from the commonest to the 100 rarest, as far as the vocabulary reaches."""
    bands = {band for band in _BANDS if band[1] <= layout.trained_labels}
    return sorted(bands | {layout.middle_ranks(), layout.rarest_ranks()})


def evaluate(model: HookedModel, episodes: int, seed: int) -> list[Accuracy]:
    """The paper's four evaluations, with ICL by band of label rank."""
    layout = model.sampler.layout
    plan: list[tuple[str, Ranks | None]] = [("icl", band) for band in label_bands(layout)]
    plan += [("icl", None), ("icl_trained", layout.middle_ranks()), ("icl_trained", None)]
    plan += [("iwl", band) for band in ((1, min(10, layout.trained)), (11, layout.trained)) if band[0] <= band[1]]
    rows = []
    with progress("Evaluating", len(plan)) as advance:
        for kind, ranks in plan:
            rows.append(accuracy(model, kind, ranks, episodes, seed))
            advance(1)
    return rows


def accuracy(model: HookedModel, kind: str, ranks: Ranks | None, episodes: int, seed: int) -> Accuracy:
    layout = model.sampler.layout
    band = {"class_ranks" if kind == "iwl" else "label_ranks": ranks}
    batch = sample_episodes(model, kind, episodes, seed=seed, **band)
    scores = score_model(model, batch, layout.labels_per_class if kind == "iwl" else 1)
    hits = torch.stack([scores.two_choice, scores.full, scores.outside])
    estimates = bootstrap(hits.cpu(), clusters(batch, layout, kind), stream(seed, "bootstrap"))
    return Accuracy(kind, ranks, *estimates)


@torch.no_grad()
def score_model(model: HookedModel, episodes: Episodes, labels_per_class: int = 1) -> Scores:
    parts = (episodes[start : start + _BATCH] for start in range(0, len(episodes), _BATCH))
    return Scores.join([score(model.query_logits(part.tokens), part, labels_per_class) for part in parts])


def clusters(episodes: Episodes, layout: Layout, kind: str) -> list[Int[Tensor, "episode member"]]:
    """What episodes share. For ICL: their two characters, and their pair of labels. For IWL: the query's class."""
    classes = episodes.classes.cpu()
    if kind == "iwl":
        return [classes[:, -1:]]
    other = classes.gather(1, (classes != classes[:, -1:]).int().argmax(dim=1, keepdim=True))
    low, high = episodes.answers.cpu().sort(dim=1).values.split(1, dim=1)
    return [layout.character_of(torch.cat([classes[:, -1:], other], dim=1)), low * layout.labels + high]


def bootstrap(
    values: Bool[Tensor, "row episode"] | Float[Tensor, "row episode"],
    groupings: list[Int[Tensor, "episode member"]],
    rng: Generator,
) -> list[Estimate]:
    """Each row's mean, with a percentile interval from the pigeonhole bootstrap (Owen, 2007).

    Each grouping's units are resampled independently, and an episode counts as often as the product of the draws of
    all that it belongs to. That counts the noise of single episodes more than once, so it errs wide.
    """
    values = values.double()
    units = [grouping.unique(return_inverse=True)[1] for grouping in groupings]
    means = []
    for _ in range(_RESAMPLES):
        weights = torch.ones(values.shape[1], dtype=torch.float64)
        for unit in units:
            size = int(unit.max()) + 1
            draws = torch.randint(size, (size,), generator=rng).bincount(minlength=size)[unit]
            # An episode that shows one character twice still counts it once.
            weights *= torch.where((unit == unit[:, :1]).all(dim=1), draws[:, 0], draws.prod(dim=1))
        means.append(values @ weights / weights.sum())
    low, high = torch.stack(means).nanquantile(torch.tensor([0.025, 0.975], dtype=torch.float64), dim=0)
    return [Estimate(*row) for row in torch.stack([values.mean(dim=1), low, high], dim=1).tolist()]
