"""What is read off a release, by ``record.py``, and off today's code, by the tests."""

import argparse
import contextlib
import runpy
from unittest import mock

import torch

import mechicl

_TINY = (
    "--preset smoke --classes 8 --heldout-characters 3 --exemplars 7 --image-size 16 --layers 1 --steps 6 "
    "--eval-every 2 --eval-episodes 8 --batch-size 8 --snapshots 0 --precision fp32 --device cpu"
)
# The flags with which a8de3a7 wrote the runs and the sweep at the top of fixtures/.
RUNS = {"frozen": _TINY, "joint": f"{_TINY} --joint --noise 0.1", "lstm": f"{_TINY} --architecture lstm"}
SWEEP = f"--grid alpha=0.5 --seeds 1 --architecture rnn {_TINY} --out sweep"

_KINDS = ("bursty", "non_bursty", "icl", "icl_trained", "iwl", "flipped", "label_only")
_COUNTERFACTUALS = ("swap-labels", "swap-images", "swap-query", "remove-support", "change-rank")


def flags_of(command):
    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as shown,
        mock.patch("sys.argv", [command, "--help"]),
        contextlib.suppress(SystemExit),
    ):
        runpy.run_module(f"mechicl.{command}", run_name="__main__")
    parser = shown.call_args.args[0]
    return [flag for action in parser._actions for flag in action.option_strings]


@torch.no_grad()
def outputs(checkpoint):
    """Seeded episodes of every kind, and a spread of their logits."""
    model = mechicl.load(checkpoint)
    tokens = [mechicl.sample_episodes(model, kind, 2, seed=3).tokens for kind in _KINDS]
    tokens += [mechicl.sample_pairs(model, name, 2, seed=3).corrupt.tokens for name in _COUNTERFACTUALS]
    logits = model(torch.cat(tokens))[:, -1]
    return {"tokens": torch.cat(tokens), "logits": logits[:, :: 1 + logits.shape[1] // 64].contiguous()}
