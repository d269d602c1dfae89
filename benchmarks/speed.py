"""Measure and print the tables of docs/speed.md. Run it on an idle machine. Each benchmark's details go to stderr."""

import argparse
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout

import torch

import mechicl
from benchmarks import probing, training, why
from benchmarks.ioi import GPT2
from benchmarks.timing import machine
from mechicl.allocator import keep_freed_memory
from mechicl.devices import configure

CPU = torch.device("cpu")
PYTHIA = "EleutherAI/pythia-70m"
COMMANDS = (
    "patch --layer 3",
    "report",
    "report --checkpoint omniglot-paper-12l",
    f"copying --model {PYTHIA}",
)

Rows = Iterator[list[str]]
"""A table's header, and then its rows."""


def seconds(time: float) -> str:
    return f"{time * 1e3:.0f} ms" if time < 1 else f"{time:.3g} s"


def probes_table(rounds: int) -> Rows:
    yield ["work", "TransformerLens", "`probes`", "ratio"]
    model = mechicl.load("omniglot-zipf", device="cpu")
    contests: probing.Contests = {}
    for benchmark in (probing.activations, probing.edges, probing.directions):
        contests |= benchmark(model, CPU, rounds)
    for name in (GPT2, PYTHIA):
        contests |= probing.language_model(name, CPU, rounds)
    for work, (theirs, ours) in contests.items():
        yield [work, seconds(theirs), seconds(ours), f"{theirs / ours:.3g}×"]


def why_table(rounds: int) -> Rows:
    yield ["work", "time", "cached passes"]
    for work, (time, cached) in (why.omniglot(rounds) | why.gpt2(rounds)).items():
        yield [work, seconds(time), f"{time / cached:.2f}"]


def training_table(rounds: int) -> Rows:
    """With the settings that `mechicl.train` makes for itself."""
    yield ["step", "baseline", "ours", "ours with `--compile`", "peak memory of ours"]
    keep_freed_memory()
    configure(CPU)
    for work, config in training.WORKS.items():
        found = training.steps(work, config, CPU, rounds)
        yield [f"`{work}`", *(seconds(time) for time, _ in found.values()), f"{found['fp32'][1]:.2f} GB"]


def commands_table(rounds: int) -> Rows:
    """Single runs, each in a process of its own."""
    yield ["command", "CPU time"]
    for command in COMMANDS:
        before = _children_s_time()
        with tempfile.TemporaryDirectory() as folder:
            line = [sys.executable, "-m", "mechicl", *command.split()]
            subprocess.run(line, cwd=folder, stdout=subprocess.DEVNULL, check=True)
        yield [f"`{command}`", seconds(_children_s_time() - before)]


def _children_s_time() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


TABLES = {"why": why_table, "probes": probes_table, "commands": commands_table, "training": training_table}
"""The first reports the process's peak memory, and the last changes its allocator."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(TABLES))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(f"{machine(CPU)}; medians of {args.rounds} rounds")
    for name in [args.only] if args.only else TABLES:
        with redirect_stdout(sys.stderr):
            header, *rows = TABLES[name](args.rounds)
        lines = [f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows)]
        print("", *lines, sep="\n", flush=True)


if __name__ == "__main__":
    main()
