import pytest
import torch
from tiny_models import build, prompts
from torch.testing import assert_close

import mechicl
import probes
from mechicl.task.patterns import position_groups
from probes.circuits.edge_patching import EdgePatcher
from probes.core.contrast import Contrast

BY_METRIC = {"objective": "metric", "held_out": 0}


@pytest.fixture(scope="module")
def task():
    model = mechicl.load("omniglot-zipf-2l")
    pairs = mechicl.sample_pairs(model, "swap-images", 24, label_ranks=(800, 1200))
    return model, *pairs.arguments, probes.Graph.of(model, 17, position_groups())


@pytest.fixture(scope="module")
def circuit(task):
    return probes.find_circuit(*task, keep=0.7, trials=12, **BY_METRIC)


def test_no_shorter_prefix_of_the_ranking_passes(task, circuit):
    unlearned = probes.find_circuit(*task, keep=0.7, trials=0, **BY_METRIC)
    prefixes = {str(size): circuit.strongest(size) for size in range(1, 70)}
    passing = probes.patch_edges(*task, prefixes | {"found": circuit.mask}).low >= 0.7
    assert passing[-1] and circuit.size <= unlearned.size <= passing.nonzero()[0] + 1 < 70
    assert circuit.graph.connected(circuit.mask).equal(circuit.mask)


def test_a_circuit_of_a_given_size_beats_the_ranking(task):
    circuit = probes.find_circuit(*task, max_edges=20, trials=20, **BY_METRIC)
    learned, ranked = probes.patch_edges(*task, {"learned": circuit.mask, "ranked": circuit.strongest(20)}).values
    assert 18 <= circuit.size <= 20 and learned > ranked + 0.05


def test_too_few_edges_say_why_and_too_many_give_all_that_matter():
    lm = build("classic")
    arguments = [part[:1] for part in prompts()]
    arguments[1][:, -1] = arguments[0][:, -1]
    with pytest.raises(probes.ProbeError, match="no whole path"):
        probes.find_circuit(lm, *arguments, max_edges=1, trials=1)
    circuit = probes.find_circuit(lm, *arguments, max_edges=10**400, trials=1)
    assert_close(circuit.tests.faithfulness.values[0], torch.tensor(1.0))


def test_a_circuit_without_positions_is_tested_on_prompts_of_any_width():
    lm = build("classic")
    clean, corrupt, answers = (part[:1] for part in prompts())
    graph = probes.Graph.of(lm, 5, {"all": torch.ones(5, dtype=torch.bool)})
    circuit = probes.find_circuit(lm, clean, corrupt, answers, graph, max_edges=40, trials=0)
    wider = [torch.nn.functional.pad(tokens, (2, 0)) for tokens in (clean, corrupt)]
    padded = probes.check_circuit(lm, *wider, answers, circuit, attention_mask=torch.arange(7)[None] >= 2)
    assert_close(padded.faithfulness.values[::2], circuit.tests.faithfulness.values[::2])


def test_a_metric_that_falls_toward_the_clean_run_serves_too(task):
    circuit = probes.find_circuit(*task, keep=0.7, trials=4, metric="kl", held_out=0)
    assert circuit.size < 100 and probes.patch_edges(*task, {"found": circuit.mask}, metric="kl").low >= 0.7


def test_a_search_that_cannot_succeed_is_refused(task, unchecked):
    model, clean, _, answers, _ = task
    with pytest.raises(probes.NoGap):
        probes.find_circuit(model, clean, clean, answers, max_edges=5)
    with pytest.raises(probes.ProbeError, match="has a slope"):
        probes.find_circuit(
            *task, steps=0, metric=lambda logits, answers: logits.gather(1, answers).diff()[:, 0].round()
        )
    with pytest.raises(probes.ProbeError, match="max_edges=0"):
        probes.find_circuit(*task, max_edges=0)


@pytest.mark.parametrize("method", ["fast", "plain"])
def test_the_gates_gradient_is_a_finite_difference(model, unrelated, method):
    clean, corrupt, answers = unrelated
    task = Contrast(model.double(), clean[:, :4], corrupt[:, :4], None, "logit_diff", answers)
    patcher = EdgePatcher(task, None, method, None)
    exists = patcher.graph.exists
    wires = patcher.runs(0)
    gates, step = torch.rand(2, *exists.shape, generator=torch.Generator().manual_seed(0), dtype=torch.double)

    def value(weights):
        return wires.measure(patcher.rerunner(exists, weights)(0, wires)).sum()

    [gradient] = torch.autograd.grad(value(gates.requires_grad_()), gates)
    with torch.no_grad():
        assert_close(
            (gradient * step).sum(),
            (value(gates + 1e-4 * step) - value(gates - 1e-4 * step)) / 2e-4,
            atol=1e-4,
            rtol=1e-3,
        )


def gates_gradient(task, rough=False):
    """At random gates on a tenth of the edges, with the error there."""
    patcher = EdgePatcher(task, probes.Graph.whole(task.prompts.model), "fast", None, rough=rough)
    gates, lots = torch.rand(2, *patcher.graph.exists.shape, generator=torch.Generator().manual_seed(0))
    edges = patcher.graph.connected((lots < 0.1) | (torch.arange(len(lots))[:, None, None] == 0))
    runs = patcher.runs(0)
    error = runs.measure(patcher.rerunner(edges, gates.requires_grad_() * edges)(0, runs)).sum()
    return error.detach(), torch.autograd.grad(error, gates)[0]


@pytest.mark.parametrize("name", ["classic", "gated, grouped and RMS"])
def test_sums_edge_by_edge_and_in_bfloat16_are_the_plain_ones(name, monkeypatch):
    clean, corrupt, answers = prompts()
    task = Contrast(build(name), clean, corrupt, None, "kl", answers)
    plain = gates_gradient(task)
    assert_close(gates_gradient(task, rough=True), plain, atol=0, rtol=0)
    monkeypatch.setattr("probes.backends.edge_sums._SHORTEST", 0)
    monkeypatch.setattr("probes.backends.edge_sums._DENSEST", 2)
    assert_close(gates_gradient(task), plain)
    monkeypatch.setattr("probes.backends.weights.rough.is_faster_rough", lambda weight: True)
    error = gates_gradient(task, rough=True)[1] - plain[1]
    assert 1e-4 < error.norm() / plain[1].norm() < 0.05
    monkeypatch.setattr("probes.backends.weights.rough._MOST_NOISE", 0)
    assert_close(gates_gradient(task, rough=True), plain)


def test_the_order_of_the_episodes_does_not_hide_a_passing_prefix():
    model = mechicl.load("omniglot-zipf-2l")
    blocks = (
        mechicl.sample_pairs(model, "swap-labels", 32, label_ranks=(800, 1200)),
        mechicl.sample_pairs(model, "swap-class", 96),
    )
    arguments = [torch.cat(parts) for parts in zip(*(block.arguments for block in blocks), strict=True)]
    graph = probes.Graph.of(model, 17, position_groups())
    circuit = probes.find_circuit(model, *arguments, graph, keep=0.6, trials=0, **BY_METRIC)
    shorter = {str(size): circuit.strongest(size) for size in range(1, circuit.size)}
    assert (probes.patch_edges(model, *arguments, graph, shorter).low < 0.6).all()
