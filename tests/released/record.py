"""Writes ``fixtures/``. It must run on the release, in an empty folder, and is not run again on later code:

PYTHONPATH=CHECKOUT_OF_a8de3a7 python CLONE/tests/released/record.py CLONE/tests/released/fixtures
"""

import json
import pickle
import shutil
import signal
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from unittest import mock

import pins
from safetensors.torch import save_file

import mechicl
from mechicl.config import PRESETS
from mechicl.sweeps.job import Job
from mechicl.sweeps.store import Store
from mechicl.training.options import Options
from mechicl.training.trainer import Trainer


def command(name, flags):
    import_module(f"mechicl.{name}").main(flags.split())


def stop_at_step_3(trainer, advance=Trainer.advance):
    advance(trainer)
    if trainer.step == 3:
        signal.raise_signal(signal.SIGTERM)


def main(out):
    for name, flags in pins.RUNS.items():
        command("train", f"{flags} --out {name}")
    with mock.patch.object(Trainer, "advance", stop_at_step_3), suppress(mechicl.MechiclError):
        command("train", f"{pins.RUNS['frozen']} --out stopped")
    command("sweep", pins.SWEEP)
    command("export", "--checkpoint frozen --episodes 8 --out export")
    config = PRESETS["smoke"].override({"classes": 8, "heldout_characters": 2, "layers": 1, "steps": 2})
    Path("job.pickle").write_bytes(pickle.dumps(Job(config, Store(Path("queued")), Options("cpu"), 1)))

    facts = {"signatures": pins.signatures(), "flags": pins.flags(), "sweep_keys": pins.sweep_keys()}
    facts["state_keys"] = {name: pins.state_keys(Path(name)) for name in pins.RUNS}
    Path("pins.json").write_text(json.dumps(facts, indent=1) + "\n")
    outputs = {f"{name}/{key}": x for name in (*pins.RUNS, *pins.SHIPPED) for key, x in pins.outputs(name).items()}
    save_file(outputs, "outputs.safetensors")

    # The stopped run stands for all states, which are three times the size of the weights.
    for name in pins.RUNS:
        Path(name, "state.safetensors").unlink()
    unwanted = shutil.ignore_patterns("*.png", "*.lock", "logs", "results")
    shutil.copytree(".", out, ignore=unwanted)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
