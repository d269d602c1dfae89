"""What the later studies read off their curves, on curves whose answer is known."""

import math

import pandas as pd
import pytest

from mechicl.sweeps.dynamics import with_dynamics
from mechicl.sweeps.tables import Tables
from mechicl.sweeps.views.dynamics import onset_table

STEPS = [10, 20, 30, 40, 50]


def study(runs):
    """From a clamp, a seed and some curves for each run."""
    rows = []
    curves = []
    for index, (clamp, seed, columns) in enumerate(runs):
        rows.append({"run": str(index), "condition": clamp, "clamp": clamp, "seed": seed, "status": "finished"})
        flat = {"loss": 1.0, "icl_middle_two_choice": 0.5, "icl_rare_two_choice": 0.5, "icl_rare_full": 0.0}
        curves.append(pd.DataFrame({"run": str(index), "step": STEPS} | flat | columns))
    return Tables(pd.DataFrame(rows), pd.concat(curves, ignore_index=True), pd.DataFrame())


def learning_at(step):
    return {"loss": [1.0 if each < step else 0.1 for each in STEPS]}


@pytest.mark.parametrize(
    ("full", "fades"),
    [([0.1, 0.9, 0.4, 0.6, 0.2], 50), ([0.1, 0.9, 0.4, 0.3, 0.6], math.nan), ([0.1, 0.4, 0.3, 0.2, 0.1], math.nan)],
    ids=["a dip is no fading", "it comes back", "it never appeared"],
)
def test_icl_fades_when_it_has_appeared_and_stays_low(full, fades):
    curves = {"icl_rare_full": full, "icl_rare_two_choice": [0.5, 0.79, 0.8, 0.9, 0.6]} | learning_at(40)
    run = with_dynamics(study([("none", 0, curves)])).iloc[0]
    assert (run.steps_to_icl, run.steps_to_loss, run.peak_two_choice, run.peak_full) == (30, 40, 0.9, max(full))
    assert run.steps_to_fade == pytest.approx(fades, nan_ok=True)


@pytest.mark.parametrize(
    ("second_match", "verdict"),
    [(10, "ordering holds"), (20, "match comes before copy in 1 of 2"), (math.inf, "does not hold in full")],
)
def test_the_published_ordering_must_hold_in_every_seed(second_match, verdict):
    onsets = {"none": math.inf, "previous-token": 40, "copy": 20, "match": 10}
    runs = [(clamp, 0, learning_at(step)) for clamp, step in onsets.items()]
    runs += [(clamp, 1, learning_at(step)) for clamp, step in (onsets | {"match": second_match}).items()]
    table = onset_table(study(runs))
    assert verdict in table.caption
    assert table.rows[0] == ["none", "never / never", "never / never", "290,000"]


def test_runs_that_never_learn_give_no_verdict():
    runs = [(clamp, 0, {}) for clamp in ("none", "previous-token", "copy", "match")]
    assert "too few or too short" in onset_table(study(runs)).caption
