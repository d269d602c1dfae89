"""No interval or verdict says more than its episodes show."""

import pytest
import torch

import mechicl
import probes
from mechicl.config import Config
from mechicl.studies.attention.study import survey_heads
from mechicl.task.layout import Layout
from mechicl.task.patterns import position_groups
from mechicl.task.sampler import Sampler
from probes.circuits.search import Search


@pytest.fixture(scope="module")
def trained():
    return mechicl.load("omniglot-zipf-2l")


@pytest.mark.slow
@pytest.mark.parametrize("episodes", [1, 6])
def test_a_handful_of_episodes_gives_no_verdict(trained, episodes):
    explanation = mechicl.explain_failure(trained, episodes)
    assert not any(finding.effects for finding in explanation.findings)
    assert all("too few episodes" in line for line in mechicl.verdict(explanation))


def test_two_right_answers_leave_the_accuracy_open(trained):
    assert max(row.two_choice.low for row in mechicl.measure_accuracy(trained, 2)) < 0.35


@pytest.mark.parametrize(
    ("metric", "least", "most"), [("two_choice", 0, 1), ("accuracy", 0, 1), ("kl", -1e-5, 1e3), ("log_prob", -1e3, 0)]
)
def test_an_interval_stays_within_what_its_metric_can_be(trained, metric, least, most):
    arguments = mechicl.sample_pairs(trained, "swap-labels", 6, label_ranks=(1, 100)).arguments
    for probe in (probes.patch_activations, probes.patch_paths):
        result = probe(trained, *arguments, metric=metric, direction="noise")
        assert least <= result.low.min() and result.high.max() <= most
        assert most != 1 or (result.high - result.low).min() > 0.3


def test_ablation_counts_any_label_of_the_class_as_evaluate_does():
    """Each output of a trained model is given a twin, which wins by a hair."""
    source = mechicl.load("omniglot-zipf-2l")
    config = Config(layers=2, labels_per_class=2)
    weights = source.state_dict()
    for name, dim in (("embed.W_E", 0), ("unembed.W_U", 1), ("unembed.b_U", 0)):
        weights[name] = weights[name].repeat_interleave(2, dim)
    weights["unembed.b_U"][1::2] += 0.01
    model = mechicl.HookedModel(weights, config)
    model.attach_images(
        Sampler(Layout.plan(config, 1623), source.sampler.counts, config), source.embed.stored.vectors, None
    )
    curve = survey_heads(model, 32, 0, (1600, 2400), ablate=True).ablation["iwl"]
    assert curve.select(group="ranked", size=0).values > 0.95


def test_the_search_returns_only_what_it_has_verified(trained, monkeypatch):
    """More edges can do worse. Here all fail that are larger than the first to pass."""
    passed = []
    passes = Search._passes

    def worse_when_large(self, mask, keep):
        if verdict := (not passed or mask.sum() <= passed[0].sum()) and passes(self, mask, keep):
            passed.append(mask)
        return verdict

    monkeypatch.setattr(Search, "_passes", worse_when_large)
    arguments = mechicl.sample_pairs(trained, "swap-labels", 8, label_ranks=(800, 1200)).arguments
    circuit = probes.find_circuit(
        trained, *arguments, probes.Graph.of(trained, 17, position_groups()), keep=0.8, trials=0
    )
    assert any(torch.equal(circuit.mask, mask) for mask in passed)


def test_a_model_without_icl_gets_a_plain_statement(smoke_run):
    explanation = mechicl.explain_failure(mechicl.load(smoke_run), episodes=96)
    [said] = mechicl.verdict(explanation)
    assert "no in-context" in said and not explanation.failing
