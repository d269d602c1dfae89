"""Precision and recall of edges on models with planted circuits, for the searches, EAP and EAP-IG."""

import json
import warnings
from collections import defaultdict

import torch

import probes
from benchmarks.planted import Planted, pointer_circuit, pointer_prompts
from study.scripts.results import RESULTS

KINDS = {"one path": (False, False), "a redundant path": (True, False), "a negative head": (False, True)}
SEEDS = 5
PROMPTS = 48
UPDATES = 100


def recovered(planted: Planted, seed: int, updates: int = UPDATES) -> dict[str, tuple[float, float]]:
    """Each method's precision and recall. A ranking is cut at the true size, so there the two are equal."""
    graph = probes.Graph.of(planted.model, 4, {"all": torch.ones(4, dtype=torch.bool)})
    draws = torch.Generator()
    task = (planted.model, *pointer_prompts(PROMPTS, seed), graph)
    size = len(planted.edges)
    truth = graph.mask([probes.Edge(*edge, "all") for edge in planted.edges])
    found = {
        name: probes.Circuit(graph, truth, probes.attribute_edges(*task, steps=steps)).strongest(size)
        for name, steps in (("EAP", 0), ("EAP-IG", 5))
    }
    found["`rank_edges`"] = probes.rank_edges(*task, updates=updates, generator=draws.manual_seed(seed)).strongest(size)
    found["`find_circuit`"] = probes.find_circuit(*task, trials=updates // 5, generator=draws.manual_seed(seed)).mask
    return {
        name: (float(truth[mask].float().mean()), float(mask[truth].float().mean())) for name, mask in found.items()
    }


def main() -> None:
    warnings.simplefilter("ignore", UserWarning)
    rows: dict[str, dict[str, list[tuple[float, float]]]] = {kind: defaultdict(list) for kind in KINDS}
    for kind, features in KINDS.items():
        for seed in range(SEEDS):
            for method, scores in recovered(pointer_circuit(*features, seed), seed).items():
                rows[kind][method].append(scores)
        print(kind, dict(rows[kind]))
    report = {"format": 1, "prompts": PROMPTS, "updates": UPDATES, "circuits": rows}
    (RESULTS / "planted-circuits.json").write_text(json.dumps(report) + "\n")


if __name__ == "__main__":
    main()
