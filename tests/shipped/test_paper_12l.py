"""What study/README.md says of omniglot-paper-12l, on other episodes than its own."""

import pytest
import torch
from mechicl.studies.forecast.copy_vectors import mean_field
from mechicl.studies.forecast.fidelity import measured_streams, missed_gain

import mechicl
import probes
from mechicl.model.architecture import initial_weights
from mechicl.seeds import stream
from mechicl.studies.accuracy.study import accuracy
from mechicl.studies.shared.heads import of_head
from mechicl.studies.shared.reference import Reference
from mechicl.task.evaluations import Evaluation
from study.scripts.paper_study import choice, recall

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
@torch.no_grad()
def test_measured_copy_vectors_are_the_mean_field_s_where_that_holds():
    reference = Reference(mechicl.load("omniglot-paper-28"), 10)
    labels = torch.arange(3000, 12_700, 50)
    measured = measured_streams(reference)[labels]
    expected = mean_field(reference).mean_streams(reference.model.W_E[labels])
    measured, expected = (each - each.mean(dim=0) for each in (measured, expected))
    assert missed_gain(reference) is None and (measured - expected).norm() < 0.35 * expected.norm()


@pytest.mark.slow
def test_the_repair_mends_the_rarest_labels(deep):
    assert gap(mechicl.repair_model(deep, spared=100), RAREST) < 0.1
