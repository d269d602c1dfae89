"""What the findings say of omniglot-tied, on other episodes than its own, beside the same recipe without the cure."""

import json

import pytest
import torch

import mechicl

BANDS = [(1, 10), (11, 100), (101, 400), (800, 1200), (3000, 5000), (12_701, 12_800), "untrained"]


@pytest.fixture(scope="module")
def cured():
    return mechicl.load("omniglot-tied")


@pytest.fixture(scope="module")
def usual():
    return mechicl.load("omniglot-zipf-2l")


@torch.no_grad()
def full_output(model, kind, **ranks):
    episodes = mechicl.sample_episodes(model, kind, 1000, seed=7, **ranks)
    return (model.query_logits(episodes.tokens).argmax(dim=1) == episodes.labels[:, -1]).float().mean().item()


@pytest.mark.slow
@pytest.mark.parametrize("ranks", BANDS, ids=str)
def test_it_answers_from_the_context_in_every_band(cured, ranks):
    assert full_output(cured, "icl", label_ranks=ranks) >= 0.9


@pytest.mark.slow
def test_it_keeps_the_commonest_classes_and_loses_the_next(cured, usual):
    assert full_output(cured, "iwl", class_ranks=(1, 10)) >= 0.9
    assert full_output(cured, "iwl", class_ranks=(11, 100)) < full_output(usual, "iwl", class_ranks=(11, 100)) - 0.2


def test_its_labels_have_one_table_and_no_bias(cured):
    assert torch.equal(cured.W_E[: cured.W_U.shape[1]], cured.W_U.T) and not cured.b_U.any()


@pytest.mark.slow
def test_the_explanation_finds_no_failure(cured):
    [said] = mechicl.verdict(mechicl.explain_failure(cured, episodes=256, seed=10))
    assert said.startswith("This model shows no selection failure")


def test_a_command_takes_the_labels_that_training_never_shows(call):
    arguments = "--checkpoint", "omniglot-tied", "--episodes", 16, "--layer", 1, "--untrained-labels"
    status, text, _ = call("patch", *arguments)
    assert status == 0 and "never trained" in text
    assert json.loads(call("patch", *arguments, "--json")[1]) != json.loads(call("patch", *arguments[:-1], "--json")[1])
    assert call("patch", *arguments, "--label-ranks", 1, 10)[0] != 0
