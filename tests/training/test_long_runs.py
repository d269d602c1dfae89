import errno
import json
import os
import pickle
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import mechicl
from mechicl import MechiclError
from mechicl.config import PRESETS
from mechicl.runs.folder import RunFolder
from mechicl.runs.storage import read_tensors, write_bytes
from mechicl.training.interrupts import Stopped
from mechicl.training.options import Options
from mechicl.training.run import Paused, resume, start
from mechicl.training.step import Step
from mechicl.training.trainer import Trainer

_SMALL = {"classes": 8, "heldout_characters": 2, "exemplars": 7, "image_size": 16, "encoder_steps": 1, "layers": 1}
SMALL = PRESETS["smoke"].override(_SMALL | {"batch_size": 4, "eval_episodes": 4})
CPU = Options(device="cpu", save_every=7)
EXACT = {"atol": 0, "rtol": 0}


@pytest.fixture(scope="module", autouse=True)
def cheaply():
    with (
        mock.patch("mechicl.training.run.save_curves", lambda rows, path: write_bytes(path, b"figure")),
        mock.patch("mechicl.training.pretrain._CALIBRATION_BATCHES", 1),
    ):
        yield


@pytest.fixture(scope="module")
def alone(tmp_path_factory, cheaply):
    """A run that nothing disturbed."""
    return start(SMALL, tmp_path_factory.mktemp("alone"), CPU).path


def outcome(path):
    """Everything that a run stores, but for how long it took."""
    folder = RunFolder(path)
    files = [folder.model_file, *map(folder.snapshot_file, folder.snapshot_steps())]
    rows = [{key: value for key, value in row.items() if key != "seconds"} for row in folder.read_metrics()]
    return {file.name: read_tensors(file)[0] for file in files}, rows


class Killed(BaseException):
    """Like SIGKILL, it passes every handler."""


def fail_write(monkeypatch, number, error):
    """Makes the given write fail when half of it is on disk. Returns the list of writes begun."""
    writes = []

    def fsync(descriptor):
        writes.append(descriptor)
        if len(writes) == number:
            os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
            raise error

    monkeypatch.setattr(os, "fsync", fsync)
    return writes


@pytest.mark.slow
def test_death_in_any_write_costs_nothing(tmp_path, monkeypatch):
    config = SMALL.override({"steps": 12, "eval_every": 4})
    writes = fail_write(monkeypatch, 0, None)
    expected = outcome(start(config, tmp_path / "alone", CPU).path)
    assert len(writes) > 15
    for number in range(1, len(writes) + 1):
        fail_write(monkeypatch, number, Killed)
        with pytest.raises(Killed):
            start(config, tmp_path / str(number), CPU)
        # Before its config is whole, there is no run, and the folder is still free.
        folder = start(config, tmp_path / "1", CPU) if number == 1 else resume(tmp_path / str(number), CPU)
        assert_close(outcome(folder.path), expected, **EXACT)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"joint": True}, {"noise": 0.3, "exemplars": 1}])
def test_runs_on_pixels_resume_exactly_too(tmp_path, monkeypatch, settings):
    config = SMALL.override({"steps": 10, "eval_every": 5} | settings)
    expected = outcome(start(config, tmp_path / "alone", CPU).path)
    fail_write(monkeypatch, 12, Killed)
    with pytest.raises(Killed):
        start(config, tmp_path / "cut", CPU)
    assert read_tensors(tmp_path / "cut" / "state.safetensors")[1]["step"] == 7
    assert_close(outcome(resume(tmp_path / "cut", CPU).path), expected, **EXACT)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_step_that_it_falls_in(tmp_path, alone, number):
    advance = Trainer.advance

    def signalled(trainer):
        if trainer.step == 9:
            signal.raise_signal(number)
        advance(trainer)

    with mock.patch.object(Trainer, "advance", signalled), pytest.raises(Stopped, match="Saved at step 10") as stop:
        start(SMALL, tmp_path, CPU)
    assert stop.value.exit_status == 128 + number
    assert_close(outcome(resume(tmp_path, CPU).path), outcome(alone), **EXACT)


@pytest.mark.slow
def test_real_signals_and_a_second_writer(tmp_path, command):
    flags = ["--device", "cpu", "--save-every", "9"]
    settings = ["--preset", "smoke", "--steps", "400", "--batch-size", "8", "--eval-episodes", "8"]
    assert command("train", *flags, *settings, "--out", "alone").returncode == 0
    folder = RunFolder(tmp_path / "cut")
    arguments = [*settings, "--out", "cut"]
    for number, rows in [(signal.SIGKILL, 2), (signal.SIGINT, 6), (signal.SIGTERM, 10)]:
        argv = [sys.executable, "-m", "mechicl.train", *flags, *arguments]
        with subprocess.Popen(argv, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
            while not folder.metrics_file.exists() or len(folder.read_metrics()) < rows:
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.005)
            with pytest.raises(MechiclError, match="Another process"):
                resume(folder.path, CPU)
            process.send_signal(number)
            said = process.communicate()[1]
        if number != signal.SIGKILL:
            assert process.returncode == 128 + number and "Traceback" not in said
            assert f"Saved at step {read_tensors(folder.state_file)[1]['step']}." in said
        arguments = ["--resume", "cut"]
    # Another number of threads must not change the result either.
    assert command("train", *flags, *arguments, env=os.environ | {"OMP_NUM_THREADS": "1"}).returncode == 0
    assert_close(outcome(folder.path), outcome(tmp_path / "alone"), **EXACT)
    assert [row["step"] for row in folder.read_metrics()] == list(range(20, 401, 20))


def test_a_run_that_pauses_at_every_step_ends_as_one_left_alone(call, tmp_path, alone):
    flags = ["--config", alone, "--steps", 4, "--eval-every", 2, "--device", "cpu"]
    call("train", *flags, "--out", "alone")
    status, out, _ = call("train", *flags, "--out", "my run", "--max-minutes", "1e-9")
    assert status == 0 and out.startswith("Paused my run at step 1,")
    following = out.splitlines()[-1]
    steps = []
    while "--resume" in following:
        status, out, _ = call("train", *shlex.split(following)[3:], "--json")
        said = json.loads(out)
        following = said["next"]
        steps.append((status, said["step"], said["finished"]))
    assert steps == [(0, 2, False), (0, 3, False), (0, 4, True)]
    assert_close(outcome(tmp_path / "my run"), outcome(tmp_path / "alone"), **EXACT)


def test_a_time_limit_counts_minutes_from_the_start(tmp_path, monkeypatch):
    clock = [1000.0]
    step = Step.__call__
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(Step, "__call__", lambda *args, **more: (step(*args, **more), clock.append(clock.pop() + 25)))
    with pytest.raises(Paused, match=r"at step 5$"):
        start(SMALL, tmp_path / "run", Options(device="cpu", max_minutes=2.0))


@pytest.mark.parametrize("minutes", ["0", "-1", "nan", "inf"])
def test_a_time_limit_must_be_a_time(call, minutes):
    status, _, err = call("train", f"--max-minutes={minutes}")
    assert status == 2 and f"--max-minutes {minutes} is out of range" in err


def test_a_full_disk_keeps_the_last_good_state(tmp_path, monkeypatch, alone):
    fail_write(monkeypatch, 10, OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
    with pytest.raises(MechiclError, match=r"No space left.*step 7 is safe.*--resume"):
        start(SMALL, tmp_path / "run", CPU)
    assert not list(tmp_path.rglob("*.partial"))
    assert mechicl.load(tmp_path / "run").W_U.isfinite().all()
    assert_close(outcome(resume(tmp_path / "run", CPU).path), outcome(alone), **EXACT)


def test_a_loss_that_is_not_finite_keeps_the_last_good_state(tmp_path, monkeypatch):
    calls = []
    step = Step.__call__

    def poisoned(self, images, labels, rate, **more):
        calls.append(rate)
        step(self, images * torch.nan if len(calls) == 17 else images, labels, rate, **more)

    monkeypatch.setattr(Step, "__call__", poisoned)
    with pytest.raises(MechiclError, match=r"not finite by step 20.*of step 14"):
        start(SMALL, tmp_path / "run", CPU)
    assert all(p.isfinite().all() for p in mechicl.load(tmp_path / "run").parameters())
    assert RunFolder(tmp_path / "run").snapshot_steps() == [0]


def test_a_run_refuses_to_resume_on_other_settings_or_images(alone, tmp_path):
    folder = RunFolder(shutil.copytree(alone, tmp_path / "run"))
    folder.write_config(SMALL.override({"alpha": 0.5}))
    with pytest.raises(MechiclError, match=r"set alpha back to 1\.0"):
        resume(folder.path, CPU)
    folder.images_file.unlink()
    with pytest.raises(MechiclError, match=r"images\.safetensors is missing"):
        resume(folder.path, CPU)


def test_a_signal_during_pre_training_says_how_to_go_on(tmp_path, monkeypatch, alone):
    with monkeypatch.context() as patch, pytest.raises(MechiclError, match=r"run --device cpu --save-every 7$"):
        patch.setattr("mechicl.training.inputs.pretrain", lambda *args: signal.raise_signal(signal.SIGTERM))
        start(SMALL, tmp_path / "run", CPU)
    assert_close(outcome(resume(tmp_path / "run", CPU).path), outcome(alone), **EXACT)


def test_snapshots_open_without_unpickling(alone, monkeypatch):
    for module, name in [(torch, "load"), (pickle, "load"), (pickle, "loads"), (pickle, "Unpickler")]:
        monkeypatch.setattr(module, name, None)
    first, middle, last = (mechicl.load(alone, step=step) for step in (0, 20, 40))
    assert first.W_U.equal(first.W_E.T) and not middle.W_U.equal(middle.W_E.T)
    assert last.W_U.equal(mechicl.load(alone).W_U) and not last.W_U.equal(middle.W_U)
    with pytest.raises(MechiclError, match="use one of 0, 20, 40"):
        mechicl.load(alone, step=21)


def test_tensorboard_gets_each_row_once(tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    options = Options(device="cpu", save_every=100, tensorboard=True)
    fail_write(monkeypatch, 8, Killed)
    with pytest.raises(Killed):
        start(SMALL, tmp_path / "run", options)
    time.sleep(1)  # Event files are ordered by the second of their creation.
    rows = resume(tmp_path / "run", options).read_metrics()
    events = EventAccumulator(str(tmp_path / "run" / "tensorboard")).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in events] == [
        (row["step"], pytest.approx(row["loss"])) for row in rows
    ]


@pytest.mark.parametrize("name", ["model.safetensors", "images.safetensors", "config.json"])
@pytest.mark.parametrize("fault", ["truncated", "altered", "newer", "missing"])
def test_a_damaged_file_is_refused_by_name(alone, tmp_path, name, fault):
    for file in alone.glob("*.*"):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    whole = Path(tmp_path, name).read_bytes()
    newer = whole.replace(b'\\"format\\": 1', b'\\"format\\": 2').replace(b'"format": 1', b'"format": 2')
    damaged = {"truncated": whole[:-9], "altered": whole[:-2] + b"xy", "newer": newer}
    Path(tmp_path, name).unlink() if fault == "missing" else Path(tmp_path, name).write_bytes(damaged[fault])
    message = {"newer": f"{name} has format 2", "missing": f"{name} is missing|no checkpoint"}.get(
        fault, f"{name} is truncated"
    )
    with pytest.raises(MechiclError, match=message):
        mechicl.load(tmp_path)


def test_every_stored_file_has_a_version(alone):
    assert json.loads((alone / "config.json").read_text())["format"] == 1
    assert {row["format"] for row in RunFolder(alone).read_metrics()} == {2}
