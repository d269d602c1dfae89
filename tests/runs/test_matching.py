"""The files of a folder are one run's, also where the release wrote them."""

import shutil
from pathlib import Path

import pytest

import mechicl
from mechicl import MechiclError
from mechicl.runs.folder import RunFolder
from mechicl.training.options import Options
from mechicl.training.run import resume, start

RELEASED = Path(__file__).parents[1] / "released" / "fixtures"


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    config = RunFolder(RELEASED / "stopped").read_config().override({"steps": 3})
    folder = tmp_path_factory.mktemp("runs")
    new, other = (start(config.override({"seed": seed}), folder / str(seed), Options("cpu")).path for seed in (0, 1))
    return {"released": RELEASED / "stopped", "new": new, "other": other}


@pytest.fixture(params=["released", "new"])
def run(request, sources, tmp_path):
    return shutil.copytree(sources[request.param], tmp_path / "run")


@pytest.mark.parametrize("name", ["images.safetensors", "model.safetensors", "config.json"])
def test_another_run_s_file_is_refused(run, sources, name):
    shutil.copy(sources["other"] / name, run / name)
    with pytest.raises(MechiclError, match=r"belongs to another run|is not that of the weights"):
        mechicl.load(run)
    if name != "model.safetensors":
        with pytest.raises(MechiclError, match=name):
            resume(run, Options("cpu"))


def test_a_changed_setting_is_refused_and_a_moved_data_set_is_not(run):
    config = (folder := RunFolder(run)).read_config()
    folder.write_config(config.override({"data": "elsewhere"}))
    assert mechicl.load(run).config.data == "elsewhere"
    folder.write_config(config.override({"alpha": 0.5}))
    with pytest.raises(MechiclError, match=r"set alpha back to 1\.0"):
        mechicl.load(run)


def test_new_weights_know_their_run_without_its_state(sources, tmp_path):
    run = shutil.copytree(sources["new"], tmp_path / "run", ignore=shutil.ignore_patterns("state*"))
    shutil.copy(sources["other"] / "images.safetensors", run)
    with pytest.raises(MechiclError, match=r"images\.safetensors belongs to another run"):
        mechicl.load(run)


def test_a_run_that_was_copied_out_of_its_sweep_says_so(tmp_path):
    [inside] = RELEASED.glob("sweep/runs/*")
    with pytest.raises(MechiclError, match="is a run of a sweep"):
        mechicl.load(shutil.copytree(inside, tmp_path / "a" / "b" / "run"))


def test_metrics_that_were_cut_off_come_back_from_the_state(call, tmp_path):
    [run] = shutil.copytree(RELEASED / "sweep", tmp_path / "sweep").glob("runs/*")
    folder = RunFolder(run)
    rows = folder.read_metrics()
    folder.metrics_file.write_bytes(folder.metrics_file.read_bytes()[:-40])
    assert folder.read_metrics() == rows and len(rows) == 3
