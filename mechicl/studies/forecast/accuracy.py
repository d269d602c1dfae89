"""Each label's full-output ICL accuracy, forecast from a few episodes of its own.

Measuring 13,000 labels on hundreds of episodes each would take hours. So there are two cheap kinds of evidence:

1. Every label is the right one in the same two contexts. Its margins there tell labels apart, but those contexts may be
   easy or hard.
2. Fresh contexts go to labels drawn at random, more to the common ones, which differ most. These have no bias, but
   most labels get none.

A logistic regression from the margins and the rank to the fresh outcomes calibrates the first kind. A label's forecast
is that, moved towards its own fresh outcomes as far as it has any.
"""

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Generator, Tensor

from mechicl.model.hooked import HookedModel
from mechicl.seeds import stream
from mechicl.studies.shared.checks import checked_seed, require_studiable
from mechicl.studies.shared.shared_context import Contexts, three_logits
from probes import exact

_SHARED_CONTEXTS = 2
_QUERIES = 4
_FRESH_CONTEXTS = 16_000
_MOST_FRESH_A_LABEL = 128
_EQUALLY_COMMON = 16
"""A label's share of the fresh contexts is in proportion to 1 / (rank + this)."""
_WORTH_OF_THE_REGRESSION = 16
"""In a label's own fresh contexts."""
_RIDGE = 1e-4


@exact
def forecast_selection(model: HookedModel, seed: int = 0) -> Float[Tensor, " label"]:
    """Each label's expected full-output ICL accuracy, beside another label of middle rank.

    It runs every label in two shared contexts, and calibrates the margins there on fresh episodes of labels drawn at
    random. So it follows any edit to the weights, and any hook. It takes under a minute at 12 layers.

    Args:
        model: A model from `load` or `train_model`.
        seed: The seed of the episodes.

    Returns:
        The accuracies by label id, ``[label]``.

    Examples:
        >>> forecast = mechicl.forecast_selection(mechicl.load("runs/tiny"))
        >>> forecast.shape == (mechicl.load("runs/tiny").cfg.d_vocab,)
        True
    """
    require_studiable(model)
    rng = stream(checked_seed(seed), "forecast", device=model.cfg.device)
    ranks = model.sampler.layout.ranks().to(model.W_E)
    features = torch.cat([_shared_margins(model, rng), *(ranks.log()[:, None] ** power for power in (1, 2, 3))], dim=1)

    count = min(_FRESH_CONTEXTS, _MOST_FRESH_A_LABEL * len(ranks))
    labels = torch.multinomial(1 / (ranks + _EQUALLY_COMMON), count, replacement=True, generator=rng)
    contexts, rivals = _draw(model, count, rng)
    wins = (_run(model, contexts, labels, rivals, "Running fresh episodes").argmax(dim=2) == 0).to(ranks).mean(dim=1)

    expected = _logistic_regression(features, labels, wins)
    total = (_WORTH_OF_THE_REGRESSION * expected).index_add(0, labels, wins)
    return total / (_WORTH_OF_THE_REGRESSION + labels.bincount(minlength=len(ranks)))


def _draw(model: HookedModel, n: int, rng: Generator) -> tuple[Contexts, Int[Tensor, "n 2"]]:
    """With a wrong label of middle rank for each, and a spare for when that is the right one."""
    sampler = model.sampler
    middle = sampler.layout.labels_at(sampler.layout.middle_ranks())
    contexts = Contexts.draw(sampler, sampler.layout.heldout, n, [0] * _QUERIES, rng)
    return contexts, sampler.two_of(middle, n, rng, "labels")


def _run(
    model: HookedModel, contexts: Contexts, right: Int[Tensor, " n"], rivals: Int[Tensor, "n 2"], activity: str
) -> Float[Tensor, "n query 3"]:
    wrong = torch.where(rivals[:, 0] == right, rivals[:, 1], rivals[:, 0])
    return three_logits(model, contexts, torch.stack([right, wrong], dim=1), activity)


def _shared_margins(model: HookedModel, rng: Generator) -> Float[Tensor, "label feature"]:
    """In each shared context: the label's mean margin over the wrong one and over the outside, and its probability."""
    contexts, rivals = _draw(model, _SHARED_CONTEXTS, rng)
    every = torch.arange(model.cfg.d_vocab, device=rivals.device)
    labels, rows = torch.cartesian_prod(every, every[:_SHARED_CONTEXTS]).T
    logits = _run(model, contexts[rows], labels, rivals[rows], "Running every label")
    margins = logits[..., :1] - logits[..., 1:]
    found = torch.cat([margins, (logits / 2).softmax(dim=2)[..., :1]], dim=2)
    return found.mean(dim=1).view(len(every), -1)


@torch.enable_grad()
def _logistic_regression(
    features: Float[Tensor, "label feature"], labels: Int[Tensor, " n"], wins: Float[Tensor, " n"]
) -> Float[Tensor, " label"]:
    seen = features[labels]
    features = F.pad((features - seen.mean(dim=0)) / seen.std(dim=0).clamp(min=1e-6), (0, 1), value=1.0)
    seen = features[labels]
    slopes = features.new_zeros(features.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([slopes], max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        value = F.binary_cross_entropy_with_logits(seen @ slopes, wins) + _RIDGE * slopes[:-1].square().sum()
        value.backward()
        return value

    optimizer.step(loss)
    return (features @ slopes.detach()).sigmoid()
