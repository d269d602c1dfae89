"""The committed results are those of today's studies, support the verdicts of docs/paper.md, and redraw."""

import shutil
from pathlib import Path

import pytest

from mechicl.sweeps.plan import plan
from mechicl.sweeps.studies import studies
from mechicl.sweeps.tables import Tables

RESULTS = Path(__file__).parents[2] / "docs" / "results"
TABLES, STUDIES = Tables.read(RESULTS), studies("quick")


def means(study, axis, where="seed >= 0"):
    return TABLES.of(study).runs.query(where).groupby(axis).mean(numeric_only=True)


@pytest.mark.parametrize("name", STUDIES)
def test_every_planned_run_is_recorded_with_its_settings(name):
    columns = ["seed", "classes", "p_bursty", "alpha", "layers", "encoder_steps", "learning_rate", "steps"]
    runs = plan(name, STUDIES[name], "quick", {}, {}, None)
    planned = [[run.condition, *(getattr(run.config, column) for column in columns)] for run in runs]
    assert TABLES.of(name).runs[["condition", *columns]].to_numpy().tolist() == planned


@pytest.mark.parametrize(
    ("study", "axis", "where"),
    [
        ("burstiness", "p_bursty", "p_bursty > 0"),
        ("classes", "classes", "seed >= 0"),
        ("labels", "labels_per_class", "labels_per_class < 10"),
        ("variation", "noise", "p_bursty == 0.9 and exemplars == 1 and noise > 0"),
    ],
)
def test_icl_and_the_circuit_rise_as_iwl_falls(study, axis, where):
    table = means(study, axis, where)
    assert table.icl_two_choice.is_monotonic_increasing and table.induction.is_monotonic_increasing
    assert table.iwl_rare.is_monotonic_decreasing
    assert table.icl_two_choice.iloc[-1] - table.icl_two_choice.iloc[0] > 0.1


def test_both_abilities_coexist_only_at_alpha_one():
    table = means("zipf", "alpha")
    assert table.query("icl_two_choice > 0.7 and iwl_common > 0.9").index.tolist() == [1.0]


def test_only_transformers_learn_in_context():
    runs = TABLES.runs[TABLES.runs.study.isin(["architecture", "matched"])]
    best = runs.groupby("architecture").icl_two_choice.max()
    assert best.transformer > 0.8 and max(best.lstm, best.rnn) < 0.55


def test_the_figures_across_all_runs():
    runs = TABLES.runs.drop_duplicates("run")
    assert runs.induction.count() == 121 and round(runs.induction.corr(runs.icl_middle_two_choice), 2) == 0.97
    learned = runs.query("study != 'architecture' and icl_middle_two_choice > 0.6")
    edge = learned.icl_trained_two_choice - learned.icl_middle_two_choice
    assert (len(edge), round(edge.mean(), 3), round(edge.min(), 2), round(edge.max(), 2)) == (67, 0.003, -0.02, 0.06)


def test_the_figures_redraw_without_training(call, tmp_path):
    copy = shutil.copytree(RESULTS, tmp_path / "results", ignore=shutil.ignore_patterns("*.png"))
    assert call("sweep", "all", "--plot-only", "--results", copy)[0] == 0
    assert {file.stem for file in copy.glob("*.png")} == {file.stem for file in RESULTS.glob("*.png")} == set(STUDIES)
