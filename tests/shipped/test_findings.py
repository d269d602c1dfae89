"""The figures that study/methods.md gives for the briefly trained models, on other episodes than its own."""

import pytest
import torch

import mechicl
from mechicl.studies.failure.findings import study_band
from mechicl.studies.failure.verdict import causes, sole_cause
from mechicl.studies.shared.reference import Reference

pytestmark = pytest.mark.slow


@torch.no_grad()
def ends_and_middle(name, episodes):
    reference = Reference(mechicl.load(name), seed=10)
    bands = reference.bands[0], reference.band, reference.bands[-1]
    return [study_band(reference, band, episodes) for band in bands]


@pytest.fixture(scope="module")
def paper():
    return ends_and_middle("omniglot-paper-28", 384)


def test_in_the_paper_s_model_alignment_is_the_largest_part_at_both_ends(paper):
    common, _, rare = paper
    assert [each.factors["copy"].value for each in paper] == pytest.approx((6.6, 11.9, 2.4), abs=1)
    assert [each.factors["alignment"].value for each in paper] == pytest.approx((0.36, 0.68, 0.25), abs=0.05)
    for finding in (common, rare):
        *parts, total = (part.value for part in finding.shortfall.values())
        assert sum(parts) == pytest.approx(total, abs=1e-3) and max(parts) == finding.shortfall["alignment"].value
    assert sole_cause(rare) is None


def test_rare_labels_copies_arrive_and_are_misread(paper):
    effects = paper[2].effects
    assert causes(paper[2])[0] == "misread copy" and effects["misread copy"].net.value > 0.7
    assert max(effects[name].removed.value for name in ("small output norms", "small embeddings", "failed match")) < 0.1


def test_in_the_middle_the_copy_lifts_the_winner(paper):
    sources = paper[1].winners.sources
    assert sources["right label's copy"].value > 0.45 * sum(part.value for part in sources.values())
    assert paper[1].effects["stronger rivals"].removed.value == pytest.approx(0.45, abs=0.2)


def test_copying_teaches_rare_labels_and_distractors_erode_common_ones():
    history = mechicl.trace_training("omniglot-paper-28", episodes=128, seed=10)
    exposure = history.exposure
    common, middle, _ = history.gradients
    assert exposure.explained > 0.7 and exposure.control < 0.15
    assert [each.value for each in exposure.worth["after"].values()] == pytest.approx((1.5, 0.3, 0), abs=0.15)
    assert common.error < 0.02 < 0.1 < middle.error
    assert common.moves["copy"]["distractor"].high < 0 < middle.moves["copy"]["copied"].low


@pytest.mark.parametrize("name", ["omniglot-paper-28", "omniglot-zipf-2l", "omniglot-zipf"])
def test_the_forecast_meets_its_target_and_beats_the_curve_of_rank(name):
    check = mechicl.check_forecast(mechicl.load(name), labels=32, episodes=128, seed=10)
    assert check.forecast_spearman.value >= 0.9 and check.advantage.value > 0
    assert check.forecast_error < min(0.08, check.baseline_error)


def test_in_the_quick_recipe_rare_labels_are_short_and_common_ones_have_no_one_cause():
    common, middle, rare = findings = ends_and_middle("omniglot-zipf-2l", 384)
    assert [each.factors["copy"].value for each in findings] == pytest.approx((5.7, 15.4, 11.2), abs=1.2)
    assert middle.effects == {} and causes(rare) == ["small output norms"] and sole_cause(common) is None
    assert common.winners.likeness["image"].value > 0.93 and common.winners.margin["MLPs"].value > 8


def test_rerouting_meets_the_target_and_beats_every_baseline():
    repairs = mechicl.measure_repairs(mechicl.load("omniglot-zipf-2l"), episodes=128, seed=10)
    assert repairs.unrepaired.icl.value == pytest.approx(0.63, abs=0.05)
    assert repairs.meets_target(repairs.rerouted)
    assert all(
        point.icl.value < repairs.rerouted.icl.value - 0.03
        for point in repairs.points
        if point.repair in ("amplify", "bonus", "mask")
    )
    assert repairs.points[-1].repair == "mask" and repairs.points[-1].iwl.value == 0


def test_few_episodes_are_not_taken_for_an_absence_of_icl():
    said = mechicl.verdict(mechicl.explain_failure(mechicl.load("omniglot-zipf-2l"), episodes=64))
    assert said[0].startswith("Labels of rank 1 to 10: too few episodes to tell")


def test_the_control_has_nothing_to_explain():
    explanation = mechicl.explain_failure(mechicl.load("omniglot-uniform"), episodes=96)
    [said] = mechicl.verdict(explanation)
    assert "no selection failure" in said and not explanation.failing
