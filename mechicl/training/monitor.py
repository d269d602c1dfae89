"""The evaluations that a run records as it trains."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields

import torch

from mechicl.model.clamps import Clamping
from mechicl.seeds import stream
from mechicl.task.episodes import Episodes
from mechicl.task.evaluations import BATCH, Evaluation, Scores, evaluations
from mechicl.task.layout import Layout, Ranks
from mechicl.task.patterns import pattern_score
from mechicl.task.sampler import Sampler
from mechicl.training.fast.transformer import FastTransformer, Trace
from mechicl.training.mechanism import best_head, logit_parts
from mechicl.training.network import Network

_MECHANISM = "previous_token", "induction", "right_logit", "heads_share", "mlps_share"
_STREAMS = {"icl_middle": "icl", "icl_band": "icl", "iwl_band": "iwl"}
"""Bands share a random stream, so they show the same images. Any other evaluation has the stream of its name."""


def is_built_in(name: str) -> bool:
    """Whether some run's rows of metrics have this key."""
    tests = evaluations(Layout(trained=4, heldout_characters=2, transforms=1, labels_per_class=1))
    accuracies = (f"{test}_{scoring.name}" for test in tests for scoring in fields(Scores))
    return name in ("format", "step", "seconds", "loss", *_MECHANISM, *accuracies)


def measure(network: Network, sampler: Sampler, episodes: int) -> dict[str, float]:
    """A row of metrics, on episodes that are the same at every step."""
    row: dict[str, float] = {}
    for name, evaluation in evaluations(sampler.layout).items():
        row |= accuracies(network, sampler, name, evaluation, episodes)
    return row | (_mechanism(network, sampler, episodes) if isinstance(network.transformer, FastTransformer) else {})


def accuracies(network: Network, sampler: Sampler, name: str, evaluation: Evaluation, n: int) -> dict[str, float]:
    """Under both scorings, with the share of answers outside the context."""
    rng = stream(network.config.seed, "monitor", _STREAMS.get(name, name), device=sampler.device)
    with _evaluating(network):
        episodes = evaluation.sample(sampler, n, rng)
        scores = evaluation.score(
            lambda part: network(network.fetch(part.tokens, rng), part.labels, part.classes), episodes, sampler.layout
        )
    return {f"{name}_{scoring}": hits.float().mean().item() for scoring, hits in vars(scores).items()}


def _mechanism(network: Network, sampler: Sampler, episodes: int) -> dict[str, float]:
    """The best heads' scores on ICL episodes, and who writes the answer on bursty ones, where both strategies work."""
    rng = stream(network.config.seed, "monitor", "mechanism", device=sampler.device)
    weights = network.weights()

    def traces(kind: str, ranks: Ranks | None) -> Iterator[tuple[Trace, Episodes]]:
        for part in sampler.sample(kind, episodes, rng, ranks).split(BATCH):
            yield network.trace(network.fetch(part.tokens, rng), part.labels, part.classes), part

    with _evaluating(network):
        scores = [
            (pattern_score(passed.patterns, part, "previous-token"), pattern_score(passed.patterns, part, "induction"))
            for passed, part in traces("icl", sampler.layout.middle_ranks())
        ]
        previous, induction = (best_head(torch.cat(column)) for column in zip(*scores, strict=True))
        row = {"previous_token": previous, "induction": induction}
        if Clamping(network.clamps).copy:
            # The logits do not come from the stream.
            return row
        heads, mlps, whole = torch.cat([logit_parts(weights, *passed) for passed in traces("bursty", None)]).mean(dim=0)
    shares = {"heads_share": (heads / whole).item(), "mlps_share": (mlps / whole).item()}
    return row | {"right_logit": whole.item()} | shares


@contextmanager
def _evaluating(network: Network) -> Iterator[None]:
    network.encoder.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        network.encoder.train(network.config.joint)
