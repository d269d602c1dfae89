"""Function vectors on two small models and three tasks, and whether their heads are the induction heads.

The prediction, made before the first run: of the ten heads with the largest indirect effects, fewer than half are
induction heads in each of the six cases, and over all six there are more than chance would give. An induction head has
a score above 0.3 on repeated random tokens.
"""

import argparse
import random
from pathlib import Path
from typing import Any

import torch

import probes

MODELS = ("distilbert/distilgpt2", "EleutherAI/pythia-70m")
TASKS = ("country-capital", "present-past", "singular-plural")
PAIRS = 128
PROMPTS = 16
HALF = 20
INDUCTION = 0.3


def induction_heads(model: Any) -> set[str]:
    first = torch.randint(1000, 10_000, (8, HALF), generator=torch.Generator().manual_seed(0))
    targets = torch.ones(HALF + 1, dtype=torch.bool).diag(1 - HALF)
    targets[:, 0] = False
    scores = probes.attention_scores(model, first.repeat(1, 2), targets).select(measure="score").values
    return {f"L{layer}H{head}" for layer, head in (scores > INDUCTION).nonzero().tolist()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the tasks' JSON files, from ericwtodd/function_vectors")
    args = parser.parse_args()
    for name in MODELS:
        model = probes.load_model(name)
        induction = induction_heads(model)
        print(f"{name}: induction heads {sorted(induction)} of {model.cfg.n_layers * model.cfg.n_heads}")
        for title in TASKS:
            columns = probes.read_task_file(args.folder / f"{title}.json")
            pairs = random.Random(0).sample(list(zip(columns["input"], columns["output"], strict=True)), PAIRS)
            vector = probes.function_vector(model, probes.Task.few_shot(model, pairs, n=PROMPTS))
            print(f"{title}: {vector.method} at {vector.hook}, times {vector.strength}")
            print(f"heads {vector.heads}, of which {len(induction.intersection(vector.heads))} are induction heads")
            accuracy = vector.accuracy
            print(f"accuracy on {accuracy.episodes} inputs, {accuracy.baselines['intact']:.2f} without a vector")
            print(f"and {accuracy.baselines['with examples']:.2f} with examples")
            print(accuracy.to_frame().round(2).to_string(index=False), flush=True)


if __name__ == "__main__":
    main()
