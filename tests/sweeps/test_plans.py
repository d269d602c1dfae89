from dataclasses import asdict

import pytest

from mechicl.config import PRESETS, Config
from mechicl.sweeps.plan import choose, key_of, plan
from mechicl.sweeps.published import published
from mechicl.sweeps.studies import search, studies


def runs_of(name, preset="quick", settings=None, axes=None, seeds=None):
    return plan(name, choose([name], preset)[name], preset, settings or {}, axes or {}, seeds)


@pytest.mark.parametrize("preset", PRESETS)
def test_every_study_plans_distinct_runs_at_every_scale(preset):
    for name, study in studies(preset).items():
        runs = runs_of(name, preset, seeds=1)
        assert len({run.key for run in runs}) == len({str(run) for run in runs}) == len(study.conditions)


def test_the_paper_preset_keeps_the_paper_s_protocol():
    assert runs_of("zipf", "paper")[2].config == PRESETS["paper"]
    assert len(runs_of("architecture", "paper")) == 3 * 2 * 15


def test_the_search_covers_the_paper_s_ranges_evenly():
    rates = sorted(setting["learning_rate"] for setting in search(15))
    assert rates == pytest.approx([10 ** (index / 4 - 5) for index in range(1, 16)], rel=0.03)
    warmups = [setting["warmup_steps"] for setting in search(15)]
    assert 1 <= min(warmups) < 3 and 3000 < max(warmups) <= 10_000


def test_studies_share_their_common_runs():
    names = ("burstiness", "classes", "labels", "matched")
    assert len(set.intersection(*({run.key for run in runs_of(name)} for name in names))) == 3


def test_settings_narrow_a_study_and_axes_cross_it():
    runs = runs_of("zipf", settings={"alpha": 1.0, "seed": 7}, axes={"layers": [1, 3]}, seeds=2)
    assert [str(run) for run in runs] == [f"zipf layers={layers} seed={seed}" for seed in (7, 8) for layers in (1, 3)]
    assert {run.config.data for run in runs_of("glyphs", settings={"data": "omniglot"})} == {"glyphs"}


def test_only_the_paper_s_conditions_have_published_values():
    def marks(**settings):
        return published({"study": "burstiness"} | asdict(runs_of("burstiness", settings=settings)[0].config))

    assert marks(p_bursty=0.9) == {
        "icl_01_two_choice": 0.68,
        "icl_commonest_pair_two_choice": 0.68,
        "iwl_rare_full": 0.25,
    }
    assert marks(p_bursty=0.9, classes=10) == marks(p_bursty=0.9, architecture="lstm") == {}
    assert marks(p_bursty=0.9, pairs=4) == marks(p_bursty=0.9, clamp="match") == {}


def test_keys_stay_what_stored_sweeps_used():
    assert key_of(Config(alpha=0)) == key_of(Config(alpha=0.0))
    assert runs_of("matched", "smoke")[0].key == "f52c5c0ac278"


def test_a_dry_run_lists_the_runs(call):
    status, out, _ = call("sweep", "zipf", "--dry-run")
    assert status == 0 and [line.split()[0] for line in out.splitlines()] == [run.key for run in runs_of("zipf")]
