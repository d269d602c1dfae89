"""A user's metric of each run, and the table that combines seeds."""

import pandas as pd
import pytest
from in_process import jobs_in_process

import mechicl
from mechicl.sweeps.tables import across_seeds

SWEEP = ["--grid", "alpha=1", "--preset", "smoke", "--seeds", "2", "--device", "cpu", "--out", "sweep"]
SWEEP += ["--classes", "8", "--image-size", "16", "--encoder-steps", "0", "--steps", "2", "--eval-episodes", "4"]
MINE = """
def sizes(model):
    return {"in": model.W_E.norm(), "out": model.W_U.norm()}

def broken(model):
    return 1 / 0

def alpha(model):
    return 0
"""


@pytest.fixture
def mine(tmp_path, monkeypatch):
    (tmp_path / "my_metrics.py").write_text(MINE, encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)


@jobs_in_process()
def test_a_metric_that_fails_loses_no_run_and_one_that_works_gets_columns(call, tmp_path, mine):
    with pytest.raises(ZeroDivisionError) as raised:
        call("sweep", *SWEEP, "--metric", "my_metrics:broken")
    assert "The runs are saved" in raised.value.__notes__[0]
    status, text, err = call("sweep", *SWEEP, "--metric", "my_metrics:sizes")
    assert status == 0 and "2 finished, 0 to train" in err and "sizes" in text

    runs, combined = (pd.read_csv(tmp_path / "sweep" / "results" / f"{name}.csv") for name in ("runs", "conditions"))
    norms = pd.Series([mechicl.load(tmp_path / "sweep" / "runs" / key).W_U.norm().item() for key in runs.run])
    assert runs.sizes_out.tolist() == pytest.approx(norms.tolist(), abs=1e-3)
    row = combined.set_index("metric").loc["sizes_out"]
    assert [row["seeds"], row["mean"], row["std"]] == pytest.approx([2, norms.mean(), norms.std()], abs=1e-3)


@pytest.mark.parametrize(
    ("name", "message"), [("my_metrics:absent", "cannot be imported"), ("my_metrics:alpha", "another name")]
)
def test_a_bad_metric_is_refused_before_any_training(call, tmp_path, mine, name, message):
    status, _, err = call("sweep", *SWEEP, "--metric", name)
    assert status != 0 and message in err and not list(tmp_path.rglob("*.safetensors"))


def test_seeds_are_combined_without_the_runs_that_diverged():
    runs = pd.DataFrame({"status": ["finished", "finished", "diverged"], "loss": [1.0, 3.0, 99.0], "seed": [0, 1, 2]})
    [row] = across_seeds(runs.assign(study="s", condition="c")).to_dict("records")
    assert (row["metric"], row["seeds"], row["mean"], row["lowest"], row["highest"]) == ("loss", 2, 2, 1, 3)
    assert row["std"] == pytest.approx(2**0.5, abs=1e-4)
