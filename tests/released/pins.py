"""What is read off the release, by ``record.py``, and off today's code, by the tests."""

import argparse
import contextlib
import inspect
import io
import json
from importlib import import_module
from unittest import mock

import torch
from safetensors import safe_open

import mechicl
import probes

_TINY = (
    "--preset smoke --classes 8 --heldout-characters 3 --exemplars 7 --image-size 16 --layers 1 --steps 6 "
    "--eval-every 2 --eval-episodes 8 --batch-size 8 --snapshots 0 --precision fp32 --device cpu"
)
RUNS = {"frozen": _TINY, "joint": f"{_TINY} --joint --noise 0.1", "lstm": f"{_TINY} --architecture lstm"}
SWEEP = f"--grid alpha=0.5 --seeds 1 --architecture rnn {_TINY} --out sweep"
SHIPPED = ("omniglot-zipf", "omniglot-zipf-2l", "omniglot-uniform")
COMMANDS = "train sweep evaluate patch attention attribute circuit explain repair report predict export"
_KINDS = ("bursty", "non_bursty", "icl", "icl_trained", "iwl", "flipped", "label_only")
_COUNTERFACTUALS = ("swap-labels", "swap-images", "swap-query", "remove-support", "change-rank")
# Of the model's methods, the docs promise those that they name and those of HookedTransformer.
_INTERNAL = ("attach_images", "checked_images")


def _parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [f"{p.kind.name} {p.name}" + ("" if p.default is p.empty else f" = {p.default!r}") for p in parameters]


def signatures():
    """By public name, its parameters. A property has none."""
    found = {}
    for package in (mechicl, probes):
        for name in package.__all__:
            value, path = getattr(package, name), f"{package.__name__}.{name}"
            is_error = inspect.isclass(value) and issubclass(value, Exception)
            found[path] = [] if is_error else _parameters(value)
            for owner in value.__mro__ if inspect.isclass(value) else ():
                ours = owner.__module__.startswith(package.__name__)
                for member in vars(owner) if ours else ():
                    if not member.startswith("_") and member not in _INTERNAL:
                        method = getattr(value, member)
                        found[f"{path}.{member}"] = _parameters(method) if callable(method) else []
    return found


def flags():
    """By command and flag: its default, its number of values, and its choices."""
    found = {}
    for name in COMMANDS.split():
        with (
            mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as shown,
            contextlib.suppress(SystemExit),
        ):
            import_module(f"mechicl.{name}").main(["--help"])
        for action in shown.call_args.args[0]._actions:
            for flag in action.option_strings or [action.dest]:
                found[f"{name} {flag}"] = [str(action.default), action.nargs, list(action.choices or ())]
    return found


def sweep_keys():
    with contextlib.redirect_stdout(text := io.StringIO()):
        import_module("mechicl.sweep").main(["all", "--seeds", "1", "--dry-run", "--json"])
    return " ".join(run["run"] for run in json.loads(text.getvalue())["runs"])


def state_keys(run):
    with safe_open(run / "state.safetensors", "pt") as file:
        names = file.keys()
        return " ".join(sorted(f"{name}{file.get_slice(name).get_shape()}".replace(" ", "") for name in names))


@torch.no_grad()
def outputs(checkpoint):
    """Seeded episodes of every kind, and a spread of their logits."""
    model = mechicl.load(checkpoint)
    tokens = [mechicl.sample_episodes(model, kind, 2, seed=3).tokens for kind in _KINDS]
    tokens += [mechicl.sample_pairs(model, name, 2, seed=3).corrupt.tokens for name in _COUNTERFACTUALS]
    logits = model(torch.cat(tokens))[:, -1]
    return {"tokens": torch.cat(tokens), "logits": logits[:, :: 1 + logits.shape[1] // 64].contiguous()}
