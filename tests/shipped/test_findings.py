"""The figures that study/methods.md gives for the briefly trained models, on other episodes than its own."""

import pytest

import mechicl
from mechicl.studies.failure.verdict import causes

pytestmark = pytest.mark.slow


def test_in_the_small_model_the_rarest_labels_are_misaligned_and_not_short():
    rare = mechicl.explain_failure(mechicl.load("omniglot-paper-28"), episodes=256, seed=10).findings[-2]
    *parts, _ = (part.value for part in rare.shortfall.values())
    assert causes(rare) == [] and max(parts) == rare.shortfall["alignment"].value


def test_copying_teaches_rare_labels_and_distractors_erode_common_ones():
    history = mechicl.trace_training("omniglot-paper-28", episodes=128, seed=10)
    exposure = history.exposure
    common, middle, _ = history.gradients
    assert exposure.explained > 0.7 and exposure.control < 0.15
    assert [each.value for each in exposure.worth["after"].values()] == pytest.approx((1.7, 0.3, 0), abs=0.15)
    assert common.error < 0.02 < 0.1 < middle.error
    assert common.moves["copy"]["distractor"].high < 0 < middle.moves["copy"]["copied"].low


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
    assert not any("no in-context" in line or "no selection failure" in line for line in said)


def test_the_control_has_nothing_to_explain():
    explanation = mechicl.explain_failure(mechicl.load("omniglot-uniform"), episodes=96)
    [said] = mechicl.verdict(explanation)
    assert "no selection failure" in said and not explanation.failing
