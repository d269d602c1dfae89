import shutil

import pytest
import torch
from torch.testing import assert_close

from mechicl.config import PRESETS
from mechicl.model.architecture import under
from mechicl.runs.folder import RunFolder
from mechicl.runs.storage import read_tensors, write_tensors
from mechicl.training.options import Options
from mechicl.training.run import resume, start
from study.scripts import long_run

TINY = {"data": "glyphs", "classes": 16, "heldout_characters": 2, "layers": 1, "batch_size": 4, "image_size": 16}
CONFIG = PRESETS["paper-28"].override(TINY | {"steps": 12, "eval_every": 4, "eval_episodes": 4, "snapshots": 3})


def test_a_run_whose_folder_is_lost_goes_on_from_its_record(tmp_path):
    whole, record, again = (
        start(CONFIG, tmp_path / "whole", Options("cpu")),
        *map(RunFolder, (tmp_path / "a", tmp_path / "b")),
    )
    last = read_tensors(whole.model_file)[0]
    whole.model_file.write_bytes(whole.snapshot_file(8).read_bytes())
    long_run.record_run(whole, record, weights=True, episodes=16)
    assert [row["step"] for row in long_run.measurements(record)] == [0, 4, 8, 12]

    long_run.restore(again, record, "glyphs")
    (state, notes), recorded = read_tensors(again.state_file), read_tensors(record.model_file)[0]
    assert notes["step"] == 8 and state["network.transformer.W_U"].equal(recorded["unembed.W_U"])
    assert_close(under("network.encoder.", state), under("encoder.", recorded), atol=0, rtol=0)

    threads = torch.get_num_threads()
    write_tensors(again.state_file, state, notes | {"threads": threads + 1})
    long_run.use_threads(again, threads)
    assert read_tensors(again.state_file)[1] == notes

    resume(again.path, Options("cpu"), plot=False)
    assert [row.get("moments_rebuilt_at") for row in again.read_metrics()] == [None, 8, None]
    # At this rate the weights have hardly moved, so the rebuilt moments are nearly the lost ones.
    moved, expected = (
        each["unembed.W_U"] - recorded["unembed.W_U"] for each in (read_tensors(again.model_file)[0], last)
    )
    assert (moved - expected).norm() / expected.norm() == pytest.approx(0, abs=0.05)


def test_measurements_of_a_lost_run_give_way_to_those_of_its_successor(tmp_path, monkeypatch):
    monkeypatch.setattr(long_run, "measure", lambda run, step, _: {"step": step, "of": run.path.name})
    lost, record = start(CONFIG, tmp_path / "lost", Options("cpu")), RunFolder(tmp_path / "record")
    long_run.record_run(lost, record, weights=False)
    again = RunFolder(shutil.copytree(lost.path, tmp_path / "again"))
    first, second, _ = lost.read_metrics()
    again.write_metrics([first, second | {"loss": 0.0}])
    again.snapshot_file(12).unlink()
    long_run.record_run(again, record, weights=False)
    assert [(row["step"], row["of"]) for row in long_run.measurements(record)] == [
        (0, "lost"),
        (4, "lost"),
        (8, "again"),
    ]
