import shutil

import pytest

from mechicl import MechiclError
from mechicl.runs.folder import RunFolder
from study.scripts import long_run


def test_each_snapshot_is_measured_once_and_never_into_another_run_s_record(smoke_run, tmp_path):
    run = RunFolder(shutil.copytree(smoke_run, tmp_path / "run"))
    record = RunFolder(tmp_path / "record")
    run.snapshot_file(20).unlink()
    run.snapshot_file(40).rename(tmp_path / "later")
    long_run.record_run(run, record, episodes=8)
    (tmp_path / "later").rename(run.snapshot_file(40))
    long_run.record_run(run, record, episodes=12)
    assert [(row["step"], row["episodes"]) for row in long_run.measurements(record)] == [(0, 8), (40, 12)]
    assert record.read_metrics() == run.read_metrics()

    run.write_metrics([row | {"loss": 0.0} for row in run.read_metrics()])
    for other in (record, run):
        with pytest.raises(MechiclError, match="is not the record of"):
            long_run.record_run(run, other)
