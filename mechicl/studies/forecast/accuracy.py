"""Each label's full-output ICL accuracy, forecast from a few episodes of its own.

Measuring 13,000 labels on hundreds of episodes each would take hours. So the labels go in tiers by rank, and in each:

1. Every label is the right one in the same few contexts. Its margins there tell the labels apart, with far less noise
   than wins and losses would. But those contexts may be easy or hard.
2. Fresh contexts go to labels drawn at random. These have no bias, but most labels get none.
3. A logistic regression from the margins to the fresh wins gives every label's forecast.
"""

import math

import torch
from jaxtyping import Float, Int
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale
from torch import Generator, Tensor

from mechicl.model.hooked import HookedModel
from mechicl.seeds import stream
from mechicl.studies.shared.checks import checked_seed, require_studiable
from mechicl.studies.shared.shared_context import Contexts, three_logits
from mechicl.studies.shared.unembedding import folded_unembedding
from probes import exact

_TIERS = ((128, 48), (1024, 12), (4096, 4), (math.inf, 2))
"""Each one's last rank, and its number of shared contexts. The common labels are few, and differ most."""
_SHALLOW = 4
"""Up to so many layers, contexts are cheap enough to take twice as many."""
_FRESH_CONTEXTS = 2000
_MOST_FRESH_A_LABEL = 16
_QUERIES = 4


@exact
def forecast_selection(model: HookedModel, seed: int = 0) -> Float[Tensor, " label"]:
    """Each label's expected full-output ICL accuracy, beside another label of middle rank.

    It runs every label in a few shared contexts, and calibrates the margins there on fresh episodes of labels drawn at
    random. So it follows any edit to the weights, and any hook. At 12 layers it takes about a minute.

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
    weights, biases = folded_unembedding(model)
    sizes = torch.stack([ranks.log(), model.W_E.norm(dim=1), weights.norm(dim=1), biases], dim=1)
    effort = 2 if model.cfg.n_layers <= _SHALLOW else 1
    forecast = torch.empty_like(ranks)
    before = 0.0
    for last, shared in _TIERS:
        labels = ((ranks > before) & (ranks <= last)).nonzero()[:, 0]
        if len(labels):
            name = f"ranks {before + 1:,.0f} to {min(last, ranks.max().item()):,.0f}"
            margins = _shared_margins(model, labels, effort * shared, rng, f"Running the labels of {name}")
            count = effort * min(_FRESH_CONTEXTS, _MOST_FRESH_A_LABEL * len(labels))
            drawn = torch.multinomial(1 / ranks[labels].sqrt(), count, replacement=True, generator=rng)
            contexts, rivals = _draw(model, count, rng)
            wins = _run(model, contexts, labels[drawn], rivals, "Calibrating them").argmax(dim=2) == 0
            features = torch.cat([margins, sizes[labels]], dim=1)
            forecast[labels] = _logistic_regression(features, drawn, wins.to(ranks).mean(dim=1))
        before = last
    return forecast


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


def _shared_margins(
    model: HookedModel, labels: Int[Tensor, " label"], count: int, rng: Generator, activity: str
) -> Float[Tensor, "label feature"]:
    """A label's mean margin over the wrong one and over the outside, and the log odds of its softened wins."""
    contexts, rivals = _draw(model, count, rng)
    right, rows = torch.cartesian_prod(labels, torch.arange(count, device=labels.device)).T
    logits = _run(model, contexts[rows], right, rivals[rows], activity).view(len(labels), -1, 3)
    margins = (logits[..., :1] - logits[..., 1:]).mean(dim=1)
    return torch.cat([margins, logits.softmax(dim=2)[..., :1].mean(dim=1).logit(eps=0.01)], dim=1)


def _logistic_regression(
    features: Float[Tensor, "label feature"], drawn: Int[Tensor, " n"], wins: Float[Tensor, " n"]
) -> Float[Tensor, " label"]:
    """Each context counts as a win and as a loss, weighted by the share of its queries that were."""
    scaled = scale(features.cpu().double().numpy())
    rows = drawn.repeat(2).cpu().numpy()
    outcomes = [1] * len(drawn) + [0] * len(drawn)
    fitted = LogisticRegression(max_iter=1000).fit(scaled[rows], outcomes, torch.cat([wins, 1 - wins]).cpu().numpy())
    return torch.as_tensor(fitted.predict_proba(scaled)[:, 1]).to(features)
