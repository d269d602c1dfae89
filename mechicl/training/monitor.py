"""The evaluations that a run records as it trains."""

import torch

from mechicl.analysis.scoring import Scores, score
from mechicl.config import Config
from mechicl.data.layout import Layout, Ranks
from mechicl.episodes.sampler import Sampler
from mechicl.seeds import stream
from mechicl.training.network import Network

_BATCH = 64


def evaluations(layout: Layout) -> dict[str, tuple[str, Ranks | None, Ranks | None]]:
    """By name: the kind of episode, its label ranks and its class ranks."""
    classes = layout.trained
    return {
        "icl": ("icl", layout.middle_ranks(), None),
        "icl_rare": ("icl", layout.rarest_ranks(), None),
        "icl_01": ("icl", None, None),
        "icl_trained": ("icl_trained", layout.middle_ranks(), None),
        "iwl_common": ("iwl", None, (1, min(10, classes))),
        "iwl_rare": ("iwl", None, (min(11, classes), classes)),
    }


@torch.no_grad()
def measure(network: Network, sampler: Sampler, config: Config) -> dict[str, float]:
    """Every evaluation under both scorings, with the share of answers outside the context, on fixed episodes."""
    network.encoder.eval()
    row: dict[str, float] = {}
    for name, (kind, label_ranks, class_ranks) in evaluations(sampler.layout).items():
        rng = stream(config.seed, "monitor", name, device=sampler.device)
        episodes = sampler.sample(kind, config.eval_episodes, rng, label_ranks, class_ranks)
        parts = [episodes[start : start + _BATCH] for start in range(0, len(episodes), _BATCH)]
        synonyms = config.labels_per_class if kind == "iwl" else 1
        scores = [score(network(network.fetch(part.tokens, rng), part.labels), part, synonyms) for part in parts]
        row |= {f"{name}_{scoring}": hits.float().mean().item() for scoring, hits in vars(Scores.join(scores)).items()}
    network.encoder.train(config.joint)
    return row
