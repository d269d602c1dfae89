"""No flag is dropped, no work is overwritten or thrown away, and nothing waits for ever."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock
from safetensors.torch import load_file

import mechicl
from mechicl.cli.command import run
from mechicl.runs import exporting
from mechicl.runs.folder import RunFolder
from mechicl.sweeps.executors import Slurm, _sbatch_flags
from mechicl.system import command_line, locked


@pytest.mark.parametrize(
    "line",
    [
        *(f"{name} --out file/a.png" for name in ("patch", "attention", "attribute", "circuit", "explain", "repair")),
        "report --out file/a.html",
        "predict nothing.toml --probes --out file",
        "train --out file/run",
        "sweep zipf --out file",
        "sweep zipf --results file/tables",
    ],
)
def test_a_place_that_cannot_be_written_is_refused_before_the_work(call, tmp_path, monkeypatch, line):
    (tmp_path / "file").touch()
    for work in ("runs.loading.load", "training.run.characters_for", "sweeps.driver.fit_to_data"):
        monkeypatch.setattr(f"mechicl.{work}", None)
    status, _, err = call(*line.split())
    assert status == 2 and "Cannot write to" in err and "file" in err


def test_of_two_exports_at_once_the_second_is_refused(model, tmp_path, monkeypatch):
    def overtake(*args, **kwargs):
        monkeypatch.undo()
        exporting.write_export(model, tmp_path / "out", 3, 0)
        return mechicl.sample_episodes(*args, **kwargs)

    monkeypatch.setattr(exporting, "sample_episodes", overtake)
    with pytest.raises(mechicl.MechiclError, match="never overwritten"):
        exporting.write_export(model, tmp_path / "out", 5, 0)
    assert len(load_file(tmp_path / "out" / "episodes.safetensors")["tokens"]) == 3


def test_two_runs_at_once_get_two_names(call, monkeypatch):
    def overtake(config, read=mechicl.training.run.characters_for):
        assert RunFolder.make_next("smoke").path.name == "smoke-1"
        return read(config)

    monkeypatch.setattr("mechicl.training.run.characters_for", overtake)
    out = call("train", "--preset", "smoke", "--steps", 1, "--classes", 8, "--json")[1]
    assert Path(json.loads(out)["run"]).name == "smoke-2"


def test_a_held_lock_is_given_up_on(tmp_path):
    with FileLock(tmp_path / "a"), pytest.raises(mechicl.MechiclError, match="Another process is busy"):
        locked(tmp_path / "a", 0.1, "busy").__enter__()


def test_seeds_are_given_once(call, tmp_path):
    assert "both choose the seeds" in call("sweep", "--grid", "seed=4,5", "--seeds", 3, "--dry-run")[2]
    (tmp_path / "a.toml").write_text("[grid]\nseed = [4, 5]\nalpha = [1]")
    runs = json.loads(call("sweep", "--config", "a.toml", "--seeds", 3, "--dry-run", "--json")[1])["runs"]
    assert [each["config"]["seed"] for each in runs] == [0, 1, 2]


def test_slurm_s_switches_and_hidden_partitions(call, tmp_path, monkeypatch):
    asked = []
    found = []
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setattr(
        subprocess, "run", lambda argv, **_: asked.extend(argv) or subprocess.CompletedProcess(argv, 0, "")
    )
    monkeypatch.setattr(
        "mechicl.sweeps.driver.run_sweep", lambda runs, store, executor, *_: found.append(executor) or {}
    )
    (tmp_path / "a.toml").write_text('executor = "slurm"\n[slurm]\nexclusive = true\noverlap = false\nqos = "low"')
    call("sweep", "zipf", "--config", "a.toml")
    flags = _sbatch_flags(found[0].flags)
    assert isinstance(found[0], Slurm) and "--all" in asked
    assert flags["exclusive"] is True and flags["qos"] == "low" and "overlap" not in flags


def test_a_setting_without_effect_is_named(call):
    err = call("train", "--preset", "smoke", "--steps", 1, "--classes", 8, "--noise-draws", 2, "--norm-episodes", 2)[2]
    assert "--noise-draws has no effect without --noise" in err and "--norm-episodes has no effect" in err
    assert "always has data = glyphs" in call("sweep", "glyphs", "--data", "omniglot", "--dry-run")[2]


def test_a_pipe_of_another_encoding_gets_all_the_text(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    with pytest.raises(SystemExit, match="0"):
        run(lambda argv: print("猫 é"))
    assert sys.stdout.buffer.getvalue() == b"\\u732b \xe9\n"


def test_a_printed_command_suits_the_system_s_shell(monkeypatch):
    assert command_line("--resume", "my run") == "--resume 'my run'"
    with monkeypatch.context() as patch:
        patch.setattr(os, "name", "nt")
        typed = command_line("--resume", r"runs\a", r"C:\my run")
    assert typed == r'--resume runs\a "C:\my run"'
