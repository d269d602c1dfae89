"""Smoke-sized sweeps, in processes that submitit starts."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pandas as pd
import pytest
from in_process import jobs_in_process

import mechicl
from mechicl.runs.folder import RunFolder
from mechicl.runs.storage import read_tensors
from mechicl.training.options import Options
from mechicl.training.run import start

SMOKE = ["--preset", "smoke", "--seeds", "1", "--device", "cpu", "--workers", "3", "--out", "my sweep"]
GRID = ["--grid", "learning-rate=0.001,1e12", "--architecture", "rnn"]


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found


@pytest.mark.slow
def test_a_sweep_survives_a_failure_and_a_restart_trains_only_that_run(call, tmp_path):
    keys = [run["run"] for run in json.loads(call("sweep", "matched", *SMOKE, "--dry-run", "--json")[1])["runs"]]
    out = tmp_path / "my sweep"
    (obstacle := out / "runs" / keys[1] / "state.safetensors").parent.mkdir(parents=True)
    obstacle.write_text("damaged")
    status, text, err = call("sweep", "matched", *SMOKE)
    assert status == 1 and "left" in err and "131,302" in text
    assert "architecture=lstm match_parameters=True seed=0" in err.splitlines()[-1] and str(obstacle) in err
    assert pd.read_csv(out / "results" / "runs.csv").architecture.tolist() == ["transformer", "rnn"]

    obstacle.unlink()
    written = (out / "runs" / keys[0] / "model.safetensors").stat().st_mtime_ns
    status, text, err = call("sweep", "matched", *SMOKE, "--json")
    assert status == 0 and "2 finished, 1 to train" in err
    assert (out / "runs" / keys[0] / "model.safetensors").stat().st_mtime_ns == written
    transformer, lstm, _ = json.loads(text)["studies"]["matched"]["runs"]
    assert transformer["induction"] is not None and lstm["induction"] is None and lstm["steps"] == 40

    # A run of a sweep is the run that its settings give alone, in a folder like any other.
    alone = start(mechicl.load(out / "runs" / keys[0]).config, tmp_path / "alone", Options(device="cpu"))
    ours, theirs = (folder.read_metrics()[-1] for folder in (RunFolder(out / "runs" / keys[0]), alone))
    assert ours["loss"] == pytest.approx(theirs["loss"], abs=1e-3)

    # A run that diverges is a result, and a second study leaves the first one's rows.
    assert call("sweep", *GRID, *SMOKE)[0] == 0
    table = pd.read_csv(out / "results" / "runs.csv")
    assert table.study.tolist() == ["grid"] * 2 + ["matched"] * 3
    assert table.status.tolist() == ["finished", "diverged", "finished", "finished", "finished"]

    shutil.rmtree(out / "runs"), (out / "results" / "matched.png").unlink()
    assert call("sweep", "matched", "--plot-only", "--results", out / "results")[0] == 0
    assert (out / "results" / "matched.png").stat().st_size > 10_000 and not (out / "runs").exists()


def test_tables_of_another_kind_or_a_newer_format_are_left_alone(call, tmp_path):
    for content, message in [
        ("a,b\n1,2\n", "not a sweep's table"),
        ("format,run,study,condition,seed\n3,a,b,c,0\n", "has format 3"),
    ]:
        (tmp_path / "runs.csv").write_text(content)
        status, _, err = call("sweep", "zipf", *SMOKE, "--results", ".")
        assert status == 2 and message in err and (tmp_path / "runs.csv").read_text() == content


def long_sweep(tmp_path, steps, *flags):
    """Starts a sweep, and returns it with the folder of its first run once that is under way."""
    argv = [sys.executable, "-m", "mechicl.sweep", "--grid", f"steps={steps}", "--eval-every", "50", *SMOKE, *flags]
    process = subprocess.Popen(argv, cwd=tmp_path, stderr=subprocess.PIPE, text=True, start_new_session=True)
    [metrics] = wait_for(lambda: [path for path in tmp_path.glob("*/runs/*/metrics.jsonl") if path.stat().st_size])
    return process, RunFolder(metrics.parent)


@pytest.mark.slow
@jobs_in_process()
def test_ctrl_c_saves_the_runs_and_the_same_command_goes_on(tmp_path, call):
    process, folder = long_sweep(tmp_path, 250, "--batch-size", "8", "--eval-episodes", "8")
    os.killpg(process.pid, signal.SIGINT)
    err = process.communicate(timeout=120)[1]
    assert process.returncode == 130 and "The same command continues" in err and "Traceback" not in err
    saved = read_tensors(folder.state_file)[1]["step"]
    assert 50 <= saved < 250
    status, _, err = call("sweep", *process.args[3:])
    assert status == 0 and f"from step {saved}" in err
    assert [row["step"] for row in folder.read_metrics()] == list(range(50, 251, 50))


@pytest.mark.slow
def test_the_workers_of_a_killed_sweep_save_and_stop(tmp_path):
    process, folder = long_sweep(tmp_path, 100_000)
    try:
        process.kill()
        wait_for(lambda: any("Saved at step" in log.read_text() for log in tmp_path.glob("*/logs/*.err")), 60)
        assert read_tensors(folder.state_file)[1]["step"] >= 50
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("MECHICL_TEST_SLURM"), reason="needs scripts/slurm.sh and MECHICL_TEST_SLURM=1")
@pytest.mark.parametrize("cause", ["pre-emption", "time limit"])
def test_on_slurm_a_job_is_requeued_and_resumes(tmp_path, cause):
    flags = ["--seeds", "2", "--executor", "slurm", "--slurm", "partition=low", "--slurm", "exclusive"]
    process, folder = long_sweep(tmp_path, 600, *flags)
    job = (logs := tmp_path / "my sweep" / "logs").joinpath(f"{folder.path.name}.job").read_text()
    assert "_" in job, "not part of an array"
    if cause == "pre-emption":
        subprocess.run(["sbatch", "--partition=high", "--exclusive", "--output=/dev/null", "--wrap=true"], check=True)
    else:
        subprocess.run(["scancel", "--signal=USR2", job], check=True)
    # Slurm holds a requeued job back for a while.
    wait_for(lambda: b"PENDING" in subprocess.check_output(["squeue", "--job", job, "--format=%T"]))
    saved = read_tensors(folder.state_file)[1]["step"]
    subprocess.run(["scontrol", "update", f"job={job}", "StartTime=now"], check=True)
    err = process.communicate(timeout=400)[1]
    assert process.returncode == 0 and err.count("finished at step 600") == 2 and 50 <= saved < 600
    assert f"from step {saved}" in (logs / f"{job}_0_log.err").read_text()
