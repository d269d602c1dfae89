"""Time training against plain PyTorch in eager float32 with stock Adam. Every figure is for batch 32."""

import argparse
import multiprocessing
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.plain import PlainModel
from benchmarks.timing import machine, now, peak_gigabytes, race
from mechicl.allocator import keep_freed_memory
from mechicl.config import PRESETS, Config
from mechicl.devices import configure, has_bf16, resolve_device
from mechicl.runs.images import StoredImages
from mechicl.seeds import stream
from mechicl.training.inputs import RunInputs
from mechicl.training.trainer import Trainer

WORKS = {
    "frozen": PRESETS["quick"].override({"layers": 12, "encoder_steps": 0}),
    "paper-28": PRESETS["paper-28"].override({"data": "glyphs"}),
    "paper": PRESETS["paper"].override({"data": "glyphs"}),
}
_TINY = {"classes": 8, "heldout_characters": 2, "layers": 1, "batch_size": 2, "steps": 2, "eval_every": 2}
_WARM_UP = 5


def baseline(config: Config, images: StoredImages, device: torch.device) -> Callable[[], None]:
    """What one would write first: the plain model's logits, the query's loss, and Adam with its defaults."""
    source = Trainer(config, images, device)
    rng = stream(0, device=device)
    model = PlainModel(source.network).to(device)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], config.learning_rate)

    def step() -> None:
        batch = source.sampler.mixture(config.batch_size, rng, config.p_bursty)
        logits = model(source.network.fetch(batch.tokens, rng), batch.labels)
        optimizer.zero_grad()
        F.cross_entropy(logits[:, -1], batch.labels[:, -1]).backward()
        optimizer.step()

    return step


def variants(config: Config, images: StoredImages, device: torch.device) -> dict[str, Callable[[], Callable[[], None]]]:
    def ours(precision: str, compile: bool) -> Callable[[], None]:
        trainer = Trainer(config.override({"precision": precision}), images, device, compile)
        for _ in range(_WARM_UP if compile else 1):
            trainer.advance()
        if compile and not trainer.update.compiled:
            print("The step did not compile, so the time given for --compile is the plain step's.")
        return trainer.advance

    found: dict[str, Callable[[], Callable[[], None]]] = {"baseline": partial(baseline, config, images, device)}
    for precision in ("fp32", "bf16") if device.type == "cuda" and has_bf16(device) else ("fp32",):
        found[precision] = partial(ours, precision, False)
        found[f"{precision} --compile"] = partial(ours, precision, True)
    return found


def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Operations a second, on large square matrices."""
    size = 8192 if device.type == "cuda" else 1536
    square = torch.randn(size, size, device=device, dtype=dtype)
    return 2 * size**3 / race({"": lambda: square @ square}, device, rounds=8)[""].least


def operations(config: Config, images: StoredImages) -> int:
    """The matrix and convolution work that a step needs: the fast path's, less what its folded batch norm adds."""
    trainer = Trainer(config.override({"precision": "fp32"}), images, torch.device("meta"))
    network = trainer.network
    batch = trainer.sampler.mixture(config.batch_size, stream(0), config.p_bursty)
    with FlopCounterMode(display=False) as counter:
        network.loss(network.fetch(batch.tokens, stream(0)), batch.labels).backward()
    return counter.get_total_flops()


def memory(config: Config, images: StoredImages, device: torch.device, name: str) -> float:
    keep_freed_memory()
    configure(device)
    step = variants(config, images, device)[name]()
    for _ in range(_WARM_UP if device.type == "cuda" else 2):
        step()
    return peak_gigabytes(device)


def alone(function: Callable[..., Any], *args: Any) -> Any:
    """In a new process, whose peak memory is its own."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, args)


def steps(work: str, config: Config, device: torch.device, rounds: int) -> dict[str, tuple[float, float]]:
    """Each variant's seconds for a step, and its peak memory in GB."""
    images = RunInputs(config).prepare(device)
    made = {name: make() for name, make in variants(config, images, device).items()}
    calls = 20 if device.type != "cpu" or not config.joint else 5 if config.image_size < 64 else 1
    race(dict(made), device, rounds=1, calls=min(calls, _WARM_UP))
    times = race(dict(made), device, rounds, calls)
    needed = operations(config, images)
    peaks = {name: alone(memory, config, images, device, name) for name in times}
    for name, timing in times.items():
        rate = matmul_rate(device, torch.bfloat16 if "bf16" in name else torch.float32)
        print(
            f"{work}, {name}: {timing}, {times['baseline'].median / timing.median:.2f}×, "
            f"{needed / timing.median / rate:.0%} of {rate / 1e9:,.0f} GFLOP/s, "
            f"peak {peaks[name]:.2f} GB"
        )
    return {name: (timing.median, peaks[name]) for name, timing in times.items()}


def time_to_icl(config: Config, device: torch.device) -> str:
    """The default run, from nothing to the first row of metrics with two-choice ICL of 0.8."""
    keep_freed_memory()
    configure(device)
    began = now(device)
    trainer = Trainer(config, RunInputs(config).prepare(device), device)
    while trainer.step < config.steps:
        trainer.advance()
        if trainer.step % config.eval_every == 0 and trainer.record()["icl_middle_two_choice"] >= 0.8:
            return f"step {trainer.step}, after {now(device) - began:.0f} s, peak {peak_gigabytes(device):.2f} GB"
    return f"not reached in {config.steps} steps"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=[*WORKS, "icl"])
    parser.add_argument("--smoke", action="store_true", help="tiny models, to see that it runs; the times mean nothing")
    args = parser.parse_args()
    device = resolve_device(args.device)
    smaller = _TINY if args.smoke else {}
    keep_freed_memory()
    configure(device)
    print(f"{machine(device)}; medians and ranges of {args.rounds} rounds")
    for work, config in WORKS.items():
        if args.only in (None, work):
            steps(work, config.override(smaller), device, args.rounds)
    if args.only in (None, "icl"):
        config = PRESETS["smoke" if args.smoke else "quick"].override(smaller)
        print(f"two-choice ICL of 0.8: {alone(time_to_icl, config, device)}")


if __name__ == "__main__":
    main()
