"""What study/README.md says of the 12-layer models, on other episodes than its own."""

import pytest
import torch

import mechicl
import probes
from mechicl.model.architecture import initial_weights
from mechicl.seeds import stream
from mechicl.studies.accuracy.study import accuracy
from mechicl.studies.shared.heads import of_head
from mechicl.task.evaluations import Evaluation
from study.scripts import roles
from study.scripts.paper_study import choice, recall
from study.scripts.results import ROOT

NAME = "omniglot-paper-12l"
MIDDLE = (800, 1200)
RAREST = (12_701, 12_800)


@pytest.fixture(scope="module")
def deep():
    with torch.no_grad():
        yield mechicl.load(NAME)


def gap(model, ranks):
    found = accuracy(model, Evaluation("icl", ranks), 400, seed=7)
    return found.two_choice.value - found.full.value


@pytest.mark.slow
def test_it_is_the_paper_s_recipe_and_fails_at_both_ends_only(deep):
    config = deep.config
    assert (config.joint, config.init, config.copy_output, config.learning_rate) == (True, "paper", False, 3e-4)
    assert config.steps == deep.steps_trained == 500_000
    assert accuracy(deep, Evaluation("iwl", (1, 10)), 400, seed=7).full.value == pytest.approx(0.97, abs=0.03)
    assert min(gap(deep, (1, 10)), gap(deep, RAREST)) > 0.15 and gap(deep, MIDDLE) < 0.07


@pytest.mark.slow
def test_memory_chooses_among_the_context_s_labels(deep):
    assert recall(deep, "label_only", MIDDLE, 256, 7).value == pytest.approx(0.87, abs=0.06)
    assert recall(deep, "iwl", MIDDLE, 256, 7).value < 0.05
    found = choice(deep, MIDDLE, 256, 7)
    assert found.without_preference.value > found.two_choice.value + 0.1
    assert found.other_context.value > 0.7 > 0.6 > found.other_query.value


def patched(model, counterfactual, site, **options):
    pairs = mechicl.sample_pairs(model, counterfactual, 64, seed=11, label_ranks=MIDDLE)
    found = probes.patch_activations(model, *pairs.arguments, site, **options)
    clean = found.baselines["clean"]
    corrupt = found.baselines["corrupt"]
    assert clean - corrupt > 8
    return (found.values - corrupt) / (clean - corrupt)


def test_the_second_model_is_small_and_has_one_previous_token_head_and_both_gaps():
    folder = ROOT / "study" / "omniglot-paper-seed-1"
    assert sum(file.stat().st_size for file in folder.iterdir()) < 15e6
    model = mechicl.load(folder)
    assert (model.steps_trained, model.W_E.dtype) == (60_000, torch.float32)
    assert patched(model, "swap-images", "z", layers=0)[0].tolist() == pytest.approx([0, 0, 0, 0, 0, 1, 0, 0], abs=0.06)
    assert min(gap(model, (1, 10)), gap(model, RAREST)) > 0.15 > gap(model, MIDDLE)


def check_one_previous_token_head(model):
    assert patched(model, "swap-images", "z", layers=0)[0].tolist() == pytest.approx([0, 0, 0, 1, 0, 0, 0, 0], abs=0.06)


def check_layer_5_moves_most_of_the_answer_and_layer_3_little(model):
    before_3, before_4, before_5, before_6 = patched(model, "swap-labels", "resid_pre", layers=range(3, 7))[:, -1]
    assert before_6 - before_5 > 0.3 and before_4 - before_3 < 0.2


def check_the_best_induction_head(model):
    found_on, fresh = (mechicl.sample_episodes(model, "icl", 256, seed=seed, label_ranks=MIDDLE) for seed in (10, 11))
    assert "L5H6" in mechicl.head_roles(model, found_on)["induction"][:3]
    score = of_head(mechicl.head_scores(model, fresh, "induction"), "L5H6").select(measure="score")
    assert score.values.item() == pytest.approx(0.45, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "check",
    [
        check_one_previous_token_head,
        check_layer_5_moves_most_of_the_answer_and_layer_3_little,
        check_the_best_induction_head,
    ],
)
def test_its_circuit_and_that_an_untrained_model_has_none(deep, check):
    check(deep)
    untrained = mechicl.load(NAME)
    untrained.load_state_dict(initial_weights(deep.config, deep.cfg.d_vocab, stream(0)), strict=False)
    with pytest.raises(AssertionError):
        check(untrained)


@pytest.mark.slow
def test_each_end_has_its_own_cause_and_a_bonus_mends_both(deep):
    explanation = mechicl.explain_failure(deep, seed=10)
    common, rare = explanation.failing
    for finding, cause, other in (
        (common, "undecided lookup", "short output weights"),
        (rare, "short output weights", "undecided lookup"),
    ):
        assert finding.effects[cause].removed.value > 0.7 and finding.effects[other].removed.value < 0.25
        assert finding.foresight[cause].value > max(0.75, finding.foresight[other].value)
        assert finding.effects["flat bonus"].removed.value > 0.5
    assert "two failures" in explanation.summary()[0] and len(explanation.roles) <= 12


@pytest.mark.slow
def test_the_lookups_keys_carry_memory(deep):
    tested = {
        name: claims for name, claims in roles.hypotheses("L0H3").items() if name == "all roles" or "memory" in name
    }
    right, wrong = map(roles.summarised, roles.losses(deep, "label_only", tested, batches=2, seed=10).values())
    assert right["recovered"].value > 0.9 and wrong["recovered"].value < 0.8


@pytest.mark.slow
def test_the_repair_mends_the_rarest_labels(deep):
    assert gap(mechicl.repair_model(deep, spared=100), RAREST) < 0.1
