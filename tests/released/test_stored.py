"""What users stored with a release opens whole. The top of ``fixtures/`` is a8de3a7's, and later ones have folders."""

import json
import runpy
import shutil
from pathlib import Path

import pandas as pd
import pins
import pytest
import torch
from in_process import jobs_in_process
from pandas.testing import assert_frame_equal
from safetensors.torch import load_file
from torch.testing import assert_close

import mechicl
from mechicl.runs.folder import RunFolder
from mechicl.sweeps.tables import Tables

FIXTURES = Path(__file__).parent / "fixtures"
CHECKPOINTS = {
    "": [*pins.RUNS, "omniglot-zipf", "omniglot-zipf-2l", "omniglot-uniform"],
    "ca40565": ["whole", "saved", "omniglot-paper-28"],
    "637f9b7": ["stopped"],
}


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FIXTURES, tmp_path, dirs_exist_ok=True)


def rows(run):
    return [row | {"seconds": 0} for row in RunFolder(run).read_metrics()]


@pytest.mark.parametrize(("release", "name"), [(key, name) for key, names in CHECKPOINTS.items() for name in names])
def test_a_checkpoint_gives_the_same_episodes_and_logits(release, name):
    expected = load_file(FIXTURES / release / "outputs.safetensors")
    checkpoint = name if name.startswith("omniglot") else FIXTURES / release / name
    for key, value in pins.outputs(checkpoint).items():
        assert_close(value, expected[f"{name}/{key}"], atol=2e-4, rtol=0)


def test_snapshots_open():
    assert [mechicl.load(FIXTURES / "ca40565" / "whole", step=step).steps_trained for step in (0, 6)] == [0, 6]


def test_a_stopped_run_resumes_to_the_same_weights_and_metrics(call, stored):
    status, _, err = call("train", "--resume", "stopped", "--device", "cpu")
    assert status == 0 and "from step 3" in err
    ours, theirs = (load_file(stored / run / "model.safetensors") for run in ("stopped", "frozen"))
    # A key's bias has no gradient but rounding error, which Adam magnifies. Other episodes would move all by 1e-3.
    for weights in (ours, theirs):
        del weights["blocks.0.attn.b_K"]
    assert_close(ours, theirs, atol=5e-5, rtol=0)
    assert rows(stored / "stopped") == [pytest.approx(row, abs=1e-3) for row in rows(stored / "frozen")]


@pytest.mark.parametrize("release", ["ca40565", "637f9b7"])
def test_a_stopped_run_whose_encoder_trains_resumes(call, stored, release):
    assert call("train", "--resume", f"{release}/stopped", "--device", "cpu")[0] == 0
    ours, theirs = (rows(stored / release / name) for name in ("stopped", "whole"))
    # Joint training magnifies the rounding of one CPU against another's.
    assert [row.keys() for row in ours] == [row.keys() for row in theirs]
    assert [row["loss"] for row in ours] == pytest.approx([row["loss"] for row in theirs], abs=1e-3)


@pytest.mark.parametrize("name", pins.RUNS)
def test_the_same_flags_train_the_same_run(call, tmp_path, name):
    """This holds the random streams' purposes too: each decides some weight or metric."""
    assert call("train", *pins.RUNS[name].split(), "--out", "again")[0] == 0
    # Pre-training magnifies the rounding of one CPU against another's.
    for ours, theirs in zip(rows(tmp_path / "again"), rows(FIXTURES / name), strict=True):
        assert ours.keys() >= theirs.keys() and ours["loss"] == pytest.approx(theirs["loss"], abs=0.01)


def test_a_finished_sweep_does_not_run_again(call, stored):
    status, out, err = call("sweep", *pins.SWEEP.split(), "--json")
    [run] = json.loads(out)["studies"]["grid"]["runs"]
    assert status == 0 and "1 finished, 0 to train" in err and run["steps"] == 6
    assert mechicl.load(stored / "sweep" / "runs" / run["run"]).config.architecture == "rnn"


def test_the_studies_look_for_their_runs_in_the_same_folders(call):
    planned = json.loads(call("sweep", "all", "--seeds", "1", "--dry-run", "--json")[1])["runs"]
    assert [run["run"] for run in planned] == (FIXTURES / "sweep-keys.txt").read_text().split()


@torch.no_grad()
def test_an_export_opens_and_a_new_one_is_the_same(call, stored):
    loader = runpy.run_path(str(stored / "export" / "load.py"))
    episodes = loader["load_episodes"]()
    assert_close(loader["load_model"]()(episodes["tokens"])[:, -1], episodes["logits"], atol=1e-4, rtol=0)
    assert call("export", "--checkpoint", "frozen", "--episodes", 8, "--device", "cpu", "--out", "new")[0] == 0
    assert "never overwritten" in call("export", "--checkpoint", "frozen", "--out", "new")[2]
    for name in ("model.safetensors", "episodes.safetensors"):
        assert_close(load_file(stored / "new" / name), load_file(stored / "export" / name), atol=1e-4, rtol=0)


def test_every_release_s_rows_have_the_middle_labels_under_one_name():
    for run in ("frozen", "ca40565/whole", "637f9b7/whole"):
        lines = (FIXTURES / run / "metrics.jsonl").read_text().splitlines()
        for stored, row in zip(map(json.loads, lines), RunFolder(FIXTURES / run).read_metrics(), strict=True):
            assert row["icl_middle_two_choice"] == stored["icl_two_choice"] and "icl_two_choice" not in row


@jobs_in_process()
def test_stored_tables_read_as_a_new_sweep_writes_them_and_take_another_seed(call, stored):
    results = stored / "637f9b7" / "results"
    before = Tables.read(results)
    assert before.runs.icl_rare_two_choice.equals(pd.read_csv(results / "runs.csv").icl_two_choice)
    assert call("sweep", *pins.SWEEP.split(), "--seeds", 2, "--results", results)[0] == 0
    for name, old in vars(before).items():
        new = pd.read_csv(results / f"{name}.csv", dtype={"run": str})
        assert new.run.nunique() == 2 and not {"icl_full", "iwl_rare"} & {*old, *new}
        assert_frame_equal(new[new.run.isin(old.run)][old.columns].reset_index(drop=True), old, check_dtype=False)
