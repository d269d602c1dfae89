"""A run's final figures."""

from typing import Any

import torch

from mechicl.model.size import flops_per_step, parameters
from mechicl.runs.folder import RunFolder
from mechicl.runs.images import StoredImages
from mechicl.training.monitor import accuracies, measure
from mechicl.training.trainer import Trainer

_MORE_EPISODES = 4


def summarise(folder: RunFolder, device: torch.device) -> dict[str, Any]:
    """Of the last saved state, on four times the episodes of a row of metrics, with ICL by band of label rank."""
    config = folder.read_config()
    trainer = Trainer(config, StoredImages.load(folder.images_file), device)
    seconds = trainer.restore(folder.state_file)
    network, sampler, episodes = trainer.network, trainer.sampler, _MORE_EPISODES * config.eval_episodes
    bands = [
        {"first_rank": ranks[0], "last_rank": ranks[1]}
        | accuracies(network, sampler, {"icl": ("icl", ranks, None)}, episodes)
        for ranks in sampler.layout.label_bands()
    ]
    return {
        "steps": trainer.step,
        "seconds": round(seconds, 1),
        "parameters": parameters(config, sampler.layout.labels),
        "flops": trainer.step * flops_per_step(config, sampler.layout.labels),
        "episodes": episodes,
        "metrics": measure(network, sampler, episodes),
        "bands": bands,
    }
