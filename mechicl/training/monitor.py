"""The evaluations that a run records as it trains."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from mechicl.analysis.scoring import Scores, score
from mechicl.data.layout import Layout, Ranks
from mechicl.episodes.batch import Episodes
from mechicl.episodes.sampler import Sampler
from mechicl.model.fast_transformer import FastTransformer
from mechicl.seeds import stream
from mechicl.training.mechanism import Trace, best_head, logit_parts, pattern_scores, trace
from mechicl.training.network import Network

Evaluations = dict[str, tuple[str, Ranks | None, Ranks | None]]
"""By name: the kind of episode, its label ranks and its class ranks."""

_BATCH = 64


def evaluations(layout: Layout) -> Evaluations:
    classes = layout.trained
    return {
        "icl": ("icl", layout.middle_ranks(), None),
        "icl_rare": ("icl", layout.rarest_ranks(), None),
        "icl_01": ("icl", None, None),
        "icl_trained": ("icl_trained", layout.middle_ranks(), None),
        "iwl_common": ("iwl", None, (1, min(10, classes))),
        "iwl_rare": ("iwl", None, (min(11, classes), classes)),
        "flipped": ("flipped", None, None),
    } | ({"label_only": ("label_only", None, None)} if classes >= 4 else {})


def measure(network: Network, sampler: Sampler, episodes: int) -> dict[str, float]:
    """A row of metrics, on episodes that are the same at every step."""
    row = accuracies(network, sampler, evaluations(sampler.layout), episodes)
    return row | (mechanism(network, sampler, episodes) if isinstance(network.transformer, FastTransformer) else {})


def accuracies(network: Network, sampler: Sampler, wanted: Evaluations, episodes: int) -> dict[str, float]:
    """Each evaluation under both scorings, with the share of answers outside the context."""
    row: dict[str, float] = {}
    with _evaluating(network):
        for name, (kind, label_ranks, class_ranks) in wanted.items():
            rng = stream(network.config.seed, "monitor", name, device=sampler.device)
            parts = sampler.sample(kind, episodes, rng, label_ranks, class_ranks).split(_BATCH)
            synonyms = sampler.layout.labels_per_class if kind in ("iwl", "label_only") else 1
            scores = [score(network(network.fetch(part.tokens, rng), part.labels), part, synonyms) for part in parts]
            row |= {f"{name}_{key}": hits.float().mean().item() for key, hits in vars(Scores.join(scores)).items()}
    return row


def mechanism(network: Network, sampler: Sampler, episodes: int) -> dict[str, float]:
    """The best heads' scores on ICL episodes, and who writes the answer on bursty ones, where both strategies work."""
    rng, weights = stream(network.config.seed, "monitor", "mechanism", device=sampler.device), network.weights()

    def traces(kind: str, ranks: Ranks | None) -> Iterator[tuple[Trace, Episodes]]:
        for part in sampler.sample(kind, episodes, rng, ranks).split(_BATCH):
            yield trace(weights, network.config.layers, network.vectors(network.fetch(part.tokens, rng)), part), part

    with _evaluating(network):
        scores = [
            (pattern_scores(*passed, "previous-token"), pattern_scores(*passed, "induction"))
            for passed in traces("icl", sampler.layout.middle_ranks())
        ]
        heads, mlps, whole = torch.cat([logit_parts(weights, *passed) for passed in traces("bursty", None)]).mean(dim=0)
    previous, induction = (best_head(torch.cat(column)) for column in zip(*scores, strict=True))
    shares = {"heads_share": (heads / whole).item(), "mlps_share": (mlps / whole).item()}
    return {"previous_token": previous, "induction": induction, "right_logit": whole.item()} | shares


@contextmanager
def _evaluating(network: Network) -> Iterator[None]:
    network.encoder.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        network.encoder.train(network.config.joint)
