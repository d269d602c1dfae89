"""The figures that docs/findings.md rests on, on other episodes than its own."""

import pytest
import torch

import mechicl
from mechicl.analysis.failure.calibration import Calibration
from mechicl.analysis.failure.study import study_band
from mechicl.analysis.failure.verdict import causes


@pytest.fixture(scope="module", params=["omniglot-zipf", "omniglot-zipf-2l"])
def findings(request):
    with torch.no_grad():
        calibration = Calibration(mechicl.load(request.param), seed=10)
        return [
            study_band(calibration, band, 512)
            for band in (calibration.bands[0], calibration.anchor, calibration.bands[-1])
        ]


def removed(finding, name):
    return finding.effects[name].removed.value


def test_the_copy_is_weak_at_both_ends(findings):
    common, middle, rare = (finding.right_label["induction heads"].value for finding in findings)
    assert (common, middle, rare) == pytest.approx((6.1, 15.5, 11.5), abs=1.2)


def test_restoring_it_removes_the_gap_and_the_rival_explanations_do_not(findings):
    common, middle, rare = findings
    assert middle.effects == {}
    for finding in (common, rare):
        assert causes(finding)[0] == "weak copy"
        assert removed(finding, "weak copy") == pytest.approx(1, abs=0.25)
        assert abs(finding.effects["weak copy"].control.value) < 0.3
        assert max(removed(finding, name) for name in ("prior (biases)", "stronger rivals", "suppression")) < 0.25
    assert removed(common, "prior (norms)") < 0.1 < 0.4 < removed(rare, "prior (norms)")
    assert removed(common, "competition") == pytest.approx(0.35, abs=0.15)


def test_who_wins_and_that_the_margin_splits_exactly(findings):
    common, _, rare = (finding.winners for finding in findings)
    assert common.likeness["image"].value > 0.93 and common.margin["MLPs"].value > 8
    assert rare.likeness["label"].value > rare.shuffled_likeness["label"].value + 0.2
    *parts, total = (estimate.value for estimate in common.margin.values())
    assert sum(parts) == pytest.approx(total, abs=1e-4)


def test_rerouting_meets_the_target_and_beats_every_baseline():
    repairs = mechicl.measure_repairs(mechicl.load("omniglot-zipf-2l"), episodes=128, seed=10)
    assert repairs.unrepaired.icl.value == pytest.approx(0.63, abs=0.05)
    assert repairs.meets_target(repairs.rerouted)
    assert all(
        point.icl.value < repairs.rerouted.icl.value - 0.03 for point in repairs.points if point.repair != "reroute"
    )
    assert repairs.points[-1].repair == "mask" and repairs.points[-1].iwl.value == 0


def test_few_episodes_are_not_taken_for_an_absence_of_icl():
    said = mechicl.verdict(mechicl.explain_failure(mechicl.load("omniglot-zipf-2l"), episodes=64))
    assert said[0].startswith("Labels of rank 1 to 10: too few episodes to tell")


@pytest.mark.parametrize(("name", "statement"), [("omniglot-uniform", "no selection failure"), (None, "no in-context")])
def test_a_model_with_nothing_to_explain_gets_a_plain_statement(name, statement, smoke_run):
    explanation = mechicl.explain_failure(mechicl.load(name or smoke_run), episodes=96)
    [said] = mechicl.verdict(explanation)
    assert statement in said and not any(finding.effects for finding in explanation.findings)
