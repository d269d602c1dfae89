"""What earlier releases stored reads under today's names, and a sweep never pools runs that differ."""

import json
from dataclasses import replace

import pytest

from mechicl import MechiclError
from mechicl.sweeps.driver import as_begun
from mechicl.sweeps.plan import plan
from mechicl.sweeps.store import Store
from mechicl.sweeps.studies import Study


def planned(preset, seeds, **settings):
    return plan("grid", Study("", [{}]), preset, settings, {}, seeds)


def finish(store, run, first_release=False):
    (folder := store.folder(run.key)).path.mkdir(parents=True)
    folder.write_config(run.config)
    store.summary_file(run.key).touch()
    if first_release:
        stored = json.loads(folder.config_file.read_text())
        del stored["config"]["norm_episodes"]
        folder.config_file.write_text(json.dumps(stored))


def test_no_run_joins_those_of_the_old_initialisation(tmp_path):
    old = Store(tmp_path / "old")
    new = Store(tmp_path / "new")
    for store in (old, new):
        finish(store, planned("smoke", 1, init="paper")[0], first_release=store is old)
    for runs in (planned("smoke", 2, init="paper"), planned("paper", 1)):
        as_begun(runs, new)
        with pytest.raises(MechiclError, match="give another --out"):
            as_begun(runs, old)
    as_begun(planned("smoke", 1, init="paper") + planned("smoke", 2), old)


def test_a_sweep_of_the_paper_s_preset_keeps_the_precision_that_it_began_with(tmp_path):
    store = Store(tmp_path)
    runs = planned("paper", 2)
    assert as_begun(runs, store) == runs
    finish(store, replace(runs[0], config=replace(runs[0].config, precision="auto")))
    assert [run.config.precision for run in as_begun(runs, store)] == ["auto", "auto"]
    assert as_begun(asked := planned("paper", 2, precision="fp32"), store) == asked
