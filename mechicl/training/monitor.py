"""The evaluations that a run records as it trains."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from mechicl.data.layout import Ranks
from mechicl.episodes.batch import Episodes
from mechicl.episodes.evaluations import Evaluation, evaluations
from mechicl.episodes.sampler import Sampler
from mechicl.model.fast_transformer import FastTransformer, Trace
from mechicl.seeds import stream
from mechicl.training.mechanism import best_head, logit_parts, pattern_scores
from mechicl.training.network import Network

_BATCH = 64


def measure(network: Network, sampler: Sampler, episodes: int) -> dict[str, float]:
    """A row of metrics, on episodes that are the same at every step."""
    row: dict[str, float] = {}
    for name, evaluation in evaluations(sampler.layout).items():
        row |= accuracies(network, sampler, name, evaluation, episodes)
    return row | (_mechanism(network, sampler, episodes) if isinstance(network.transformer, FastTransformer) else {})


def accuracies(network: Network, sampler: Sampler, name: str, evaluation: Evaluation, n: int) -> dict[str, float]:
    """Under both scorings, with the share of answers outside the context."""
    rng = stream(network.config.seed, "monitor", name, device=sampler.device)
    with _evaluating(network):
        episodes = evaluation.sample(sampler, n, rng)
        scores = evaluation.score(
            lambda part: network(network.fetch(part.tokens, rng), part.labels), episodes, sampler.layout
        )
    return {f"{name}_{scoring}": hits.float().mean().item() for scoring, hits in vars(scores).items()}


def _mechanism(network: Network, sampler: Sampler, episodes: int) -> dict[str, float]:
    """The best heads' scores on ICL episodes, and who writes the answer on bursty ones, where both strategies work."""
    rng, weights = stream(network.config.seed, "monitor", "mechanism", device=sampler.device), network.weights()
    assert isinstance(network.transformer, FastTransformer)
    trace = network.transformer.trace

    def traces(kind: str, ranks: Ranks | None) -> Iterator[tuple[Trace, Episodes]]:
        for part in sampler.sample(kind, episodes, rng, ranks).split(_BATCH):
            yield trace(network.vectors(network.fetch(part.tokens, rng)), part.labels), part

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
