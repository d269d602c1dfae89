"""What attributing attention and scrubbing cost, and whether the first finds GPT-2's previous-token head."""

import argparse
from functools import partial
from typing import Any

import torch

import mechicl
import probes
from benchmarks.ioi import GPT2
from benchmarks.repeated_text import HALF, sequences
from benchmarks.timing import machine, peak_gigabytes, race

CPU = torch.device("cpu")
EPISODES = 256
PROMPTS = 32
RANKS = (800, 1200)

Costs = dict[str, tuple[float, float]]
"""For each piece of work, its seconds and those of a cached pass."""


def compare(title: str, model: Any, tokens: torch.Tensor, works: dict[str, Any], rounds: int) -> Costs:
    """The pass that they are set against computes no logits."""
    cached = partial(model.run_with_cache, tokens, return_type=None)
    times = race({"cached pass": cached} | works, CPU, rounds, cpu_time=True)
    for name, timing in times.items():
        print(f"{title}, {name}: {timing}, {timing.median / times['cached pass'].median:.2f} passes")
    return {f"{name}, on {title}": (times[name].median, times["cached pass"].median) for name in works}


@torch.no_grad()
def omniglot(rounds: int) -> Costs:
    model = mechicl.load("omniglot-paper-12l")
    for n in (EPISODES, 40 * EPISODES):
        probes.attribute_attention(model, mechicl.sample_episodes(model, "icl", n).tokens, "L5H6", key=7)
        print(f"peak after attributing {n:,} episodes: {peak_gigabytes(CPU):.2f} GB")
    episodes = mechicl.sample_donors(model, "icl", EPISODES, label_ranks=RANKS)
    keys = mechicl.donor_keys(episodes, "previous class")
    scrub = partial(probes.scrub, model, episodes.tokens, episodes.answers)
    works = {
        f"attributing {head}": partial(probes.attribute_attention, model, episodes.tokens, head, key=7)
        for head in ("L5H6", "L11H0")
    }
    works |= {f"scrubbing {head}": partial(scrub, {head: keys}) for head in ("L0H3", "L10H0")}
    costs = compare(f"{EPISODES} episodes", model, episodes.tokens, works, rounds)
    episodes = mechicl.sample_donors(model, "icl", 4 * EPISODES, label_ranks=RANKS)
    for same_position in (False, True):
        keys = mechicl.donor_keys(episodes, "previous class", same_position=same_position)
        result = probes.scrub(model, episodes.tokens, episodes.answers, {"L0H3": keys})
        print(f"L0H3 by the previous image's class, {same_position=}:", result.to_frame().round(2), result.baselines)
    return costs


@torch.no_grad()
def gpt2(rounds: int) -> Costs:
    """The last token repeats one of the first half, and its induction key is the token after that one."""
    model = probes.load_model(GPT2)
    text = sequences(model, PROMPTS, 0)
    tokens = text[:, :-1]
    answers = text[:, -1]
    others = (torch.arange(2 * HALF) > 0) & (torch.arange(2 * HALF) != HALF)
    attribute = partial(probes.attribute_attention, model, tokens, "L5H5", key=HALF, against=others, by="key")
    costs = compare(f"{PROMPTS} prompts of GPT-2", model, tokens, {"attributing L5H5": attribute}, rounds)
    print("L5H5's score, by the key's source:", attribute().to_frame().nlargest(3, "value").round(2), sep="\n")
    unrelated = sequences(model, PROMPTS, 1)[:, :-1]
    few = slice(PROMPTS // 8)
    paths = probes.patch_paths(
        model, tokens[few], unrelated[few], answers[few], "L5H5", "k", direction="noise", metric="kl"
    )
    print("KL from patching a path into L5H5's key:", paths.to_frame().nlargest(3, "value").round(4), sep="\n")
    return costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpt2", action="store_true", help="measure GPT-2 small, and not the 12-layer model")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(f"{machine(CPU)}; CPU time, medians and ranges")
    (gpt2 if args.gpt2 else omniglot)(args.rounds)


if __name__ == "__main__":
    main()
