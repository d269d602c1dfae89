"""The loss on the second half of a repeated random sequence in GPT-2 small, and the heads that lower it.

Heads are found on the sequences of seed 0, by attention and by ablation, and measured on those of seed 1.
"""

import json
from typing import Any

import torch
from torch import Tensor

import probes
from benchmarks.ioi import GPT2
from study.scripts.results import RESULTS

HALF = 24
FOUND_ON = 5
FRESH = 16
BEST = 5


def sequences(model: Any, n: int, seed: int) -> Tensor:
    half = torch.randint(1000, 20_000, (n, HALF), generator=torch.Generator().manual_seed(seed))
    return torch.cat([torch.full((n, 1), model.tokenizer.bos_token_id), half, half], dim=1)


def main() -> None:
    model = probes.load_model(GPT2)
    seen = sequences(model, FOUND_ON, 0)
    fresh = sequences(model, FRESH, 1)
    places = torch.arange(2 * HALF + 1)
    options: dict[str, Any] = {"metric": "log_prob", "at": (places > HALF) & (places < 2 * HALF)}
    targets = (places == places[:, None] - HALF + 1) & options["at"][:, None]
    attention = probes.attention_scores(model, seen, targets).select(measure="attention")
    # Ablation gives one head its output on a sequence that does not repeat, and restoring does the reverse.
    unrepeated = torch.cat([sequences(model, FOUND_ON, 2)[:, : HALF + 1], seen[:, HALF + 1 :]], dim=1)
    frames = {"attention": attention.to_frame().nlargest(8, "value")}
    for name, direction, sign in (("ablation", "noise", -1), ("restoring", "denoise", 1)):
        patched = probes.patch_activations(
            model, seen, unrepeated, seen.roll(-1, 1), "z", direction=direction, **options
        )
        frame = patched.to_frame()
        frames[name] = frame.assign(value=sign * frame.value).nlargest(8, "value")
    best = {name: [f"L{row.layer}H{row.head}" for row in frame.itertuples()] for name, frame in frames.items()}
    curve = probes.ablation_curve(
        model, fresh, fresh.roll(-1, 1), best["attention"], sizes=[BEST], random_groups=3, **options
    )
    report = {
        "format": 1,
        "half": HALF,
        "found_on": FOUND_ON,
        "best": best,
        "ablation": curve.select(size=BEST).to_dict(),
    }
    print(text := json.dumps(report))
    (RESULTS / "repeated-text.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
