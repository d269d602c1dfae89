"""The head sweep on five-shot prompts of unequal length in GPT-2 small, against TransformerLens's hooks.

Through the hooks every head costs the same run of the padded prompts, so one head on some prompts is timed and scaled.
"""

import argparse
from functools import partial
from pathlib import Path

import torch

import probes
from benchmarks.ioi import GPT2
from benchmarks.timing import machine, peak_gigabytes, race

CPU = torch.device("cpu")
HOOKED_PROMPTS = 8


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path, help="a task's file, such as country-capital.json")
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--everywhere", action="store_true", help="patch all positions, and not the last token alone")
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    model = probes.load_model(GPT2)
    task = probes.Task.few_shot(model, args.pairs, shots=5, n=args.prompts).first_tokens()
    lengths = task.attention_mask.sum(dim=1)
    print(f"{machine(CPU)}; CPU time; {len(task)} prompts of {lengths.min()} to {lengths.max()} tokens")
    positions = None if args.everywhere else "last token"
    sweep = partial(probes.patch_activations, model, task, "z", positions=positions)
    ours = race({"sweep": sweep}, CPU, args.rounds, cpu_time=True)["sweep"]
    print(f"sweep: {ours}, peak {peak_gigabytes(CPU):.2f} GB", flush=True)

    def patch(z: torch.Tensor, hook: object) -> torch.Tensor:
        z[:, -1, 0] = z[:, -1, 0].roll(1, dims=0)
        return z

    tokens = task.tokens[:HOOKED_PROMPTS]
    hooked = partial(model.run_with_hooks, tokens, fwd_hooks=[("blocks.6.attn.hook_z", patch)])
    one = race({"hooks": hooked}, CPU, 2 * args.rounds, cpu_time=True)["hooks"]
    scaled = one.least * model.cfg.n_layers * model.cfg.n_heads * len(task) / len(tokens)
    print(f"hooks: {one} for one head on {len(tokens)} prompts, so {scaled:,.0f} s, {scaled / ours.median:.1f} times")


if __name__ == "__main__":
    main()
