"""A GPU host has PyTorch and little else, and no network."""

import json
import os
import subprocess
import sys

import pytest

from mechicl import MechiclError
from mechicl.runs.folder import RunFolder
from scripts import gpu

LACKED = ("platformdirs", "beartype", "transformer_lens", "captum", "submitit", "lazy_loader")


@pytest.fixture
def bare(tmp_path):
    """An environment in which no Python process can import what the host lacks."""
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({LACKED}))\n")
    kept = {name: value for name, value in os.environ.items() if name != "MECHICL_CACHE"}
    # The blocked packages' pytest plugins are still installed.
    return kept | {"PYTHONPATH": str(site), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}


COMMANDS = """
from mechicl.cli.train import main

main("--preset smoke --steps 2 --encoder-steps 0 --eval-episodes 4 --out run --max-minutes 1e-9".split())
main("--resume run".split())
main("--preset paper".split())
"""


@pytest.mark.slow
def test_training_pauses_resumes_and_draws_its_figure(bare, tmp_path):
    bare["PYTHONPATH"] += os.pathsep + str(gpu.ROOT)
    done = subprocess.run([sys.executable, "-c", COMMANDS], cwd=tmp_path, env=bare, capture_output=True, text=True)
    assert "Paused run at step 1" in done.stdout and "Finished run: step 2" in done.stdout, done.stderr
    assert RunFolder(tmp_path / "run").plot_file.read_bytes().startswith(b"\x89PNG")
    assert "MechiclError: --data omniglot needs platformdirs" in done.stderr


@pytest.mark.slow
def test_a_rehearsal_of_the_gpu_script(bare, tmp_path):
    # The other two steps differ from the paper's in their settings alone.
    pieces = [f"--only={piece}" for piece in gpu.PIECES if piece not in ("step-paper-28", "step-frozen")]
    argv = [sys.executable, "-m", "scripts.gpu", "--device", "cpu", "--smoke", "--out", tmp_path / "out", *pieces]
    done = subprocess.run(argv, cwd=gpu.ROOT, env=bare, capture_output=True, text=True)
    log = (tmp_path / "out" / "log.txt").read_text(encoding="utf-8")
    assert done.returncode == 0, log
    outcomes = json.loads((tmp_path / "out" / "status.json").read_text())["pieces"]
    assert outcomes.pop("probes").startswith("skipped") and set(outcomes.values()) == {"passed"}
    assert "resumes_part_way[stays] PASSED" in log and "paper, fp32:" in log and "two-choice ICL of 0.8" in log
    gpu.unpack([tmp_path / "out" / "paper.zip.0"], tmp_path / "run")
    assert RunFolder(tmp_path / "run").read_config().image_size == 105


def test_each_call_goes_on_where_the_last_one_ran_out_of_time(tmp_path, monkeypatch):
    begun = []
    outcomes = iter(["passed", "failed", "too slow", *["passed"] * 4, "paused", "passed"])
    monkeypatch.setattr(gpu.Call, "do", lambda self, piece: begun.append(piece) or next(outcomes))
    flags = ["--device", "cpu", "--smoke", "--out", str(tmp_path)]
    with pytest.raises(MechiclError, match="--only step-paper"):
        gpu.main(flags)
    gpu.main(flags)
    gpu.main(flags)
    assert begun == [*gpu.PIECES[:3], *gpu.PIECES[2:], "train"]


def test_training_that_fails_compiled_goes_on_plain(tmp_path, monkeypatch, capsys):
    compiled = []

    def python(self, module, *flags):
        compiled.append("--compile" in flags)
        return "failed"

    monkeypatch.setattr(gpu.Call, "_python", python)
    gpu.Call(gpu._parser().parse_args(["--out", str(tmp_path), "--data", "glyphs"]), tmp_path).do("train")
    assert compiled == [True, False] and "plain step" in capsys.readouterr().out


def test_a_run_travels_in_parts(smoke_run, tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "PART_BYTES", 1_000_000)
    gpu.pack(smoke_run, tmp_path)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) > 1 and max(part.stat().st_size for part in parts) == 1_000_000
    gpu.unpack(parts, tmp_path / "run")
    assert RunFolder(tmp_path / "run").state_file.read_bytes() == RunFolder(smoke_run).state_file.read_bytes()
    with pytest.raises(MechiclError, match="do not make a whole"):
        gpu.unpack(parts[:-1], tmp_path / "cut")
