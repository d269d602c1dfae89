"""A run that cannot fit in memory is refused before any work."""

import subprocess
import sys

import pytest
import torch

import mechicl
from mechicl.config import PRESETS
from mechicl.training.memory import needed_bytes, require_memory


@pytest.mark.parametrize(
    ("flags", "fix"),
    [("--layers 96 --d-model 2048", "--layers, --d-model"), ("--batch-size 4096 --pairs 128 --exemplars 1", "--pairs")],
)
@pytest.mark.parametrize("command", ["train", "sweep --grid seed=0"])
def test_a_run_that_cannot_fit_is_refused_before_any_work(call, tmp_path, monkeypatch, command, flags, fix):
    monkeypatch.setattr("mechicl.training.memory.total_bytes", lambda device: 24 * 10**9)
    status, _, err = call(*command.split(), *flags.split(), "--out", "run")
    assert status == 2 and "GB of memory" in err and fix in err and not (tmp_path / "run").exists()


def test_the_presets_fit_on_a_small_laptop(monkeypatch):
    monkeypatch.setattr("mechicl.training.memory.total_bytes", lambda device: 2 * 10**9)
    for config in PRESETS.values():
        require_memory(config, torch.device("cpu"))
    with pytest.raises(mechicl.MechiclError, match="--image-size"):
        require_memory(PRESETS["paper"].override({"batch_size": 256}), torch.device("cpu"))


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        ({"image_size": 224}, "--image-size"),
        ({"pairs": 128, "layers": 12, "batch_size": 1, "exemplars": 1}, "--heads"),
        (
            {"pairs": 32, "image_size": 128, "noise": 0.1, "batch_size": 1, "encoder_steps": 0},
            "--image-size or --pairs",
        ),
        ({"eval_episodes": 100_000, "exemplars": 200}, "--eval-episodes"),
        ({"noise": 0.1, "noise_draws": 100}, "--noise-draws"),
    ],
)
def test_pre_training_evaluation_and_the_table_of_images_count(monkeypatch, settings, fix):
    monkeypatch.setattr("mechicl.training.memory.total_bytes", lambda device: 10**9)
    with pytest.raises(mechicl.MechiclError, match=fix):
        require_memory(PRESETS["quick"].override(settings), torch.device("cpu"))


GROWTH = """
import resource, sys, psutil
from mechicl.config import PRESETS
from mechicl.training.inputs import RunInputs

inputs = RunInputs(PRESETS["smoke"].override({"image_size": 160, "classes": 96, "encoder_steps": 1}))
before = psutil.Process().memory_info().rss
inputs.encoder("cpu")
print(1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss has other units elsewhere")
def test_the_estimate_for_pre_training_is_near_its_peak():
    peak = int(subprocess.check_output([sys.executable, "-c", GROWTH]))
    config = PRESETS["smoke"].override({"image_size": 160, "classes": 96, "encoder_steps": 1})
    assert 0.6 < sum(needed_bytes(config).values()) / peak < 1.1
